"""Modules on our kernels."""

import torch
from torch import Tensor

from tritongemm import checks
from tritongemm.functional import linear

__all__ = ["Linear"]

torch.fx.wrap("linear")  # Symbolic tracing records the call, and does not look inside it.


class Linear(torch.nn.Linear):
    """`torch.nn.Linear` and then an activation, with the same initialisation and `state_dict`."""

    activation: str | None = None  # Also for a layer whose `__class__` was set to this one.

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str | None = None,
    ) -> None:
        checks.activation("Linear", activation)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.activation = activation

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias, activation=self.activation)

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", activation={self.activation}" if self.activation else "")
