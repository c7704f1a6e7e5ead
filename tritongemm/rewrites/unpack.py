"""The repacking of a quantised weight: it is decoded into a workspace, for a dense kernel to read.

That costs a pass over the weight. But with many rows of a, a kernel that decodes in its loop does
so again for each row of tiles. A large weight goes through the workspace a strip at a time.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import triton
import triton.language as tl

from tritongemm.kernels import copies
from tritongemm.kernels.device import overlap, pointers, weights
from tritongemm.spec.layout import COLUMNS, Layout
from tritongemm.spec.operand import Operand
from tritongemm.spec.problem import Problem
from tritongemm.spec.program import Launch
from tritongemm.spec.sizes import LINE_BYTES, VECTOR_BYTES, ceil_div, round_up

MAX_BYTES = 120_000_000  # This leaves some of the 128 MB that a call's workspaces may take.
STRIP_MULTIPLE = 256  # A strip of so many columns is whole tiles, at any power-of-two width.
TILE = 16, 256  # A block's tile. Each thread then writes 64 bytes.


class Strip(NamedTuple):
    decoding: list[Launch]
    problem: Problem


@triton.jit
def tritongemm_unpack(
    source: weights.Weight,
    target: pointers.View,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    matrix, row, column = copies.locate(target, ROWS, COLUMNS)
    overlap.await_inputs(PDL)
    values = weights.load(source, matrix, row, column, ROWS, COLUMNS)
    pointers.store(target, matrix, row, column, values)


def _width(problem: Problem) -> int:
    """Return the width of a strip. The strips are as few as fit the workspace, and about equal."""
    b, multiple = problem.b, STRIP_MULTIPLE
    if b.packing and not b.layout.column_major:
        multiple = math.lcm(multiple, b.packing.word_span or 1)
    matrices = math.prod(b.layout.distinct().shape[:-2]) * problem.products
    column_bytes = matrices * round_up(problem.k * problem.dtype.itemsize, LINE_BYTES)
    count = ceil_div(problem.n, max(MAX_BYTES // column_bytes // multiple, 1) * multiple)
    return problem.n if count == 1 else round_up(ceil_div(problem.n, count), multiple)


def decoded(problem: Problem, x: Operand) -> Operand:
    """Return a decoded weight with all its columns, though its workspace holds only one strip.

    Its padding is finite but need not be zeros. That is enough, since a's padding is zeros.
    """
    *batch, _, _ = x.layout.shape
    shape = *batch, problem.k, _width(problem)
    dense = replace(x.layout, dtype=x.dtype, shape=shape)
    strip = copies.padded(dense, x.layout.column_major, purpose="decoded weight")
    columns = problem.n + strip.shape[COLUMNS] - shape[COLUMNS]
    if not x.layout.column_major:
        columns = round_up(columns, VECTOR_BYTES // x.dtype.itemsize)
    return Operand(strip.viewed((*strip.shape[:-1], columns), strip.strides))


def strips(problem: Problem, repacked: Problem) -> list[Strip]:
    """Cut a repacked problem into strips, each with its decoding. A dense b makes one strip."""
    if not problem.b.packing:
        return [Strip([], repacked)]
    width = _width(problem)
    starts = range(0, problem.n, width)
    if room := repacked.max_workspace_bytes:  # Each strip may have partial sums of its own.
        repacked = replace(repacked, max_workspace_bytes=room // len(starts))
    return [_strip(problem, repacked, start, width) for start in starts]


def _strip(problem: Problem, repacked: Problem, start: int, width: int) -> Strip:
    stop = min(start + width, problem.n)
    is_whole = width == problem.n

    def in_workspace(x: Operand) -> Operand:
        rest = min(width, x.layout.shape[COLUMNS] - start)
        return x if is_whole else x.columns(0, rest)

    part = repacked.map_b(in_workspace)
    decoding = [
        _decoding(problem, source.columns(start, stop), target.layout)
        for source, target in zip(problem.operands[1:], part.operands[1:], strict=True)
    ]
    shared = problem.columns_for_an_output
    epilogue = repacked.epilogue.sliced(COLUMNS, start // shared, stop // shared)
    return Strip(decoding, replace(part, epilogue=epilogue))


def _decoding(problem: Problem, source: Operand, target: Layout) -> Launch:
    rows, columns = TILE
    target = (target.transposed() if source.layout.column_major else target).distinct()
    source = source.at(source.layout.distinct())
    *batch, height, width = target.shape
    arguments = {
        "source": weights.argument(source, columns),
        "target": pointers.view(target),
        "ROWS": rows,
        "COLUMNS": columns,
        "PDL": overlap.is_available(problem.device),
    }
    blocks = math.prod(batch) * ceil_div(height, rows) * ceil_div(width, columns)
    return Launch(tritongemm_unpack, arguments, blocks, warps=4)
