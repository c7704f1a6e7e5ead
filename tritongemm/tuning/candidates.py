"""The configs that can run a problem."""

from dataclasses import replace

from tritongemm import rewrites
from tritongemm.kernels import KERNELS
from tritongemm.rewrites import peel, repack, split_k, swap
from tritongemm.spec.config import Config
from tritongemm.spec.problem import Problem


def candidates(problem: Problem) -> list[Config]:
    """The legal configs, less the swaps, splits and peels that cannot pay."""
    whole: list[Config] = []
    for repacked in False, True:
        straight = _tiles(problem, repacked, swapped=False)
        counts = {replace(config, swap=True): config.tiles(problem) for config in straight}
        swapped = _tiles(problem, repacked, swapped=True)
        whole += straight + [c for c in swapped if c not in counts or c.tiles(problem) < counts[c]]
    split = [replace(c, splits=s) for c in whole for s in split_k.worthwhile(problem, c)]
    peeled = [
        replace(config, peel=True)
        for config in whole
        if KERNELS[config.kernel].gains_from_peeling(config) and peel.parts(problem, config)
    ]
    return [config for config in whole + split + peeled if _meets_limits(problem, config)]


def is_legal(problem: Problem, config: Config) -> bool:
    tiles = _tiles(problem, config.repack, config.swap)
    return replace(config, splits=1, peel=False) in tiles and _meets_limits(problem, config)


def needs_workspace(problem: Problem, config: Config) -> bool:
    passes = KERNELS[config.kernel].passes(problem)
    return bool(passes) or config.splits > 1 or config.repack or config.peel


def _tiles(problem: Problem, repacked: bool, swapped: bool) -> list[Config]:
    if (repacked and not repack.is_needed(problem)) or swapped not in swap.choices(problem):
        return []
    given = repack.packed(problem) if repacked else problem
    given = swap.transposed(given) if swapped else given
    return [
        replace(config, repack=repacked, swap=swapped)
        for kernel in KERNELS.values()
        if problem.device.arch >= kernel.min_arch
        and kernel.multiplies == problem.epilogue.formula.reads_product
        and (kernel.gains_from_repacking or not repacked)
        for config in kernel.configs(given)
    ]


def _meets_limits(problem: Problem, config: Config) -> bool:
    kernel = KERNELS[config.kernel]
    if config.splits != 1 and (
        problem.invariant or config.peel or not split_k.is_legal(problem, config.splits)
    ):
        return False
    if problem.invariant and not kernel.keeps_order(problem, config):
        return False
    needed = kernel.shared_bytes(rewrites.inner_problem(problem, config), config)
    return needed <= problem.device.shared_bytes
