"""What is done to one chunk of tokens. Where a step has no kernel, or none yet, torch does it.

A chunk is a `Head` whose ignored targets are -1, and whose weight and bias may be padded with
zeros past the vocabulary.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from tritongemm.dispatch import operators
from tritongemm.dispatch.pointwise import Pointwise
from tritongemm.dispatch.product import Product, call_of
from tritongemm.formulas.expression import formula, tensor
from tritongemm.formulas.reductions import PRODUCT
from tritongemm.kernels.loss import softmax, target_terms
from tritongemm.loss import exponentials
from tritongemm.loss.exponentials import LogitGradient
from tritongemm.loss.head import NAME, Head, widened_and_capped
from tritongemm.runtime.call import Call, NoKernelError
from tritongemm.runtime.fixed import Fixed

# torch takes this many tokens at once, since its loss makes several float32 copies of the logits.
TOKENS_IN_TORCH = 128

_SCALED = formula(tensor(PRODUCT) * tensor("factor"))


class Softmax(Fixed):
    """Writes the tokens' losses. With weights, it also turns the logits into their gradient."""

    def reference(self, call: Call) -> list[Tensor]:
        """Compute it in torch. The gradient is written out, since an operator has no autograd."""
        logits, targets, weights, losses = call.tensors
        (softcap, smoothing), vocabulary = call.numbers, dict(self.constants)["vocabulary"]
        for start in range(0, len(logits), TOKENS_IN_TORCH):
            rows = slice(start, start + TOKENS_IN_TORCH)
            target = targets[rows].long()
            values = widened_and_capped(logits[rows, :vocabulary], softcap or None)
            losses[rows] = F.cross_entropy(
                values, target, reduction="none", ignore_index=-1, label_smoothing=smoothing
            )
            if weights is not None:
                slope = 1 - (values / softcap).square() if softcap else 1
                is_target = target[:, None] == torch.arange(vocabulary, device=target.device)
                excess = values.softmax(1) - smoothing / vocabulary
                excess = torch.where(is_target, excess - (1 - smoothing), excess)
                gradient = excess * slope * weights[rows, None]
                logits[rows, :vocabulary] = gradient.where(target[:, None] >= 0, 0)
        logits[:, vocabulary:] = 0
        return []


class TargetTerms(Fixed):
    """Adds the terms of each token's target to the gradients of the input and the weight."""

    def reference(self, call: Call) -> list[Tensor]:
        input, weight, grad_input, grad_weight, sorted_targets, order, at_targets = call.tensors
        target = sorted_targets[order.argsort()].clamp(min=0)  # An ignored token's term is 0.
        if grad_input is not None:
            grad_input.addcmul_(at_targets[:, None], weight[target])
        if grad_weight is not None:
            grad_weight.index_add_(0, target, at_targets[:, None] * input)
        return []


_SOFTMAX = Softmax(NAME, softmax.program)
_TARGET_TERMS = TargetTerms(NAME, target_terms.program)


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
    if exponentials.can_take(chunk):
        try:
            return exponentials.cross_entropy(chunk, vocabulary, weights, losses, may_factor)
        except NoKernelError as error:
            error.raise_if_strict()
    logits = multiply(chunk.input, chunk.weight.T, addend=chunk.bias)
    call = _SOFTMAX.call(
        {"logits": logits, "targets": chunk.target, "weights": weights, "losses": losses},
        numbers=(chunk.softcap or 0.0, chunk.label_smoothing),
        vocabulary=vocabulary,
        capped=chunk.softcap is not None,
        smoothed=chunk.label_smoothing != 0,
    )
    operators.below_autograd(call)
    return None if weights is None else LogitGradient(logits)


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
    operators.below_autograd(_TARGET_TERMS.call(tensors))
