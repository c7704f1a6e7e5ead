"""Rewrites: each turns a problem into others, and works with any kernel.

`fp8_input`, `fold`, `complex64` and `unaligned` come first, whatever the config. A config then asks
for any of repacking, peeling, splitting K and swapping the operands, which apply in that order.
`triangle` comes last, where it can.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache

from tritongemm.kernels import KERNELS
from tritongemm.rewrites import peel, repack, split_k, swap, triangle, unpack
from tritongemm.spec.config import Config
from tritongemm.spec.problem import Problem
from tritongemm.spec.program import Program


def inner_problem(problem: Problem, config: Config) -> Problem:
    """Return the problem that `config.kernel` itself is given, peeling aside."""
    inner = rewritten(problem, repacked=config.repack, splits=config.splits, swapped=config.swap)
    return triangle.if_it_pays(inner, config)


def tiles(problem: Problem, config: Config) -> int:
    """Return how many tiles the kernel can expect, counting each slice of K."""
    inner = inner_problem(problem, config)
    return KERNELS[config.kernel].tile_count(inner, replace(config, swap=False))


@lru_cache(256)  # Many of a problem's configs share each rewritten problem.
def rewritten(problem: Problem, *, repacked: bool, splits: int, swapped: bool) -> Problem:
    if repacked:
        problem = repack.repacked(problem)
    if splits > 1:
        problem = split_k.sliced(problem, splits)
    return swap.transposed(problem) if swapped else problem


def program(problem: Problem, config: Config, for_strip: Callable[[Problem], Config]) -> Program:
    """Return the launches that a config makes of a problem. `for_strip` picks a strip's config."""
    if problem.before or problem.after:
        product = program(replace(problem, before=(), after=()), config, for_strip)
        return [*problem.before, *product, *problem.after]
    if config.repack:
        repacked, rest = repack.repacked(problem), replace(config, repack=False)
        launches = repack.copying(problem)
        for decoding, part in unpack.strips(problem, repacked):
            launches += decoding + program(part, rest, for_strip)
        return launches
    if config.peel and (parts := peel.parts(problem, config)):
        waves = program(parts.waves, replace(config, peel=False), for_strip)
        return waves + program(parts.strip, for_strip(parts.strip), for_strip)
    kernel = KERNELS[config.kernel]
    product = kernel.program(inner_problem(problem, config), replace(config, swap=False))
    return [*product, split_k.summing(problem, config.splits)] if config.splits > 1 else product
