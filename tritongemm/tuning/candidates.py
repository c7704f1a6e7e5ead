"""The configs that can run a problem."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

from tritongemm import rewrites
from tritongemm.kernels import KERNELS
from tritongemm.rewrites import peel, repack, split_k, swap
from tritongemm.spec.config import Config
from tritongemm.spec.layout import ROWS
from tritongemm.spec.problem import Problem

# A call's workspaces may take this much more than twice its operands.
SPARE_WORKSPACE_BYTES = 64_000_000
MAX_PADDING = 8  # A 64-row MMA pads the eight rows of a thin problem by this factor.


def candidates(problem: Problem) -> list[Config]:
    """Return the legal configs, less the swaps, splits and peels that cannot pay."""
    count = cache(partial(rewrites.tiles, problem))
    whole = _worth_swapping(problem, count)

    # A tile that is mostly padding, where its kernel has a better fit, is not worth splitting too.
    padded = {c: count(c) * c.block_m * c.block_n for c in whole}
    least = {c.kernel: padded[c] for c in sorted(whole, key=padded.__getitem__, reverse=True)}
    halving = 2 if problem.is_symmetric else 1  # A triangle may pay only once K is split.
    split = [
        replace(config, splits=splits)
        for config in whole
        if padded[config] <= MAX_PADDING * least[config.kernel]
        for splits in split_k.worthwhile(problem, config, count(config) // halving)
    ]
    peeled = [
        replace(config, peel=True)
        for config in whole
        if KERNELS[config.kernel].gains_from_peeling(config) and peel.parts(problem, config)
    ]
    return [c for c in whole + split + peeled if _meets_limits(problem, c) and is_lean(problem, c)]


def whole_configs(problem: Problem) -> list[Config]:
    """Return the candidates that neither split nor peel."""
    whole = _worth_swapping(problem, partial(rewrites.tiles, problem))
    return [c for c in whole if _meets_limits(problem, c) and is_lean(problem, c)]


def every_tile(problem: Problem) -> list[Config]:
    """Return whole configs with every swap: one that saves nothing here may at another size."""
    both = itertools.product((False, True), repeat=2)
    whole = [c for repacked, swapped in both for c in _tiles(problem, repacked, swapped)]
    return [c for c in whole if _meets_limits(problem, c)]


def is_choosable(problem: Problem, config: Config) -> bool:
    """Whether tuning may pick a config: it can run the problem, and it is lean."""
    return is_legal(problem, config) and is_lean(problem, config)


def is_legal(problem: Problem, config: Config) -> bool:
    """Whether a config can run a problem at all, however slowly."""
    tile = replace(config, splits=1, swap=False, repack=False, peel=False)
    listed = _listed(problem, config.repack, config.swap, config.kernel)
    return tile in listed and _meets_limits(problem, config)


def is_lean(problem: Problem, config: Config) -> bool:
    """Whether a legal config may be chosen: it wastes neither memory nor registers."""
    workspace = KERNELS[config.kernel].workspace_bytes(problem)
    if config.repack:
        workspace += sum(move.workspace_bytes for move in repack.moves(problem))
    if config.splits > 1:
        workspace += split_k.workspace_bytes(problem, config.splits)
    allowed = 2 * sum(x.layout.nbytes for x in problem.operands) + SPARE_WORKSPACE_BYTES
    allowed = allowed if problem.max_workspace_bytes is None else problem.max_workspace_bytes
    return workspace <= allowed and not KERNELS[config.kernel].spills(problem, config)


def needs_workspace(problem: Problem, config: Config) -> bool:
    passes = KERNELS[config.kernel].passes(problem)
    return bool(passes) or config.splits > 1 or config.repack or config.peel


def _worth_swapping(problem: Problem, count: Callable[[Config], int]) -> list[Config]:
    """Return the whole configs, less the swapped ones that `count` finds to save no tile."""
    whole: list[Config] = []
    for repacked in False, True:
        straight = _tiles(problem, repacked, swapped=False)
        counts = {replace(config, swap=True): count(config) for config in straight}
        swapped = _tiles(problem, repacked, swapped=True)
        if list(problem.epilogue.formula.parts) == [ROWS]:  # A row is reduced within one warp.
            counts.clear()
        whole += straight + [c for c in swapped if c not in counts or count(c) < counts[c]]
    return whole


def _tiles(problem: Problem, repacked: bool, swapped: bool) -> list[Config]:
    configs = [config for name in KERNELS for config in _listed(problem, repacked, swapped, name)]
    return [replace(c, repack=repacked, swap=swapped) for c in configs]


def _listed(problem: Problem, repacked: bool, swapped: bool, name: str) -> list[Config]:
    """Return one kernel's own configs, for the problem after these rewrites."""
    kernel = KERNELS.get(name)
    if not (
        kernel
        and kernel.runs_on(problem.device)
        and kernel.multiplies == problem.epilogue.formula.reads_product
        and swapped in swap.choices(problem)
        and (not repacked or (kernel.gains_from_repacking and repack.is_needed(problem)))
    ):
        return []
    inner = rewrites.rewritten(problem, repacked=repacked, splits=1, swapped=swapped)
    takes_it = kernel.reads_packed_weights == bool(inner.b.packing) and not inner.a.packing
    configs = kernel.configs(inner) if takes_it else []
    if inner.epilogue.formula.parts:
        return [config for config in configs if kernel.holds_parts(inner, config)]
    return configs


def _meets_limits(problem: Problem, config: Config) -> bool:
    """Whether a config splits K legally, keeps any batch invariance, and fits shared memory."""
    kernel = KERNELS[config.kernel]
    may_split = kernel.blocks_to_fill_an_sm and not (problem.invariant or config.peel)
    if config.splits != 1 and not (may_split and split_k.is_legal(problem, config.splits)):
        return False
    if problem.invariant and not kernel.keeps_order(problem, config):
        return False
    needed = kernel.shared_bytes(rewrites.inner_problem(problem, config), config)
    return needed <= problem.device.shared_bytes
