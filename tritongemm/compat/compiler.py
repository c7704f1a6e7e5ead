"""Triton's compiler, called directly. It needs no GPU.

`kernel[grid](...)` works out the specialisation of every argument on every call, which costs more
than a whole `torch.mm`. Here the caller states it once.
"""

import functools
import importlib
import os
import subprocess
import tempfile
import threading
import warnings
from typing import Any, NamedTuple

import torch
import triton
from triton._C.libtriton import get_cache_invalidating_env_vars
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas, sm_arch_from_capability
from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST
from triton.compiler import ASTSource, CompiledKernel, make_backend
from triton.runtime.cache import triton_key
from triton.runtime.jit import mangle_type

from tritongemm.compat import sources
from tritongemm.compat.interpreter import INTERPRETING, TRITON_VERSION

HAS_BLOCK_POINTERS = TRITON_VERSION < (3, 9)
# Before 3.9, a loop that chains MMAs through tensor memory reads the sum before the last ends.
CHAINS_MMAS_IN_TENSOR_MEMORY = TRITON_VERSION >= (3, 9)
# Gluon has no interpreter, and any release may change it. The tests compile it on these releases.
HAS_GLUON = not INTERPRETING and TRITON_VERSION < (3, 10)
if HAS_GLUON:
    from tritongemm.compat import gluon
_KNOWN_TO_EVERY_TRITON = (80, 86, 89, 90, 100, 120)
# Left to itself, the compiler fuses different multiplies and adds for different tiles, and
# its maths library takes a subnormal for zero.
_OPTIONS = {"enable_fp_fusion": False, "enable_reflect_ftz": False}

Path = tuple[int, ...]  # An argument's position, then its position in each enclosing tuple.


class Specialisation(NamedTuple):
    """A Triton function with all that its binary may assume."""

    function: Any
    types: tuple[Any, ...]  # Triton's name for the type of each argument, or a tuple of them.
    constants: dict[Path, Any]
    divisors: dict[Path, int]  # What each integer, or each pointer in bytes, is a multiple of.
    arch: int
    warps: int
    stages: int

    def key(self) -> str:
        """Return a text that is the same in every process for this binary, and for no other."""
        constants = {
            path: sources.digest(value) if sources.is_function(value) else value
            for path, value in self.constants.items()
        }
        return repr(self._replace(function=sources.digest(self.function), constants=constants))


class TensorMapFormat(NamedTuple):
    """How a binary wants one of its TMA descriptors encoded, in the CUDA driver's values."""

    data_type: int
    swizzle: int
    box: tuple[int, ...]


class Binary(NamedTuple):
    """A compiled kernel, with what the driver needs to load and launch it."""

    name: str
    cubin: bytes
    warps: int
    shared_bytes: int
    tensor_memory_columns: int
    tensor_maps: tuple[TensorMapFormat, ...]


@functools.cache
def type_name(dtype: torch.dtype) -> str:
    return mangle_type(torch.empty(0, dtype=dtype, device="meta")).removeprefix("*")


def _is_gluon(function: Any) -> bool:
    return HAS_GLUON and function.is_gluon()


def descriptor_type(function: Any, dtype: torch.dtype, block: tuple[int, ...]) -> str:
    name = type_name(dtype)
    layout = f",{gluon.descriptor_layout(name, block)}" if _is_gluon(function) else ""
    return f"tensordesc<{name}{list(block)}{layout}>"


class _Source(ASTSource):
    # Triton's front end edits the warning filters, and on Python 3.11 `ast.parse` can raise
    # SystemError if two threads are in it. The rest of compiling runs in parallel.
    _front_end = threading.Lock()

    def __init__(self, wanted: Specialisation) -> None:
        signature = dict(zip(wanted.function.arg_names, wanted.types, strict=True))
        hints = {path: [["tt.divisibility", n]] for path, n in wanted.divisors.items()}
        super().__init__(wanted.function, signature, wanted.constants, hints)
        self._key = wanted.key()

    def hash(self) -> str:
        return self._key

    def make_ir(self, *args: Any, **kwargs: Any) -> Any:
        with self._front_end, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "tl.make_block_ptr is deprecated")
            return super().make_ir(*args, **kwargs)


def _source(wanted: Specialisation) -> ASTSource:
    if not _is_gluon(wanted.function):
        return _Source(wanted)

    class GluonSource(_Source, gluon.Source):
        pass

    return GluonSource(wanted)


def compile_in_triton(wanted: Specialisation) -> CompiledKernel:
    options = {"num_warps": wanted.warps, "num_stages": wanted.stages, **_OPTIONS}
    try:
        return triton.compile(_source(wanted), GPUTarget("cuda", wanted.arch, 32), options)
    except OSError as error:
        places = f"Triton's cache, {triton.knobs.cache.dir}, and to {tempfile.gettempdir()}"
        raise OSError(
            error.errno,
            f"tritongemm cannot compile a kernel ({error}). That writes to {places}. "
            "Make room there, or name other folders in TRITON_CACHE_DIR and TMPDIR",
        ) from error


def compile(wanted: Specialisation) -> Binary:
    kernel = compile_in_triton(wanted)
    metadata = kernel.metadata
    tensor_maps = tuple(
        TensorMapFormat(TMA_DTYPE_DEVICE_TO_HOST[x["elem_type"]], x["swizzle"], (*x["block_size"],))
        for x in metadata.tensordesc_meta or ()
    )
    return Binary(
        name=metadata.name,
        cubin=kernel.asm["cubin"],
        warps=metadata.num_warps,
        shared_bytes=metadata.shared,
        tensor_memory_columns=metadata.tmem_size or 0,
        tensor_maps=tensor_maps,
    )


def toolchain() -> str:
    """Return, as text, what a binary depends on besides its specialisation."""
    variables = sorted(get_cache_invalidating_env_vars().items())
    assemblers = [os.environ.get(f"TRITON_PTXAS{x}_PATH") for x in ("", "_BLACKWELL")]
    return repr((triton.__version__, variables, assemblers, _OPTIONS))


def warm_up() -> None:
    """Do the half a second of hashing and importing that precedes a first compilation."""
    triton_key()
    importlib.import_module("triton.compiler.code_generator")
    backend = make_backend(GPUTarget("cuda", _KNOWN_TO_EVERY_TRITON[0], 32))
    backend.parse_options({}).hash()
    backend.get_module_map()


@functools.cache
def can_compile_for(arch: int) -> bool:
    """Whether the assembler that comes with this Triton knows the GPU."""
    if arch in _KNOWN_TO_EVERY_TRITON:
        return True
    command = [get_ptxas(arch).path, "--help"]
    manual = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return f"'{sm_arch_from_capability(arch)}'" in manual
