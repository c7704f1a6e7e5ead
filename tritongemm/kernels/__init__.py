"""The kernels, and how a Config combines them.

A module in KERNELS has `MIN_ARCH`, `configs` (those legal for a problem), `shared_bytes`, `copies`
(what it writes to a workspace first) and `build`. Repacking, peeling, splitting K and swapping the
operands work with any of them: each turns the problem into another, in that order.
"""

from collections.abc import Callable
from dataclasses import replace

import torch

from tritongemm.kernels import (
    block_scales,
    general,
    peel,
    persistent,
    repack,
    split_float32,
    split_k,
)
from tritongemm.kernels.launch import Program, example_steps
from tritongemm.problem import SCALE_BLOCK, Config, Problem

KERNELS = {"general": general, "persistent": persistent, "split_float32": split_float32}

Pick = Callable[[Problem], Config]  # Chooses the config of a peeled strip.


def inner_problem(problem: Problem, config: Config) -> Problem:
    """The problem that `config.kernel` itself is given, peeling aside."""
    if config.repack:
        problem = repack.packed(problem)
    if config.splits > 1:
        problem = split_k.sliced(problem, config.splits)
    return problem.transposed() if config.swap else problem


def shared_bytes(problem: Problem, config: Config) -> int:
    return KERNELS[config.kernel].shared_bytes(inner_problem(problem, config), config)


def _tiles(problem: Problem, repacked: bool, swap: bool) -> list[Config]:
    given = repack.packed(problem) if repacked else problem
    # The kernels take groups only of rows or of K, and a gated product's pair only as b.
    can_swap = problem.ragged == "n" or not (problem.ragged or problem.extras.up)
    if (repacked and given == problem) or not (can_swap if swap else problem.ragged != "n"):
        return []
    return [
        replace(config, repack=repacked, swap=swap)
        for kernel in KERNELS.values()
        if problem.device.arch >= kernel.MIN_ARCH
        if not (repacked and kernel is split_float32)  # It makes copies of its own.
        for config in kernel.configs(given.transposed() if swap else given)
    ]


def candidates(problem: Problem) -> list[Config]:
    """The legal configs, less the swaps, splits and peels that cannot pay."""
    whole: list[Config] = []
    for repacked in False, True:
        straight = _tiles(problem, repacked, swap=False)
        # An MMA is 64 rows tall but can be 8 columns narrow, so a few rows do better as columns.
        counts = {replace(config, swap=True): config.tiles(problem) for config in straight}
        swapped = _tiles(problem, repacked, swap=True)
        whole += straight + [c for c in swapped if c not in counts or c.tiles(problem) < counts[c]]
    split = [replace(c, splits=s) for c in whole for s in split_k.worthwhile(problem, c)]
    peeled = [replace(c, peel=True) for c in whole if peel.is_worthwhile(problem, c)]
    return [config for config in whole + split + peeled if _meets_limits(problem, config)]


def is_legal(problem: Problem, config: Config) -> bool:
    tiles = _tiles(problem, config.repack, config.swap)
    return replace(config, splits=1, peel=False) in tiles and _meets_limits(problem, config)


def _meets_limits(problem: Problem, config: Config) -> bool:
    return (
        (config.splits == 1 or (split_k.is_legal(problem, config.splits) and not config.peel))
        and (not problem.invariant or _keeps_the_order(problem, config))
        and (not problem.promotes or config.block_k == SCALE_BLOCK)
        and (problem.precision != "blocks" or block_scales.fit(config))
        and shared_bytes(problem, config) <= problem.device.shared_bytes
    )


def _keeps_the_order(problem: Problem, config: Config) -> bool:
    """Whether a config adds its products in the one order that batch invariance allows.

    Tensor cores go along K in the same way whatever the tile. The FMA loop sums each step apart.
    """
    on_tensor_cores = problem.a.dtype != torch.float32 or problem.precision == "tf32"
    same_steps = config.kernel == "general" and config.block_k == 32
    return config.splits == 1 and (on_tensor_cores or same_steps)


def needs_workspace(problem: Problem, config: Config) -> bool:
    copies = KERNELS[config.kernel].copies(problem)
    return bool(copies) or config.splits > 1 or config.repack or config.peel


def build(problem: Problem, config: Config, pick: Pick) -> Program:
    if config.repack:
        inner = build(repack.packed(problem), replace(config, repack=False), pick)
        return repack.build(problem, inner)
    if config.peel and (cut := peel.cut(problem, config)):
        head, strip = peel.parts(problem, *cut)
        first = build(head, replace(config, peel=False), pick)
        return peel.build(problem, *cut, first, build(strip, pick(strip), pick))
    inner_config = replace(config, swap=False)
    program = KERNELS[config.kernel].build(inner_problem(problem, config), inner_config)
    if config.swap:
        program = _swapped(program)
    return split_k.build(problem, config.splits, program) if config.splits > 1 else program


def load(problem: Problem, config: Config, pick: Pick) -> Program:
    """Build, compile and load onto the current GPU."""
    program = build(problem, config, pick)
    for launch, args in example_steps(program, problem):
        launch.load(args)
    return program


def _swapped(program: Program) -> Program:
    return lambda a, b, *rest: program(b, a, *rest)
