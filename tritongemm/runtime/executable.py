"""A problem and, from its first use, the loaded program that runs it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tritongemm.compat import cuda, dispatcher
from tritongemm.compat.interpreter import INTERPRETING
from tritongemm.runtime import choosing, devices, settings
from tritongemm.runtime.call import Call, Result
from tritongemm.runtime.choosing import Choice
from tritongemm.runtime.linking import PairOutOfReachError
from tritongemm.spec.layout import Layout
from tritongemm.spec.problem import Problem
from tritongemm.tuning import cost, sample, timing

# A tensor whose storage was freed has its offset for an address. Memory is mapped far higher.
LOWEST_LIKELY_ADDRESS = 2**40


class Executable:
    """It holds no tensor."""

    def __init__(self, call: Call, results: list[Result], problem: Problem) -> None:
        self.name, self.results, self.problem = call.operation.name, results, problem
        self.device, self.forced = call.tensors[0].device, call.config
        self.is_empty = 0 in problem.out.shape
        # A split of K changes the bits, so in deterministic mode timing must not pick one.
        self.tune = settings.current.tuning == "auto" and not dispatcher.is_deterministic()
        self.choice: Choice | None = None
        self._allocators = [cuda.allocator(*result, self.device) for result in results]
        self._reads = sample.layouts(problem)[: -len(problem.epilogue.outputs)]

    def choose(self) -> Choice:
        with devices.selected(self.problem.device):
            if self.choice:
                return self.choice
            if self.forced:
                choice = choosing.first_that_fits(self.problem, [self.forced], "given as config=")
            else:
                choice = choosing.choose(self.problem, self.tune and not self.is_empty)
            if not choice.provisional:
                self.choice = choice
            return choice

    def autotune(self) -> None:
        with devices.selected(self.problem.device):
            if not timing.is_possible():
                raise RuntimeError("autotune: kernels cannot be timed during graph capture")
            if timing.is_meaningful() and not self.is_empty and not dispatcher.is_deterministic():
                self.choice = choosing.tune(self.problem, cost.ranked(self.problem))

    def __call__(self, call: Call, out: Tensor | None) -> list[Tensor]:
        if not INTERPRETING and cuda.current_stream(self.problem.device.index) is None:
            with devices.selected(self.problem.device):
                return self(call, out)
        for x in call.tensors if out is None else (*call.tensors, out):
            if x is not None and x.data_ptr() < LOWEST_LIKELY_ADDRESS:
                self._check_storage(x)
        if self.is_empty:
            return self._allocate(out)
        # Before the results are allocated, which leaves their memory for tuning.
        program = (self.choice or self.choose()).program
        results = self._allocate(out)
        tensors = [*call.tensors, *results]
        try:
            try:
                program(tensors, call.numbers)
            except PairOutOfReachError as error:
                program(_with_pair_copied(tensors, error.positions), call.numbers)
        except torch.OutOfMemoryError:  # For a workspace, and so before any launch.
            if not (choice := choosing.without_workspace(self.problem)):
                raise
            choice.program(tensors, call.numbers)
        return results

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
        for layout in self._reads:
            x = tensors[layout.address.buffer]  # type: ignore[index]
            overlaps = start - layout.span * x.itemsize < x.data_ptr() < end
            # A bias that *is* the output is safe: each element is read by the block that writes it.
            if overlaps and not (layout in self.problem.epilogue.inputs and x.is_set_to(out)):
                return True
        return False


def _with_pair_copied(tensors: list[Tensor], positions: tuple[int, int]) -> list[Tensor]:
    """The two are laid out alike. They go into one allocation."""
    first, second = (tensors[position] for position in positions)
    span = Layout.of(first, 0).span
    copies = torch.stack([x.detach().as_strided((span,), (1,)) for x in (first, second)])
    changes = dict(zip(positions, copies, strict=True))
    return [changes.get(position, x) for position, x in enumerate(tensors)]
