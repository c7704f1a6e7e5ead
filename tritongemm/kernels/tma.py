"""Tiles that move through the tensor memory accelerator, which fills in zeros past the edges."""

from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor

from tritongemm.compat.compiler import Descriptor
from tritongemm.problem import Operand


def describe(operand: Operand, rows: int, columns: int) -> Callable[[Tensor], Descriptor | None]:
    """A function from the operand's tensor to a descriptor for tiles of this size, if any."""
    if operand.column_major:
        return describe(operand.transposed(), columns, rows)
    if rows * columns == 0:
        return lambda _: None
    shape, strides, block = list(operand.shape), list(operand.strides), [1, rows, columns]
    if strides[0] == 0:  # TMA cannot broadcast, so the kernel must stay on matrix 0.
        shape[0], strides[0] = 1, strides[1]
    return lambda tensor: Descriptor(tensor, shape, strides, block)


@triton.jit
def load(
    desc: tl.tensor_descriptor,
    matrix: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    COLUMN_MAJOR: tl.constexpr,
) -> tl.tensor:
    """A column-major operand is described as its transpose; the MMA reads either."""
    if COLUMN_MAJOR:
        tile = desc.load([matrix, column, row])
        tile = tile.reshape(tile.shape[1], tile.shape[2]).T
    else:
        tile = desc.load([matrix, row, column])
        tile = tile.reshape(tile.shape[1], tile.shape[2])
    return tile
