"""The one form that every public function's arguments take."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from tritongemm.runtime import settings, statistics
from tritongemm.spec.config import Config
from tritongemm.spec.device import Device
from tritongemm.spec.layout import Layout
from tritongemm.spec.problem import Problem


class NoKernelError(RuntimeError):
    """The call may be valid, but none of our kernels takes it."""

    def raise_if_strict(self) -> None:
        """Raise under `strict=True`. Otherwise note the reason, before the caller goes to torch."""
        if settings.current.strict:
            raise NoKernelError(f"{self}, and strict=True forbids calling torch") from None
        if not torch.compiler.is_compiling():
            statistics.record_refusal(str(self))


class StandInError(NoKernelError):
    """Under `tuning="background"`, torch is to compute this call in place of our kernel."""

    def __init__(self, until: Future[Any] | None = None) -> None:
        self.until = until  # The job that our kernel is waiting for.

    def raise_if_strict(self) -> None:
        """Do nothing, since a call under `strict` waits for our kernel and gets no stand-in."""


class Result(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


class Operation(Protocol):
    """What a call computes, as a hashable value without its tensors and numbers.

    The operations themselves are defined in higher layers, such as `dispatch/`.
    """

    @property
    def name(self) -> str:
        """The name of the function that was called, which picks its rules and starts its errors."""

    @property
    def precision(self) -> str | None:
        """The arithmetic for float32 operands. None leaves it to the options."""

    def results(self, tensors: Sequence[Any]) -> list[Result]:
        """Check the tensors, without reading their data, and describe the results."""

    def problem(self, device: Device, layouts: Sequence[Any]) -> Problem:
        """Describe the work, from the layouts of the tensors and then of the results."""

    def reference(self, call: "Call") -> list[Tensor]:
        """Compute the results with torch's own operators."""


class Call(NamedTuple):
    """An operation with its arguments, as the user gave them. Nothing is checked yet."""

    operation: Any  # An `Operation`. `dispatch/` reads the fields of its own kinds.
    tensors: tuple[Any, ...]  # The first is a tensor. One that was left out is None.
    numbers: tuple[Any, ...] = ()
    out: Tensor | None = None  # Only an operation with one result can be given this.
    config: Config | None = None

    def layouts(self, results: Sequence[Result], out: Tensor | None = None) -> list[Layout | None]:
        """Return the layouts of the tensors, followed by those of new results or of `out`."""
        found = [None if x is None else Layout.of(x, i) for i, x in enumerate(self.tensors)]
        for shape, dtype in results:
            new = Layout.new(shape, dtype, len(found))
            found.append(new if out is None else Layout.of(out, len(found)))
        return found


Run = Callable[[Call], list[Tensor]]
