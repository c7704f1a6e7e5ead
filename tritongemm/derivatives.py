"""Backward, forward-mode and batching rules of the operators, in terms of the operators themselves.

That is what makes them composable: a second derivative or a vmap of a gradient needs no more.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tritongemm import activations, devices
from tritongemm.compat import runtime
from tritongemm.kernels import gradient

Dims = tuple[int | None, ...]


def _gemm(*args: Any) -> Tensor:
    return torch.ops.tritongemm.gemm.default(*args)


class _Node(runtime.OperatorFunction):
    """It is given the function that computes its result, and then what that depends on."""

    @staticmethod
    def forward(compute: Callable[[], Tensor], *_: Any) -> Tensor:
        return compute()


class Gemm(_Node):
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, a, b, bias, ctx.alpha, ctx.beta, _, ctx.precision, offsets = inputs
        _, needs_a, needs_b, *_ = ctx.needs_input_grad
        ctx.save_for_backward(a if needs_b else None, b if needs_a else None, offsets)
        ctx.save_for_forward(a, b, offsets)
        ctx.set_materialize_grads(False)
        ctx.layouts = [(x.shape, x.stride(-2) == 1 and x.stride(-1) != 1) for x in (a, b)]
        ctx.dtype, ctx.out_dtype, ctx.out_shape = a.dtype, output.dtype, output.shape
        ctx.bias_shape = None if bias is None else bias.shape

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        grad_a = grad_b = grad_bias = None
        if grad is not None:
            a, b, offsets = ctx.saved_tensors
            _, needs_a, needs_b, needs_bias, *_ = ctx.needs_input_grad
            if needs_bias:
                grad_bias = grad.sum_to_size(ctx.bias_shape)
                grad_bias = grad_bias if ctx.beta == 1 else grad_bias * ctx.beta
            grad = grad.to(ctx.dtype)
            if needs_a:
                grad_a = _gradient(ctx, grad, b.mT, offsets, *ctx.layouts[0])
            if needs_b:
                grad_b = _gradient(ctx, a.mT, grad, offsets, *ctx.layouts[1])
        return None, grad_a, grad_b, grad_bias, None, None, None, None, None

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> Tensor:
        tangent_a, tangent_b, total = tangents[:3]
        beta, rest = ctx.beta, (ctx.out_dtype, ctx.precision, ctx.saved_tensors[2])
        with runtime.primals(*ctx.saved_tensors[:2]) as (a, b):
            if tangent_a is None and tangent_b is None:
                return (total * beta).to(ctx.out_dtype).expand(ctx.out_shape).contiguous()
            for left, right in (tangent_a, b), (a, tangent_b):
                if left is not None and right is not None:
                    total, beta = _gemm(left, right, total, ctx.alpha, beta, *rest), 1.0
        return total


def _gradient(
    ctx: Any, left: Tensor, right: Tensor, offsets: Tensor | None, shape: Any, transposed: bool
) -> Tensor:
    """alpha * left @ right, summed to `shape`, and column-major if the operand was."""
    if len(shape) == 2 and left.dim() > 2 and offsets is None:
        # The sum over the batch joins the sum over K.
        left, right = left.movedim(-2, 0).flatten(1), right.flatten(0, -2)
    if transposed:
        left, right = right.mT, left.mT
    product = _gemm(left, right, None, ctx.alpha, 1.0, None, ctx.precision, offsets)
    return (product.mT if transposed else product).sum_to_size(shape)


def _needs_products(activation: str | None, residual: Tensor | None, gated: bool) -> bool:
    """Whether backward does. A lone ReLU's slope shows in its result."""
    return gated or (activation is not None and (activation != "relu" or residual is not None))


class Finish(_Node):
    """activation(gate) * up + residual."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, ctx.activation, residual, *products = inputs
        if _needs_products(ctx.activation, residual, len(products) == 2):
            ctx.save_for_backward(*products)
        else:
            ctx.save_for_backward(*([output] if ctx.activation else []))
        ctx.save_for_forward(*products)
        ctx.set_materialize_grads(False)
        ctx.dtype, ctx.shape, ctx.count = output.dtype, output.shape, len(products)
        ctx.residual_shape = None if residual is None else residual.shape

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * (3 + ctx.count)
        of_residual = grad.sum_to_size(ctx.residual_shape) if ctx.needs_input_grad[2] else None
        products, name = ctx.saved_tensors, ctx.activation
        if not products:
            return None, None, of_residual, grad
        plain = runtime.is_plain(grad, products[0], products[1:])
        if plain and grad.numel() and not runtime.is_batched_gradient(grad):
            device = devices.describe(grad.device)
            with devices.selected(device):
                stream = devices.stream(device)
                return None, None, of_residual, *gradient.run(device, stream, name, grad, products)
        gate, *up = products
        grad = grad.to(gate.dtype)
        of_gate = activations.times_slope(name, gate, grad * up[0] if up else grad)
        of_up = [activations.finish(name, gate, grad, None) for _ in up]
        return None, None, of_residual, of_gate, *of_up

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        _, _, of_residual, of_gate, *of_up = tangents
        terms = [] if of_residual is None else [of_residual]
        with runtime.primals(*ctx.saved_tensors) as (gate, *up):
            if of_gate is not None:
                change = activations.times_slope(ctx.activation, gate, of_gate)
                terms.append(change * up[0] if up else change)
            if up and of_up[0] is not None:
                terms.append(activations.finish(ctx.activation, gate, of_up[0], None))
            return sum(terms[1:], terms[0]).to(ctx.dtype).expand(ctx.shape).contiguous()


def gemm(below: Callable[..., Tensor], *args: Any) -> Tensor:
    return Gemm.apply(lambda: below(*args), *args)


def fused(below: Callable[..., tuple[Tensor, Tensor]], *args: Any) -> tuple[Tensor, Tensor]:
    """One kernel computes it all, but the graph gets a node for each product and one for the rest.

    So backward frees the saved products before it allocates the weights' gradients.
    """
    a, b, up, bias, residual, name, precision, save = args
    tracked = any(runtime.is_tracked(x) for x in (a, b, up, bias) if x is not None)
    saving = save or (tracked and _needs_products(name, residual, up is not None))
    out, saved = below(a, b, up, bias, residual, name, precision, saving)
    if not (tracked or (residual is not None and runtime.is_tracked(residual))):
        return out, saved
    # A product that was not saved is never read, so the result can stand in for it.
    weights = [b] if up is None or not saving else [b, up]
    values = [runtime.alias(x) for x in (saved.unbind() if saving else [out])]
    products = [
        Gemm.apply(lambda x=x: x, a, weight, bias, 1.0, 1.0, None, precision, None)
        for x, weight in zip(values, weights, strict=True)
    ]
    out = Finish.apply(lambda: out, name if tracked else None, residual, *products)
    return out, torch.stack(products) if save else saved[:0]


def unfused(*args: Any) -> tuple[Tensor, Tensor]:
    """The fused operator, a step at a time."""
    a, b, up, bias, residual, name, precision, save = args
    gate = _gemm(a, b, bias, 1.0, 1.0, None, precision, None)
    ups = [] if up is None else [_gemm(a, up, None, 1.0, 1.0, None, precision, None)]
    out = activations.finish(name, gate, ups[0] if ups else None, residual)
    return out, torch.stack([gate, *ups]) if save else gate[None][:0]


def vmap_fused(info: Any, dims: Dims, *args: Any) -> tuple[tuple[Tensor, Tensor], tuple[int, int]]:
    out, saved = unfused(*_in_front(info, dims, args[:5]), *args[5:])
    return (out, saved), (0, 1)


def vmap_gemm(info: Any, dims: Dims, *args: Any) -> tuple[Tensor, int]:
    if args[-1] is None:
        return _gemm(*_in_front(info, dims, args[:3]), *args[3:]), 0
    pairs = list(zip(args, dims, strict=True))  # Groups have no room for another dimension.
    each = [
        _gemm(*(x if dim is None else x.select(dim, index) for x, dim in pairs))
        for index in range(info.batch_size)
    ]
    return torch.stack(each), 0


def _in_front(info: Any, dims: Dims, tensors: tuple[Any, ...]) -> list[Any]:
    """The mapped dimension becomes one more batch dimension, in front of the others."""
    rank = max(x.dim() - (dim is not None) for x, dim in zip(tensors[:2], dims, strict=False))

    def lead(x: Tensor, dim: int | None) -> Tensor:
        if dim is None:
            return x
        return x.movedim(dim, 0)[(slice(None), *[None] * (rank + 1 - x.dim()))]

    a, *rest = map(lead, tensors, dims)
    if dims[0] is None:  # Every product then has the dimension, whatever else is mapped.
        a = lead(a.expand(info.batch_size, *a.shape), 0)
    return [a, *rest]
