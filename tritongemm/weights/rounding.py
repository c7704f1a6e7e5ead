"""From a dense weight to the nearest quantised one."""

import torch
from torch import Tensor

from tritongemm.weights.format import FLOAT_SCALES
from tritongemm.weights.formats import FORMATS
from tritongemm.weights.plain import PlainWeight, check_group_size

WHOLE_ROW = -1  # Checkpoints give this as the group size of a whole row.


def to_nearest(weight: Tensor, format: str, group_size: int | None = None) -> PlainWeight:
    """Round a dense weight to a format, or raise ValueError if the format cannot hold it."""
    if format not in FORMATS:
        raise ValueError(f"the format must be one of {tuple(FORMATS)}, not {format!r}")
    if weight.dtype not in FLOAT_SCALES:
        raise ValueError(f"the weight must be of {FLOAT_SCALES}, not {weight.dtype}")
    if weight.dim() not in (2, 3) or not weight.numel():
        raise ValueError(f"a weight must be 2-D or 3-D and not empty, not {tuple(weight.shape)}")
    k = weight.shape[-1]
    size = FORMATS[format].group_size if group_size is None else group_size
    size = k if size is None or size == WHOLE_ROW else size
    check_group_size(format, size, k)
    if k % size:
        raise ValueError(f"groups of {size} do not divide the K of a {tuple(weight.shape)} weight")
    if not weight.is_meta:
        _check_range(weight)

    # An expert at a time, which bounds the float32 copies.
    matrices = weight if weight.dim() == 3 else [weight]
    groups = (x.float().contiguous().unflatten(-1, (-1, size)) for x in matrices)
    rounded = [FORMATS[format].round(x, weight.dtype) for x in groups]
    codes, scales, zeros, global_scale = (
        None if parts[0] is None else torch.stack(parts) for parts in zip(*rounded, strict=True)
    )
    assert codes is not None and scales is not None
    lines = weight.shape[:-1]
    return PlainWeight(
        format,
        codes.view(*lines, k),
        scales.view(*lines, -1),
        size,
        zeros=None if zeros is None else zeros.view(*lines, -1),
        global_scale=None if global_scale is None else global_scale.view(lines[:-1]),
    )


def _check_range(weight: Tensor) -> None:
    largest = torch.stack(weight.aminmax()).abs().max()
    if not largest.isfinite():
        raise ValueError("the weight has NaN or an infinity")
    # Rounding can make a value larger, though never twice as large.
    if largest > torch.finfo(weight.dtype).max / 2:
        raise ValueError(f"the weight has {largest:g}, which could overflow {weight.dtype}")
