"""int4 and int8.

No conversion instruction is needed. From 128 up, bf16 counts in ones, as fp16 does from 1024. So a
code that is set into the low bits of that number makes the number plus the code.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritongemm.kernels.device import codes
from tritongemm.weights.format import Rounded, WeightFormat, in_steps, largest, rounded_up

BFLOAT16_128, FLOAT16_1024 = tl.constexpr(0x4300_4300), tl.constexpr(0x6400_6400)  # In both halves.


@triton.jit
def _counted(pairs: tl.tensor, MASK: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Return the masked bits of each code, plus the number from which DTYPE counts in ones."""
    START: tl.constexpr = BFLOAT16_128 if tl.bfloat16 == DTYPE else FLOAT16_1024
    return codes.as_floats(codes.masked_into(pairs, MASK, START), DTYPE)


@triton.jit
def _decode_int4(tile: codes.Codes, format: codes.Format) -> tl.tensor:
    scale, zero = codes.scale_and_zero(tile.scales, format)
    values = _counted(tile.pairs, 0x000F_000F, format.dtype)
    zero += 128 if tl.bfloat16 == format.dtype else 1024
    return codes.scaled(values - zero, scale, format.dtype)


@triton.jit
def _decode_int8(tile: codes.Codes, format: codes.Format) -> tl.tensor:
    """Decode in two parts, since bf16 has room for only seven bits.

    The eighth bit is worth -128. Counted alone it adds 128, so that part is subtracted.
    """
    scale, zero = codes.scale_and_zero(tile.scales, format)
    low = _counted(tile.pairs, 0x007F_007F, format.dtype)
    sign = _counted(tile.pairs, 0x0080_0080, format.dtype)
    return codes.scaled(low - sign - zero, scale, format.dtype)


def _round_int4(groups: Tensor, dtype: torch.dtype) -> Rounded:
    """Round to sixteen levels from a group's least value to its greatest, one of which is 0."""
    low = groups.amin(-1, keepdim=True).clamp(max=0)
    high = groups.amax(-1, keepdim=True).clamp(min=0)
    scales = rounded_up((high - low) / 15, dtype)
    zeros = in_steps(-low, scales).round()
    levels = (in_steps(groups, scales).round() + zeros).clamp(0, 15)
    return Rounded(levels.to(torch.uint8), scales, zeros.to(torch.int16))


def _round_int8(groups: Tensor, dtype: torch.dtype) -> Rounded:
    scales = rounded_up(largest(groups) / 127, dtype)
    return Rounded(in_steps(groups, scales).round().to(torch.int8).view(torch.uint8), scales)


INT4 = WeightFormat(
    "int4",
    tuple(range(16)),
    _round_int4,
    _decode_int4,
    instructions=3.75,
    group_size=128,
    has_zeros=True,
)
INT8 = WeightFormat(
    "int8",
    (*range(128), *range(-128, 0)),
    _round_int8,
    _decode_int8,
    instructions=5.5,
    group_size=None,
    has_zeros=True,
)
