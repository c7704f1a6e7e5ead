"""Peeling, for when the last wave of large tiles would leave most SMs idle.

The config computes as many whole rows (or columns) of tiles as fill whole waves. The strip that
is left is a small problem of its own, for small tiles or split-K to spread over the whole GPU.
"""

from dataclasses import replace
from typing import NamedTuple

from tritongemm.spec.config import Config
from tritongemm.spec.layout import COLUMNS, ROWS
from tritongemm.spec.operand import Operand
from tritongemm.spec.problem import Problem

MAX_STRIP = 0.5  # The largest strip, in waves. A fuller one gains less than its launch costs.


class Parts(NamedTuple):
    waves: Problem
    strip: Problem


def parts(problem: Problem, config: Config) -> Parts | None:
    """Cut a problem into whole waves and a strip, or return None if no strip is worth peeling.

    The cut is at a whole tile, which keeps every alignment.
    """
    if problem.batch > 1 or problem.groups or problem.scales_each_step or problem.is_symmetric:
        return None
    if problem.epilogue.formula.parts:  # The small tiles that suit a strip hold no whole part.
        return None
    (rows, columns), sms = config.grid(problem), problem.device.sms
    in_waves = rows * columns // sms * sms
    height, width = config.block_m, config.block_n // problem.products
    height, width = (width, height) if config.swap else (height, width)
    row, column = in_waves // columns * height, in_waves // rows * width
    share, dim, cut = min(
        (1 - row / problem.m, ROWS, row), (1 - column / problem.n, COLUMNS, column)
    )
    if not (cut and 0 < share * rows * columns <= MAX_STRIP * sms):
        return None
    return Parts(waves=_part(problem, dim, 0, cut), strip=_part(problem, dim, cut, None))


def _part(problem: Problem, dim: int, start: int, stop: int | None) -> Problem:
    def part(x: Operand) -> Operand:
        return x.at(x.layout.sliced(dim, start, stop))

    epilogue = problem.epilogue.sliced(dim, start, stop)
    if dim == ROWS:
        return replace(problem, a=part(problem.a), epilogue=epilogue)
    return replace(problem.map_b(part), epilogue=epilogue)
