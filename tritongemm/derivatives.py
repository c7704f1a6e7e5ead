"""Backward, forward-mode and batching rules of the operator, in terms of the operator itself.

That is what makes them composable: a second derivative or a vmap of a gradient needs no more.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tritongemm.compat import runtime


def _gemm(*args: Any) -> Tensor:
    return torch.ops.tritongemm.gemm.default(*args)


class Gemm(runtime.OperatorFunction):
    @staticmethod
    def forward(compute: Callable[..., Tensor], *args: Any) -> Tensor:
        return compute(*args)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, a, b, bias, ctx.alpha, ctx.beta, _, ctx.precision = inputs
        _, needs_a, needs_b, *_ = ctx.needs_input_grad
        ctx.save_for_backward(a if needs_b else None, b if needs_a else None)
        ctx.save_for_forward(a, b)
        ctx.set_materialize_grads(False)
        ctx.layouts = [(x.shape, x.stride(-2) == 1 and x.stride(-1) != 1) for x in (a, b)]
        ctx.dtype, ctx.out_dtype, ctx.out_shape = a.dtype, output.dtype, output.shape
        ctx.bias_shape = None if bias is None else bias.shape

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        grad_a = grad_b = grad_bias = None
        if grad is not None:
            a, b = ctx.saved_tensors
            _, needs_a, needs_b, needs_bias, *_ = ctx.needs_input_grad
            if needs_bias:
                grad_bias = _scale(grad.sum_to_size(ctx.bias_shape), ctx.beta)
            grad = grad.to(ctx.dtype)
            if needs_a:
                grad_a = _gradient(ctx, grad, b.mT, *ctx.layouts[0])
            if needs_b:
                grad_b = _gradient(ctx, a.mT, grad, *ctx.layouts[1])
        return None, grad_a, grad_b, grad_bias, None, None, None, None

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> Tensor:
        tangent_a, tangent_b, total = tangents[:3]
        beta = ctx.beta
        with runtime.primals(*ctx.saved_tensors) as (a, b):
            if tangent_a is None and tangent_b is None:
                return (total * beta).to(ctx.out_dtype).expand(ctx.out_shape).contiguous()
            for left, right in (tangent_a, b), (a, tangent_b):
                if left is not None and right is not None:
                    total = _gemm(left, right, total, ctx.alpha, beta, ctx.out_dtype, ctx.precision)
                    beta = 1.0
        return total


def _scale(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor


def _gradient(ctx: Any, left: Tensor, right: Tensor, shape: torch.Size, transposed: bool) -> Tensor:
    """alpha * left @ right, summed to `shape`, and column-major if the operand was."""
    if len(shape) == 2 and left.dim() > 2:
        # The sum over the batch joins the sum over K.
        left, right = left.movedim(-2, 0).flatten(1), right.flatten(0, -2)
    if transposed:
        left, right = right.mT, left.mT
    product = _gemm(left, right, None, ctx.alpha, 1.0, None, ctx.precision)
    return (product.mT if transposed else product).sum_to_size(shape)


def vmap(info: Any, dims: tuple[int | None, ...], *args: Any) -> tuple[Tensor, int]:
    """The mapped dimension becomes one more batch dimension, in front of the others."""
    rank = max(x.dim() - (dim is not None) for x, dim in zip(args[:2], dims, strict=False))

    def lead(x: Tensor, dim: int | None) -> Tensor:
        if dim is None:
            return x
        return x.movedim(dim, 0)[(slice(None), *[None] * (rank + 1 - x.dim()))]

    a, b, bias = map(lead, args[:3], dims)
    if dims[0] is None and dims[1] is None:  # A bias alone cannot give the product a dimension.
        a = lead(a.expand(info.batch_size, *a.shape), 0)
    return _gemm(a, b, bias, *args[3:]), 0
