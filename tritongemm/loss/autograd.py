"""The loss's operator, and the two that its derivative is made of."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tritongemm.compat import dispatcher
from tritongemm.dispatch import operators
from tritongemm.dispatch.recomputing import recomputed_gradients
from tritongemm.loss import chunks
from tritongemm.loss.chunks import Unfinished, Wanted
from tritongemm.loss.head import Head, unfused

_HEAD = (
    "Tensor input, Tensor weight, Tensor? bias, Tensor target, int ignore_index,"
    " float label_smoothing, float? softcap"
)


class CrossEntropy(dispatcher.OperatorFunction):
    """The fused loss as a node of autograd. It is given the operator's arguments.

    A sum's gradients are formed in forward, so the logits are computed once. Each token's loss may
    get a gradient of its own, so for those backward computes the logits again.
    """

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        head, ctx.summed = Head(*args[:-1]), args[-1]
        ctx.wanted = Wanted(*ctx.needs_input_grad[:3])
        ctx.options = head.ignore_index, head.label_smoothing, head.softcap
        losses, *parts = accumulate(*head, ctx.wanted if ctx.summed else Wanted(), None)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(head.input, head.weight, head.bias, head.target, *parts)
        return losses.sum() if ctx.summed else losses

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        input, weight, bias, target, *parts = ctx.saved_tensors
        head = Head(input, weight, bias, target, *ctx.options)
        names = [name for name in Wanted._fields if getattr(ctx.wanted, name)]
        if torch.is_grad_enabled():
            found = recomputed_gradients(partial(unfused, summed=ctx.summed), head, names, grad)
        else:
            found = _gradients(head, ctx.summed, ctx.wanted, Unfinished(*parts), grad)
        return tuple(found[x] if x in names else None for x in (*Head._fields, "summed"))


def _gradients(
    head: Head, summed: bool, wanted: Wanted, parts: Unfinished, grad: Tensor
) -> dict[str, Tensor]:
    """Return the gradients by name. Those of a sum are finished from forward's `parts`."""
    # An ignored token's gradients are zeros, which an infinite factor must not make NaN.
    is_ignored = head.target == head.ignore_index
    grad = grad.masked_fill(is_ignored.all() if summed else is_ignored, 0)
    if not summed:
        common = _common_factor(grad, chunks.lift(head))
        weights, grad = grad / common, common
        parts = Unfinished(*accumulate(*head, wanted, weights)[1:])
    grad_input, grad_weight, grad_bias = _finished(parts, grad / chunks.lift(head))
    if summed and wanted.input:
        grad_input.masked_fill_(is_ignored[:, None], 0)
    vocabulary = len(head.weight)  # The rest is padding.
    return {"input": grad_input, "weight": grad_weight[:vocabulary], "bias": grad_bias[:vocabulary]}


def _finished(parts: Unfinished, factor: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of the input, the weight and the bias, each times `factor`."""
    if dispatcher.is_eager():
        return finish(*parts, factor)
    # A compiler finishes the input's gradient itself, and can free it before the last product.
    nothing = parts.grad_input.new_empty(0, parts.grad_input.shape[1])
    grad_input = (parts.grad_input * factor).to(parts.last_input.dtype)
    _, grad_weight, grad_bias = finish(*parts._replace(grad_input=nothing), factor)
    return grad_input, grad_weight, grad_bias


def _common_factor(grad: Tensor, lift: float) -> Tensor:
    """Return a finite, positive factor to take out of the tokens' gradients until `finish`.

    It is the largest of them, which puts the logits' gradient at the top of float16's range. But
    one token must not cost the others theirs. So infinities and NaN do not count, and an outlier
    cannot push the smallest below both its true size and 1. The outlier's own row may then
    overflow, but only where torch's does.
    """
    sizes = F.pad(grad.abs().nan_to_num(nan=0, posinf=0), (0, 1))  # There may be no tokens.
    largest, smallest = sizes.max(), sizes.where(sizes > 0, math.inf).min()
    return torch.minimum(largest, lift * smallest.clamp(min=1)).where(largest > 0, 1)


def _derivative(below: Callable[..., Tensor], *args: Any) -> Tensor:
    """Run the loss's operator under autograd. `below` runs it without recording anything."""
    head, summed = Head(*args[:-1]), args[-1]
    tensors = head.input, head.weight, head.bias
    if not dispatcher.is_tracked(*tensors):
        return below(*args)
    # An exported program holds this operator, and must not inherit the guards of the chunks.
    if dispatcher.is_transformed(*tensors) or torch.compiler.is_exporting():
        return unfused(head, summed)
    return CrossEntropy.apply(*args)


def _kernel(*args: Any) -> Tensor:
    head, summed = Head(*args[:-1]), args[-1]
    losses, _parts = chunks.accumulate(head, Wanted(), weights=None)
    return losses.sum() if summed else losses


def _fake(*args: Any) -> Tensor:
    head, summed = Head(*args[:-1]), args[-1]
    return head.input.new_empty(() if summed else head.target.shape, dtype=head.wide)


def _vmap(info: Any, dims: Any, *args: Any) -> tuple[Tensor, int]:
    (losses,) = operators.one_at_a_time(lambda *x: [cross_entropy(*x)], info.batch_size, dims, args)
    return losses, 0


def _flops(input: Any, weight: Any, *_: Any, **__: Any) -> int:
    """Count the floating-point operations of one product, from the shapes of its operands."""
    return 2 * math.prod(input) * weight[0]


cross_entropy = operators.define(
    f"cross_entropy({_HEAD}, bool summed) -> Tensor",
    kernel=_kernel,
    fake=_fake,
    derivative=_derivative,
    flops=_flops,
    cast=lambda *args: (*map(operators.autocast, args[:3]), *args[3:]),
    vmap=_vmap,
)


def _accumulate(*args: Any) -> tuple[Tensor, ...]:
    *head, wanted, weights = args
    losses, parts = chunks.accumulate(Head(*head), Wanted(*wanted), weights)
    return losses, *parts


def _accumulate_fake(*args: Any) -> tuple[Tensor, ...]:
    *head, wanted, _ = args
    losses, parts = chunks.uninitialised(Head(*head), Wanted(*wanted))
    return losses, *parts


def _accumulate_flops(*args: Any, out_shape: Any, **_: Any) -> int:
    (input, weight, *_rest), wanted = args, Wanted(*args[-2])
    last_tokens, _width = out_shape[-1]
    tokens = input[0] * (1 + wanted.input + wanted.weight) - last_tokens
    return _flops((tokens, input[1]), weight)


accumulate = operators.define(
    f"cross_entropy_accumulate({_HEAD}, bool[] wanted, Tensor? weights)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    kernel=_accumulate,
    fake=_accumulate_fake,
    derivative=lambda below, *args: below(*args),
    flops=_accumulate_flops,
)


def _finish_fake(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    parts = Unfinished(*args[:-1])
    weight_shape = parts.last_values.shape[1], parts.last_input.shape[1]
    new = parts.last_input.new_empty
    return new(parts.grad_input.shape), new(weight_shape), new(parts.grad_bias.shape)


finish = operators.define(
    "cross_entropy_finish(Tensor grad_input, Tensor grad_bias, Tensor grad_weight,"
    " Tensor last_values, Tensor last_input, Tensor factor) -> (Tensor, Tensor, Tensor)",
    kernel=lambda *args: chunks.finish(Unfinished(*args[:-1]), factor=args[-1]),
    fake=_finish_fake,
    derivative=lambda below, *args: below(*args),
    flops=lambda *args, out_shape, **_: _flops(Unfinished(*args[:-1]).last_input, out_shape[1]),
)
