"""Modules on our kernels."""

import torch
from torch import Tensor

from tritongemm.functional import linear

__all__ = ["Linear"]

torch.fx.wrap("linear")  # Symbolic tracing records the call, and does not look inside it.


class Linear(torch.nn.Linear):
    """`torch.nn.Linear`, with the same arguments, initialisation and `state_dict`."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)
