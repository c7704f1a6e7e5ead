"""Picks the config for a problem, and loads it."""

import logging
import threading
from collections.abc import Iterable
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

import torch

from tritongemm.runtime import ahead, loading, statistics
from tritongemm.runtime.compiling import workers
from tritongemm.spec.config import Config
from tritongemm.spec.problem import Problem
from tritongemm.spec.program import Runnable
from tritongemm.tuning import candidates, evidence, ranking, sample, store, timing
from tritongemm.tuning.cost import estimates
from tritongemm.tuning.evidence import Evidence

log = logging.getLogger("tritongemm")

MODELLED = "the cost model's first choice"
MAX_STORED = 16  # The timings kept for a bucket. Those after them are far behind the winner.

_timing_lock = threading.RLock()  # Timings on two threads at once would measure each other.


class Choice(NamedTuple):
    """A config with its loaded program, and the reason for it that `stats()` shows."""

    config: Config
    program: Runnable
    reason: str
    is_final: bool = True  # Otherwise `wait()` may find a better one.
    # An interim choice has these: the jobs that are compiling a faster config with the same bits.
    awaited: tuple[Future[Any], ...] = ()
    compile_seconds: float = 0.0  # The time that this process or a worker took to compile it.


def choose(
    problem: Problem, *, tuning: bool, may_be_interim: bool = False, is_training: bool = False
) -> Choice:
    """Choose a config, and first time the problem's bucket if it is new and worth timing.

    With `may_be_interim`, another config with the same bits may stand in for one that is still to
    be compiled. With `is_training`, the workers also start on the gradients' products.
    """
    if not (tuning and timing.is_meaningful()):
        return first_that_fits(problem, estimates.ranked(problem), MODELLED)
    known = evidence.of(problem)
    best = ranking.best(problem, known)
    is_compiled = loading.is_compiled(problem, best)
    if not is_compiled:
        workers.start()  # The cache is cold, so they will be wanted soon.
    # A settled bucket may have lost its binaries, to an upgrade or to a program that ended early.
    is_new = not known.is_settled or not (is_compiled or ahead.has_done(problem))
    if is_new and is_training:
        ahead.compile_for_gradients(problem)
    if known.is_settled or not ranking.needs_timing(problem, best):
        if is_new:
            evidence.settle(problem)
            ahead.compile_for_bucket(problem)
    elif timing.is_possible():
        try:
            return _tune_once(problem, known)
        except torch.OutOfMemoryError:
            log.info("%s: no memory to tune in", problem)
        return first_that_fits(
            problem, estimates.ranked(problem), f"{MODELLED}, for lack of memory"
        )
    if may_be_interim and not is_compiled:
        return interim(problem, best, known, may_compile=True) or _loaded(problem, best)
    return _loaded(problem, best)


def without_timing(problem: Problem) -> Choice:
    """Choose from the timings that are already there, and wait for any compiling."""
    return _loaded(problem, ranking.best(problem, evidence.of(problem)))


def without_waiting(problem: Problem) -> Choice | Config:
    """Return a choice that can run at once, or else the config that has to be compiled first."""
    known = evidence.of(problem)
    best = ranking.best(problem, known)
    if loading.is_compiled(problem, best):
        return _loaded(problem, best)
    return interim(problem, best, known, may_compile=False) or best


def _loaded(problem: Problem, best: Config) -> Choice:
    """Load the best config, or the next best that fits on the GPU."""
    known = evidence.of(problem)
    reason = "from the tuning store" if best in known.slowdowns else MODELLED
    is_final = known.is_settled or not timing.is_meaningful()
    if not is_final and ranking.needs_timing(problem, best):
        reason = f"{reason}, {statistics.NOT_YET_TIMED}"
    if programs := loading.load(problem, [best]):
        return Choice(best, programs[best], reason, is_final)
    choice = first_that_fits(problem, ranking.best_first(problem, known), reason)
    return choice._replace(is_final=is_final)


def interim(problem: Problem, best: Config, known: Evidence, *, may_compile: bool) -> Choice | None:
    """Start compiling `best`, and find a config with its bits to run meanwhile.

    That is one that is compiled already, or with `may_compile` one that is much quicker to compile.
    """
    expected = partial(ranking.expected, problem, known=known)
    limit = estimates.HOPELESS * expected(best)

    def can_stand_in(x: Config) -> bool:
        is_alike = ranking.have_same_bits(problem, x, best) and candidates.is_choosable(problem, x)
        return is_alike and expected(x) <= limit

    used = sorted(filter(can_stand_in, loading.used_for_family(problem)), key=expected)
    config = next((x for x in used if loading.is_compiled(problem, x)), None)
    if not config and may_compile and _would_take_long(problem, best):
        ranked = ranking.best_first(problem, known)
        # A peeled config has a second binary, for its strip.
        quick = (x for x in ranked if not (ranking.compiles_slowly(x) or x.peel))
        config = next(filter(can_stand_in, quick), None)
    if not config or not (jobs := loading.start_compiling(problem, [best])):
        return None
    workers.hurry(jobs, workers.Urgency.SOON)
    if not (programs := loading.load(problem, [config])):
        return None
    reason = "while a faster tile with the same bits was being compiled"
    return Choice(config, programs[config], reason, False, tuple(jobs))


def _would_take_long(problem: Problem, config: Config) -> bool:
    """Whether a config is slow to compile, and no worker has started on it."""
    jobs = map(workers.find, loading.specialisations(problem, config))
    return ranking.compiles_slowly(config) and not any(job and job.running() for job in jobs)


def without_workspace(problem: Problem) -> Choice | None:
    """Choose among the configs that need no workspace, for a call that has no memory for one."""
    configs = [c for c in estimates.ranked(problem) if not candidates.needs_workspace(problem, c)]
    return first_that_fits(problem, configs, "no memory for a workspace") if configs else None


def first_that_fits(problem: Problem, configs: Iterable[Config], reason: str) -> Choice:
    """Load the first of the configs whose binaries fit on the GPU."""
    tried = []
    for config in configs:
        if programs := loading.load(problem, [config]):
            return Choice(config, programs[config], reason)
        tried.append(config)
    raise RuntimeError(f"{problem}: [{tried[0]}] does not fit on {problem.device.name}")


def _tune_once(problem: Problem, known: Evidence) -> Choice:
    """Time the short list and any earlier winner, unless the bucket has been timed meanwhile."""
    with _timing_lock:
        if evidence.of(problem).is_settled:  # Another thread has tuned this bucket meanwhile.
            return without_timing(problem)
        earlier = [x for x in list(known.slowdowns)[:1] if candidates.is_choosable(problem, x)]
        configs = list(dict.fromkeys(ranking.short_list(problem) + earlier))
        ahead.compile_for_family(problem, configs)
        return tune(problem, configs)


def tune(problem: Problem, configs: list[Config]) -> Choice:
    """Time `configs`, or all the others if none of those works, and store the timings."""
    with _timing_lock:
        measured = _measure(problem, configs)
        if not measured.seconds:
            measured = _measure(problem, [c for c in estimates.ranked(problem) if c not in configs])
    if not (seconds := measured.seconds):
        raise RuntimeError(f"{problem}: no config both fits and gives the right result")
    ranked = sorted(seconds, key=lambda c: estimates.caller_seconds(problem, c, seconds[c]))
    choice = first_that_fits(problem, ranked, "")
    reason = f"the fastest of {len(seconds)} timed, at {seconds[choice.config] * 1e6:.1f} µs"
    reason += ", on a busy or throttled GPU" * measured.is_disturbed
    log.info("tuned %s: %s, %s", problem, choice.config, reason)
    kept = {c: seconds[c] for c in ranked[ranked.index(choice.config) :][:MAX_STORED]}
    evidence.record(problem, store.Entry(problem.sizes, kept, measured.is_disturbed))
    ahead.compile_for_bucket(problem)
    return choice._replace(reason=reason)


def _measure(problem: Problem, configs: list[Config]) -> timing.Measurement:
    """Time the configs that fit and give the right result.

    They run on a sample of the problem, and the cost model scales each time up to the real sizes.
    """
    timed = sample.of(problem)
    measured = timing.measure(timed, loading.load(timed, configs))
    seconds = {
        config: taken
        * estimates.gpu_seconds(problem, config)
        / estimates.gpu_seconds(timed, config)
        for config, taken in measured.seconds.items()
    }
    return measured._replace(seconds=seconds)
