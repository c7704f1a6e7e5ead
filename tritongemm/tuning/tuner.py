"""Picks the config for a problem, and loads it."""

import logging
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from triton.runtime.errors import OutOfResources

from tritongemm import devices, kernels
from tritongemm.compat import compiler
from tritongemm.kernels.launch import Program
from tritongemm.problem import Config, Problem
from tritongemm.tuning import cost, store, timing

log = logging.getLogger("tritongemm")


class Choice(NamedTuple):
    config: Config
    program: Program
    reason: str
    provisional: bool = False  # Timing was wanted but not possible: ask again next time.


def choose(problem: Problem, tuning: bool) -> Choice:
    modelled = "the cost model's first choice"
    if not (tuning and timing.is_meaningful()):
        return first_that_fits(problem, cost.ranked(problem), modelled)
    stored = store.read(problem)
    if stored and kernels.is_legal(problem, stored) and (loaded := _load_all(problem, [stored])):
        return Choice(stored, loaded[stored], "from the tuning store")
    if not timing.is_possible():
        choice = first_that_fits(problem, cost.ranked(problem), f"{modelled}, in graph capture")
        return choice._replace(provisional=True)
    try:
        return tune(problem, cost.short_list(problem))
    except torch.OutOfMemoryError:
        log.info("%s: no memory to tune in", problem)
    return first_that_fits(problem, cost.ranked(problem), f"{modelled}, for lack of memory")


def without_workspace(problem: Problem) -> Choice | None:
    configs = [c for c in cost.ranked(problem) if not kernels.needs_workspace(problem, c)]
    return first_that_fits(problem, configs, "no memory for a workspace") if configs else None


def first_that_fits(problem: Problem, configs: list[Config], reason: str) -> Choice:
    for config in configs:
        if programs := _load_all(problem, [config]):
            return Choice(config, programs[config], reason)
    raise RuntimeError(f"{problem}: [{configs[0]}] does not fit on {problem.device.name}")


def tune(problem: Problem, configs: list[Config]) -> Choice:
    """Time `configs`, or all the others if none of those works, and store the winner."""
    programs = _load_all(problem, configs)
    seconds = timing.measure(problem, programs)
    if not seconds:
        programs = _load_all(problem, [c for c in cost.ranked(problem) if c not in configs])
        seconds = timing.measure(problem, programs)
    if not seconds:
        raise RuntimeError(f"{problem}: no config both fits and gives the right result")
    best = min(seconds, key=lambda config: cost.waited(problem, config, seconds[config]))
    reason = f"the fastest of {len(seconds)} timed, at {seconds[best] * 1e6:.1f} µs"
    log.info("tuned %s: %s, %s", problem, best, reason)
    store.write(problem, best)
    return Choice(best, programs[best], reason)


def _load_all(problem: Problem, configs: list[Config]) -> dict[Config, Program]:
    """Compile in parallel, leaving out what needs more shared memory than was estimated."""

    def load(config: Config) -> Program | None:
        try:
            with devices.selected(problem.device):
                return kernels.load(problem, config, cost.first)
        except OutOfResources as error:
            log.debug("%s: skipping [%s]: %s", problem, config, error)
            return None

    # A pool takes no work once the main thread has ended.
    parallel = len(configs) > 1 and threading.main_thread().is_alive()
    compiler.start_driver()
    with compiler.compiling(), ThreadPoolExecutor(os.cpu_count()) as pool:
        programs = (pool.map if parallel else map)(load, configs)
        return {config: p for config, p in zip(configs, programs, strict=True) if p}
