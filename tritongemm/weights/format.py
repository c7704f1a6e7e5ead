"""What the rest of the package knows about a format of weights."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

FLOAT_SCALES = (torch.float16, torch.bfloat16, torch.float32)


class Rounded(NamedTuple):
    """Codes shaped (N, groups, group size), and what each group shares, shaped (N, groups, 1)."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None = None
    global_scale: Tensor | None = None


class WeightFormat(NamedTuple):
    """A weight is (values[code] - zero) * (scale * global_scale), in float32, rounded once.

    `decode` must give those very bits. kernels/device/codes.py has its arguments and its tools.
    """

    name: str
    values: tuple[float, ...]  # What each code stands for.
    round: Callable[[Tensor, torch.dtype], Rounded]  # Takes float32 groups and the weight's dtype.
    decode: Any
    instructions: float  # What `decode` takes for a pair of values, for the cost model.
    group_size: int | None  # The default size. None is a whole row.
    scale_dtypes: tuple[torch.dtype, ...] = FLOAT_SCALES
    has_fixed_groups: bool = False
    has_zeros: bool = False  # Whether a zero lies beside each scale in memory.
    has_global_scale: bool = False
    has_table: bool = False  # Whether `decode` looks the values up.

    @property
    def bits(self) -> int:
        return (len(self.values) - 1).bit_length()


def join_nibbles(codes: Tensor) -> Tensor:
    """Put each pair of 4-bit codes along the last dimension into a byte, the first one lowest."""
    return codes[..., 0::2] | codes[..., 1::2] << 4


def split_nibbles(pairs: Tensor, *, high_first: bool = False) -> Tensor:
    """Give each of a byte's two 4-bit codes a byte of its own."""
    low, high = pairs & 15, pairs >> 4
    return torch.stack((high, low) if high_first else (low, high), -1).flatten(-2)


def largest(groups: Tensor) -> Tensor:
    return groups.abs().amax(-1, keepdim=True)


def in_steps(groups: Tensor, scales: Tensor) -> Tensor:
    """Divide groups by their scales. A group whose scale is 0 becomes zeros."""
    return torch.where(scales.float() == 0, 0, groups / scales.float())


def rounded_up(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Round scales up, since a smaller one would leave its group's largest value out of reach."""
    nearest = scales.to(dtype)
    above = nearest.nextafter(torch.full_like(nearest, torch.inf))
    return torch.where(nearest < scales, above, nearest)
