"""Has the workers compile what later calls are likely to want, so that those need not wait.

A worker also ranks the configs for those calls, which would cost a cold program seconds.
"""

import logging
import pickle
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tritongemm.compat import sources
from tritongemm.compat.compiler import Specialisation
from tritongemm.compat.interpreter import INTERPRETING
from tritongemm.runtime import loading
from tritongemm.runtime.compiling import binaries, workers
from tritongemm.runtime.compiling.workers import Urgency
from tritongemm.spec.config import Config
from tritongemm.spec.problem import Problem
from tritongemm.tuning import evidence, guesses, ranking, store
from tritongemm.tuning.cost import estimates, screening
from tritongemm.tuning.cost.screening import Screen
from tritongemm.tuning.guesses import Guess

log = logging.getLogger("tritongemm")


class Needs(NamedTuple):
    """What the calls that a worker has guessed will need."""

    binaries: dict[str, Specialisation]
    screens: list[Screen]  # Those that it made for its ranking, which the calls would make again.


# The first problem that was timed in each family. It becomes None when a second one comes.
_firsts: dict[Path, Problem | None] = {}
_buckets: set[Path] = set()  # The buckets that `compile_for_bucket` has been called for.


def has_done(problem: Problem) -> bool:
    """Whether this process has already started compiling for the problem's bucket."""
    return store.name(problem) in _buckets


def forget() -> None:
    """Forget what has been compiled ahead, as a new process would not know it."""
    _firsts.clear()
    _buckets.clear()


def compile_for_first_call(problem: Problem, *, is_tuned: bool = True) -> list[Future[Any]]:
    """Start compiling the configs that a problem's first call would wait for. Return the jobs."""
    configs = ranking.for_first_call(problem) if is_tuned else estimates.ranked(problem)[:1]
    jobs = loading.start_compiling(problem, configs)
    workers.hurry(jobs, Urgency.SOON)
    return jobs


def compile_for_bucket(problem: Problem) -> None:
    """Start compiling the winners at the other sizes of the problem's bucket."""
    known = evidence.of(problem)
    _buckets.add(store.name(problem))
    if screening.applies(problem) or known.sizes:  # Or each size would take a whole ranking.
        _start(partial(guesses.other_sizes, problem, known))


def compile_for_gradients(problem: Problem) -> None:
    """Start compiling the products of a layer's backward pass, which is only moments away."""
    if guesses.is_layer(problem):
        _start(partial(guesses.gradients, problem), Urgency.SOON)


def compile_for_family(problem: Problem, short_list: list[Config]) -> None:
    """From a family's second bucket on, compile the short lists of a model's likely other sizes.

    A second bucket with the same layouts and epilogue is seldom the last, and each would wait for
    a few binaries with most cores idle.
    """
    family = store.name(problem).with_name(store.family(problem))
    first = _firsts.setdefault(family, problem)
    if first is None or first is problem:
        return
    _firsts[family] = None
    loading.start_compiling(problem, short_list)
    _start(partial(guesses.other_layers, first))


def _start(guess: Callable[[], Iterable[Guess]], urgency: Urgency = Urgency.NONE) -> None:
    """Have a worker make a guess, and then have the workers compile the binaries that it needs."""

    def start_compiling(pickled: bytes) -> None:
        needs: Needs = pickle.loads(pickled)
        for screen in needs.screens:
            screening.keep(screen)
        workers.hurry(binaries.start_compiling(needs.binaries), urgency)

    def end(job: Future[Any]) -> None:
        workers.forget(guess)
        if job.exception():  # It is no warning, since a program's end also stops its guesses.
            log.debug("compiling ahead failed: %s", job.exception())

    if not INTERPRETING:
        job = workers.submit(_needs, guess, key=guess, save=start_compiling)
        job.add_done_callback(end)
        workers.hurry([job], urgency)


def _needs(guess: Callable[[], Iterable[Guess]]) -> bytes:
    """Make a guess in a worker. Its needs are pickled here, since they hold Triton functions."""
    screening.clear()
    wanted = {}
    for problem, configs in guess():
        for config in configs:
            wanted.update(loading.specialisations(problem, config))
    return sources.pickled(Needs(wanted, screening.made()))
