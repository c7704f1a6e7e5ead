"""Modules on our kernels."""

import torch
from torch import Tensor

from tritongemm.functional import linear

__all__ = ["Linear"]


class Linear(torch.nn.Linear):
    """`torch.nn.Linear`, with the same arguments, initialisation and `state_dict`."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)
