"""What no kernel takes, in torch's own operators."""

from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tritongemm import activations, checks, shapes
from tritongemm.call import Call
from tritongemm.problem import SCALE_BLOCK


def run(call: Call) -> Tensor:
    name, a, b, (bias, residual, up, _, _, offsets, _) = call[:4]
    if name == "scaled_mm":
        return _scaled(call)
    if name == "grouped_mm":
        return a @ b if offsets is None else _grouped(a, b, offsets)
    if name in ("linear", "gated_linear"):
        gated = None if up is None else F.linear(a, up.t())
        product = a @ b + bias if b.dim() == 1 and bias is not None else F.linear(a, b.t(), bias)
        return activations.finish(call.activation, product, gated, residual)
    if call.out is None:
        return _dense(call, None)
    result = _dense(call, torch.empty_like(call.out))  # torch would write over an operand.
    return call.out.resize_as_(result).copy_(result)


def _dense(call: Call, out: Tensor | None) -> Tensor:
    function, args = getattr(torch, call.name), [call.a, call.b]
    if call.extras.bias is not None:
        function = partial(function, beta=call.beta, alpha=call.alpha)
        args.insert(0, call.extras.bias)
    if call.out_dtype is None:
        return function(*args, out=out)
    # torch has out_dtype only for some functions, on some devices.
    with torch.autocast(call.a.device.type, enabled=False):
        return function(*(x.to(call.out_dtype) for x in args), out=out)


def _grouped(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    """Not torch's `grouped_mm`, which refuses many strides and leaves the last rows unwritten."""
    if a.dim() == 3:
        return _grouped(b.mT, a.mT, offsets).mT.contiguous()
    size = a.shape[0 if b.dim() == 3 else 1]
    ends = [0, *offsets.clamp(0, size).cummax(0).values.tolist()]
    groups = [slice(start, end) for start, end in pairwise(ends)]
    if b.dim() == 2:
        return torch.stack([a[:, group] @ b[group] for group in groups])
    products = [a[group] @ matrix for group, matrix in zip(groups, b, strict=True)]
    return F.pad(torch.cat(products), (0, 0, 0, size - ends[-1]))


def _scaled(call: Call) -> Tensor:
    checks.no_derivative("scaled_mm", (call.a, call.b, *call.extras))
    extras: Any = call.extras
    (k, n), scale_a, scale_b = call.b.shape, extras.scale_a, extras.scale_b
    if shapes.has_block_scales(call):
        scale_a = scale_a.repeat_interleave(SCALE_BLOCK, 1)[:, :k]
        scale_b = scale_b.repeat_interleave(SCALE_BLOCK, 1)[:, :n]
        scale_b = scale_b.repeat_interleave(SCALE_BLOCK, 0)[:k]
    with torch.autocast(call.a.device.type, enabled=False):
        result = (call.a.float() * scale_a) @ (call.b.float() * scale_b)
    return (result if extras.bias is None else result + extras.bias).to(call.out_dtype)
