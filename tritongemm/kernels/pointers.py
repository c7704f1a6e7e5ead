"""A tile in global memory, for any strides: open, load, advance, store.

It is a block pointer where Triton has them (up to 3.8), and masked pointers after that. Either
way offsets are 64-bit, and what lies outside the view reads as zero and is never written.
"""

import triton
import triton.language as tl

from tritongemm.compat import compiler
from tritongemm.kernels.launch import View
from tritongemm.kernels.tiles import batch_offset

BLOCK_POINTERS = tl.constexpr(compiler.HAS_BLOCK_POINTERS)


@triton.jit
def open_tile(
    base: tl.tensor,
    view: View,
    matrix: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    base += batch_offset(view, matrix)
    if BLOCK_POINTERS:
        shape, strides = (view.shape[-2], view.shape[-1]), (view.strides[-2], view.strides[-1])
        tile = tl.make_block_ptr(base, shape, strides, (row, column), (ROWS, COLUMNS), (1, 0))
    else:
        rows = row + tl.arange(0, ROWS)[:, None]
        columns = column + tl.arange(0, COLUMNS)[None, :]
        offsets = rows.to(tl.int64) * view.strides[-2] + columns.to(tl.int64) * view.strides[-1]
        tile = base + offsets, rows, columns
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
def store(
    base: tl.tensor,
    view: View,
    matrix: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    values: tl.tensor,
) -> None:
    tile = open_tile(base, view, matrix, row, column, values.shape[0], values.shape[1])
    if BLOCK_POINTERS:
        tl.store(tile, values, boundary_check=(0, 1))
    else:
        tl.store(tile[0], values, _inside(tile, view))
