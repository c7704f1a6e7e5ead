"""The kernels, and how a Config combines them.

A module in KERNELS has `configs` (those legal for a problem), `shared_bytes` and `build`.
Repacking, splitting K and swapping the operands work with any of them: each turns the problem
into another, in that order.
"""

from dataclasses import replace

import torch

from tritongemm.kernels import bf16x6, general, persistent, repack, split_k
from tritongemm.kernels.launch import Program, example_steps
from tritongemm.problem import Config, Problem

KERNELS = {"general": general, "persistent": persistent, "bf16x6": bf16x6}


def inner_problem(problem: Problem, config: Config) -> Problem:
    """The problem that `config.kernel` itself is given."""
    if config.repack:
        problem = repack.packed(problem)
    if config.splits > 1:
        problem = split_k.sliced(problem, config.splits)
    return problem.transposed() if config.swap else problem


def shared_bytes(problem: Problem, config: Config) -> int:
    return KERNELS[config.kernel].shared_bytes(inner_problem(problem, config), config)


def candidates(problem: Problem) -> list[Config]:
    """The legal configs, less the swaps and splits that cannot pay."""
    packed = repack.packed(problem)
    whole = [
        replace(config, repack=repacked)
        for repacked in ((False,) if packed == problem else (False, True))
        for kernel in KERNELS.values()
        for config in kernel.configs(packed if repacked else problem)
    ]
    # An MMA is 64 rows tall but can be 8 columns narrow, so a few rows do better as columns.
    swaps = [(config, replace(config, swap=True)) for config in whole]
    whole += [new for old, new in swaps if new.tiles(problem) < old.tiles(problem)]
    split = [replace(c, splits=s) for c in whole for s in split_k.worthwhile(problem, c)]
    return [config for config in whole + split if _meets_limits(problem, config)]


def is_legal(problem: Problem, config: Config) -> bool:
    given = repack.packed(problem) if config.repack else problem
    tile = replace(config, splits=1, swap=False, repack=False)
    return (
        any(tile in kernel.configs(given) for kernel in KERNELS.values())
        and not (config.repack and given == problem)
        and _meets_limits(problem, config)
    )


def _meets_limits(problem: Problem, config: Config) -> bool:
    return (
        (config.splits == 1 or split_k.is_legal(problem, config.splits))
        and (not problem.invariant or _keeps_the_order(problem, config))
        and shared_bytes(problem, config) <= problem.device.shared_bytes
    )


def _keeps_the_order(problem: Problem, config: Config) -> bool:
    """Whether a config adds its products in the one order that batch invariance allows.

    Tensor cores go along K in the same way whatever the tile. The FMA loop sums each step apart.
    """
    on_tensor_cores = problem.a.dtype != torch.float32 or problem.precision == "tf32"
    same_steps = config.kernel == "general" and config.block_k == 32
    return config.splits == 1 and (on_tensor_cores or same_steps)


def needs_workspace(config: Config) -> bool:
    return config.splits > 1 or config.repack or config.kernel == "bf16x6"


def build(problem: Problem, config: Config) -> Program:
    inner = inner_problem(problem, config)
    kernel = KERNELS[config.kernel]
    program = kernel.build(inner, config, config.tiles(problem), config.steps(problem))
    if config.swap:
        program = _swapped(program)
    if config.splits > 1:
        program = split_k.build(problem, config.splits, program)
    return repack.build(problem, program) if config.repack else program


def load(problem: Problem, config: Config) -> Program:
    """Build, compile and load onto the current GPU."""
    program = build(problem, config)
    for launch, args in example_steps(program, problem):
        launch.load(args)
    return program


def _swapped(program: Program) -> Program:
    return lambda a, b, *rest: program(b, a, *rest)
