"""A tile in global memory, for any strides: open, load, advance, store.

It is a block pointer where Triton has them (up to 3.8), and masked pointers after that. Either
way offsets are 64-bit, and what lies outside the view reads as zero and is never written.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tritongemm.compat import compiler
from tritongemm.spec.layout import COLUMNS, Layout
from tritongemm.spec.program import Integer, Pointer
from tritongemm.spec.sizes import VECTOR_BYTES

BLOCK_POINTERS = tl.constexpr(compiler.HAS_BLOCK_POINTERS)


class View(NamedTuple):
    """A layout, as a kernel receives it."""

    base: Any
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]


def pointer(layout: Layout) -> Pointer:
    return Pointer(layout.address, layout.dtype, layout.aligned)


def view(layout: Layout, *, is_output: bool = False) -> View:
    """Return a layout as a kernel's argument.

    The compiler is told only what wide loads need, so that other sizes share its binary.
    """
    vector = VECTOR_BYTES // layout.dtype.itemsize

    def in_vectors(count: int) -> Integer:
        return Integer(count, multiple_of=vector if layout.aligned and count % vector == 0 else 1)

    batch = [1 if size == 1 else Integer(size) for size in layout.shape[:-2]]
    batch_strides = [in_vectors(stride) if stride else 0 for stride in layout.strides[:-2]]
    sizes, strides = [], []
    for dim in -2, -1:
        is_contiguous = layout.strides[dim] == 1
        # An irregular output has a mask for each element, unless rows are known to share theirs.
        is_told = is_contiguous or (is_output and not layout.regular)
        sizes.append(in_vectors(layout.shape[dim]) if is_told else Integer(layout.shape[dim]))
        strides.append(1 if is_contiguous else in_vectors(layout.strides[dim]))
    return View(pointer(layout), (*batch, *sizes), (*batch_strides, *strides))


def row_index(index: Layout | None) -> View | None:
    """Return an operand's row index as a view of one column, or None if it has no index."""
    return view(index.unsqueezed(COLUMNS)) if index else None


class Broadcast(NamedTuple):
    """A view that may be broadcast along its rows, its columns or both."""

    view: View
    by_row: bool
    by_column: bool
    is_full: bool  # It varies along both axes.


def broadcast(layout: Layout) -> Broadcast:
    return Broadcast(view(layout), layout.strides[-2] != 0, layout.strides[-1] != 0, layout.is_full)


@triton.jit
def batch_offset(view: View, matrix: tl.tensor) -> tl.tensor:
    """Return the offset, in elements, from the start of an operand to one matrix of its batch."""
    offset = tl.zeros((), tl.int64)
    for dim in tl.static_range(len(view.shape) - 3, -1, -1):
        offset += tl.cast(matrix % view.shape[dim], tl.int64) * view.strides[dim]
        matrix //= view.shape[dim]
    return offset


@triton.jit
def rows_from(row: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """Return a tile's row numbers as a column. `row` is the first, or already that column."""
    if len(row.shape) == 0:
        row += tl.arange(0, ROWS)[:, None]
    return row


@triton.jit
def _masked_tile(
    view: View, matrix: tl.tensor, rows: tl.tensor, column: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tuple:
    columns = column + tl.arange(0, COLUMNS)[None, :]
    offsets = rows.to(tl.int64) * view.strides[-2] + columns.to(tl.int64) * view.strides[-1]
    return view.base + batch_offset(view, matrix) + offsets, rows, columns


@triton.jit
def open_tile(
    view: View,
    matrix: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    if BLOCK_POINTERS:
        base = view.base + batch_offset(view, matrix)
        shape, strides = (view.shape[-2], view.shape[-1]), (view.strides[-2], view.strides[-1])
        tile = tl.make_block_ptr(base, shape, strides, (row, column), (ROWS, COLUMNS), (1, 0))
    else:
        tile = _masked_tile(view, matrix, row + tl.arange(0, ROWS)[:, None], column, COLUMNS)
    return tile


@triton.jit
def _inside(tile: tl.tuple, view: View) -> tl.tensor:
    return (tile[1] < view.shape[-2]) & (tile[2] < view.shape[-1])


@triton.jit
def load(tile: tl.tensor, view: View) -> tl.tensor:
    if BLOCK_POINTERS:
        values = tl.load(tile, boundary_check=(0, 1), padding_option="zero")
    else:
        values = tl.load(tile[0], _inside(tile, view), 0.0)
    return values


@triton.jit
def advance(tile: tl.tensor, view: View, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    if BLOCK_POINTERS:
        tile = tl.advance(tile, (ROWS, COLUMNS))
    else:
        down, right = tl.cast(ROWS, tl.int64), tl.cast(COLUMNS, tl.int64)
        step = down * view.strides[-2] + right * view.strides[-1]
        tile = tile[0] + step, tile[1] + ROWS, tile[2] + COLUMNS
    return tile


@triton.jit
def open_gathered(
    view: View, index: View, row: tl.tensor, end: tl.tensor, ROWS: tl.constexpr
) -> tl.tuple:
    """Return where the rows that `index` names for a tile start, and which of them exist.

    The tile's rows from `end` on read as zeros, and so do those whose index is out of range.
    """
    rows = row + tl.arange(0, ROWS)
    sources = tl.load(index.base + rows.to(tl.int64) * index.strides[-2], rows < end, -1)[:, None]
    exists = (sources >= 0) & (sources < view.shape[-2])
    return view.base + sources.to(tl.int64) * view.strides[-2], exists


@triton.jit
def load_gathered(
    opened: tl.tuple, view: View, column: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tensor:
    """Load some columns of the rows from `open_gathered`. `column` is a multiple of COLUMNS."""
    columns = column + tl.arange(0, COLUMNS)[None, :]
    addresses = opened[0] + columns.to(tl.int64) * view.strides[-1]
    return tl.load(addresses, opened[1] & (columns < view.shape[-1]), 0.0)


@triton.jit
def store(
    view: View,
    matrix: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    values: tl.tensor,
    wanted: tl.tensor = None,
) -> None:
    """Store a tile. With `wanted`, only the elements where that mask is true are written."""
    if BLOCK_POINTERS and wanted is None and len(row.shape) == 0:
        tile = open_tile(view, matrix, row, column, values.shape[0], values.shape[1])
        tl.store(tile, values, boundary_check=(0, 1))
    else:
        tile = _masked_tile(view, matrix, rows_from(row, values.shape[0]), column, values.shape[1])
        inside = _inside(tile, view)
        tl.store(tile[0], values, inside if wanted is None else inside & wanted)


@triton.jit
def load_broadcast(
    source: Broadcast,
    matrix: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Load a tile of a broadcast view. A row vector stays one row, and a column one column."""
    base = source.view.base + batch_offset(source.view, matrix) + tl.zeros((1, 1), tl.int64)
    inside = tl.full((1, 1), True, tl.int1)
    if source.by_row:
        rows = rows_from(row, ROWS)
        base = base + rows.to(tl.int64) * source.view.strides[-2]
        inside = inside & (rows < source.view.shape[-2])
    if source.by_column:
        columns = column + tl.arange(0, COLUMNS)[None, :]
        base = base + columns.to(tl.int64) * source.view.strides[-1]
        inside = inside & (columns < source.view.shape[-1])
    return tl.load(base, inside)
