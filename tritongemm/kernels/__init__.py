"""The kernels, and how a Config combines them.

A module in KERNELS has `configs` (those legal for a problem), `shared_bytes` and `build`.
Repacking, splitting K and swapping the operands work with any of them: each turns the problem
into another, in that order.
"""

from dataclasses import replace

from tritongemm.kernels import general, persistent, repack, split_k
from tritongemm.kernels.launch import Program, example_steps
from tritongemm.problem import Config, Problem

KERNELS = {"general": general, "persistent": persistent}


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
    """Every legal config."""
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
    split = [replace(c, splits=s) for c in whole for s in split_k.legal_splits(problem, c)]
    return [c for c in whole + split if shared_bytes(problem, c) <= problem.device.shared_bytes]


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
