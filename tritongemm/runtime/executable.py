"""What the cache keeps for one kind of call: its results, and the program that computes them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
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

# A tensor whose storage was freed has its offset for an address. Memory is mapped far higher.
LOWEST_LIKELY_ADDRESS = 2**40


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
    def _run(self, call: Call, out: Tensor | None) -> list[Tensor]:
        """Allocate the results and launch the program. The executable's GPU is the current one."""

    def __call__(self, call: Call, out: Tensor | None) -> list[Tensor]:
        if not INTERPRETING and cuda.current_stream(self.gpu.index) is None:
            with devices.selected(self.gpu):
                return self(call, out)
        for x in call.tensors if out is None else (*call.tensors, out):
            if x is not None and x.data_ptr() < LOWEST_LIKELY_ADDRESS:
                self._check_storage(x)
        return self._run(call, out)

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
