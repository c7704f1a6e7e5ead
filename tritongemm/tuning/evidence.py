"""What timing has shown about a bucket, in a form that serves each of its sizes.

A winner would not carry over: the tile that fills one wave at one size starts a second wave at the
next. What does carry over is how far the cost model was out about each config.
"""

import statistics
from pathlib import Path
from typing import NamedTuple

from tritongemm.spec.config import Config
from tritongemm.spec.problem import Problem, Sizes
from tritongemm.tuning import candidates, cost, sample, store

DOUBT = 1.05  # A config that was not timed must be expected to win by so much.
# A winner of format 1 won at a size that was not recorded, so it only settles near ties.
OLD_WINNER_SLOWDOWN = 0.98


class Evidence(NamedTuple):
    slowdowns: dict[Config, float]  # Measured over modelled time. The winner comes first.
    of_others: float = 1  # The slowdown to assume for any other config.
    sizes: Sizes | None = None  # That were timed.
    is_settled: bool = False  # Then the bucket is not to be timed, or not again.


# It never changes unasked, whatever other processes store, so that a call repeats its bits.
_settled: dict[Path, Evidence] = {}


def of(problem: Problem) -> Evidence:
    name = store.name(problem)
    if found := _settled.get(name):
        return found
    match store.read(problem):
        case store.Entry() as entry if found := _weighed(problem, entry):
            return found if entry.is_disturbed else _settled.setdefault(name, _as_settled(found))
        case Config() as old_winner if candidates.is_legal(problem, old_winner):
            return Evidence({old_winner: OLD_WINNER_SLOWDOWN})
    return Evidence({})


def record(problem: Problem, entry: store.Entry) -> None:
    """Store what was timed. This process keeps to it, even if the timing was disturbed."""
    _settled[store.name(problem)] = _as_settled(_weighed(problem, entry) or Evidence({}))
    store.write(problem, entry)


def settle(problem: Problem) -> None:
    """Leave its bucket to the cost model, so that no other size of it stops to be timed."""
    found = of(problem)
    if not found.slowdowns:
        store.write(problem, store.Entry(problem.sizes, seconds={}))
    _settled.setdefault(store.name(problem), _as_settled(found))


def forget() -> None:
    _settled.clear()


def _as_settled(found: Evidence) -> Evidence:
    return found._replace(is_settled=True)


def _weighed(problem: Problem, entry: store.Entry) -> Evidence | None:
    """Against today's model, which may not be the one that it was stored under.

    None if its winner is no longer legal.
    """
    if not entry.seconds:
        return Evidence({})
    timed = problem if entry.sizes == problem.sizes else sample.resized(problem, entry.sizes)
    slowdowns = {
        config: seconds / cost.gpu_seconds(timed, config)
        for config, seconds in entry.seconds.items()
        if candidates.is_legal(timed, config)
    }
    if next(iter(entry.seconds)) not in slowdowns:
        return None
    return Evidence(slowdowns, DOUBT * statistics.median(slowdowns.values()), entry.sizes)
