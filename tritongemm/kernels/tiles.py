"""Which part of the work a tile is: its place in the result, and its range of K."""

from typing import NamedTuple

import triton
import triton.language as tl

from tritongemm.kernels.launch import View
from tritongemm.problem import Config, Problem

BAND = tl.constexpr(8)  # Rows of tiles.


class Walk(NamedTuple):
    """How a launch divides its problem."""

    tiles: int
    splits: int
    steps: int
    depth: int  # K.
    ragged: str | None
    groups: int | None
    offsets_stride: int | None


class Tile(NamedTuple):
    matrix: tl.tensor  # Of the result. Under split-K, each slice has its own.
    source: tl.tensor  # The matrix of the operands.
    row: tl.tensor
    column: tl.tensor
    k: tl.tensor
    steps: tl.tensor
    end: tl.tensor  # Of its group, along the ragged dimension.


def walk(problem: Problem, config: Config) -> Walk:
    # For groups of rows the offsets, on the device, say how many there really are.
    offsets, tiles = problem.extras.offsets, problem.most_tiles(*config.grid(problem))
    groups, stride = (offsets.shape[0], offsets.strides[0]) if offsets else (None, None)
    steps = config.steps(problem)
    return Walk(tiles, config.splits, steps, problem.k, problem.ragged, groups, stride)


def slots(problem: Problem) -> int:
    """Room for every group, and for one more that has the rows after the last."""
    return triton.next_power_of_2(problem.batch + 1) if problem.ragged == "m" else 0


@triton.jit
def _order(index: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tuple:
    """Tiles run down a band of rows before moving right.

    Those in flight then cover a squarish patch, which shares its panels of A and B in L2.
    """
    top = index // (BAND * columns) * BAND
    height = tl.minimum(rows - top, BAND)
    offset = index - top * columns
    return top + offset % height, offset // height


@triton.jit
def locate(index: tl.tensor, view: View, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tuple:
    """The matrix of the batch, first row and first column of a tile."""
    rows, columns = tl.cdiv(view.shape[-2], BLOCK_M), tl.cdiv(view.shape[-1], BLOCK_N)
    row, column = _order(index % (rows * columns), rows, columns)
    return index // (rows * columns), row * BLOCK_M, column * BLOCK_N


@triton.jit
def _group_end(offsets: tl.tensor, walk: Walk, group: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Between 0 and `size`, whatever the offsets hold."""
    listed = (group >= 0) & (group < walk.groups)
    end = tl.load(offsets + group.to(tl.int64) * walk.offsets_stride, listed, 0)
    return tl.where(group < walk.groups, tl.minimum(tl.maximum(end, 0), size), size).to(tl.int32)


@triton.jit
def _larger(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.maximum(x, y)


@triton.jit
def count(
    offsets: tl.tensor, walk: Walk, out: View, BLOCK: tl.constexpr, SLOTS: tl.constexpr
) -> tl.tuple:
    """The number of tiles, and for groups of rows the row and the tile at which each ends."""
    tiles, ends, totals = walk.tiles, 0, 0
    if walk.ragged == "m":
        # With a running maximum, groups cannot overlap even if the offsets decrease.
        group = tl.arange(0, SLOTS)
        starts = tl.associative_scan(
            _group_end(offsets, walk, group - 1, out.shape[-2]), 0, _larger
        )
        ends = tl.maximum(starts, _group_end(offsets, walk, group, out.shape[-2]))
        totals = tl.cumsum(tl.cdiv(ends - starts, BLOCK[0]) * tl.cdiv(out.shape[-1], BLOCK[1]))
        tiles = tl.max(totals)
    return tiles, (ends, totals)


@triton.jit
def place(
    index: tl.tensor,
    offsets: tl.tensor,
    groups: tl.tuple,
    walk: Walk,
    out: View,
    BLOCK: tl.constexpr,
) -> Tile:
    """`groups` comes from `count`. BLOCK is a tile's rows, columns and step along K."""
    ends, totals = groups
    steps, end = walk.steps, 0
    if walk.ragged == "m":
        done = totals <= index
        source, first = tl.sum(done.to(tl.int32)), tl.max(tl.where(done, totals, 0))
        start, end = tl.max(tl.where(done, ends, 0)), tl.min(tl.where(done, out.shape[-2], ends))
        rows, columns = tl.cdiv(end - start, BLOCK[0]), tl.cdiv(out.shape[-1], BLOCK[1])
        row, column = _order(index - first, rows, columns)
        matrix, row, column = source, start + row * BLOCK[0], column * BLOCK[1]
        # The rows after the last group read past the end of K, and so come out as zeros.
        k = tl.where(source < walk.groups, 0, steps * BLOCK[2])
    else:
        matrix, row, column = locate(index, out, BLOCK[0], BLOCK[1])
        source, k = matrix // walk.splits, matrix % walk.splits * steps * BLOCK[2]
        if walk.ragged == "k":
            k = _group_end(offsets, walk, matrix - 1, walk.depth)
            end = _group_end(offsets, walk, matrix, walk.depth)
            steps = tl.maximum(tl.cdiv(end - k, BLOCK[2]), 1)
    return Tile(matrix, source, row, column, k, steps, end)
