"""What timing has shown about a bucket, in a form that serves each of its sizes.

A winner would not carry over: the tile that fills one wave at one size starts a second wave at the
next. What does carry over is how far the cost model was out about each config.
"""

import statistics
from pathlib import Path
from typing import NamedTuple

from tritongemm.spec.config import Config
from tritongemm.spec.problem import Problem, Sizes
from tritongemm.tuning import candidates, sample, store
from tritongemm.tuning.cost import estimates

DOUBT = 1.05  # A config that was not timed must be expected to win by so much.
# A winner of format 1 won at a size that was not recorded, and a disturbed one may not have earned
# it. Such a config is timed again with the others, and where nothing is timed it wins near ties.
UNPROVEN_WINNER_SLOWDOWN = 0.98


class Evidence(NamedTuple):
    """The corrections to the cost model for one bucket."""

    slowdowns: dict[Config, float]  # Measured time over modelled time, with the winner first.
    of_others: float = 1  # The slowdown to assume for any other config.
    sizes: Sizes | None = None  # The sizes at which the timings were taken.
    is_settled: bool = False  # A settled bucket is not timed, or not timed again.


# This process keeps to this evidence, whatever others store later, so that a call repeats its bits.
_settled: dict[Path, Evidence] = {}


def of(problem: Problem) -> Evidence:
    """Return the evidence about a problem's bucket, from this process or else from the store."""
    name = store.name(problem)
    if found := _settled.get(name):
        return found
    stored = store.read(problem)
    if isinstance(stored, store.Entry) and stored.is_disturbed:
        stored = next(iter(stored.seconds), None)
    match stored:
        case store.Entry() as entry if found := _weighed(problem, entry):
            return _settled.setdefault(name, found)
        case Config() as winner if candidates.is_legal(problem, winner):
            return Evidence({winner: UNPROVEN_WINNER_SLOWDOWN})
    return Evidence({})


def record(problem: Problem, entry: store.Entry) -> None:
    """Keep a bucket's timings and store them, though disturbed ones never replace clean ones."""
    _settled[store.name(problem)] = _weighed(problem, entry) or Evidence({}, is_settled=True)
    stored = store.read(problem)
    has_better = isinstance(stored, store.Entry) and stored.seconds and not stored.is_disturbed
    if not (entry.is_disturbed and has_better):
        store.write(problem, entry)


def settle(problem: Problem) -> None:
    """Leave a problem's bucket to the cost model, so that no other size in it stops to be timed."""
    found = of(problem)
    if not (found.is_settled or found.slowdowns):
        store.write(problem, store.Entry(problem.sizes, seconds={}))
    _settled.setdefault(store.name(problem), found._replace(is_settled=True))


def forget() -> None:
    _settled.clear()


def _weighed(problem: Problem, entry: store.Entry) -> Evidence | None:
    """Compare stored timings with today's cost model, which may have changed since they were taken.

    Return None if their winner is no longer legal.
    """
    if not entry.seconds:
        return Evidence({}, is_settled=True)
    timed = problem if entry.sizes == problem.sizes else sample.resized(problem, entry.sizes)
    slowdowns = {
        config: seconds / estimates.gpu_seconds(timed, config)
        for config, seconds in entry.seconds.items()
        if candidates.is_legal(timed, config)
    }
    if next(iter(entry.seconds)) not in slowdowns:
        return None
    of_others = DOUBT * statistics.median(slowdowns.values())
    return Evidence(slowdowns, of_others, entry.sizes, is_settled=True)
