"""The one form that every public function's arguments take."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritongemm.problem import Config


class Call(NamedTuple):
    """out = alpha * a @ b + beta * bias, as the user asked for it: nothing is checked yet."""

    name: str  # The function that was called, for its rules and its error messages.
    a: Tensor
    b: Tensor
    bias: Tensor | None = None
    alpha: Any = 1
    beta: Any = 1
    out_dtype: torch.dtype | None = None
    precision: str | None = None
    out: Tensor | None = None
    config: Config | None = None
