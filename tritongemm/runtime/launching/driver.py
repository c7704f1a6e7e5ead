"""The CUDA driver's calls for loading and launching. The constants are those of cuda.h."""

import ctypes
import functools
from ctypes import POINTER, byref, c_char_p, c_int, c_uint, c_uint32, c_uint64, c_void_p
from typing import NamedTuple

import torch

from tritongemm.compat import cuda
from tritongemm.compat.compiler import Binary
from tritongemm.spec.device import Device
from tritongemm.spec.sizes import WARP_THREADS

DEFAULT_SHARED_BYTES = 48 << 10  # A function must opt in to more.
TENSOR_MEMORY_COLUMNS = 512
TENSOR_MAP_BYTES, TENSOR_MAP_ALIGNMENT = 128, 128
TF32_DATA_TYPE = 11

_OUT_OF_MEMORY = 2
_MAX_THREADS, _STATIC_SHARED_BYTES, _MAX_DYNAMIC_SHARED_BYTES = 0, 1, 8  # Attributes of a function.
_PREFER_SHARED = 1
_PROGRAMMATIC_STREAM_SERIALIZATION = 6  # The attribute of a programmatic dependent launch.
_NO_INTERLEAVE, _L2_PROMOTION_128B, _FILL_WITH_ZEROS = 0, 2, 0


class DoesNotFitError(RuntimeError):
    """A binary needs more of something than the GPU has."""


class Function(NamedTuple):
    handle: int
    binary: Binary


class TensorMap(NamedTuple):
    """A TMA descriptor, less its address. Its dimensions go from the innermost outward."""

    data_type: int
    swizzle: int
    sizes: tuple[int, ...]
    stride_bytes: tuple[int, ...]  # The innermost dimension has no stride.
    box: tuple[int, ...]
    # On Blackwell, drivers up to CUDA 13.1 set a bit that lets TMA read past a small tensor.
    clears_bit_85: bool


class _LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("value", c_uint64 * 8))


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", POINTER(_LaunchAttribute)),
        ("attribute_count", c_uint),
    )


_DEPENDENT_LAUNCH = _LaunchAttribute(_PROGRAMMATIC_STREAM_SERIALIZATION, (1,))


@functools.cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def check(status: int) -> None:
    if status:
        text = c_char_p()
        library().cuGetErrorString(status, byref(text))
        error = torch.OutOfMemoryError if status == _OUT_OF_MEMORY else RuntimeError
        raise error(f"CUDA error: {(text.value or b'unknown').decode()} (code {status})")


def load(binary: Binary, device: Device) -> Function:
    """Load a binary onto the current GPU, where it stays until the process ends."""
    if binary.shared_bytes > device.shared_bytes:
        raise DoesNotFitError(f"it needs {binary.shared_bytes} bytes of shared memory")
    if binary.tensor_memory_columns > TENSOR_MEMORY_COLUMNS:
        raise DoesNotFitError(f"it needs {binary.tensor_memory_columns} columns of tensor memory")
    cuda.current_stream(device.index)  # This gives the thread a CUDA context.
    module, handle = c_void_p(), c_void_p()
    check(library().cuModuleLoadData(byref(module), binary.cubin))
    check(library().cuModuleGetFunction(byref(handle), module, binary.name.encode()))

    def attribute(name: int) -> int:
        value = c_int()
        check(library().cuFuncGetAttribute(byref(value), name, handle))
        return value.value

    if binary.warps * WARP_THREADS > attribute(_MAX_THREADS):
        raise DoesNotFitError(f"it has too many registers for {binary.warps} warps")
    if binary.shared_bytes > DEFAULT_SHARED_BYTES:
        dynamic = device.shared_bytes - attribute(_STATIC_SHARED_BYTES)
        check(library().cuFuncSetCacheConfig(handle, _PREFER_SHARED))
        check(library().cuFuncSetAttribute(handle, _MAX_DYNAMIC_SHARED_BYTES, dynamic))
    return Function(handle.value or 0, binary)


def launch_config(blocks: int, threads: int, shared_bytes: int, is_dependent: bool) -> LaunchConfig:
    attributes = ctypes.pointer(_DEPENDENT_LAUNCH)
    return LaunchConfig((blocks, 1, 1), (threads, 1, 1), shared_bytes, 0, attributes, is_dependent)


# torch's allocator hands out the same addresses again and again. An entry holds no tensor.
@functools.lru_cache(4096)
def encode(tensor_map: TensorMap, address: int) -> ctypes.Array[c_uint64]:
    """Return the 128 bytes by which a kernel's TMA finds a tensor at this address."""
    memory = ctypes.create_string_buffer(TENSOR_MAP_BYTES + TENSOR_MAP_ALIGNMENT)
    skipped = -ctypes.addressof(memory) % TENSOR_MAP_ALIGNMENT
    encoded = (c_uint64 * (TENSOR_MAP_BYTES // 8)).from_buffer(memory, skipped)
    rank = len(tensor_map.sizes)
    status = library().cuTensorMapEncodeTiled(
        encoded,
        tensor_map.data_type,
        rank,
        c_void_p(address),
        (c_uint64 * rank)(*tensor_map.sizes),
        (c_uint64 * rank)(*tensor_map.stride_bytes),
        (c_uint32 * rank)(*tensor_map.box),
        (c_uint32 * rank)(*[1] * rank),  # No element is skipped.
        _NO_INTERLEAVE,
        tensor_map.swizzle,
        _L2_PROMOTION_128B,
        _FILL_WITH_ZEROS,
    )
    check(status)
    if tensor_map.clears_bit_85:
        encoded[1] &= ~(1 << 85 - 64)
    return encoded
