"""A product under autograd.

One kernel computes a fused call, but the graph gets one node for its heads and one for its tail.
So backward frees the saved heads before it allocates the weights' gradients.

The derivatives are products again, so a second derivative or a vmap of a gradient needs no more.
`runtime/launching/cpp/autograd.h` has the same derivative for the plainest calls.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritongemm.compat import dispatcher
from tritongemm.dispatch import checks, operators, pointwise, reference, serializing
from tritongemm.dispatch.description import OPERANDS, SECOND_PRODUCT, WEIGHTS
from tritongemm.dispatch.product import PLAIN, Product, with_factors
from tritongemm.dispatch.results import never_decreasing
from tritongemm.formulas.reductions import PRODUCT
from tritongemm.runtime.call import Call, Run


def through_autograd(call: Call, eagerly: Run | None = None) -> list[Tensor]:
    """Run a checked product of matrices. Eager code goes round the dispatcher, to save time.

    A product with a derivative of its own gives the function that runs it there, as `eagerly`.
    """
    product = call.operation
    if dispatcher.needs_only_autograd(call.tensors) and not product.reduces:
        return eagerly(call) if eagerly else tracked(call, _without_grad)
    return through_operator(call)


def through_operator(call: Call) -> list[Tensor]:
    return torch.ops.tritongemm.product.default(*arguments_of(call))


def arguments_of(call: Call) -> tuple[Any, ...]:
    """Return the operator's arguments. None of the call's other tensors may be None."""
    a, b, bias, *others = call.tensors
    return a, b, bias, others, list(call.numbers), serializing.text(*call.operation)


def _without_grad(call: Call) -> list[Tensor]:
    with torch.no_grad():
        return operators.below_autograd(call)


def tracked(call: Call, compute: Run) -> list[Tensor]:
    """Return the results that `compute` gives below autograd, with their history."""
    product = call.operation
    if not dispatcher.is_tracked(*call.tensors):
        return compute(call)
    if product.is_scaled or product.quantization:
        checks.no_derivative("scaled_mm" if product.is_scaled else "quantized", call.tensors)
    if product.is_step_of_experts:
        checks.no_derivative("a step of moe", call.tensors)
    named = product.named(call.tensors)
    a, bias, offsets = named["a"], named.get("bias"), named.get("offsets")
    weights = [named[name] for name in WEIGHTS if name in named]
    options = Options(*reference.factors(call), product.precision)
    if not (formula := product.tail(named)):
        return list(Heads.apply(lambda: compute(call), options, a, bias, offsets, *weights))

    inputs = {name: x for name, x in named.items() if name not in (*OPERANDS, "bias")}
    names = *(PRODUCT, SECOND_PRODUCT)[: len(weights)], *inputs
    tail = pointwise.Tail(formula, names, call.numbers)
    biases = [bias, None][: len(weights)]  # Only the first head has one.
    wanted = [dispatcher.is_tracked(a, *pair) for pair in zip(weights, biases, strict=True)]
    wanted += map(dispatcher.is_tracked, inputs.values())
    saves = product.saves or tail.needs(len(weights), wanted)
    results = compute(call._replace(operation=product._replace(saves=saves)))
    outputs, values = results[: len(formula.outputs)], results[len(formula.outputs) :]
    if not saves:  # Backward then reads no head, or reads a ReLU's result in its place.
        is_alike = outputs[0].dtype == a.dtype or tail.shows_its_slope
        stand_in = outputs[0] if is_alike else a.detach().new_empty(()).expand(outputs[0].shape)
        values = [stand_in] * len(weights)

    def with_history(values: list[Tensor], bias: Tensor | None, weights: list[Tensor]) -> Any:
        """Return these values as the outputs of a `Heads` node for these weights."""
        aliases = [dispatcher.alias(x) for x in values]
        return Heads.apply(lambda: aliases, options, a, bias, offsets, *weights)

    if dispatcher.is_tracked(a):
        heads = with_history(values, bias, weights)
    else:  # With a node each, the head of a frozen weight needs no gradient.
        each = zip(values, biases, weights, strict=True)
        heads = [with_history([value], x, [weight])[0] for value, x, weight in each]
    outputs = pointwise.Node.apply(lambda: outputs, tail, *heads, *inputs.values())
    return [*outputs, *(heads if product.saves else ())]


class Options(NamedTuple):
    """The settings of a product that its derivative's products keep."""

    alpha: Any = 1  # If it were 1.0, Dynamo would make a symbol of it, and then trace again.
    beta: Any = 1
    precision: str | None = None

    def multiply(
        self,
        a: Tensor,
        b: Tensor,
        bias: Tensor | None = None,
        offsets: Tensor | None = None,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        """Return alpha * a @ b + beta * bias, with its derivative."""
        if any(dispatcher.is_batched_gradient(x) for x in (a, b, bias) if x is not None):
            # torch loops over such a batch by itself, but only for an operator that takes no list.
            args = a, b, bias, self.alpha, self.beta, dtype, self.precision, offsets
            return dispatcher.for_each_gradient(torch.ops.tritongemm.gemm.default, *args)
        others = () if offsets is None else ("offsets",)
        dtypes = () if dtype in (None, a.dtype) else (dtype,)
        product = Product(PLAIN.name, others, dtypes, self.precision)
        tensors = [a, b, bias] if offsets is None else [a, b, bias, never_decreasing(a, b, offsets)]
        call = Call(product, tuple(tensors))
        return through_autograd(with_factors(call, self.alpha, self.beta))[0]


class Operand(NamedTuple):
    """The shape and layout of an operand, which its gradient is given too."""

    shape: torch.Size
    is_column_major: bool

    @classmethod
    def of(cls, x: Tensor) -> "Operand":
        return cls(x.shape, x.stride(-2) == 1 and x.stride(-1) != 1)


class Heads(dispatcher.OperatorFunction):
    """The node of autograd for the products of a with one or two weights.

    Its arguments are a function that returns their values, the options, a, the bias, the offsets
    and the weights. With a node for each weight, autograd would add their gradients of a in a pass
    of its own. Here the second product adds to the first as it is stored.
    """

    @staticmethod
    def forward(values: Callable[[], Sequence[Tensor]], *_: Any) -> tuple[Tensor, ...]:
        return tuple(values())

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], outputs: tuple[Tensor, ...]) -> None:
        _, ctx.options, a, bias, offsets, *weights = inputs
        _, _, needs_a, _, _, *needs_weights = ctx.needs_input_grad
        # C++ saves just these too, since a checkpoint may run one derivative and later the other.
        needed = a if any(needs_weights) else None, *(b if needs_a else None for b in weights)
        ctx.save_for_backward(offsets, *needed)
        ctx.save_for_forward(offsets, a, *weights)
        ctx.set_materialize_grads(False)
        ctx.operands = [Operand.of(x) for x in (a, *weights)]
        ctx.dtype, ctx.out_dtype, ctx.out_shape = a.dtype, outputs[0].dtype, outputs[0].shape
        ctx.bias_shape = None if bias is None else bias.shape

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        offsets, a, *weights = ctx.saved_tensors
        _, _, needs_a, needs_bias, _, *needs_weights = ctx.needs_input_grad
        options, grad_bias = ctx.options, None
        if needs_bias and grads[0] is not None:
            grad_bias = grads[0].sum_to_size(ctx.bias_shape)
            grad_bias = grad_bias if options.beta == 1 else grad_bias * options.beta

        def gradient(like: Operand, pairs: list[tuple[Tensor, Tensor]]) -> Tensor | None:
            """Return the sum of the pairs' products, shaped and laid out as an operand is."""
            total = None
            for left, right in pairs:
                if offsets is None:
                    left, right = with_broadcast_in_k(left, right, like.shape[:-2])
                left, right = (right.mT, left.mT) if like.is_column_major else (left, right)
                total = options._replace(beta=1).multiply(left, right, total, offsets)
            if total is None:
                return None
            total = total.mT if like.is_column_major else total
            return total if total.dim() == len(like.shape) else total.reshape(like.shape)

        given = {i: grad.to(ctx.dtype) for i, grad in enumerate(grads) if grad is not None}
        grad_a = gradient(
            ctx.operands[0], [(x, weights[i].mH) for i, x in given.items() if needs_a]
        )
        grad_weights = [
            gradient(like, [(a.mH, given[i])]) if needs_weights[i] and i in given else None
            for i, like in enumerate(ctx.operands[1:])
        ]
        return None, None, grad_a, grad_bias, None, *grad_weights

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> tuple[Tensor, ...]:
        _, _, of_a, of_bias, _, *of_weights = tangents
        offsets, *operands = ctx.saved_tensors

        def tangent(a: Tensor, b: Tensor, of_b: Tensor | None, total: Tensor | None) -> Tensor:
            """Return one head's tangent. `total` starts as that of its bias, if it has one."""
            options = ctx.options
            if of_a is None and of_b is None:
                total = a.new_zeros(()) if total is None else total * options.beta
                return total.to(ctx.out_dtype).expand(ctx.out_shape).contiguous()
            for left, right in (of_a, b), (a, of_b):
                if left is not None and right is not None:
                    total = options.multiply(left, right, total, offsets, ctx.out_dtype)
                    options = options._replace(beta=1)
            return total  # type: ignore[return-value]

        with dispatcher.primals(*operands) as (a, *weights):
            each = zip(weights, of_weights, (of_bias, None), strict=False)
            return tuple(tangent(a, *arguments) for arguments in each)


def with_broadcast_in_k(left: Tensor, right: Tensor, batch: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Reshape two operands, so that their product also sums over what `batch` was broadcast to."""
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
