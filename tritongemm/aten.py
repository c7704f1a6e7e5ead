"""`override()`: our kernels in place of cuBLAS, under torch's own operators."""

import itertools
import threading
import warnings
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from tritongemm import checks, planning, shapes
from tritongemm.call import Call
from tritongemm.compat import compiler, runtime
from tritongemm.problem import NO_EXTRAS, VECTOR_BYTES, Extras, contiguous_strides, round_up

_BACKENDS = ("CUDA", "CPU") if compiler.INTERPRETING else ("CUDA",)
_NAMES = ("mm", "bmm", "addmm", "baddbmm")
_FORMS = ("", "_", ".out", ".dtype", ".dtype_out")  # Inductor calls the out= forms.

_lock = threading.Lock()
_active: set["Override"] = set()
_libraries: list[torch.library.Library] = []


class Override:
    """Active from its creation until `undo()`, or the end of its `with` block."""

    def __init__(self) -> None:
        with _lock:
            if not _active:
                _libraries.append(_register())
            _active.add(self)

    def undo(self) -> None:
        """torch's kernels return once every override has been undone, in any order."""
        with _lock:
            _active.discard(self)
            if not _active and _libraries:
                runtime.unregister(_libraries.pop())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def override() -> Override:
    """Send torch's `mm`, `addmm`, `bmm`, `baddbmm` and `grouped_mm` on CUDA to our kernels.

    In every thread, that covers `@`, `torch.matmul`, `nn.Linear`, their gradients, and compiled
    code. Use it as a context manager, or keep the result and call `.undo()`.
    """
    return Override()


def _register() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for backend in _BACKENDS:
            forms = itertools.product(_NAMES, _FORMS)
            runners = {
                name + form: partial(_dense, name, form == "_")
                for name, form in forms
                if runtime.has_kernel(f"aten::{name}{form}", backend)
            }
            for op, runner in (runners | {"_grouped_mm": _grouped}).items():
                original = torch.library.get_kernel(f"aten::{op}", backend)
                library.impl(op, partial(_kernel, runner, original), backend, with_keyset=True)
    return library


def _kernel(runner: Any, original: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    try:
        return runner(*args, **kwargs)
    except checks.NoKernelError as error:
        error.raise_if_strict()
    return original.call_boxed(keys, *args, **kwargs)


def _dense(
    name: str, in_place: bool, *args: Any, alpha: Any = 1, beta: Any = 1, out: Any = None
) -> Tensor:
    extras, (a, b, *dtype) = (Extras(args[0]), args[1:]) if "add" in name else (NO_EXTRAS, args)
    out = args[0] if in_place else out
    call = Call(name, a, b, extras, alpha, beta, dtype[0] if dtype else None, None, out)
    if in_place and out.shape != shapes.result(call):
        raise RuntimeError(f"{name}_: {tuple(out.shape)} is not the product's shape")
    return planning.run(call)


def _grouped(a: Tensor, b: Tensor, offs: Any = None, bias: Any = None, dtype: Any = None) -> Tensor:
    if bias is not None:
        raise checks.NoKernelError("grouped_mm: no kernel for a bias")
    call = Call("grouped_mm", a, b, Extras(offsets=offs), out_dtype=dtype)
    result = planning.run(call)
    # On a GPU torch pads the rows to whole vectors, and compiled code counts on that.
    width = result.shape[-1]
    padded = round_up(width, VECTOR_BYTES // result.itemsize)
    if padded == width or not result.is_cuda:
        return result
    strides = contiguous_strides((*result.shape[:-1], padded))
    return result.new_empty_strided(result.shape, strides).copy_(result)
