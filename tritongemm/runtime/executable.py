"""What the cache keeps for one kind of call: its results, and the program that computes them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor

from tritongemm.compat import cuda
from tritongemm.compat.interpreter import INTERPRETING
from tritongemm.runtime import devices
from tritongemm.runtime.call import Call, Result
from tritongemm.runtime.settings import Mode
from tritongemm.spec.device import Device
from tritongemm.spec.layout import Layout
from tritongemm.spec.program import Runnable
from tritongemm.tuning import timing

# A tensor whose storage was freed has its offset for an address. Memory is mapped far higher.
LOWEST_LIKELY_ADDRESS = 2**40

_left_out: ContextVar[set["Executable"] | None] = ContextVar("left_out", default=None)


@contextmanager
def rehearsal() -> Iterator[set["Executable"]]:
    """Leave out each call that lacks some of its binaries, and have the workers start on those.

    So a function's steps are compiled together, and not one after another. If the set that this
    yields is not empty afterwards, the results are worthless, and the function must be run again.
    The later steps may read uninitialised memory, so none may take an index from an earlier one.
    """
    left_out: set[Executable] = set()
    token = _left_out.set(left_out)
    try:
        yield left_out
    finally:
        _left_out.reset(token)


class Executable(ABC):
    """Runs every call of one kind. It holds no tensor, and loads its program on the first call."""

    is_pending = False  # There is compiling or timing that `wait()` would finish.
    is_torchs = False  # Under `tuning="background"`, torch keeps this kind of call for good.
    reads: Sequence[Layout] = ()  # The layouts that it reads, which `out` must not overlap.
    elementwise: Sequence[Layout] = ()  # Those of `reads` that may be `out` itself.

    def __init__(self, call: Call, mode: Mode, results: list[Result], gpu: Device) -> None:
        self.name, self.mode, self.results = call.operation.name, mode, results
        self.device, self.gpu = call.tensors[0].device, gpu
        self._allocators = [cuda.allocator(*result, self.device) for result in results]

    @property
    @abstractmethod
    def program(self) -> Runnable | None:
        """The program that later calls will run too, once there is one."""

    @abstractmethod
    def _start_compiling(self, call: Call) -> list[Future[Any]]:
        """Have the workers compile what the first call lacks, and return their jobs."""

    @abstractmethod
    def _run(self, call: Call, out: Tensor | None) -> list[Tensor]:
        """Allocate the results and launch the program. The executable's GPU is the current one."""

    def __call__(self, call: Call, out: Tensor | None) -> list[Tensor]:
        if not INTERPRETING and cuda.current_stream(self.gpu.index) is None:
            with devices.selected(self.gpu):
                return self(call, out)
        for x in call.tensors if out is None else (*call.tensors, out):
            if x is not None and x.data_ptr() < LOWEST_LIKELY_ADDRESS:
                self._check_storage(x)
        return self._allocate(out) if self._sits_out(call) else self._run(call, out)

    def _sits_out(self, call: Call) -> bool:
        """Whether a rehearsal leaves this call out. A graph's capture would keep a rehearsal."""
        left_out = _left_out.get()
        if left_out is None or self.program or not (self.mode.tunes and timing.is_possible()):
            return False
        if self not in left_out and not all(job.done() for job in self._start_compiling(call)):
            left_out.add(self)
        return self in left_out

    def _allocate(self, out: Tensor | None) -> list[Tensor]:
        return [allocate() for allocate in self._allocators] if out is None else [out]

    def _check_storage(self, x: Tensor) -> None:
        held, span = x.untyped_storage().nbytes(), Layout.of(x, 0).span
        if span and held < (x.storage_offset() + span) * x.itemsize:
            raise RuntimeError(
                f"{self.name}: a tensor of shape {tuple(x.shape)} has a storage of only "
                f"{held} bytes; it was freed or resized"
            )

    def clobbers(self, tensors: Sequence[Any], out: Tensor) -> bool:
        """Whether writing to `out` could change an element that is still to be read."""
        start = out.data_ptr()
        end = start + (out.nbytes if out.is_contiguous() else Layout.of(out, 0).span * out.itemsize)
        for layout in self.reads:
            x = tensors[layout.address.buffer]  # type: ignore[index]
            overlaps = start - layout.span * x.itemsize < x.data_ptr() < end
            # A bias that *is* the output is safe: each element is read by the block that writes it.
            if overlaps and not (layout in self.elementwise and x.is_set_to(out)):
                return True
        return False
