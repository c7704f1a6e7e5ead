"""A quantised weight in the order of its elements. Rounding, checkpoints and files meet here."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tritongemm.spec.sizes import ceil_div
from tritongemm.weights.formats import FORMATS

GROUP_MULTIPLE = 16  # The depth of one MMA.
# For zero points in these ranges, a code less its zero point is exact in bf16.
ZERO_RANGES = {"int4": (0, 16), "int8": (-128, 127)}


@dataclass(frozen=True)
class PlainWeight:
    """A weight's codes and scales, which mean what `WeightFormat` says.

    Experts add a dimension in front of each shape.
    """

    format: str
    codes: Tensor  # uint8 (N, K), one code in each byte.
    scales: Tensor  # (N, groups). A row's last group may be partial.
    group_size: int
    zeros: Tensor | None = None  # Integers, shaped as the scales are.
    table: Tensor | None = None  # Sixteen float32 values, in place of the format's own.
    global_scale: Tensor | None = None  # float32, one for each matrix.
    order: Tensor | None = None  # `codes[..., i]` belongs to column `order[i]`.

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        k = self.codes.shape[-1]

        def spread(x: Tensor) -> Tensor:
            return x.repeat_interleave(self.group_size, -1)[..., :k]

        values = self.values().index_select(0, self.codes.flatten().int()).view(self.codes.shape)
        if self.zeros is not None:
            values -= spread(self.zeros)
        values = values.mul_(spread(self.float_scales())).to(dtype)
        return values if self.order is None else values[..., self.order.argsort()]

    def rows(self, start: int, stop: int) -> "PlainWeight":
        zeros = None if self.zeros is None else self.zeros[..., start:stop, :]
        codes, scales = self.codes[..., start:stop, :], self.scales[..., start:stop, :]
        return replace(self, codes=codes, scales=scales, zeros=zeros)

    def columns(self, start: int, stop: int) -> "PlainWeight":
        """Return some columns. Raise ValueError if that cuts a group, unless it is a whole row."""
        codes, size, k = self.codes[..., start:stop], self.group_size, self.codes.shape[-1]
        if self.order is not None:
            raise ValueError("the groups of an act-order weight are scattered over its inputs")
        if size == k and not FORMATS[self.format].has_fixed_groups:
            return replace(self, codes=codes, group_size=codes.shape[-1])
        if start % size or (stop < k and stop % size):
            raise ValueError(f"a share of {stop - start} inputs would cut its groups of {size}")
        groups = slice(start // size, ceil_div(stop, size))
        zeros = None if self.zeros is None else self.zeros[..., groups]
        return replace(self, codes=codes, scales=self.scales[..., groups], zeros=zeros)

    def values(self) -> Tensor:
        """Return the value that each code stands for."""
        own = FORMATS[self.format].values
        return self.codes.new_tensor(own, dtype=torch.float32) if self.table is None else self.table

    def float_scales(self) -> Tensor:
        is_exponent = self.scales.dtype == torch.uint8
        scales = (self.scales.view(torch.float8_e8m0fnu) if is_exponent else self.scales).float()
        return scales if self.global_scale is None else scales * self.global_scale[..., None, None]

    def check(self) -> None:
        """Raise ValueError for a weight that the kernels would not decode as `dequantize` does."""
        format, (*lines, k) = FORMATS[self.format], self.codes.shape
        if self.codes.dim() not in (2, 3) or not self.codes.numel():
            raise ValueError(f"a weight must be 2-D or 3-D and not empty, not {(*lines, k)}")
        check_group_size(self.format, self.group_size, k)
        shape = *lines, ceil_div(k, self.group_size)
        for name, x in ("scales", self.scales), ("zeros", self.zeros):
            if x is not None and x.shape != shape:
                raise ValueError(f"the {name} must have the shape {shape}, not {tuple(x.shape)}")
        if self.scales.dtype not in format.scale_dtypes:
            raise ValueError(
                f"the scales must be of {format.scale_dtypes}, not {self.scales.dtype}"
            )
        if not self.codes.is_meta:
            self._check_numbers()

    def _check_numbers(self) -> None:
        if not (self.float_scales().isfinite().all() and self._are_codes_finite()):
            raise ValueError("the weight has NaN or an infinity")
        if self.scales.dtype == torch.float8_e4m3fn and (self.scales.float() < 0).any():
            raise ValueError(f"the scales of {self.format} must not be negative")
        low, high = ZERO_RANGES.get(self.format, (0, 0))
        if (
            self.zeros is not None
            and not low <= int(self.zeros.min()) <= int(self.zeros.max()) <= high
        ):
            raise ValueError(f"the zero points of {self.format} must be from {low} to {high}")
        if self.order is not None:
            columns = torch.arange(self.codes.shape[-1], device=self.order.device)
            if not self.order.long().sort().values.equal(columns):
                raise ValueError("the order of the columns must name each of them once")

    def _are_codes_finite(self) -> bool:
        bad_codes = (~self.values().isfinite()).nonzero().flatten().tolist()
        return not any((self.codes == code).any() for code in bad_codes)


def check_group_size(format: str, group_size: int, k: int) -> None:
    if FORMATS[format].has_fixed_groups and group_size != FORMATS[format].group_size:
        raise ValueError(f"{format} has groups of {FORMATS[format].group_size}, not {group_size}")
    if group_size != k and (group_size <= 0 or group_size % GROUP_MULTIPLE):
        raise ValueError(
            f"the group size must be a multiple of {GROUP_MULTIPLE} or a whole row, "
            f"not {group_size}"
        )
