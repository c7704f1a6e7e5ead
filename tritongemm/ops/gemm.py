"""The operator of the dense and grouped products: alpha * a @ b + beta * bias.

Its derivatives and batching rule are in terms of the operator itself. That is what makes them
composable: a second derivative or a vmap of a gradient needs no more.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritongemm.compat import dispatcher
from tritongemm.dispatch import operators, routing, sharding
from tritongemm.ops.dense import RANKS, Dense, with_factors
from tritongemm.ops.grouped import Grouped, never_decreasing
from tritongemm.runtime.call import Call
from tritongemm.runtime.launching import native


class Arguments(NamedTuple):
    """a and b are at least 2-D. Batches broadcast, or `offsets` divide the work into groups."""

    a: Tensor
    b: Tensor
    bias: Tensor | None = None
    alpha: float = 1  # Not 1.0: Dynamo would make a symbol of that, and then start again.
    beta: float = 1
    out_dtype: torch.dtype | None = None
    precision: str | None = None
    offsets: Tensor | None = None


def multiply(a: Tensor, b: Tensor, bias: Tensor | None = None, **rest: Any) -> Tensor:
    """Call the operator. In eager code, going round the dispatcher saves much host time."""
    args = Arguments(a, b, bias, **rest)
    tensors = a, b, bias, args.offsets
    if not dispatcher.needs_only_autograd(tensors):
        return torch.ops.tritongemm.gemm.default(*args)
    compute = partial(kernel, routing.below_autograd, *args)
    return Gemm.apply(compute, *args) if dispatcher.is_tracked(*tensors) else compute()


class _Gemm(Dense):
    def reference(self, call: Call) -> list[Tensor]:
        def matmul(a: Tensor, b: Tensor) -> Tensor:
            return Dense("matmul", self.out_dtype).reference(Call(self, (a, b, None)))[0]

        return [self.in_steps(call, matmul)]


def kernel(run: operators.Run, *args: Any) -> Tensor:
    x = Arguments(*args)
    operation: Dense = _Gemm("gemm", x.out_dtype, x.precision)
    tensors: tuple[Any, ...] = x.a, x.b, x.bias
    if x.offsets is not None:
        operation = Grouped("grouped_mm", x.out_dtype, x.precision)
        tensors = *tensors, never_decreasing(x.a, x.b, x.offsets)
    return run(with_factors(operation, tensors, x.alpha, x.beta))[0]


class Gemm(dispatcher.OperatorFunction):
    """It is given the function that computes its result, and then the operator's arguments."""

    @staticmethod
    def forward(compute: Callable[[], Tensor], *_: Any) -> Tensor:
        return compute()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x = Arguments(*inputs[1:])
        _, needs_a, needs_b, *_ = ctx.needs_input_grad
        ctx.save_for_backward(x.a if needs_b else None, x.b if needs_a else None, x.offsets)
        ctx.save_for_forward(x.a, x.b, x.offsets)
        ctx.set_materialize_grads(False)
        ctx.alpha, ctx.beta, ctx.precision = x.alpha, x.beta, x.precision
        ctx.layouts = [(y.shape, y.stride(-2) == 1 and y.stride(-1) != 1) for y in (x.a, x.b)]
        ctx.dtype, ctx.out_dtype, ctx.out_shape = x.a.dtype, output.dtype, output.shape
        ctx.bias_shape = None if x.bias is None else x.bias.shape

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Tensor | None, ...]:
        grad_a = grad_b = grad_bias = None
        if grad is not None:
            a, b, offsets = ctx.saved_tensors
            _, needs_a, needs_b, needs_bias, *_ = ctx.needs_input_grad
            if needs_bias:
                grad_bias = grad.sum_to_size(ctx.bias_shape)
                grad_bias = grad_bias if ctx.beta == 1 else grad_bias * ctx.beta
            grad = grad.to(ctx.dtype)
            if needs_a:
                grad_a = _gradient(ctx, grad, b.mH, offsets, *ctx.layouts[0])
            if needs_b:
                grad_b = _gradient(ctx, a.mH, grad, offsets, *ctx.layouts[1])
        return None, grad_a, grad_b, grad_bias, None, None, None, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        _, tangent_a, tangent_b, total, *_ = tangents
        if tangent_a is None and tangent_b is None:
            return (total * ctx.beta).to(ctx.out_dtype).expand(ctx.out_shape).contiguous()
        *operands, offsets = ctx.saved_tensors
        beta, rest = ctx.beta, {"out_dtype": ctx.out_dtype, "precision": ctx.precision}
        with dispatcher.primals(*operands) as (a, b):
            for left, right in (tangent_a, b), (a, tangent_b):
                if left is not None and right is not None:
                    scales = {"alpha": ctx.alpha, "beta": beta}
                    total = multiply(left, right, total, offsets=offsets, **scales, **rest)
                    beta = 1.0
        return total


def _gradient(
    ctx: Any, left: Tensor, right: Tensor, offsets: Tensor | None, shape: Any, transposed: bool
) -> Tensor:
    """alpha * left @ right, summed to `shape`, and column-major if the operand was."""
    if offsets is None:
        left, right = _with_broadcast_in_k(left, right, shape[:-2])
    if transposed:
        left, right = right.mT, left.mT
    product = multiply(left, right, alpha=ctx.alpha, precision=ctx.precision, offsets=offsets)
    product = product.mT if transposed else product
    return product if len(product.shape) == len(shape) else product.reshape(shape)


def _with_broadcast_in_k(
    left: Tensor, right: Tensor, batch: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """The sum over the dimensions along which `batch` was broadcast joins the sum over K."""
    rank = max(left.dim(), right.dim())
    batch = [1] * (rank - 2 - len(batch)) + list(batch)
    left_shape = *[1] * (rank - left.dim()), *left.shape
    summed = [dim for dim, size in enumerate(batch) if size == 1 and left_shape[dim] != 1]
    if not summed:
        return left, right
    left, right = (x.reshape(*[1] * (rank - x.dim()), *x.shape) for x in (left, right))
    kept = [dim for dim in range(rank - 2) if dim not in summed]
    sizes = [left.shape[dim] for dim in kept]
    k = math.prod([left.shape[dim] for dim in (*summed, -1)])
    rows, columns = rank - 2, rank - 1
    left = left.permute(*kept, rows, *summed, columns).reshape(*sizes, left.shape[rows], k)
    right = right.permute(*kept, *summed, rows, columns)
    return left, right.reshape(*right.shape[: len(kept)], k, right.shape[-1])


def with_history(product: Tensor, a: Tensor, b: Tensor, bias: Any, precision: Any) -> Tensor:
    """A product that a fused kernel has computed already, as a tensor that autograd knows."""
    value = dispatcher.alias(product)
    return Gemm.apply(lambda: value, *Arguments(a, b, bias, precision=precision))


def _derivative(below: Callable[..., Tensor], *args: Any) -> Tensor:
    return Gemm.apply(lambda: below(*args), *args)


def _flops(a: Any, b: Any, *_: Any, out_shape: Any, **__: Any) -> int:
    along_k = len(a) == len(b) == 2  # Such groups share K out among them.
    return operators.flops(a, out_shape[-2:] if along_k else out_shape)


def _vmap(info: Any, dims: operators.Dims, *args: Any) -> tuple[Tensor, int]:
    if Arguments(*args).offsets is None:
        return gemm(*operators.mapped_in_front(info.batch_size, dims, args[:3]), *args[3:]), 0
    return operators.one_at_a_time(gemm, info.batch_size, dims, args), 0


def _strategies(*args: Any) -> sharding.Strategies:
    x = Arguments(*args)
    addends = [] if x.bias is None else [x.bias]
    if x.offsets is not None:
        return sharding.independent(x.a, [x.b], [*addends, x.offsets])[:1]
    return sharding.independent(x.a, [x.b], addends) + sharding.summed(x.a, x.b, [], addends)


gemm = operators.define(
    "gemm(Tensor a, Tensor b, Tensor? bias, float alpha, float beta, ScalarType? out_dtype,"
    " str? precision, Tensor? offsets) -> Tensor",
    kernel=kernel,
    derivative=_derivative,
    flops=_flops,
    autocast_arguments=3,
    vmap=_vmap,
)
sharding.unregistered[gemm] = _strategies


def _tell_the_runner() -> None:
    """The C++ runner has this operator's derivative too, for the calls that are made most."""
    native.module.set_gemm(native.number(_Gemm("gemm")))
    for name, (rank, _) in {"matmul": (0, 0), **RANKS}.items():
        native.module.track(native.number(Dense(name)), rank, False)


native.listeners.append(_tell_the_runner)
