"""A problem and, from its first use, the loaded program that runs it."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import torch
from torch import Tensor

from tritongemm.compat import cuda, dispatcher
from tritongemm.compat.interpreter import INTERPRETING
from tritongemm.runtime import background, choosing, devices, loading, statistics
from tritongemm.runtime.call import Call, Result, StandInError
from tritongemm.runtime.choosing import Choice
from tritongemm.runtime.compiling import workers
from tritongemm.runtime.launching.linking import PairOutOfReachError
from tritongemm.runtime.settings import Mode
from tritongemm.spec.layout import Layout
from tritongemm.spec.problem import Problem
from tritongemm.tuning import timing
from tritongemm.tuning.cost import estimates

# A tensor whose storage was freed has its offset for an address. Memory is mapped far higher.
LOWEST_LIKELY_ADDRESS = 2**40


class Executable:
    """What the cache keeps for one kind of call. It holds no tensor."""

    def __init__(
        self, call: Call, mode: Mode, results: list[Result], problem: Problem, reads: list[Layout]
    ) -> None:
        self.name, self.mode = call.operation.name, mode
        self.results, self.problem = results, problem
        self.device, self.forced = call.tensors[0].device, call.config
        self.is_empty = 0 in problem.out.shape
        self.choice: Choice | None = None
        self.is_pending = False  # There is compiling or timing that `wait()` would finish.
        self._interim: Choice | None = None  # What runs while a faster tile is compiled.
        self._job: Future[Any] | None = None  # What torch stands in for, in the background.
        self._allocators = [cuda.allocator(*result, self.device) for result in results]
        self._reads = reads
        self._is_training = call.tensors[0].requires_grad  # A weight says so in inference too.

        self._waits = mode.waits or bool(self.forced) or self.is_empty
        why_torchs = None if self._waits else background.why_torch_keeps(problem)
        self.is_torchs = bool(why_torchs)
        if why_torchs:
            statistics.record(problem, statistics.TORCH, why_torchs)

    def choose(self, may_be_interim: bool = False) -> Choice:
        """Wait for its own config, unless an interim one is allowed and there is one."""
        if self.choice:
            return self.choice
        with devices.selected(self.problem.device):
            if self.forced:
                return self._choose_by(
                    choosing.first_that_fits, configs=[self.forced], reason="given as config="
                )
            if self._waits:
                return self._choose_by(
                    choosing.choose,
                    tuning=self.mode.tunes and not self.is_empty,
                    may_be_interim=may_be_interim,
                    is_training=self._is_training,
                )
            return self._choose_by(choosing.without_timing)

    def _choose_by(self, choose: Callable[..., Choice], **arguments: Any) -> Choice:
        before = loading.seconds_compiling()
        choice = choose(self.problem, **arguments)
        return self._adopt(choice._replace(compile_seconds=loading.seconds_compiling() - before))

    def _adopt(self, choice: Choice) -> Choice:
        statistics.record(self.problem, str(choice.config), choice.reason, choice.compile_seconds)
        self.is_pending = not choice.is_final
        self._interim = choice if choice.awaited else None
        # What a graph's capture had to settle for is chosen again by the next call outside one.
        if choice.is_final or not (self._waits or choice.awaited):
            self.choice = choice
        return choice

    def _choose_for_call(self) -> Choice:
        """A graph keeps what it captured, so a capture waits for the best config."""
        is_capturing = not timing.is_possible()
        if interim := self._interim:
            is_due = is_capturing or all(job.done() for job in interim.awaited)
            return self.choose() if is_due else interim
        if self._waits:
            return self.choose(may_be_interim=not is_capturing)
        return self._choose_without_waiting()

    def _choose_without_waiting(self) -> Choice:
        """Or raise StandInError."""
        if self.is_torchs:
            raise StandInError
        if not timing.is_possible() or not background.can_stand_in(self.problem):
            return self.choose()
        if not self._job or (self._job.done() and not self._job.exception()):
            outcome = background.choose(self.problem)
            if isinstance(outcome, Choice):
                return self._adopt(outcome)
            self._job, self.is_pending = outcome, True
            statistics.record(self.problem, statistics.TORCH, "while our kernel was being compiled")
        elif self._job.done():
            workers.warn_once(f"torch goes on standing in until wait(): {self._job.exception()}")
        raise StandInError(until=self._job)

    def finish(self) -> None:
        """For `wait()`. Its GPU is current."""
        self._choose_by(choosing.choose, tuning=True)

    def autotune(self) -> None:
        with devices.selected(self.problem.device):
            if not timing.is_possible():
                raise RuntimeError("autotune: kernels cannot be timed during graph capture")
            if timing.is_meaningful() and not self.is_empty and not dispatcher.is_deterministic():
                self._choose_by(choosing.tune, configs=estimates.ranked(self.problem))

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
        choice = self.choice or self._choose_for_call()
        program = choice.program
        results = self._allocate(out)
        tensors = [*call.tensors, *results]
        try:
            try:
                program(tensors, call.numbers)
            except PairOutOfReachError as error:
                program(_with_pair_copied(tensors, error.positions), call.numbers)
        except torch.OutOfMemoryError:  # For a workspace, and so before any launch.
            if not (frugal := choosing.without_workspace(self.problem)):
                raise
            frugal.program(tensors, call.numbers)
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
