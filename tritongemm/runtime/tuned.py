"""The executable of a problem, whose program follows from the config that is chosen for it."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch
from torch import Tensor

from tritongemm.compat import dispatcher
from tritongemm.runtime import ahead, background, choosing, devices, loading, statistics
from tritongemm.runtime.call import Call, Result, StandInError
from tritongemm.runtime.choosing import Choice
from tritongemm.runtime.compiling import workers
from tritongemm.runtime.executable import Executable
from tritongemm.runtime.launching.linking import PairOutOfReachError
from tritongemm.runtime.settings import Mode
from tritongemm.spec.layout import Layout
from tritongemm.spec.problem import Problem
from tritongemm.spec.program import Runnable
from tritongemm.tuning import timing
from tritongemm.tuning.cost import estimates


class Tuned(Executable):
    """Chooses a config for its problem on the first call, and then runs that config's program."""

    def __init__(
        self, call: Call, mode: Mode, results: list[Result], problem: Problem, reads: list[Layout]
    ) -> None:
        super().__init__(call, mode, results, problem.device)
        self.problem, self.forced = problem, call.config
        self.reads, self.elementwise = reads, problem.epilogue.inputs
        self.is_empty = 0 in problem.out.shape
        self.choice: Choice | None = None
        self._interim: Choice | None = None  # What runs while a faster tile is compiled.
        self._job: Future[Any] | None = None  # The worker's job during which torch stands in.
        # Only the input tells training from inference, since a weight requires a gradient in both.
        self._is_training = call.tensors[0].requires_grad

        self._waits = mode.waits or bool(self.forced) or self.is_empty
        self._why_torchs = None if self._waits else background.why_torch_keeps(problem)
        self.is_torchs = bool(self._why_torchs)
        self._torch_has_stood_in = False

    @property
    def program(self) -> Runnable | None:
        return self.choice.program if self.choice else None

    def choose(self, may_be_interim: bool = False) -> Choice:
        """Return the problem's choice. The first time, that may wait for compiling and timing."""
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
        """Call one of `choosing`'s functions, and adopt its choice with its time of compiling."""
        before = loading.seconds_compiling()
        choice = choose(self.problem, **arguments)
        return self._adopt(choice._replace(compile_seconds=loading.seconds_compiling() - before))

    def _adopt(self, choice: Choice) -> Choice:
        """Record a choice for `stats()`, and keep it unless a later call should choose again."""
        statistics.record(self.problem, str(choice.config), choice.reason, choice.compile_seconds)
        self.is_pending = not choice.is_final
        self._interim = choice if choice.awaited else None
        # What a graph's capture had to settle for is chosen again by the next call outside one.
        if choice.is_final or not (self._waits or choice.awaited):
            self.choice = choice
        return choice

    def _choose_for_call(self) -> Choice:
        """Choose for one call. A graph keeps what it captured, so a capture waits for the best."""
        is_capturing = not timing.is_possible()
        if interim := self._interim:
            is_due = is_capturing or all(job.done() for job in interim.awaited)
            return self.choose() if is_due else interim
        if self._waits:
            return self.choose(may_be_interim=not is_capturing)
        if choice := self._choose_without_waiting():
            return choice
        if not self._torch_has_stood_in:
            why = self._why_torchs or "while our kernel was being compiled"
            statistics.record(self.problem, statistics.TORCH, why)
            self._torch_has_stood_in = True
        raise StandInError(until=self._job)

    def _choose_without_waiting(self) -> Choice | None:
        """Return what is ready to run, or None if torch is to stand in."""
        if self.is_torchs:
            return None
        if not timing.is_possible() or not background.can_stand_in(self.problem):
            return self.choose()
        if not self._job or (self._job.done() and not self._job.exception()):
            outcome = background.choose(self.problem)
            if isinstance(outcome, Choice):
                return self._adopt(outcome)
            self._job, self.is_pending = outcome, True
        elif self._job.done():
            workers.warn_once(f"torch goes on standing in until wait(): {self._job.exception()}")
        return None

    def _start_compiling(self, call: Call) -> list[Future[Any]]:
        if self._interim or self.is_empty or self.forced:
            return []
        if self._waits:
            return ahead.compile_for_first_call(self.problem)
        self._choose_without_waiting()
        return [self._job] if self._job else []

    def finish(self) -> None:
        """Do the compiling and timing that was put off. The problem's GPU must be current."""
        self._choose_by(choosing.choose, tuning=True)

    def autotune(self) -> None:
        """Time every candidate, and adopt the fastest."""
        with devices.selected(self.problem.device):
            if not timing.is_possible():
                raise RuntimeError("autotune: kernels cannot be timed during graph capture")
            if timing.is_meaningful() and not self.is_empty and not dispatcher.is_deterministic():
                self._choose_by(choosing.tune, configs=estimates.ranked(self.problem))

    def _run(self, call: Call, out: Tensor | None) -> list[Tensor]:
        if self.is_empty:
            return self._allocate(out)
        # Choosing comes before the results are allocated, so that tuning can use their memory.
        choice = self.choice or self._choose_for_call()
        results = self._allocate(out)
        tensors = [*call.tensors, *results]
        try:
            _launch(choice.program, tensors, call.numbers)
        except torch.OutOfMemoryError:  # The workspace failed, so nothing has been launched.
            if not (frugal := choosing.without_workspace(self.problem)):
                raise
            _launch(frugal.program, tensors, call.numbers)
        return results


def _launch(program: Runnable, tensors: list[Tensor], numbers: tuple[Any, ...]) -> None:
    try:
        program(tensors, numbers)
    except PairOutOfReachError as error:
        program(_with_pair_copied(tensors, error.positions), numbers)


def _with_pair_copied(tensors: list[Tensor], positions: tuple[int, int]) -> list[Tensor]:
    """Return the tensors with two that are laid out alike copied into one allocation."""
    first, second = (tensors[position] for position in positions)
    span = Layout.of(first, 0).span
    copies = torch.stack([x.detach().as_strided((span,), (1,)) for x in (first, second)])
    changes = dict(zip(positions, copies, strict=True))
    return [changes.get(position, x) for position, x in enumerate(tensors)]
