"""One copy of an operand that is laid out badly, so that a fast kernel can read it.

The copy costs time in proportion to the operand; the product is M or N times more work.
"""

from dataclasses import replace
from typing import NamedTuple

import triton
import triton.language as tl

from tritongemm.kernels import copies
from tritongemm.kernels.device import overlap, pointers, tiles
from tritongemm.spec.layout import Layout
from tritongemm.spec.operand import Operand
from tritongemm.spec.problem import Problem
from tritongemm.spec.program import Program


class Move(NamedTuple):
    source: Layout
    target: Layout


@triton.jit
def tritongemm_repack(
    source: pointers.View,
    target: pointers.View,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    place = tiles.locate(tl.program_id(0), target.shape[-2], target.shape[-1], ROWS, COLUMNS)
    matrix, row, column = place
    tile = pointers.open_tile(source, matrix, row, column, ROWS, COLUMNS)
    overlap.await_inputs(PDL)
    pointers.store(target, matrix, row, column, pointers.load(tile, source))


def is_needed(problem: Problem) -> bool:
    return problem.k > 0 and any(copies.badly_laid_out(problem))


def packed(problem: Problem) -> Problem:
    """The problem after repacking. A pair moves together, since it must be laid out alike."""
    a_moves, b_moves = copies.badly_laid_out(problem)
    a_order, b_order = copies.wanted_orders(problem)

    def copy(x: Operand, column_major: bool) -> Operand:
        return x.at(copies.padded(x.layout, column_major, purpose="copy"))

    if a_moves:
        problem = replace(problem, a=copy(problem.a, a_order))
    if b_moves:
        second_b = problem.second_b and copy(problem.second_b, b_order)
        problem = replace(problem, b=copy(problem.b, b_order), second_b=second_b)
    return problem


def moves(problem: Problem) -> list[Move]:
    pairs = zip(problem.operands, packed(problem).operands, strict=True)
    return [Move(before.layout, after.layout) for before, after in pairs if before is not after]


def copying(problem: Problem) -> Program:
    return [copies.launch(tritongemm_repack, problem.device, *move) for move in moves(problem)]
