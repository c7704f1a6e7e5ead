"""The activations in torch's own operators, for wherever the fused epilogue cannot go."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


def finish(name: str | None, x: Tensor, up: Tensor | None, residual: Tensor | None) -> Tensor:
    """activation(x) * up + residual."""
    x = x if name is None else FUNCTIONS[name](x)
    x = x if up is None else x * up
    return x if residual is None else x + residual


def times_slope(name: str | None, x: Tensor, change: Tensor) -> Tensor:
    """change * activation'(x). It has derivatives of its own."""
    if name == "relu":
        return torch.ops.aten.threshold_backward(change, x, 0)
    if name == "silu":  # torch's silu_backward has none.
        sigmoid = x.sigmoid()
        return change * sigmoid * (1 + x * (1 - sigmoid))
    if name is None:
        return change
    approximate = "tanh" if name == "gelu_tanh" else "none"
    return torch.ops.aten.gelu_backward(change, x, approximate=approximate)
