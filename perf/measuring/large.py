"""Checks and times calls whose product takes gigabytes, and finds their peaks of memory.

One set of inputs is enough here, since each call moves many times what L2 holds. Memory is what
runs short, so each provider's is freed before the next one runs.
"""

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from perf.measuring import checking, runner, timing
from perf.measuring.cases import Case, Suite
from perf.measuring.device import added_megabytes
from perf.measuring.rows import OURS, Row, with_times

# The card runs at its power limit, so a lone call's speed would depend on who went before.
CALLS_IN_A_SAMPLE = 4
LONGER = 6  # Times the usual time for a case, since a round of samples takes up to a second.
NO_MEMORY = "does not fit in memory"


class Workload(NamedTuple):
    """The calls that compute one result, each bound to its inputs, and the way to check them."""

    calls: Mapping[str, timing.Call]  # By provider. The first is the baseline.
    error: Callable[[Any], Tensor]  # Says how far the results of a call are from the right ones.
    tolerance: float
    products: int = 1  # How many products of M×N×K one call is credited with.
    # Calls that compute only the products. They are timed for comparison, and not checked.
    bare: Mapping[str, timing.Call] = {}
    uncapturable: Collection[str] = ()  # Providers that wait for the GPU, and so get wall times.


def jobs(suite: Suite, run: runner.Run, workload: Callable[[Case], Workload]) -> runner.Jobs:
    """Return a job for each case, which measures the workload that is built for it."""
    return runner.for_each_case(suite, lambda case: compare(suite, case, workload(case), run))


def compare(suite: Suite, case: Case, workload: Workload, run: runner.Run) -> list[Row]:
    """Return a row for each provider. One that is wrong, or runs out of memory, gets no time."""
    calls = {**workload.calls, **workload.bare}
    checks: dict[str, Row] = {name: {} for name in calls}
    timers: dict[str, timing.Timer] = {}

    def check(name: str) -> None:
        checks[name] = checking.within(workload.error(calls[name]()), workload.tolerance)
        checks[name]["peak MB"] = added_megabytes(calls[name])

    def make_timer(name: str) -> None:
        clock = timing.wall if name in workload.uncapturable else timing.graph
        timers[name] = clock([calls[name]] * CALLS_IN_A_SAMPLE)

    def attempt(step: Callable[[str], None], name: str) -> None:
        try:
            step(name)
        except torch.OutOfMemoryError:
            if name == OURS:  # There is then nothing to compare, and the runner skips the case.
                raise
            checks[name]["detail"] = NO_MEMORY
            run.skip(f"{name} at {case.label}, {case.number_format}", NO_MEMORY)
        torch.cuda.empty_cache()

    # A captured graph keeps its memory, so none is captured until every check is over.
    for name in workload.calls:
        attempt(check, name)
    for name in calls:
        if name in workload.bare or checks[name].get("check") == "pass":
            attempt(make_timer, name)
    seconds = timing.interleave(timers, LONGER * timing.TOTAL_SECONDS)
    return with_times(suite, case, checks, seconds, 2 * workload.products * math.prod(case.shape))
