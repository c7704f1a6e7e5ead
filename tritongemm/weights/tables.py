"""MXFP4, NVFP4 and NF4. A code is looked up in a table of sixteen, so only their scales differ."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritongemm.kernels.device import codes
from tritongemm.weights import fp8
from tritongemm.weights.format import Rounded, WeightFormat, in_steps, largest

_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E2M1 = (*_MAGNITUDES, *(-x for x in _MAGNITUDES))
E2M1_LARGEST_EXPONENT = 2
LARGEST_DIVISOR = 2.0**126  # Its reciprocal is the smallest normal float32.
# Quantiles of the normal distribution, as QLoRA defines them.
NORMAL_FLOATS = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)


@triton.jit
def _decode_mxfp4(tile: codes.Codes, format: codes.Format) -> tl.tensor:
    """Decode MXFP4, whose scale is a float32's or bf16's exponent.

    The smallest, 2⁻¹²⁷, is subnormal. bf16 needs no table. One multiplication copies a code to its
    sign and to the foot of its exponent, and a power of two then mends the bias.
    """
    exponent = tile.scales & 0xFF
    if tl.bfloat16 == format.dtype:
        fields = (tile.pairs & 0x000F_000F) * (1 << 12 | 1 << 6) & -0x7E3F_7E40  # 0x81C0_81C0
        values = codes.as_floats(fields, tl.bfloat16) * 2.0**126
        scale = codes.halves(tl.maximum(exponent << 7, 1 << 6), tl.bfloat16)[0]
    else:
        values = codes.look_up(tile, format)
        scale = tl.maximum(exponent << 23, 1 << 22).to(tl.float32, bitcast=True)
    return codes.scaled(values, scale, format.dtype)


@triton.jit
def _decode_nvfp4(tile: codes.Codes, format: codes.Format) -> tl.tensor:
    """Decode NVFP4, whose scale is an e4m3 with no sign, and is widened as in fp8.py."""
    scale = ((tile.scales & 0x7F) << 20).to(tl.float32, bitcast=True) * 2.0**120
    return codes.scaled(codes.look_up(tile, format), scale * tile.global_scale, format.dtype)


@triton.jit
def _decode_nf4(tile: codes.Codes, format: codes.Format) -> tl.tensor:
    scale = tile.scales.to(tl.float32, bitcast=True)
    return codes.scaled(codes.look_up(tile, format), scale, format.dtype)


def _nearest(x: Tensor, ascending: tuple[float, ...]) -> Tensor:
    """Return the index of the level nearest to each value. A tie goes to the even index."""
    levels = x.new_tensor(ascending)
    middles = (levels[1:] + levels[:-1]) / 2
    below, above = (torch.bucketize(x, middles, right=up, out_int32=True) for up in (False, True))
    return torch.where(below % 2 == 0, below, above).to(torch.uint8)


def _e2m1_codes(x: Tensor) -> Tensor:
    return _nearest(x.abs(), _MAGNITUDES) | (x < 0).to(torch.uint8) << 3


def _round_mxfp4(groups: Tensor, dtype: torch.dtype) -> Rounded:
    """Round as the OCP specifies: a group's largest value gets e2m1's largest exponent."""
    biased_exponents = largest(groups).view(torch.int32) >> 23
    scales = (biased_exponents - E2M1_LARGEST_EXPONENT).clamp(min=0).to(torch.uint8)
    return Rounded(_e2m1_codes(in_steps(groups, scales.view(torch.float8_e8m0fnu))), scales)


def _round_nvfp4(groups: Tensor, dtype: torch.dtype) -> Rounded:
    """Round with a global scale that takes the largest group's scale to e4m3's largest value."""
    wanted = largest(groups) / _MAGNITUDES[-1]
    # compressed-tensors stores the global scale's reciprocal, so pick one that it can hold.
    divisor = torch.where(wanted.max() == 0, 1, fp8.LARGEST / wanted.max())
    global_scale = 1 / divisor.clamp(max=LARGEST_DIVISOR)
    scales = in_steps(wanted, global_scale).clamp(max=fp8.LARGEST).to(fp8.E4M3)
    levels = _e2m1_codes(in_steps(groups, scales.float() * global_scale))
    return Rounded(levels, scales, global_scale=global_scale)


def _round_nf4(groups: Tensor, dtype: torch.dtype) -> Rounded:
    scales = largest(groups)
    return Rounded(_nearest(in_steps(groups, scales), NORMAL_FLOATS), scales)


MXFP4 = WeightFormat(
    "mxfp4",
    E2M1,
    _round_mxfp4,
    _decode_mxfp4,
    instructions=6.5,
    group_size=32,
    scale_dtypes=(torch.uint8,),
    has_fixed_groups=True,
    has_table=True,
)
NVFP4 = WeightFormat(
    "nvfp4",
    E2M1,
    _round_nvfp4,
    _decode_nvfp4,
    instructions=9,
    group_size=16,
    scale_dtypes=(fp8.E4M3,),
    has_global_scale=True,
    has_fixed_groups=True,
    has_table=True,
)
NF4 = WeightFormat(
    "nf4",
    NORMAL_FLOATS,
    _round_nf4,
    _decode_nf4,
    instructions=7,
    group_size=64,
    scale_dtypes=(torch.float32,),
    has_table=True,
)
