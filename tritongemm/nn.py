"""Modules on our kernels."""

import torch
from torch import Tensor

from tritongemm.ops.linear import check_activation, linear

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
        check_activation("Linear", activation)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.activation = activation

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias, activation=self.activation)

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", activation={self.activation}" if self.activation else "")


def _refuse_adapter(parent: torch.nn.Module, name: str, child: torch.nn.Module) -> None:
    """PEFT's adapters keep the layer that they wrap as `base_layer`, and add to its result."""
    if name != "base_layer" or not isinstance(child, Linear) or not child.activation:
        return
    if any(kind.__module__.startswith("peft.") for kind in type(parent).__mro__):
        raise ValueError(
            "Linear: a PEFT adapter would add its change after the layer's activation, "
            f"{child.activation}; give the activation a module of its own"
        )


torch.nn.modules.module.register_module_module_registration_hook(_refuse_adapter)
