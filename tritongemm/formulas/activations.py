"""The activations that `linear` and `gated_linear` take by name."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch import Tensor

from tritongemm.formulas.expression import Expression, apply
from tritongemm.formulas.operators import OPERATORS


class Activation(NamedTuple):
    expression: Callable[[Expression], Expression]
    in_torch: Callable[[Tensor], Tensor]


ACTIVATIONS = {
    name: Activation(partial(apply, name), OPERATORS[name].in_torch)
    for name in ("relu", "gelu", "gelu_tanh", "silu")
}
