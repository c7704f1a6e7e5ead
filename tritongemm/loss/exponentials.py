"""A chunk's logits with the softmax's exponentials in their epilogue, for bf16.

`kernels/loss/normalising.py` has the method, and the launches on either side of the product.
"""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from tritongemm.dispatch.product import Product, call_of
from tritongemm.formulas.expression import apply, formula, number, tensor, where
from tritongemm.formulas.partial_reductions import over, per_part
from tritongemm.formulas.reductions import PRODUCT
from tritongemm.kernels.device import rows
from tritongemm.kernels.loss import normalising
from tritongemm.loss.head import MAX_FLOAT32_POSITION, NAME, Head, capped
from tritongemm.runtime import cache
from tritongemm.runtime.fixed import Fixed
from tritongemm.spec.formula import Parts
from tritongemm.spec.layout import COLUMNS

# How far a logit may be above its shift. e⁴⁰ is 2⁵⁸, which leaves half of float32's range for the
# sums and products that follow. Only a token whose loss is over 40 has such a logit.
HEADROOM = 40.0
STRIPS = Parts(COLUMNS, normalising.STRIP.value)

_TARGET_LOGITS = Fixed(NAME, normalising.target_logits_program)
_NORMALISE = Fixed(NAME, normalising.normalise_program)


class LogitGradient(NamedTuple):
    """The gradient of a chunk's logits: `values` itself, or `values` and two vectors as factors."""

    values: Tensor
    scales: Tensor | None = None  # Each row of `values` is to be multiplied by its scale.
    at_targets: Tensor | None = None  # Of each row's target column, where `values` is 0.


def can_take(chunk: Head) -> bool:
    """Whether this method can compute the chunk's loss."""
    # float16 lacks the range for it, and smoothing would need a second dense term.
    if chunk.input.dtype != torch.bfloat16 or chunk.label_smoothing:
        return False
    has_dense_rows = chunk.weight.stride(1) == 1 and chunk.weight.shape[1] > 1
    return has_dense_rows and len(chunk.weight) <= MAX_FLOAT32_POSITION


@functools.cache
def _product(*, is_capped: bool, is_padded: bool, has_gradient: bool) -> Product:
    """Describe the product of the logits, whose epilogue takes their exponentials.

    Its results are the exponentials, if a gradient needs them, and the strips' shifts and sums.
    The target is left out of the sums, and is 0 among the exponentials, which include the cap's
    slope. The call's numbers are the cap and the size of the vocabulary.
    """
    logits, floor = tensor(PRODUCT), tensor("target_logits")
    if is_capped:
        (logits, slope), (floor, _) = capped(logits, number(0)), capped(floor, number(0))
    if is_padded:
        logits = where(tensor("columns") < number(1), logits, -math.inf)
    floor = apply("maximum", floor, rows.LOWEST.value)
    shift = apply("maximum", floor, over("max", logits, STRIPS) - HEADROOM)
    is_target = apply("eq", tensor("columns"), tensor("targets"))
    powers = where(is_target, 0, apply("quick_exp", logits - shift))
    outputs = [powers * slope if is_capped else powers] * has_gradient
    outputs += [per_part(x, STRIPS) for x in (shift, over("sum", powers, STRIPS))]
    dtypes = *[torch.bfloat16] * has_gradient, torch.float32, torch.float32
    steps = formula(*outputs)
    return Product(NAME, (), dtypes, formula=steps, takes_weights=True, sums_like_operands=True)


def cross_entropy(
    chunk: Head, vocabulary: int, weights: Tensor | None, losses: Tensor, may_factor: bool
) -> LogitGradient | None:
    """Do the work of `steps.cross_entropy`, or raise NoKernelError and leave that to the caller."""
    input, weight, bias, targets = chunk[:4]
    target_logits, cap = torch.empty_like(losses), chunk.softcap or 0.0
    shared = {"targets": targets, "target_logits": target_logits}
    cache.run(_TARGET_LOGITS.call({"input": input, "weight": weight, "bias": bias, **shared}))

    is_capped, is_padded = chunk.softcap is not None, vocabulary < len(weight)
    product = _product(is_capped=is_capped, is_padded=is_padded, has_gradient=weights is not None)
    named = {"a": input, "b": weight, "bias": bias}
    named |= {name: x[:, None] for name, x in shared.items()}
    named["columns"] = torch.arange(len(weight), dtype=torch.float32, device=weight.device)
    *powers, shifts, sums = cache.run(call_of(product, named, (cap, float(vocabulary))))

    values = powers[0] if powers else None
    is_factored = may_factor and values is not None
    scales, at_targets = (torch.empty_like(losses) if is_factored else None for _ in range(2))
    tensors = {"shifts": shifts, "sums": sums, "values": values, **shared, "weights": weights}
    tensors |= {"losses": losses, "scales": scales, "at_targets": at_targets}
    cache.run(_NORMALISE.call(tensors, (cap,), capped=is_capped))
    return None if values is None else LogitGradient(values, scales, at_targets)
