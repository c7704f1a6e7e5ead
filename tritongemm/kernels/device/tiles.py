"""Which part of the work a tile is: its place in the result, and its range of K."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tritongemm.kernels.device import pointers
from tritongemm.spec.config import Config
from tritongemm.spec.problem import Problem
from tritongemm.spec.program import Integer
from tritongemm.spec.sizes import next_power_of_2

# A band's height, in tiles. With 132 SMs a wave is then 8 × 16 tiles, or 16 × 8 of the wide ones.
BAND, BAND_OF_WIDE_TILES = tl.constexpr(8), tl.constexpr(16)
LARGE_SIDE = tl.constexpr(128)  # Smaller tiles are for a few rows, or for operands that fit in L2.


class Ends(NamedTuple):
    """Where each group ends."""

    base: Any
    groups: Any
    stride: Any
    skips_rest: bool


class Schedule(NamedTuple):
    """How a launch divides its problem."""

    m: Any
    n: Any
    k: Any
    tiles: Any  # With groups of rows this is a bound, and `count` finds the real number.
    splits: Any
    steps: Any
    triangular: bool
    grouped: str | None
    ends: Any  # Ends, or None.


class Tile(NamedTuple):
    """One tile's place and its range of K.

    Where matrices are stacked, `matrix`, `source`, `row` and `k` have a value for each row.
    """

    matrix: tl.tensor  # Its matrix in the result's batch. Under split-K, each slice has its own.
    source: tl.tensor  # Its matrix in the operands' batch.
    row: tl.tensor
    column: tl.tensor
    k: tl.tensor
    steps: tl.tensor
    end: tl.tensor  # Where its group ends, along the dimension that the groups divide.


def schedule(problem: Problem, config: Config) -> Schedule:
    ends, steps = None, config.steps(problem)
    if problem.groups:
        _, listed, skips_rest = problem.groups
        (count,), (stride,) = listed.shape, listed.strides
        ends = Ends(pointers.pointer(listed), Integer(count), Integer(stride), skips_rest)
    return Schedule(
        m=Integer(problem.m),
        n=Integer(problem.n),
        k=Integer(problem.k),
        tiles=Integer(config.most_tiles(problem)),
        # A constant 1 lets the compiler drop a division, or a loop.
        splits=1 if config.splits == 1 else Integer(config.splits),
        steps=1 if steps == 1 else Integer(steps),
        triangular=problem.triangular,
        grouped=problem.grouped,
        ends=ends,
    )


def arguments(problem: Problem, config: Config) -> dict[str, Any]:
    """Return a kernel's `schedule` and SLOTS.

    SLOTS is room for every group of rows, and for one more if the kernel zeroes the rows after
    them.
    """
    slots = 0
    if problem.groups and problem.grouped == "m":
        slots = next_power_of_2(max(problem.batch + (not problem.groups.skips_rest), 2))
    return {"schedule": schedule(problem, config), "SLOTS": slots}


@triton.jit
def _order(index: tl.tensor, rows: tl.tensor, columns: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """Return a tile's row and column in the grid. Tiles run down a band before moving right.

    Those in flight then cover a squarish patch, which shares its panels of A and B in L2. Each
    band reads all of B, so a few rows that are left over join the last band.
    """
    IS_WIDE: tl.constexpr = BLOCK[0] >= LARGE_SIDE and BLOCK[1] > BLOCK[0]
    ROWS: tl.constexpr = BAND_OF_WIDE_TILES if IS_WIDE else BAND
    last_top = tl.maximum(rows - ROWS // 2 - 1, 0) // ROWS * ROWS
    top = tl.minimum(index // (ROWS * columns) * ROWS, last_top)
    height = tl.where(top == last_top, rows - top, ROWS)
    offset = index - top * columns
    return top + offset % height, offset // height


@triton.jit
def locate(
    index: tl.tensor, m: tl.tensor, n: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tuple:
    """Return a tile's matrix in the batch, its first row and its first column."""
    rows, columns = tl.cdiv(m, BLOCK_M), tl.cdiv(n, BLOCK_N)
    row, column = _order(index % (rows * columns), rows, columns, (BLOCK_M, BLOCK_N))
    return index // (rows * columns), row * BLOCK_M, column * BLOCK_N


@triton.jit
def _locate_in_triangle(
    index: tl.tensor, m: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tuple:
    """Locate a tile of a symmetric result, of which only one of each pair of squares is computed.

    Each row of squares takes the half that starts at the diagonal, and wraps round the edge. That
    has one of each pair, as a triangle does, but can be walked in bands as a rectangle is. If the
    number of squares across is even, only the upper rows take the last square of their half.
    """
    SIDE: tl.constexpr = BLOCK_M if BLOCK_M > BLOCK_N else BLOCK_N
    TILES: tl.constexpr = SIDE * SIDE // (BLOCK_M * BLOCK_N)
    across = tl.cdiv(m, SIDE)
    squares, half = across * (across + 1) // 2, (across + 1) // 2
    square, part = index // TILES % squares, index % TILES
    is_last = square >= across * half
    row, distance = _order(tl.where(is_last, 0, square), across, half, (SIDE, SIDE))
    row = tl.where(is_last, square - across * half, row)
    distance = tl.where(is_last, half, distance)
    row, column = row * SIDE, (row + distance) % across * SIDE
    if BLOCK_M < SIDE:
        row += part * BLOCK_M
    else:
        column += part * BLOCK_N
    return index // (TILES * squares), row, column


@triton.jit
def _group_end(ends: Ends, group: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Return where a group ends, clamped between 0 and `size` whatever the list holds."""
    listed = (group >= 0) & (group < ends.groups)
    end = tl.load(ends.base + group.to(tl.int64) * ends.stride, listed, 0)
    end = tl.minimum(tl.maximum(end, 0), size)
    if not ends.skips_rest:
        end = tl.where(group < ends.groups, end, size)
    return end.to(tl.int32)


@triton.jit
def _larger(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.maximum(x, y)


@triton.jit
def _maxima(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tl.tuple:
    """Return the largest element of each vector. One reduction takes fewer barriers than four."""
    left, right = tl.max(tl.join(tl.join(a, b), tl.join(c, d)), 0).split()
    a, b = left.split()
    c, d = right.split()
    return a, b, c, d


@triton.jit
def count(schedule: Schedule, BLOCK: tl.constexpr, SLOTS: tl.constexpr) -> tl.tuple:
    """Return the number of tiles, and for groups of rows the row and tile at which each ends."""
    tiles, ends, totals = schedule.tiles, 0, 0
    if schedule.grouped == "m":
        # With a running maximum, groups cannot overlap even if their ends decrease.
        group = tl.arange(0, SLOTS)
        starts = tl.associative_scan(_group_end(schedule.ends, group - 1, schedule.m), 0, _larger)
        ends = tl.maximum(starts, _group_end(schedule.ends, group, schedule.m))
        totals = tl.cumsum(tl.cdiv(ends - starts, BLOCK[0]) * tl.cdiv(schedule.n, BLOCK[1]))
        tiles = tl.max(totals)
    return tiles, (ends, totals)


@triton.jit
def place(index: tl.tensor, groups: tl.tuple, schedule: Schedule, BLOCK: tl.constexpr) -> Tile:
    """Return the tile of this index.

    `groups` comes from `count`, and BLOCK is a tile's rows, columns and step along K.
    """
    ends, totals = groups
    steps, end = schedule.steps, 0
    if schedule.grouped == "m":
        done = totals <= index
        source, first, start, rows_after = _maxima(
            tl.where(done, tl.arange(0, ends.shape[0]) + 1, 0),
            tl.where(done, totals, 0),
            tl.where(done, ends, 0),
            tl.where(done, 0, schedule.m - ends),
        )
        end = schedule.m - rows_after
        rows, columns = tl.cdiv(end - start, BLOCK[0]), tl.cdiv(schedule.n, BLOCK[1])
        row, column = _order(index - first, rows, columns, BLOCK)
        matrix, row, column = source, start + row * BLOCK[0], column * BLOCK[1]
        # The rows after the last group read past the end of K, and so come out as zeros.
        k = tl.where(source < schedule.ends.groups, 0, steps * BLOCK[2])
    else:
        if schedule.triangular:
            matrix, row, column = _locate_in_triangle(index, schedule.m, BLOCK[0], BLOCK[1])
        else:
            matrix, row, column = locate(index, schedule.m, schedule.n, BLOCK[0], BLOCK[1])
        source, k = matrix // schedule.splits, matrix % schedule.splits * steps * BLOCK[2]
        if schedule.grouped == "k":
            k = _group_end(schedule.ends, matrix - 1, schedule.k)
            end = _group_end(schedule.ends, matrix, schedule.k)
            steps = tl.maximum(tl.cdiv(end - k, BLOCK[2]), 1)
    return Tile(matrix, source, row, column, k, steps, end)


@triton.jit
def at_row(tile: Tile, row: tl.tensor) -> Tile:
    return Tile(tile.matrix, tile.source, row, tile.column, tile.k, tile.steps, tile.end)


@triton.jit
def place_stacked(
    index: tl.tensor, matrices: tl.tensor, schedule: Schedule, BLOCK: tl.constexpr
) -> Tile:
    """Return a tile whose rows run on from one matrix into the next, so that it covers many."""
    columns = tl.cdiv(schedule.n, BLOCK[1])
    line = index // columns * BLOCK[0] + tl.arange(0, BLOCK[0])[:, None]
    matrix = tl.minimum(line // schedule.m, matrices - 1)
    row = line - matrix * schedule.m  # After the last matrix, this is past its edge.
    source, k = matrix // schedule.splits, matrix % schedule.splits * schedule.steps * BLOCK[2]
    return Tile(matrix, source, row, index % columns * BLOCK[1], k, schedule.steps, 0)
