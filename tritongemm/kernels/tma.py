"""Tiles that move through the tensor memory accelerator, which fills in zeros past the edges."""

import triton
import triton.language as tl

from tritongemm.compat.compiler import Tiling
from tritongemm.kernels.arithmetic import INTERPRETING, round_to_tf32
from tritongemm.problem import Operand

MAX_RAGGED = tl.constexpr(2**30)


def tiling(
    operand: Operand, rows: int, columns: int, *, ragged: bool = False, tf32: bool = False
) -> Tiling:
    """A column-major operand is described as its transpose; the MMA reads either.

    With `ragged`, each load or store says where the outer dimension ends. TMA checks only fixed
    sizes, so the matrix gets MAX_RAGGED rows, and two more dimensions slide it until its last row
    is the group's: one steps to `end`, and one steps back MAX_RAGGED rows, modulo 2⁶⁴.
    """
    if operand.column_major:
        return tiling(operand.transposed(), columns, rows, ragged=ragged, tf32=tf32)
    (batch, height, width), (batch_stride, stride, _) = operand.shape, operand.strides
    if ragged:
        shape = MAX_RAGGED.value + 1, MAX_RAGGED.value + 1, MAX_RAGGED.value, width
        return Tiling(shape, (2**34 - stride, stride, stride, 1), (1, 1, rows, columns), tf32)
    if batch_stride == 0:  # TMA cannot broadcast, so `load` stays on matrix 0.
        batch, batch_stride = 1, stride
    return Tiling((batch, height, width), (batch_stride, stride, 1), (1, rows, columns), tf32)


@triton.jit
def _coordinates(
    desc: tl.tensor_descriptor, matrix: tl.tensor, row: tl.tensor, column: tl.tensor, end: tl.tensor
) -> tl.tuple:
    if len(desc.block_shape) == 4:
        rows = tl.full((), MAX_RAGGED, tl.int32)
        return rows, end, rows - end + row, column
    else:
        return tl.minimum(matrix, desc.shape[0] - desc.block_shape[0]), row, column


@triton.jit
def load(
    desc: tl.tensor_descriptor,
    matrix: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    COLUMN_MAJOR: tl.constexpr = False,
    end: tl.tensor = 0,
) -> tl.tensor:
    if COLUMN_MAJOR:
        values = load(desc, matrix, column, row, False, end).T
    else:
        values = desc.load(_coordinates(desc, matrix, row, column, end))
        if INTERPRETING and values.dtype == tl.float32:  # As `Tiling.tf32` does on a GPU.
            values = round_to_tf32(values)
        values = values.reshape(values.numel // values.shape[-1], values.shape[-1])
    return values


@triton.jit
def store(
    desc: tl.tensor_descriptor,
    matrix: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    end: tl.tensor,
    values: tl.tensor,
    COLUMN_MAJOR: tl.constexpr,
) -> None:
    if COLUMN_MAJOR:
        store(desc, matrix, column, row, end, values.T, False)
    else:
        desc.store(_coordinates(desc, matrix, row, column, end), values.reshape(desc.block_shape))
