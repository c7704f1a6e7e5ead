"""fp8, as e4m3. It is decoded with shifts, since GPUs before sm_89 have no instruction for it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritongemm.kernels.device import codes
from tritongemm.weights.format import Rounded, WeightFormat, in_steps, largest, rounded_up

E4M3 = torch.float8_e4m3fn
LARGEST = torch.finfo(E4M3).max


@triton.jit
def _decode(tile: codes.Codes, format: codes.Format) -> tl.tensor:
    """Shift e4m3's fields to where the wider type has them, and mend the bias by a power of two."""
    MANTISSA: tl.constexpr = format.dtype.fp_mantissa_width
    signs = (tile.pairs & 0x0080_0080) << 8
    magnitudes = (tile.pairs & 0x007F_007F) << (MANTISSA - 3)
    values = codes.as_floats(signs | magnitudes, format.dtype)
    values *= 2.0 ** (format.dtype.exponent_bias - 7)
    return codes.scaled(values, codes.scale_and_zero(tile.scales, format)[0], format.dtype)


def _round(groups: Tensor, dtype: torch.dtype) -> Rounded:
    scales = rounded_up(largest(groups) / LARGEST, dtype)
    return Rounded(in_steps(groups, scales).to(E4M3).view(torch.uint8), scales)


_VALUES = torch.arange(256, dtype=torch.uint8, device="cpu").view(E4M3).float().tolist()
# Its zero points are all 0, and only fill the rest of a 16-bit scale's word.
FP8 = WeightFormat(
    "fp8", tuple(_VALUES), _round, _decode, instructions=5.5, group_size=None, has_zeros=True
)
