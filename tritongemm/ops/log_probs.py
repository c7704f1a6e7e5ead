"""`linear_log_probs`: each token's log-probability and entropy, from an epilogue that reduces."""

import functools
import math
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from tritongemm.compat import dynamo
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
    temperature: float = 1.0,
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
    if target.is_floating_point():
        raise RuntimeError(f"{NAME}: target must hold class indices, not {target.dtype}")
    checks.check_target_shape(NAME, input, weight, target)

    both = functools.partial(
        _both, _known(temperature), softcap and _known(softcap), int(ignore_index)
    )
    tensors = input, weight, bias, target.long()
    if sharding.is_distributed(*tensors):
        stacked = distributed.on_each_rank(lambda *x: torch.stack(both(*x), -1), *tensors, False)
        return stacked[..., 0], stacked[..., 1]
    return both(*tensors)


def _known(number: Any) -> float:
    """Dynamo may have made a symbol of it, and an operator's numbers must be constants."""
    return dynamo.guarded(float(number)) if torch.compiler.is_dynamo_compiling() else float(number)


def _both(
    temperature: float,
    softcap: float | None,
    ignore_index: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
) -> tuple[Tensor, Tensor]:
    vocabulary, width = weight.shape
    checks.check_target_range(NAME, target, vocabulary, ignore_index)
    is_huge = dynamo.decided(vocabulary > MAX_FLOAT32_POSITION)
    dtype = torch.int32 if is_huge else torch.float32
    columns = torch.arange(vocabulary, dtype=dtype, device=input.device)
    # An ignored token's input may be anything, and 0 times a NaN would spoil the weight's gradient.
    is_ignored = target == ignore_index
    rows = input.masked_fill(is_ignored[..., None], 0).reshape(target.numel(), width)
    tensors = [rows, weight.t(), columns, target.reshape(-1, 1).clamp(0, vocabulary - 1)]
    steps = _text(bias is not None, softcap is not None, temperature != 1, is_huge)
    dtypes, numbers = (wide(input.dtype),) * 2, (1 / temperature, softcap or 0.0)
    results = written.run(
        NAME, steps, dtypes, tensors if bias is None else [*tensors, bias], numbers
    )
    log_probs, entropy = (x.view(target.shape).masked_fill(is_ignored, 0) for x in results)
    return log_probs, entropy


@dynamo.run_while_tracing
def _text(*options: bool) -> str:
    return _formula(*options)


@functools.cache
def _formula(has_bias: bool, is_capped: bool, has_temperature: bool, is_huge: bool) -> str:
    """Its inputs are each column's position, the targets and the bias."""
    logits = tensor(PRODUCT) + tensor("x2") if has_bias else tensor(PRODUCT)
    logits = capped(logits, number(1))[0] if is_capped else logits
    logits = logits * number(0) if has_temperature else logits
    kind, row = INT if is_huge else FLOAT, Extent((COLUMNS,))
    is_target = apply("eq", tensor("x0", kind), tensor("x1", kind))
    at_target = reduce("sum", where(is_target, logits, 0), row)
    return formula(
        at_target - reduce("logsumexp", logits, row), reduce("entropy", logits, row)
    ).text


def _check_options(temperature: Any, ignore_index: Any) -> None:
    if not isinstance(ignore_index, Integral):
        raise TypeError(f"{NAME}: ignore_index must be an integer, not {ignore_index!r}")
    if not isinstance(temperature, Real):
        raise TypeError(f"{NAME}: temperature must be a number, not {temperature!r}")
    if not 0 < float(temperature) < math.inf:
        raise ValueError(f"{NAME}: temperature must be positive and finite, not {temperature}")
