"""Triton's compiler, called directly.

`kernel[grid](...)` works out the specialisation of every argument on every call, which costs more
than a whole `torch.mm`. Here that is done once, and the caller promises that it does not change.
"""

import functools
import hashlib
import pathlib
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel
from triton.runtime.jit import mangle_type
from triton.tools.tensor_descriptor import TensorDescriptor

from tritongemm.problem import VECTOR_BYTES, Device

INTERPRETING: bool = triton.knobs.runtime.interpret
VERSION = tuple(map(int, triton.__version__.split(".")[:2]))
HAS_BLOCK_POINTERS = VERSION < (3, 9)

Path = tuple[int, ...]  # An argument's position, then its position in each enclosing tuple.


def _mend_interpreter() -> None:
    """Triton 3.6 reads a loop bound with `int(array)`, which NumPy 2.4 refuses."""
    from triton.runtime import interpreter

    patch = interpreter._patch_lang_tensor

    def mended(tensor: Any, scope: Any) -> None:
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = mended


if INTERPRETING and VERSION == (3, 6):
    _mend_interpreter()


class Tiling(NamedTuple):
    """A TMA descriptor, less its address. A kernel is passed the pair (tiling, tensor)."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    block: tuple[int, ...]
    tf32: bool = False  # Round float32 to TF32 on the way in.


def is_tiled(value: Any) -> bool:
    return isinstance(value, tuple) and isinstance(value[0], Tiling)


def for_triton(value: Any) -> Any:
    """Arguments as Triton's compiler and interpreter take them."""
    if is_tiled(value):
        (shape, strides, block, _), tensor = value
        return TensorDescriptor(tensor, list(shape), list(strides), list(block))
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(for_triton, value))
    return triton.language.constexpr(value) if INTERPRETING and isinstance(value, bool) else value


_globals_lock = threading.RLock()


@contextmanager
def compiling() -> Iterator[None]:
    """Surround compilation, on however many threads, and interpreted launches.

    Triton's front end edits the warning filters in a way that is not thread-safe, so they are
    put back here. The interpreter keeps the running block's id in a global.
    """
    with _globals_lock, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "tl.make_block_ptr is deprecated")
        warnings.filterwarnings("ignore", module="triton.runtime.interpreter")  # From NumPy.
        yield


class Binary:
    """One specialisation of a kernel, compiled once however many threads ask."""

    def __init__(self, source: ASTSource, arch: int, options: dict[str, int]) -> None:
        self.source, self._target = source, GPUTarget("cuda", arch, 32)
        # Left to itself, the compiler fuses different multiplies and adds for different tiles.
        self._options = {"enable_fp_fusion": False, **options}
        self._kernel: CompiledKernel | None = None
        self.lock = threading.RLock()

    def compile(self) -> CompiledKernel:
        """This needs no GPU."""
        with self.lock:
            if self._kernel is None:
                self._kernel = triton.compile(self.source, self._target, self._options)
            return self._kernel


# Never emptied: newer Tritons unload a kernel that is freed, and a CUDA graph may still hold it.
_binaries: dict[tuple[Any, ...], Binary] = {}
_binaries_lock = threading.Lock()


def specialise(kernel: Any, args: Sequence[Any], device: Device, **options: int) -> Binary:
    """The binary of `kernel` for `device`, and for arguments like `args`.

    None, 1, booleans and strings become constants. Pointers, and integers inside tuples, are
    marked if they are whole 16-byte vectors. Triton's own rule, a multiple of 16 *elements*, would
    load a bf16 matrix of 1000 columns one element at a time.
    """
    args = for_triton(tuple(args))
    tensors = [getattr(arg, "base", arg) for arg in args]
    vector = VECTOR_BYTES // min(x.itemsize for x in tensors if isinstance(x, torch.Tensor))
    constants: list[tuple[Path, Any]] = []
    divisors: list[tuple[Path, int]] = []

    def type_of(value: Any, path: Path) -> Any:
        if kernel.params[path[0]].is_constexpr or _is_constant(value):
            constants.append((path, value))
            return "constexpr"
        if isinstance(value, tuple):
            types = [type_of(item, (*path, index)) for index, item in enumerate(value)]
            return getattr(value, "_make", tuple)(types)
        if isinstance(value, float):
            return "fp64"
        if isinstance(value, torch.Tensor) and value.data_ptr() % VECTOR_BYTES == 0:
            divisors.append((path, VECTOR_BYTES))
        if isinstance(value, int) and len(path) > 1 and value % vector == 0:
            divisors.append((path, vector))
        return mangle_type(value)

    types = tuple(type_of(arg, (index,)) for index, arg in enumerate(args))
    key = kernel, device, types, tuple(constants), tuple(divisors), tuple(options.items())
    with _binaries_lock:
        if key not in _binaries:
            kernel.hash = f"{kernel.__name__}-{_sources_digest()}"
            signature = dict(zip(kernel.arg_names, types, strict=True))
            hints = {path: [["tt.divisibility", divisor]] for path, divisor in divisors}
            source = ASTSource(kernel, signature, dict(constants), hints)
            _binaries[key] = Binary(source, device.arch, options)
        return _binaries[key]


@functools.cache
def _sources_digest() -> str:
    """For Triton's cache on disk. Its own digest depends on which kernel was compiled first."""
    package = pathlib.Path(__file__).parent.parent
    files = [package / "problem.py", *sorted(package.glob("kernels/*.py"))]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _is_constant(value: Any) -> bool:
    return isinstance(value, bool | str | None) or (isinstance(value, int) and value == 1)


def start_driver() -> None:
    """Build Triton's driver module now, so that a pool of threads does not race to do it."""
    if not INTERPRETING:
        triton.runtime.driver.active.get_current_target()
