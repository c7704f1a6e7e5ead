"""A layer's three products on the fp8 tensor cores.

Each operand has a scale for each line that runs along the sum:

    result          = input by rows (tokens)      @ weight by its outputs
    input gradient  = gradient by rows (tokens)   @ weight by its inputs
    weight gradient = input by columns (features) @ gradient by columns (outputs)
"""

from typing import Any

import torch
from torch import Tensor

from tritongemm.compat import dispatcher
from tritongemm.dispatch import derivative, operators, pointwise
from tritongemm.dispatch.description import OPERANDS, SCALES, SECOND_PRODUCT, WEIGHTS
from tritongemm.dispatch.fp8 import casts, sharing
from tritongemm.dispatch.fp8.casts import Copies, Rounded
from tritongemm.dispatch.product import PLAIN, Product
from tritongemm.dispatch.steps import is_unobserved
from tritongemm.formulas.reductions import PRODUCT
from tritongemm.runtime.call import Call

ONLY_FIRST_DERIVATIVES = (
    'precision="fp8" has only first derivatives, by backward() or torch.autograd.grad; '
    "leave it out for create_graph=True, batched gradients, forward mode and torch.func"
)


def run(call: Call) -> list[Tensor]:
    """Run the operator's call, which may come from a file or from a vmap of the weight."""
    call.operation.results(call.tensors)  # It raises if the call is not one of a layer.
    return run_checked(call)


def run_checked(call: Call) -> list[Tensor]:
    """Run a checked call whose weights are K×N matrices, with its derivative."""
    product = call.operation
    named = product.named(call.tensors)
    a, bias = named["a"], named.get("bias")
    weights = [named[name] for name in WEIGHTS if name in named]
    if dispatcher.is_transformed(*named.values()) and dispatcher.is_tracked(*named.values()):
        raise NotImplementedError(ONLY_FIRST_DERIVATIVES)

    shape = *a.shape[:-1], weights[0].shape[1]
    if bias is not None and bias.dim() > 1:
        bias = bias.expand(shape).flatten(0, -2)
    matrix = a.flatten(0, -2)
    rounded = casts.copies(matrix, by_rows=True, by_columns=dispatcher.is_tracked(*weights))
    if rounded.by_columns and is_unobserved([a]):
        rounded = rounded._replace(by_columns=sharing.shared(a, rounded.by_columns))
    heads = Heads.apply(rounded, matrix, bias, *weights)
    heads = [x if a.dim() == 2 else x.view(shape) for x in heads]
    if not (formula := product.tail(named)):
        return heads
    inputs = dict(zip((PRODUCT, SECOND_PRODUCT), heads, strict=False))
    inputs |= {name: x for name, x in named.items() if name not in (*OPERANDS, "bias")}
    return pointwise.run(formula, inputs, product.dtypes or (a.dtype,))


def _multiply(left: Any, right: Any, addend: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Return left @ right.T + addend, for two `Rounded` matrices."""
    tensors = left.codes, right.codes.T, addend, left.scales, right.scales.T
    call = Call(Product(PLAIN.name, SCALES, (dtype,)), tensors)
    if is_unobserved([left.codes]):
        return operators.below_autograd(call)[0]
    return derivative.through_operator(call)[0]


class Heads(dispatcher.OperatorFunction):
    """The products of a matrix with one or two weights, of which the first may have a bias.

    The weights are rounded again in backward. A saved copy would take more memory than the fp8
    inputs save, and under FSDP it would keep each layer's whole weight on every rank.
    """

    @staticmethod
    def forward(ctx: Any, rounded: Copies, a: Tensor, bias: Any, *weights: Tensor) -> Any:
        _, needs_a, *_ = ctx.needs_input_grad
        saved_input = rounded.by_columns or (None, None)
        ctx.save_for_backward(*saved_input, *(b if needs_a else None for b in weights))
        ctx.set_materialize_grads(False)
        ctx.dtype, ctx.bias_shape = a.dtype, None if bias is None else bias.shape
        ctx.weights = list(map(derivative.Operand.of, weights))

        def head(b: Tensor, bias: Tensor | None) -> Tensor:
            weight = casts.copies(b.T, by_rows=True, by_columns=False).by_rows
            return _multiply(rounded.by_rows, weight, bias, a.dtype)

        return tuple(map(head, weights, (bias, None)))

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        given = [x for x in grads if x is not None]
        if torch.is_grad_enabled() or any(map(dispatcher.is_batched_gradient, given)):
            raise NotImplementedError(ONLY_FIRST_DERIVATIVES)
        codes, scales, *weights = ctx.saved_tensors
        _, needs_a, needs_bias, *needs_weights = ctx.needs_input_grad
        has_bias_gradient = needs_bias and grads[0] is not None
        grad_bias = grads[0].sum_to_size(ctx.bias_shape) if has_bias_gradient else None
        grad_a, by_features = None, Rounded(codes, scales)
        grad_weights: list[Tensor | None] = [None] * len(weights)
        for i, grad in enumerate(grads):
            if grad is None:
                continue
            by_tokens, by_outputs = casts.copies(grad, by_rows=needs_a, by_columns=needs_weights[i])
            if needs_a:
                weight = casts.copies(weights[i].T, by_rows=False, by_columns=True).by_columns
                grad_a = _multiply(by_tokens, weight, grad_a, ctx.dtype)
                del by_tokens, weight  # Before the weight's gradient is allocated.
            if needs_weights[i] and ctx.weights[i].is_column_major:
                grad_weights[i] = _multiply(by_outputs, by_features, None, ctx.dtype).T
            elif needs_weights[i]:
                grad_weights[i] = _multiply(by_features, by_outputs, None, ctx.dtype)
            del by_outputs
        return None, grad_a, grad_bias, *grad_weights
