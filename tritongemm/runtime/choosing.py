"""Picks the config for a problem, and loads it."""

import logging
import threading
from typing import NamedTuple

import torch

from tritongemm.runtime import loading
from tritongemm.spec.config import Config
from tritongemm.spec.problem import Problem
from tritongemm.tuning import candidates, cost, sample, store, timing
from tritongemm.tuning.scratch import Runnable

log = logging.getLogger("tritongemm")

MODELLED = "the cost model's first choice"

_timing_lock = threading.RLock()  # Timings on two threads at once would measure each other.


class Choice(NamedTuple):
    config: Config
    program: Runnable
    reason: str
    provisional: bool = False  # Timing was wanted but not possible: ask again next time.


def choose(problem: Problem, tuning: bool) -> Choice:
    if not (tuning and timing.is_meaningful() and problem.epilogue.formula.reads_product):
        return first_that_fits(problem, cost.ranked(problem), MODELLED)
    if choice := _stored(problem):
        return choice
    if not timing.is_possible():
        choice = first_that_fits(problem, cost.ranked(problem), f"{MODELLED}, in graph capture")
        return choice._replace(provisional=True)
    try:
        with _timing_lock:  # Another thread may have tuned this bucket meanwhile.
            return _stored(problem) or tune(problem, cost.short_list(problem))
    except torch.OutOfMemoryError:
        log.info("%s: no memory to tune in", problem)
    return first_that_fits(problem, cost.ranked(problem), f"{MODELLED}, for lack of memory")


def _stored(problem: Problem) -> Choice | None:
    config = store.read(problem)
    if config and candidates.is_legal(problem, config):
        for program in loading.load(problem, [config]).values():
            return Choice(config, program, "from the tuning store")
    return None


def without_workspace(problem: Problem) -> Choice | None:
    configs = [c for c in cost.ranked(problem) if not candidates.needs_workspace(problem, c)]
    return first_that_fits(problem, configs, "no memory for a workspace") if configs else None


def first_that_fits(problem: Problem, configs: list[Config], reason: str) -> Choice:
    for config in configs:
        if programs := loading.load(problem, [config]):
            return Choice(config, programs[config], reason)
    raise RuntimeError(f"{problem}: [{configs[0]}] does not fit on {problem.device.name}")


def tune(problem: Problem, configs: list[Config]) -> Choice:
    """Time `configs`, or all the others if none of those works, and store the winner."""
    with _timing_lock:
        seconds = gpu_seconds(problem, configs)
        if not seconds:
            seconds = gpu_seconds(problem, [c for c in cost.ranked(problem) if c not in configs])
    if not seconds:
        raise RuntimeError(f"{problem}: no config both fits and gives the right result")
    ranked = sorted(seconds, key=lambda c: cost.caller_seconds(problem, c, seconds[c]))
    choice = first_that_fits(problem, ranked, "")
    reason = f"the fastest of {len(seconds)} timed, at {seconds[choice.config] * 1e6:.1f} µs"
    log.info("tuned %s: %s, %s", problem, choice.config, reason)
    store.write(problem, choice.config)
    return choice._replace(reason=reason)


def gpu_seconds(problem: Problem, configs: list[Config]) -> dict[Config, float]:
    """Of those that fit and are right: timed on a sample, and scaled up by the cost model."""
    timed = sample.of(problem)
    seconds = timing.measure(timed, loading.load(timed, configs))
    return {
        config: seconds[config]
        * cost.gpu_seconds(problem, config)
        / cost.gpu_seconds(timed, config)
        for config in seconds
    }
