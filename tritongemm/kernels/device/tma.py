"""Tiles that move through the tensor memory accelerator, which fills in zeros past the edges."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tritongemm.kernels.device.arithmetic import INTERPRETING, round_to_tf32
from tritongemm.spec.layout import Layout
from tritongemm.spec.program import Descriptor

MAX_GROUPED = tl.constexpr(2**30)  # Twice as many rows would overflow a 32-bit coordinate.


class Tiles(NamedTuple):
    """A TMA descriptor. A column-major matrix is described as its transpose: MMAs read either."""

    base: Any
    column_major: bool


def tiles(
    layout: Layout, rows: int, columns: int, *, grouped: bool = False, tf32: bool = False
) -> Tiles:
    """Describe a tensor for TMA. With `grouped`, each access says where the outer dimension ends.

    TMA checks only fixed sizes, so the matrix then gets MAX_GROUPED rows, and two more dimensions
    slide it until its last row is the group's: one steps to `end`, and one steps back MAX_GROUPED
    rows, modulo 2⁶⁴.
    """
    column_major = layout.column_major
    if column_major:
        layout, rows, columns = layout.transposed(), columns, rows
    (batch, height, width), (batch_stride, stride, _) = layout.shape, layout.strides
    shape: tuple[int, ...] = batch, height, width
    strides: tuple[int, ...] = batch_stride, stride, 1
    if grouped:
        shape = MAX_GROUPED.value + 1, MAX_GROUPED.value + 1, MAX_GROUPED.value, width
        strides = 2**64 // MAX_GROUPED.value - stride, stride, stride, 1
    elif batch_stride == 0:  # TMA cannot broadcast, so `load` stays on matrix 0.
        shape, strides = (1, height, width), (stride, stride, 1)
    block = *[1] * (len(shape) - 2), rows, columns
    nbytes = layout.span * layout.dtype.itemsize
    descriptor = Descriptor(layout.address, layout.dtype, shape, strides, block, nbytes, tf32)
    return Tiles(descriptor, column_major)


@triton.jit
def coordinates(
    x: Tiles, matrix: tl.tensor, row: tl.tensor, column: tl.tensor, end: tl.tensor = 0
) -> tl.tuple:
    """Return where the descriptor has the block that starts at this row and column."""
    if x.column_major:
        row, column = column, row
    if len(x.base.block_shape) == 4 and x.base.block_shape[0] == 2:  # See `paired.join`.
        return 0, tl.minimum(matrix, x.base.shape[1] - 1), row, column
    elif len(x.base.block_shape) == 4:
        rows = tl.full((), MAX_GROUPED, tl.int32)
        return rows, end, rows - end + row, column
    else:
        return tl.minimum(matrix, x.base.shape[0] - x.base.block_shape[0]), row, column


@triton.jit
def load(
    source: Tiles, matrix: tl.tensor, row: tl.tensor, column: tl.tensor, end: tl.tensor = 0
) -> tl.tensor:
    values = source.base.load(coordinates(source, matrix, row, column, end))
    if INTERPRETING and values.dtype == tl.float32:  # As `Descriptor.tf32` does on a GPU.
        values = round_to_tf32(values)
    values = values.reshape(values.numel // values.shape[-1], values.shape[-1])
    return values.T if source.column_major else values


@triton.jit
def store(
    target: Tiles,
    matrix: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    end: tl.tensor,
    values: tl.tensor,
) -> None:
    if target.column_major:
        values = values.T
    place = coordinates(target, matrix, row, column, end)
    target.base.store(place, values.reshape(target.base.block_shape))
