"""The scales of 8-bit operands in blocks, which change at every step along K."""

import triton
import triton.language as tl

from tritongemm.kernels.epilogue import Form
from tritongemm.kernels.launch import View
from tritongemm.problem import SCALE_BLOCK, Config, Extras

BLOCK = tl.constexpr(SCALE_BLOCK)


def fit(config: Config) -> bool:
    """Whether each MMA meets one scale of the weights, and leaves registers for the scales."""
    width = config.block_m if config.swap else config.block_n
    halved = config.kernel == "persistent" and not config.swap  # It takes a wide tile in two MMAs.
    one_scale = SCALE_BLOCK % width == 0 or (halved and width == 2 * SCALE_BLOCK)
    return one_scale and config.block_m <= 16 * config.warps


@triton.jit
def load(
    extras: Extras, form: Form, row: tl.tensor, column: tl.tensor, k: tl.tensor, acc: tl.tensor
) -> tl.tensor:
    """What the step at `k` is multiplied by, in the tile `acc` at (row, column)."""
    scale = 1.0
    if form.in_blocks:
        rows = row + tl.arange(0, acc.shape[0])[:, None]
        columns = column + tl.arange(0, acc.shape[1])[None, :]
        scale = _load(extras.scale_a, form.extras.scale_a, k, rows, columns, 1)
        scale *= _load(extras.scale_b, form.extras.scale_b, k, row, column, BLOCK)
    return scale


@triton.jit
def _load(
    base: tl.tensor,
    view: View,
    k: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    GRAIN: tl.constexpr,
) -> tl.tensor:
    """Positions are clamped, not masked: past any edge the product is zero or is not stored."""
    if view.strides[1] is not None:
        base += (tl.minimum(row, view.shape[1] - 1) // GRAIN).to(tl.int64) * view.strides[1]
    if view.strides[2] is not None:
        base += (tl.minimum(column, view.shape[2] - 1) // GRAIN).to(tl.int64) * view.strides[2]
    return tl.load(base + tl.minimum(k // BLOCK, view.shape[0] - 1).to(tl.int64) * view.strides[0])
