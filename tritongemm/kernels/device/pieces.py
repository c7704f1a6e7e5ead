"""A float32 as 16-bit pieces that add up to it, and IEEE arithmetic for what they cannot hold.

- "bf16x6": three bf16 pieces, which are exact. Of their nine products, the three smallest are
  below float32's rounding, which leaves six.
- "fp16x3": two fp16 pieces, which hold 22 bits, and three products.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritongemm.kernels.device import pointers
from tritongemm.kernels.device.arithmetic import multiply, narrow
from tritongemm.kernels.device.pointers import View
from tritongemm.kernels.device.tiles import Tile

BITS_BELOW_BF16 = tl.constexpr(16)  # Scaled by 2 to this power, even a subnormal is cut exactly.
SMALLEST_IN_THREE = tl.constexpr(2.0**-110)  # Its last bit is bf16's smallest value.
LARGEST_IN_THREE = tl.constexpr(2.0**111)  # The split multiplies it by 2¹⁶.
LIFT = tl.constexpr(2.0**11)  # The second fp16 piece is stored times this, clear of underflow.
IEEE_STEP = tl.constexpr(16)  # The least that `tl.dot` takes, and so the fewest registers.


class Cut(NamedTuple):
    dtype: torch.dtype
    pieces: int
    products: int


CUTS = {
    "bf16x6": Cut(torch.bfloat16, pieces=3, products=6),
    "fp16x3": Cut(torch.float16, pieces=2, products=3),
}


@triton.jit
def power_of_2(exponent: tl.tensor) -> tl.tensor:
    return (127 + exponent << 23).to(tl.float32, bitcast=True)


@triton.jit
def _largest(x: tl.tensor) -> tl.tensor:
    """Return the bits of the largest magnitude. Compared as integers, a NaN is the largest."""
    return tl.max(tl.abs(x).to(tl.int32, bitcast=True))


@triton.jit
def _leading_bits(x: tl.tensor) -> tl.tensor:
    """Round x to bf16's eight bits by Veltkamp's split. A cast there and back is far slower."""
    return tl.fma(x, -(2.0**16), x * (2.0**16 + 1))


@triton.jit
def cut_in_three(x: tl.tensor) -> tl.tuple:
    """Cut x into three bf16 pieces. Beyond LARGEST_IN_THREE, they are not finite."""
    high = _leading_bits(x)
    middle = _leading_bits(x - high)
    low = x - high - middle
    return narrow(high, tl.bfloat16), narrow(middle, tl.bfloat16), narrow(low, tl.bfloat16)


@triton.jit
def fit_in_three(x: tl.tensor) -> tl.tuple:
    """Return the exponent of a tile's scale, and whether bf16 pieces hold the scaled tile."""
    is_tiny = (x != 0) & (tl.abs(x) < SMALLEST_IN_THREE)
    exponent = tl.min(tl.where(is_tiny, -BITS_BELOW_BF16, 0))
    largest = _largest(x).to(tl.float32, bitcast=True)
    return exponent, largest * power_of_2(-exponent) <= LARGEST_IN_THREE


@triton.jit
def cut_in_two(x: tl.tensor) -> tl.tuple:
    high = x.to(tl.float16)
    return high, ((x - high.to(tl.float32)) * LIFT).to(tl.float16)


@triton.jit
def fit_in_two(x: tl.tensor) -> tl.tuple:
    """Return the exponent of a tile's scale, and whether fp16 pieces hold the scaled tile."""
    # The largest value goes just below 2¹⁵. The limits keep a product of two scales normal.
    exponent = tl.minimum(tl.maximum((_largest(x) >> 23) - 127 - 14, -57), 57)
    lifted = x * power_of_2(-exponent)
    high, low = cut_in_two(lifted)
    # Some 2³¹ times below the largest value, the first piece underflows. Two things are dropped,
    # and must stay under 2⁻¹⁸ of the value: what the second piece cannot hold, and the product of
    # two second pieces.
    size, rest = tl.abs(lifted) * LIFT, (lifted - high.to(tl.float32)) * LIFT
    is_held = (tl.abs(rest - low.to(tl.float32)) <= size * 2.0**-18) & (tl.abs(rest) <= size / 512)
    return exponent, tl.min((is_held & ((lifted != 0) | (x == 0))).to(tl.int32)) > 0


@triton.jit
def product(a: tl.tuple, b: tl.tuple) -> tl.tensor:
    """Multiply one step's pieces, smallest first, since the tensor cores truncate as they add."""
    part = tl.zeros((a[0].shape[0], b[0].shape[1]), tl.float32)
    if len(a) == 3:
        part = multiply(a[1], b[1], multiply(a[0], b[2], multiply(a[2], b[0], part)))
    part = multiply(a[0], b[1], multiply(a[1], b[0], part))
    if len(a) == 2:
        part *= 1 / LIFT
    return multiply(a[0], b[0], part)


@triton.jit
def is_finite(acc: tl.tensor) -> tl.tensor:
    return tl.sum(acc * 0) == 0


@triton.jit
def add_in_ieee(
    acc: tl.tensor, a: View, b: View, tile: Tile, k: tl.tensor, DEPTH: tl.constexpr
) -> tl.tensor:
    """Add the product of the step at `k` to `acc`, in IEEE arithmetic."""
    if tl.max((acc == acc).to(tl.int32)) > 0:  # Nothing would change a tile of NaNs.
        for start in tl.range(k, k + DEPTH, IEEE_STEP, num_stages=1):
            x = pointers.open_tile(a, tile.source, tile.row, start, acc.shape[0], IEEE_STEP)
            y = pointers.open_tile(b, tile.source, start, tile.column, IEEE_STEP, acc.shape[1])
            acc = multiply(pointers.load(x, a), pointers.load(y, b), acc, "stepwise")
    return acc
