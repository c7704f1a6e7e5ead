"""x @ xᵀ is symmetric, so one of each pair of its tiles is computed, and stored in both places.

The result is divided into squares, whose side is a tile's longer one. Those on the diagonal are
computed whole, so every element is written once, and any epilogue can follow.
"""

from dataclasses import replace

from tritongemm.kernels import KERNELS
from tritongemm.spec.config import Config
from tritongemm.spec.problem import Problem
from tritongemm.spec.sizes import ceil_div


def recognised(problem: Problem) -> Problem:
    """Mark b as aᵀ if it is laid out so. The two must start at the same place in memory."""
    mirror = problem.a.transposed()
    if problem.b.at(replace(problem.b.layout, address=mirror.layout.address)) != mirror:
        return problem
    return replace(problem, b=mirror)


def if_it_pays(problem: Problem, config: Config) -> Problem:
    """Make a problem triangular if that saves a wave, or alone makes the result symmetric."""
    kernel, area = KERNELS[config.kernel], config.block_m * config.block_n
    if not (problem.is_symmetric and kernel.can_mirror and area.bit_count() == 1):
        return problem
    if problem.epilogue.formula.parts:  # A diagonal square has no place to send its mirror image.
        return problem
    triangle, sms = replace(problem, triangular=True), problem.device.sms
    saves = ceil_div(config.most_tiles(triangle), sms) < ceil_div(config.most_tiles(problem), sms)
    return triangle if saves or not kernel.sums_symmetrically else problem
