"""`linear_cross_entropy`: its checks, and the choice of what runs."""

import math
from functools import partial
from numbers import Integral, Real
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tritongemm.dispatch import checks, operators, sharding
from tritongemm.loss import autograd, distributed
from tritongemm.loss.checks import check_operands, check_softcap, check_target_shape
from tritongemm.loss.head import NAME, Head, unfused, widened_and_capped
from tritongemm.ops.linear import linear
from tritongemm.runtime.call import NoKernelError

REDUCTIONS = ("mean", "sum", "none")
DEFAULT_IGNORE_INDEX = -100  # What None stands for in torch.


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    options: Any = None,
) -> Tensor:
    """`F.cross_entropy` of `F.linear(input, linear_weight, linear_bias).float()`, in less memory.

    `input` is (..., width), `linear_weight` is (vocabulary, width), and `target` is (...), of class
    indices. `weight` has a factor for each class. With `softcap`, the logits first become
    `softcap * tanh(logits / softcap)`. The result is float32, or float64 for float64 operands.

    It takes all that `F.linear_cross_entropy` does. `options` steers only torch's own chunks, so it
    has no effect.

    Where a gradient may be wanted, most of it is computed here. Evaluate under `torch.no_grad()`.
    """
    ignore_index = DEFAULT_IGNORE_INDEX if ignore_index is None else ignore_index
    _check_options(reduction, ignore_index, label_smoothing, softcap, options)
    input, linear_weight, bias = (
        operators.autocast(x) for x in (input, linear_weight, linear_bias)
    )
    check_operands(NAME, input, linear_weight, bias, target)
    _check_class_weights(input, linear_weight, target, weight)
    check_target_shape(NAME, input, linear_weight, target)
    loss = Loss(
        ignore_index=int(ignore_index),
        label_smoothing=float(label_smoothing),
        softcap=None if softcap is None else float(softcap),
        summed=reduction != "none",
    )
    target = target if target.is_floating_point() else target.long()
    tensors = input, linear_weight, bias, target
    is_smoothed_by_class = weight is not None and label_smoothing != 0
    if target.is_floating_point() or linear_weight.dim() > 2 or is_smoothed_by_class:
        return _in_two_steps(loss, tensors, weight, reduction)

    class_weights = None if weight is None else distributed.whole(weight).detach()
    run = loss.run if class_weights is None else partial(_weighted, loss, class_weights)
    if sharding.is_distributed(*tensors):
        result = distributed.on_each_rank(run, *tensors, loss.summed)
    else:
        result = run(*tensors)
    return _mean(result, loss, target, class_weights) if reduction == "mean" else result


def _mean(total: Tensor, loss: "Loss", target: Tensor, class_weights: Tensor | None) -> Tensor:
    """Divide the sum by the tokens' count. With none it is NaN with zero gradients, as in torch."""
    if class_weights is None:
        count = (target != loss.ignore_index).sum()
    else:
        count = _token_weights(loss, class_weights, distributed.whole(target), total.dtype).sum()
    if sharding.is_distributed(total):
        count = distributed.replicated(count, like=total)
    is_empty = count == 0
    return (total / count.masked_fill(is_empty, 1)).masked_fill(is_empty, math.nan)


def _token_weights(loss: "Loss", class_weights: Tensor, target: Tensor, dtype: Any) -> Tensor:
    """Return each token's class weight. A target out of range is left for the loss to report."""
    weights = class_weights.take(target.clamp(0, len(class_weights) - 1)).to(dtype)
    return weights.masked_fill(target == loss.ignore_index, 0)


def _weighted(loss: "Loss", class_weights: Tensor, *tensors: Any) -> Tensor:
    """Run the loss, with each token's part multiplied by the weight of its target."""
    *_, target = tensors
    losses = loss._replace(summed=False).run(*tensors)
    losses = losses * _token_weights(loss, class_weights, target, losses.dtype)
    return losses.sum() if loss.summed else losses


def _in_two_steps(loss: "Loss", tensors: Any, class_weights: Any, reduction: str) -> Tensor:
    """Run our product and then torch's loss, for the arguments that the fused steps do not take."""
    input, weight, bias, target = tensors
    leading, of_classes = input.shape[:-1], weight.shape[:-1]
    if weight.dim() > 2:
        weight, bias = weight.flatten(0, -2), None if bias is None else bias.flatten()
    logits = widened_and_capped(linear(input, weight, bias), loss.softcap)
    tokens = math.prod(leading)
    target = target.reshape(tokens, *target.shape[len(leading) :])
    result = F.cross_entropy(
        logits.reshape(tokens, *of_classes),
        target.to(logits.dtype) if target.is_floating_point() else target,
        None if class_weights is None else class_weights.to(logits.dtype),
        ignore_index=loss.ignore_index,
        reduction=reduction,
        label_smoothing=loss.label_smoothing,
    )
    return result if loss.summed else result.reshape((*leading, *of_classes[1:]))


class Loss(NamedTuple):
    """The options of one loss, which is either each token's own or their sum."""

    ignore_index: int
    label_smoothing: float
    softcap: float | None
    summed: bool

    def run(self, input: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor) -> Tensor:
        """Compute the loss of checked tensors, fused where the operator takes them."""
        matrix = input.reshape(target.numel(), input.shape[-1])
        options = self.ignore_index, self.label_smoothing, self.softcap
        head = Head(matrix, weight, bias, target.reshape(-1), *options)
        try:
            result = _by_operator(head, self.summed)
        except NoKernelError:  # `linear` may know such a weight, and if not it heeds `strict`.
            result = unfused(head, self.summed)
        return result if self.summed else result.reshape(target.shape)


def _by_operator(head: Head, summed: bool) -> Tensor:
    """Call the fused loss's operator. Raise NoKernelError for tensors that it cannot take."""
    tensors = head.input, head.weight, head.bias, head.target
    if any(checks.is_quantized(x) for x in tensors):
        raise NoKernelError(f"{NAME}: no kernel for a quantised weight")
    if head.input.device.type not in ("cuda", "cpu", "meta"):
        raise NoKernelError(f"{NAME}: no operator for tensors on {head.input.device}")
    subclasses = checks.subclasses(NAME, tensors)
    try:
        return autograd.cross_entropy(*head, summed)
    except Exception as error:
        checks.raise_if_refusal(NAME, subclasses, error)
        raise


def _check_options(
    reduction: Any, ignore_index: Any, label_smoothing: Any, softcap: Any, options: Any
) -> None:
    # The class is known by its name, since older versions of torch do not have it.
    if options is not None and type(options).__name__ != "LinearCrossEntropyOptions":
        raise TypeError(f"{NAME}: options must be LinearCrossEntropyOptions, not {options!r}")
    if reduction not in REDUCTIONS:
        raise ValueError(f"{NAME}: reduction must be one of {REDUCTIONS}, not {reduction!r}")
    if not isinstance(ignore_index, Integral):
        raise TypeError(f"{NAME}: ignore_index must be an integer or None, not {ignore_index!r}")
    if not isinstance(label_smoothing, Real):
        raise TypeError(f"{NAME}: label_smoothing must be a number, not {label_smoothing!r}")
    if not 0 <= float(label_smoothing) <= 1:
        raise RuntimeError(f"{NAME}: label_smoothing must be from 0 to 1, not {label_smoothing}")
    check_softcap(NAME, softcap)


def _check_class_weights(input: Tensor, weight: Tensor, target: Tensor, class_weights: Any) -> None:
    if class_weights is None:
        return
    checks.tensors(NAME, input, class_weights)
    classes = weight.shape[0]
    if class_weights.shape != (classes,) or class_weights.dtype not in checks.FLOATS:
        raise RuntimeError(
            f"{NAME}: weight must be ({classes},) of floats, a factor for each class, "
            f"not {tuple(class_weights.shape)} of {class_weights.dtype}"
        )
    if class_weights.requires_grad and torch.is_grad_enabled() and not target.is_floating_point():
        raise RuntimeError(f"{NAME}: as in torch, weight has no gradient, so it cannot require one")
