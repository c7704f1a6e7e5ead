"""Picks the config for a problem, and loads it."""

import logging
import threading
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from tritongemm.rewrites import unaligned
from tritongemm.runtime import loading, statistics, workers
from tritongemm.spec.config import Config
from tritongemm.spec.problem import Problem
from tritongemm.tuning import candidates, cost, sample, store, timing
from tritongemm.tuning.scratch import Runnable

log = logging.getLogger("tritongemm")

MODELLED = "the cost model's first choice"
# Below this a product is mostly its launch, and configs differ by a fraction of a microsecond.
MIN_TIMED_SECONDS = 2.5e-6

_timing_lock = threading.RLock()  # Timings on two threads at once would measure each other.


# By bucket, for problems that are not timed: the cost model's choice for the first of them.
first_choices: dict[Path, Config] = {}
_tunings: Counter[Path] = Counter()  # By family.


class Known(NamedTuple):
    config: Config
    is_stored: bool


class Choice(NamedTuple):
    config: Config
    program: Runnable
    reason: str
    is_final: bool = True  # Otherwise timing was wanted, and has not been done.
    compile_seconds: float = 0.0  # By this process or a worker.


def choose(problem: Problem, tuning: bool) -> Choice:
    if not (tuning and timing.is_meaningful()):
        return first_that_fits(problem, cost.ranked(problem), MODELLED)
    found = known(problem) or _modelled(problem)
    if not (found.is_stored or loading.is_compiled(problem, found.config)):
        workers.start()  # The cache is cold, so they will be wanted soon.
    if found.is_stored or _is_too_short(problem, found.config) or not timing.is_possible():
        return without_timing(problem, found)
    try:
        with _timing_lock:
            found = known(problem) or found  # Another thread may have tuned this bucket meanwhile.
            if found.is_stored:
                return without_timing(problem, found)
            _compile_ahead(problem)
            return tune(problem, cost.short_list(problem))
    except torch.OutOfMemoryError:
        log.info("%s: no memory to tune in", problem)
    return first_that_fits(problem, cost.ranked(problem), f"{MODELLED}, for lack of memory")


def known(problem: Problem) -> Known | None:
    """The config that its bucket already has, if that is legal."""
    stored = store.read(problem) or _inherited(problem)
    for config, is_stored in (stored, True), (first_choices.get(store.name(problem)), False):
        if config and candidates.is_legal(problem, config) and candidates.is_lean(problem, config):
            # A strip's config follows its size. It gains too little to be worth a wait.
            whole = replace(config, peel=False)
            if config.peel and loading.is_compiled(problem, whole):
                config = config if loading.is_compiled(problem, config) else whole
            return Known(config, is_stored)
    return None


def _inherited(problem: Problem) -> Config | None:
    config = store.read_inherited(problem)
    is_usable = config and candidates.is_legal(problem, config)
    return config if config and is_usable and not cost.is_hopeless(problem, config) else None


def _modelled(problem: Problem) -> Known:
    config = cost.ranked(problem)[0]
    first_choices.setdefault(store.name(problem), config)
    return Known(config, is_stored=False)


def _is_too_short(problem: Problem, config: Config) -> bool:
    if unaligned.is_trivial(problem) or not problem.epilogue.formula.reads_product:
        return True
    return cost.gpu_seconds(problem, config) < MIN_TIMED_SECONDS


def _compile_ahead(problem: Problem) -> None:
    """A second size with the same layouts and epilogue is seldom the last: a model has many.

    Each would wait for a few binaries, with most cores idle. So those cores start on all of them.
    """
    family = store.name(problem).with_name(store.family(problem))
    _tunings[family] += 1
    if _tunings[family] == 2:
        loading.start_compiling(problem, cost.short_list(problem))
        loading.start_compiling(problem, candidates.with_other_sizes(problem))


def _compile_for_bucket(problem: Problem, config: Config) -> None:
    """A few of a bucket's sizes need another binary of its config. Workers make those now.

    A kernel may be told that the rows come in eights, or that it is short enough to prefetch.
    """
    whole = replace(config, peel=False)  # What `known` falls back to.
    for other in sample.at_bucket_edges(problem):
        if store.name(other) == store.name(problem) and candidates.is_legal(other, whole):
            loading.start_compiling(other, [whole])


def without_timing(problem: Problem, found: Known | None = None) -> Choice:
    config, is_stored = found or known(problem) or _modelled(problem)
    programs = loading.load(problem, [config])
    if not programs:
        return first_that_fits(problem, cost.ranked(problem), MODELLED)
    if is_stored:
        return Choice(config, programs[config], "from the tuning store")
    if not _is_too_short(problem, config):
        is_final = not timing.is_meaningful()
        return Choice(config, programs[config], f"{MODELLED}, {statistics.NOT_YET_TIMED}", is_final)
    # That settles its bucket, or a slightly longer product would stop a warm program to tune.
    if timing.is_meaningful() and not store.read(problem):
        store.write(problem, config)
    return Choice(config, programs[config], f"{MODELLED}: too short to be worth timing")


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
    _compile_for_bucket(problem, choice.config)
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
