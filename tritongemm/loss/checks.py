"""The checks that `linear_cross_entropy` and `linear_log_probs` share."""

import math
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from tritongemm.compat import dispatcher, dynamo
from tritongemm.dispatch import checks

INDICES = torch.int64, torch.int32, torch.uint8


def check_softcap(name: str, softcap: Any) -> None:
    if softcap is not None and not isinstance(softcap, Real):
        raise TypeError(f"{name}: softcap must be a number or None, not {softcap!r}")
    if softcap is not None and not 0 < float(softcap) < math.inf:
        raise ValueError(f"{name}: softcap must be positive and finite, not {softcap}")


def check_operands(name: str, input: Any, weight: Any, bias: Any, target: Any) -> None:
    checks.tensor(name, target)
    checks.tensors(name, input, weight, bias, target)
    if weight.dim() < 2:
        raise RuntimeError(f"{name}: linear_weight must be 2-D or more, not {tuple(weight.shape)}")
    classes, width = weight.shape[0], weight.shape[-1]
    checks.Shapes(name, input.shape, (width, classes), b_is_weight=True).matrix()
    checks.same_dtype(name, input, weight)
    if input.dtype not in checks.FLOATS:
        raise RuntimeError(
            f"{name}: the operands must be one of {checks.FLOATS}, not {input.dtype}"
        )
    if classes == 0:
        raise RuntimeError(f"{name}: linear_weight has no rows, so there are no classes")
    if bias is not None and (bias.shape != weight.shape[:-1] or bias.dtype != input.dtype):
        raise RuntimeError(
            f"{name}: linear_bias must be {tuple(weight.shape[:-1])} of {input.dtype}, "
            f"not {tuple(bias.shape)} of {bias.dtype}"
        )


def check_target_shape(name: str, input: Tensor, weight: Tensor, target: Tensor) -> None:
    if target.dtype not in (*INDICES, *checks.FLOATS):
        raise RuntimeError(
            f"{name}: target must hold class indices in int64, int32 or uint8, or probabilities, "
            f"not {target.dtype}"
        )
    if target.is_floating_point():
        shape = *input.shape[:-1], *weight.shape[:-1]
        if dynamo.shapes_differ(tuple(target.shape), shape):
            raise RuntimeError(
                f"{name}: a target of {target.dtype} holds probabilities, not class indices, and "
                f"needs the logits' shape {shape}, not {tuple(target.shape)}"
            )
        return
    shape = *input.shape[:-1], *weight.shape[1:-1]
    if dynamo.shapes_differ(tuple(target.shape), shape):
        raise ValueError(
            f"{name}: an input of shape {tuple(input.shape)} needs a target of shape "
            f"{shape}, not {tuple(target.shape)}"
        )


def check_target_range(name: str, target: Tensor, vocabulary: int, ignore_index: int) -> None:
    """Raise if a target names no class.

    As in torch, a GPU gets a device-side assertion, since an exception would have to wait for it.
    """
    is_right = (target == ignore_index) | ((target >= 0) & (target < vocabulary))
    if not (target.is_cpu and dispatcher.is_eager()):
        dispatcher.assert_on_device(is_right.all(), f"{name}: a target is out of bounds")
    elif not is_right.all():
        wrong = int(target[~is_right][0])
        raise IndexError(f"{name}: Target {wrong} is out of bounds for {vocabulary} classes")
