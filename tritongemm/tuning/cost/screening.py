"""Finds the few configs that may be best for a size, in a small part of a millisecond.

The full cost model rewrites the problem for each candidate, which would hold up every new length
of a prompt. But what a tile costs hardly changes within a bucket. So that is worked out once, and
each size only counts its own tiles and steps, for all the configs at once.
"""

import itertools
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tritongemm import rewrites
from tritongemm.kernels import KERNELS
from tritongemm.rewrites import peel, split_k
from tritongemm.spec.config import Config
from tritongemm.spec.problem import Problem
from tritongemm.spec.sizes import ceil_div
from tritongemm.tuning import candidates, sample, store
from tritongemm.tuning.cost import loop_time, overheads
from tritongemm.tuning.cost.loop_time import Pace

FINALISTS = 4  # This many go on to the full model, which also counts what is left out here.
CLOSE = 1.08  # A finalist is within this factor of the best. What is left out seldom makes up more.
PEELED_FINALISTS = 2  # Each costs a second screening, for its strip.
MAX_SCREENS = 256  # Each takes about 40 KB, and a program has a few dozen buckets.
SHORTEST_STRIP = 0.25  # In waves. However narrow, a strip has to go all the way along K.
SPLITS = np.array([1, *split_k.SPLITS])


class Screen(NamedTuple):
    """A bucket's configs that neither split nor peel. Each array has an element for each."""

    key: Any
    configs: list[Config]
    sides: Any  # The rows, columns and depth of a tile, as it lies in the problem itself.
    paces: Any  # By field of Pace, by config, and by whether K is split.
    blocks_to_fill_an_sm: Any  # 0 if it cannot split K.
    straight_twins: Any  # For a swapped config, the index of its unswapped form. Otherwise -1.
    # Configs of one kernel that repack alike have the same passes. This is the index of the first.
    same_passes: Any


_screens: dict[Any, Screen] = {}


def applies(problem: Problem) -> bool:
    """Whether a problem can be screened. A thin or symmetric one's tiles are not a plain grid."""
    return not (problem.is_thin or problem.is_symmetric)


def _key(problem: Problem) -> Any:
    straddling = [loop_time.straddles_lines(x.layout) for x in problem.operands]
    return store.name(problem), *straddling, *(x.dtype for x in problem.epilogue.inputs)


def is_made(problem: Problem) -> bool:
    return _key(problem) in _screens


def made() -> list[Screen]:
    return list(_screens.values())


def keep(screen: Screen) -> None:
    if len(_screens) >= MAX_SCREENS:
        clear()
    _screens.setdefault(screen.key, screen)


def clear() -> None:
    _screens.clear()


def of(problem: Problem) -> Screen:
    """Return the bucket's screen, which is made for its largest size whichever size asks first."""
    if not (screen := _screens.get(_key(problem))):
        keep(screen := _make(_key(problem), sample.resized(problem, store.largest_sizes(problem))))
    return screen


def _make(key: Any, problem: Problem) -> Screen:
    configs = candidates.every_tile(problem)
    indices = {config: index for index, config in enumerate(configs)}
    kinds = [(config.kernel, config.repack) for config in configs]
    can_split = split_k.is_possible(problem) and not problem.invariant

    def pace(config: Config, splits: int) -> Pace:
        config = replace(config, splits=splits)
        inner, tiles = rewrites.inner_problem(problem, config), rewrites.tiles(problem, config)
        return loop_time.pace(inner, replace(config, swap=False), tiles)

    def sides(x: Config) -> tuple[int, int, int]:
        rows, columns = (x.block_n, x.block_m) if x.swap else (x.block_m, x.block_n)
        return rows, columns, x.block_k * x.unroll

    twins = [indices.get(replace(x, swap=False), -1) if x.swap else -1 for x in configs]
    paces = [[pace(x, splits=1), pace(x, splits=1 + can_split)] for x in configs]
    return Screen(
        key=key,
        configs=configs,
        sides=np.array([sides(x) for x in configs]).T,
        paces=np.moveaxis(np.array(paces), -1, 0),
        blocks_to_fill_an_sm=np.array(
            [KERNELS[x.kernel].blocks_to_fill_an_sm * can_split for x in configs]
        ),
        straight_twins=np.array(twins),
        same_passes=np.array([kinds.index(kind) for kind in kinds]),
    )


class Estimates(NamedTuple):
    """Estimated times at one size, with an array element for each candidate config and split."""

    indices: Any  # Each config's position in the screen.
    splits: Any
    tiles: Any
    on_gpu: Any  # Seconds.
    waited: Any  # The same, with the host's time.


def finalists(problem: Problem, *, whole: bool = False) -> list[Config]:
    """Return the few best configs, and any peels that may beat them. Some may prove illegal.

    With `whole`, none of them splits or peels.
    """
    screen = of(problem)
    found = _estimates(problem, screen, may_split=not whole)
    order = found.waited.argsort(kind="stable")[:FINALISTS]
    order = order[found.waited[order] <= CLOSE * found.waited.min(initial=np.inf)]
    best = [replace(screen.configs[found.indices[x]], splits=int(found.splits[x])) for x in order]
    return best if whole else best + _hopeful_peels(problem, screen, found)


def _estimates(problem: Problem, screen: Screen, may_split: bool) -> Estimates:
    rows, columns, depth = screen.sides
    together = Config("", rows, columns, depth, stages=0, warps=0)  # Its arithmetic takes arrays.
    tiles: Any = together.tiles(problem)
    steps: Any = together.steps(problem)

    room = screen.blocks_to_fill_an_sm[:, None] * problem.device.sms * may_split
    is_candidate = split_k.is_worthwhile(SPLITS, tiles[:, None], steps[:, None], room)
    is_candidate &= split_k.workspace_bytes(problem, SPLITS) <= split_k.MAX_WORKSPACE_BYTES
    is_candidate[:, 0] = True
    saves_no_tile = (screen.straight_twins >= 0) & (tiles >= tiles[screen.straight_twins])
    is_candidate[saves_no_tile] = False
    indices, positions = is_candidate.nonzero()
    splits = SPLITS[positions]

    paces = Pace(*screen.paces[:, indices, np.minimum(positions, 1)])
    tiles, steps = np.maximum(tiles[indices], 1) * splits, ceil_div(steps[indices], splits)
    launches, moved = _passes(problem, screen, indices, splits)
    on_gpu = loop_time.count(problem, paces, tiles, steps)
    on_gpu += overheads.passes_seconds(problem, launches, moved)
    waited = overheads.waited_seconds(problem, on_gpu, 1 + launches)
    return Estimates(indices, splits, tiles, on_gpu, waited)


def _hopeful_peels(problem: Problem, screen: Screen, found: Estimates) -> list[Config]:
    """Return the configs that may win if they peel.

    At best, peeling spreads the last wave evenly over the SMs, for the price of one launch.
    """
    sms = problem.device.sms
    waves = found.tiles // sms + np.maximum(found.tiles % sms / sms, SHORTEST_STRIP)
    peeled = found.on_gpu * waves / ceil_div(found.tiles, sms)
    peeled += overheads.passes_seconds(problem, launches=1, moved_bytes=0)
    may_win = (peeled < found.on_gpu.min()) & (found.splits == 1) & (found.tiles > sms)
    positions = sorted(np.flatnonzero(may_win), key=peeled.__getitem__)
    configs = (screen.configs[found.indices[x]] for x in positions)
    configs = (x for x in configs if KERNELS[x.kernel].gains_from_peeling(x))
    peelable = (replace(x, peel=True) for x in configs if peel.parts(problem, x))
    return list(itertools.islice(peelable, PEELED_FINALISTS))


def _passes(problem: Problem, screen: Screen, indices: Any, splits: Any) -> tuple[Any, Any]:
    """Return each candidate's number of launches besides the product, and the bytes they move."""
    launches, moved = np.zeros((2, len(screen.configs)))
    for first in set(screen.same_passes.tolist()):
        passes = overheads.other_passes(problem, screen.configs[first])
        launches[first], moved[first] = len(passes), sum(passes)
    firsts, is_split = screen.same_passes[indices], splits > 1
    summed = is_split * split_k.workspace_bytes(problem, splits)
    return launches[firsts] + is_split, moved[firsts] + summed
