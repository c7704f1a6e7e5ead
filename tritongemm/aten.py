"""`override()`: our kernels in place of cuBLAS, under torch's own operators."""

import itertools
import threading
import warnings
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from tritongemm import checks, planning
from tritongemm.call import Call
from tritongemm.compat import compiler, runtime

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
    """Send torch's `mm`, `addmm`, `bmm` and `baddbmm` on CUDA to our kernels, in every thread.

    That covers `@`, `torch.matmul`, `nn.Linear`, their gradients, and compiled code. Use it as a
    context manager, or keep the result and call `.undo()`.
    """
    return Override()


def _register() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for backend, name, form in itertools.product(_BACKENDS, _NAMES, _FORMS):
            if runtime.has_kernel(f"aten::{name}{form}", backend):
                original = torch.library.get_kernel(f"aten::{name}{form}", backend)
                kernel = _kernel(name, original, in_place=form == "_")
                library.impl(name + form, kernel, backend, with_keyset=True)
    return library


def _kernel(name: str, original: Any, in_place: bool) -> Callable[..., Tensor]:
    adds = "add" in name

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Tensor:
        bias, (a, b, *dtype) = (args[0], args[1:]) if adds else (None, args)
        alpha, beta = kwargs.get("alpha", 1), kwargs.get("beta", 1)
        out = args[0] if in_place else kwargs.get("out")
        call = Call(name, a, b, bias, alpha, beta, dtype[0] if dtype else None, None, out)
        if in_place and args[0].shape != checks.result_shape(call):
            raise RuntimeError(f"{name}_: {tuple(args[0].shape)} is not the product's shape")
        try:
            return planning.run(call)
        except checks.NoKernelError as error:
            error.raise_if_strict()
        return original.call_boxed(keys, *args, **kwargs)

    return kernel
