"""One copy of an operand that is laid out badly, so that a fast kernel can read it.

The copy costs time in proportion to the operand; the product is M or N times more work.
"""

from dataclasses import replace

import triton
import triton.language as tl
from torch import Tensor

from tritongemm.kernels import overlap, pointers, tiles
from tritongemm.kernels.launch import Program, Steps, View, elementwise
from tritongemm.problem import (
    LINE_BYTES,
    Extras,
    Operand,
    Problem,
    contiguous_strides,
    round_up,
)


@triton.jit
def tritongemm_repack(
    source: tl.tensor,
    target: tl.tensor,
    source_view: View,
    target_view: View,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    matrix, row, column = tiles.locate(tl.program_id(0), target_view, ROWS, COLUMNS)
    tile = pointers.open_tile(source, source_view, matrix, row, column, ROWS, COLUMNS)
    overlap.await_inputs(PDL)
    values = pointers.load(tile, source_view)
    pointers.store(target, target_view, matrix, row, column, values)


def padded(operand: Operand, column_major: bool) -> Operand:
    """The layout of a copy, whose rows in memory are filled with zeros to whole cache lines."""
    if column_major:
        return padded(operand.transposed(), False).transposed()
    *batch, rows, columns = operand.shape
    shape = (*batch, rows, round_up(columns, LINE_BYTES // operand.dtype.itemsize))
    *outer, row_stride, _ = contiguous_strides((*operand.distinct().shape[:-1], shape[-1]))
    outer = [new if old else 0 for new, old in zip(outer, operand.strides, strict=False)]
    return Operand(operand.dtype, shape, (*outer, row_stride, 1))


def _orders(problem: Problem) -> tuple[bool, bool]:
    """Whether the fast kernels want a, and b, to be column-major."""
    a, b, size = problem.a.column_major, problem.b.column_major, problem.a.dtype.itemsize
    if size == 1 or problem.precision == "tf32":  # These tensor cores read only along K.
        return False, True
    if size == 4:  # The FMA loop reads b across N, or conflicts on banks.
        return a, False
    if problem.ragged:  # A group may start anywhere, which TMA can only along the outer dimension.
        return {"m": (False, b), "n": (a, True), "k": (True, False)}[problem.ragged]
    return a, b or problem.extras.up is not None  # `paired` sets weights side by side along N.


def packed(problem: Problem) -> Problem:
    """The problem after repacking. It is the same problem if nothing needs that."""
    if problem.k == 0:
        return problem
    up = problem.extras.up
    a, b = (
        x if x.regular and x.column_major == order else padded(x, order)
        for x, order in zip((problem.a, problem.b), _orders(problem), strict=True)
    )
    if up and up != b:  # A pair must be laid out alike.
        b = padded(problem.b, b.column_major)
    return replace(problem, a=a, b=b, extras=problem.extras._replace(up=up and b))


def moves(problem: Problem) -> dict[str, tuple[Operand, Operand]]:
    """For each of a, b and up that is copied: its layout, and the copy's. A pair moves together."""
    after = packed(problem)
    changed = {"a": (problem.a, after.a)} if problem.a != after.a else {}
    if (problem.b, problem.extras.up) != (after.b, after.extras.up):
        changed["b"] = problem.b, after.b
        if problem.extras.up:
            changed["up"] = problem.extras.up, after.b
    return changed


def build(problem: Problem, multiply: Program) -> Program:
    """`multiply` runs `packed(problem)`."""
    moved = moves(problem)
    launches = {
        name: elementwise(tritongemm_repack, problem.device, *x) for name, x in moved.items()
    }

    def program(a: Tensor, b: Tensor, out: Tensor, extras: Extras, *scalars: float) -> Steps:
        sources, copies = {"a": a, "b": b, "up": extras.up}, {"a": a, "b": b}
        if "a" in moved:
            copies["a"] = a.new_empty(moved["a"][1].span)
        if "up" in moved:  # In one allocation, so that `paired` can step from one to the other.
            copies["b"], copies["up"] = b.new_empty(2, moved["b"][1].span)
            extras = extras._replace(up=copies["up"])
        elif "b" in moved:
            copies["b"] = b.new_empty(moved["b"][1].span)
        steps: Steps = [(launch, (sources[x], copies[x])) for x, launch in launches.items()]
        return steps + multiply(copies["a"], copies["b"], out, extras, *scalars)

    return program
