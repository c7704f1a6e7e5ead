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
        """Otherwise the caller goes on to torch."""
        if settings.current.strict:
            raise NoKernelError(f"{self}, and strict=True forbids calling torch") from None
        if not torch.compiler.is_compiling():
            statistics.record_refusal(str(self))


class StandInError(NoKernelError):
    """Under `tuning="background"`, this call is torch's."""

    def __init__(self, until: Future[Any] | None = None) -> None:
        self.until = until  # The job that our kernel is waiting for.

    def raise_if_strict(self) -> None:
        """Only a call without `strict` gets a stand-in."""


class Result(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


class Operation(Protocol):
    """All of a call but its tensors and numbers, in a hashable value. `dispatch/` has them."""

    @property
    def name(self) -> str:
        """The function that was called, for its rules and its error messages."""

    @property
    def precision(self) -> str | None:
        """For float32 operands. None leaves it to the options."""

    def results(self, tensors: Sequence[Any]) -> list[Result]:
        """Check the tensors, without reading their data, and describe the results."""

    def problem(self, device: Device, layouts: Sequence[Any]) -> Problem:
        """Describe the work, from the layouts of the tensors and then of the results."""

    def reference(self, call: "Call") -> list[Tensor]:
        """Compute the results with torch's own operators."""


class Call(NamedTuple):
    """As the user made it: nothing is checked yet."""

    operation: Any  # An `Operation`. `dispatch/` reads the fields of its own kinds.
    tensors: tuple[Any, ...]  # The first is a tensor. One that was left out is None.
    numbers: tuple[Any, ...] = ()
    out: Tensor | None = None  # For an operation with one result.
    config: Config | None = None

    def layouts(self, results: Sequence[Result], out: Tensor | None = None) -> list[Layout | None]:
        """Return those of its tensors, and then of its results, which are new or else `out`."""
        found = [None if x is None else Layout.of(x, i) for i, x in enumerate(self.tensors)]
        for shape, dtype in results:
            new = Layout.new(shape, dtype, len(found))
            found.append(new if out is None else Layout.of(out, len(found)))
        return found


Run = Callable[[Call], list[Tensor]]
