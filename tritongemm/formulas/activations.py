"""The activations that `linear` and `gated_linear` take by name."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from tritongemm.formulas.expression import Expression, apply


class Activation(NamedTuple):
    expression: Callable[[Expression], Expression]
    in_torch: Callable[[Tensor], Tensor]


def _gelu_tanh(x: Expression) -> Expression:
    """(1 + tanh(y)) / 2 is sigmoid(2y)."""
    linear = 2 * math.sqrt(2 / math.pi)
    return x * apply("rough_sigmoid", x * apply("fma", x * x, 0.044715 * linear, linear))


ACTIVATIONS = {
    "relu": Activation(partial(apply, "relu"), F.relu),
    "gelu": Activation(lambda x: x * apply("rough_normal_cdf", x), F.gelu),
    "gelu_tanh": Activation(_gelu_tanh, partial(F.gelu, approximate="tanh")),
    "silu": Activation(lambda x: x * apply("rough_sigmoid", x), F.silu),
}
