"""`linear_log_probs`: each token's log-probability and entropy, from an epilogue that reduces."""

import functools
import math
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from tritongemm.compat import dispatcher, dynamo
from tritongemm.dispatch import operators, sharding, written
from tritongemm.dispatch.description import wide
from tritongemm.formulas.expression import apply, formula, number, tensor, where
from tritongemm.formulas.reductions import PRODUCT, Extent, reduce
from tritongemm.loss import checks, distributed
from tritongemm.loss.head import MAX_FLOAT32_POSITION, capped
from tritongemm.spec.formula import FLOAT, INT
from tritongemm.spec.layout import COLUMNS

NAME = "linear_log_probs"


def linear_log_probs(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    temperature: float | Tensor = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
) -> tuple[Tensor, Tensor]:
    """Return each target's log-probability, and the entropy of each token's distribution.

    The logits are `F.linear(input, linear_weight, linear_bias)`, then capped as
    `softcap * tanh(logits / softcap)`, and then divided by `temperature`. They are never stored.

    Both results have the target's shape and have gradients. They are float32, or float64 for
    float64 operands. A token whose target is `ignore_index` gets 0 for both.
    """
    _check_options(temperature, ignore_index)
    checks.check_softcap(NAME, softcap)
    input, weight, bias = (operators.autocast(x) for x in (input, linear_weight, linear_bias))
    checks.check_operands(NAME, input, weight, bias, target)
    if weight.dim() != 2:
        raise RuntimeError(f"{NAME}: linear_weight must be 2-D, not {tuple(weight.shape)}")
    if target.dtype not in checks.INDICES:
        raise RuntimeError(
            f"{NAME}: target must hold class indices in int64, int32 or uint8, not {target.dtype}"
        )
    checks.check_target_shape(NAME, input, weight, target)

    # As a tensor, a temperature that changes at each step needs no new graph of a compiler.
    scale = None
    if isinstance(temperature, Tensor) or dynamo.decided(temperature != 1):
        scale = torch.ones((), dtype=wide(input.dtype), device=input.device) / temperature
    both = functools.partial(_both, scale, softcap and _known(softcap), int(ignore_index))
    tensors = input, weight, bias, target.long()
    if sharding.is_distributed(*tensors):
        stacked = distributed.on_each_rank(lambda *x: torch.stack(both(*x), -1), *tensors, False)
        return stacked[..., 0], stacked[..., 1]
    return both(*tensors)


def _known(number: Any) -> float:
    """Return a number as the constant that an operator needs, even if Dynamo made it a symbol."""
    return dynamo.guarded(float(number)) if torch.compiler.is_dynamo_compiling() else float(number)


def _both(
    scale: Tensor | None,
    softcap: float | None,
    ignore_index: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
) -> tuple[Tensor, Tensor]:
    """Return the log-probabilities and the entropies, for checked tensors on one device."""
    vocabulary, width = weight.shape
    if not dispatcher.is_transformed():  # vmap has no assertions, but `gather` below checks too.
        checks.check_target_range(NAME, target, vocabulary, ignore_index)
    is_huge = dynamo.decided(vocabulary > MAX_FLOAT32_POSITION)
    dtype = torch.int32 if is_huge else torch.float32
    columns = torch.arange(vocabulary, dtype=dtype, device=input.device)
    # An ignored token's input may be anything, and 0 times a NaN would spoil the weight's gradient.
    is_ignored = target == ignore_index
    rows = input.masked_fill(is_ignored[..., None], 0).reshape(target.numel(), width)
    at_targets = columns.gather(0, target.masked_fill(is_ignored, 0).flatten())[:, None]
    tensors = [x for x in (rows, weight.t(), columns, at_targets, bias, scale) if x is not None]
    steps = _text(bias is not None, softcap is not None, scale is not None, is_huge)
    results = written.run(NAME, steps, (wide(input.dtype),) * 2, tensors, (softcap or 0.0,))
    log_probs, entropy = (x.view(target.shape).masked_fill(is_ignored, 0) for x in results)
    return log_probs, entropy


@dynamo.run_while_tracing
def _text(*options: bool) -> str:
    """Call `_formula` outside the graph. Dynamo would trace through its cache."""
    return _formula(*options)


@functools.cache
def _formula(has_bias: bool, is_capped: bool, is_scaled: bool, is_huge: bool) -> str:
    """Return the text of the epilogue that computes both results.

    Its inputs are each column's position, the targets, and then any bias and any scale.
    """
    logits = tensor(PRODUCT) + tensor("x2") if has_bias else tensor(PRODUCT)
    logits = capped(logits, number(0))[0] if is_capped else logits
    logits = logits * tensor(f"x{2 + has_bias}") if is_scaled else logits
    kind, row = INT if is_huge else FLOAT, Extent((COLUMNS,))
    is_target = apply("eq", tensor("x0", kind), tensor("x1", kind))
    at_target = reduce("sum", where(is_target, logits, 0), row)
    return formula(
        at_target - reduce("logsumexp", logits, row), reduce("entropy", logits, row)
    ).text


def _check_options(temperature: Any, ignore_index: Any) -> None:
    if not isinstance(ignore_index, Integral):
        raise TypeError(f"{NAME}: ignore_index must be an integer, not {ignore_index!r}")
    if isinstance(temperature, Tensor):
        if temperature.dim() or temperature.requires_grad:
            raise ValueError(f"{NAME}: a tensor for temperature must be 0-D, and need no gradient")
    elif not isinstance(temperature, Real):
        raise TypeError(f"{NAME}: temperature must be a number, not {temperature!r}")
    elif not 0 < float(temperature) < math.inf:
        raise ValueError(f"{NAME}: temperature must be positive and finite, not {temperature}")
