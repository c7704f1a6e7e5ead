"""What is done to one chunk of tokens. Where a step has no kernel, or none yet, torch does it.

A chunk is a `Head` whose ignored targets are -1, and whose weight and bias may be padded with
zeros past the vocabulary.
"""

from typing import Any

import torch
from torch import Tensor

from tritongemm.dispatch import operators
from tritongemm.dispatch.pointwise import Pointwise
from tritongemm.dispatch.product import Product, call_of
from tritongemm.formulas.expression import formula, tensor
from tritongemm.formulas.reductions import PRODUCT
from tritongemm.kernels.loss import softmax, target_terms
from tritongemm.loss import exponentials
from tritongemm.loss.exponentials import LogitGradient
from tritongemm.loss.head import NAME, Head, losses_of
from tritongemm.runtime import cache
from tritongemm.runtime.call import Call, NoKernelError
from tritongemm.runtime.fixed import Fixed

TOKENS_IN_TORCH = 128  # At once, since torch's loss makes several float32 copies of its logits.

_SCALED = formula(tensor(PRODUCT) * tensor("factor"))
_SOFTMAX = Fixed(NAME, softmax.program)
_TARGET_TERMS = Fixed(NAME, target_terms.program)


def multiply(
    a: Tensor,
    b: Tensor,
    *,
    addend: Tensor | None = None,
    factor: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Return (a @ b + addend) * factor, rounded once: to a's dtype, or into `out`."""
    dtypes = (a.dtype if out is None else out.dtype,)
    # A float32 result is a partial sum, which will be rounded to the operands' dtype.
    product = Product(
        NAME, (), dtypes, formula=None if factor is None else _SCALED, sums_like_operands=True
    )
    call = call_of(product, {"a": a, "b": b, "bias": addend, "factor": factor})
    return operators.below_autograd(call._replace(out=out))[0]


def scale(matrix: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return matrix * factor, from one pass. torch takes twice as long where dtypes differ."""
    return operators.below_autograd(Call(Pointwise(NAME, _SCALED, (dtype,)), (matrix, factor)))[0]


def cross_entropy(
    chunk: Head, *, vocabulary: int, weights: Tensor | None, losses: Tensor, may_factor: bool
) -> LogitGradient | None:
    """Write the tokens' losses. With `weights`, return the gradient of their weighted sum."""
    if exponentials.apply_to(chunk):
        try:
            return exponentials.cross_entropy(chunk, vocabulary, weights, losses, may_factor)
        except NoKernelError as error:
            error.raise_if_strict()
    logits = multiply(chunk.input, chunk.weight.T, addend=chunk.bias)
    try:
        call = _SOFTMAX.call(
            {"logits": logits, "targets": chunk.target, "weights": weights, "losses": losses},
            numbers=(chunk.softcap or 0.0, chunk.label_smoothing),
            vocabulary=vocabulary,
            capped=chunk.softcap is not None,
            smoothed=chunk.label_smoothing != 0,
        )
        cache.run(call)
    except NoKernelError as error:
        error.raise_if_strict()
        _softmax_in_torch(logits, chunk, vocabulary, weights, losses)
    return None if weights is None else LogitGradient(logits)


def _softmax_in_torch(
    logits: Tensor, chunk: Head, vocabulary: int, weights: Tensor | None, losses: Tensor
) -> None:
    """The gradient is written out, since autograd is off inside an operator."""
    for start in range(0, len(logits), TOKENS_IN_TORCH):
        rows = slice(start, start + TOKENS_IN_TORCH)
        target, values = chunk.target[rows].long(), logits[rows, :vocabulary].to(chunk.wide)
        losses[rows] = losses_of(values, chunk._replace(target=target, ignore_index=-1))
        if weights is not None:
            slope: Any = 1
            if chunk.softcap is not None:
                tanh = torch.tanh(values / chunk.softcap)
                values, slope = chunk.softcap * tanh, 1 - tanh.square()
            is_target = target[:, None] == torch.arange(vocabulary, device=target.device)
            excess = values.softmax(1) - chunk.label_smoothing / vocabulary
            excess = torch.where(is_target, excess - (1 - chunk.label_smoothing), excess)
            gradient = excess * slope * weights[rows, None]
            logits[rows, :vocabulary] = gradient.where(target[:, None] >= 0, 0)
    logits[:, vocabulary:] = 0


def add_target_terms(
    chunk: Head, at_targets: Tensor, *, grad_input: Tensor | None, grad_weight: Tensor | None
) -> None:
    """Add the part of the two products that a factored gradient leaves out."""
    sorted_targets, order = chunk.target.sort(stable=True)
    tensors = {
        "input": chunk.input,
        "weight": chunk.weight,
        "grad_input": grad_input,
        "grad_weight": grad_weight,
        "sorted_targets": sorted_targets,
        "order": order,
        "at_targets": at_targets,
    }
    try:
        cache.run(_TARGET_TERMS.call(tensors))
    except NoKernelError as error:
        error.raise_if_strict()
        target = chunk.target.clamp(min=0)  # An ignored token's term is 0.
        if grad_input is not None:
            grad_input.addcmul_(at_targets[:, None], chunk.weight[target])
        if grad_weight is not None:
            grad_weight.index_add_(0, target, at_targets[:, None] * chunk.input)
