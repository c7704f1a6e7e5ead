"""Steps that several readers share."""

from dataclasses import replace

import torch
from torch import Tensor

from tritongemm.spec.sizes import ceil_div
from tritongemm.weights.checkpoints.layer import FLOATS, Layer
from tritongemm.weights.format import split_nibbles
from tritongemm.weights.plain import PlainWeight

EXPONENTS = torch.float8_e8m0fnu, torch.uint8  # Scales that are 2 ** (byte - 127).


def unpack(words: Tensor, bits: int, *, high_first: bool = False) -> Tensor:
    """Unpack the 4-bit or 8-bit fields along the last dimension into a uint8 each, lowest first."""
    # Through one dimension, since a view as bytes asks for a stride of 1 even on a side of 1.
    data = words.contiguous().flatten().view(torch.uint8).view(*words.shape[:-1], -1)
    return data if bits == 8 else split_nibbles(data, high_first=high_first)


def from_unsigned(
    codes: Tensor, *, scales: Tensor, zeros: Tensor, bits: int, group_size: int
) -> PlainWeight:
    """Make the weight (codes - zeros) * scales, from codes and zero points that count from 0."""
    if bits == 4:
        return PlainWeight("int4", codes, scales, group_size, zeros=zeros)
    # Our int8 is signed. Flipping the top bit takes 128 from both, which keeps their difference.
    zeros = (zeros ^ 128).view(torch.int8)
    return PlainWeight("int8", codes ^ 128, scales, group_size, zeros if zeros.any() else None)


def in_group_order(weight: PlainWeight, group_of_column: Tensor) -> PlainWeight:
    """Sort the columns of an act-order weight, so that those of each group lie side by side."""
    groups, order = group_of_column.sort(stable=True)
    columns = torch.arange(len(order), device=order.device)
    if not (groups == columns // weight.group_size).all():
        raise ValueError(f"g_idx does not put {weight.group_size} columns in each group")
    if order.equal(columns):
        return weight
    return replace(weight, codes=weight.codes[..., order], order=order)


def in_blocks(
    format: str, codes: Tensor, layer: Layer, scales_part: str, block: tuple[int, int] | None
) -> PlainWeight:
    """Make a weight of 8-bit codes, with the layer's scale for each block of (rows, columns).

    With no `block`, the whole matrix has one scale. The last block of either side may be partial.
    """
    experts, (n, k) = codes.shape[:-2], codes.shape[-2:]
    rows, columns = block or (n, k)
    if block is None:
        scales = layer.take_one_each(scales_part, *FLOATS, experts=experts)[..., None, None]
    else:
        shape = *experts, ceil_div(n, rows), ceil_div(k, columns)
        scales = layer.take(scales_part, *FLOATS, *EXPONENTS, shape=shape)
    if scales.dtype in EXPONENTS:
        scales = scales.view(torch.float8_e8m0fnu).float()
    scales = scales.repeat_interleave(rows, -2)[..., :n, :]
    return PlainWeight(format, codes.view(torch.uint8), scales, group_size=min(columns, k))


def from_e2m1(
    format: str,
    packed: Tensor,
    layer: Layer,
    scales_part: str = "weight_scale",
    global_scale: Tensor | None = None,
) -> PlainWeight:
    """Read MXFP4 or NVFP4, from two codes in each byte and the layer's scales."""
    size, dtypes = (32, EXPONENTS) if format == "mxfp4" else (16, (torch.float8_e4m3fn,))
    codes = unpack(packed, bits=4)
    *lines, k = codes.shape
    if k % size:
        raise ValueError(f"groups of {size} do not divide K = {k}")
    scales = layer.take(scales_part, *dtypes, shape=(*lines, k // size)).view(dtypes[-1])
    return PlainWeight(format, codes, scales, size, global_scale=global_scale)
