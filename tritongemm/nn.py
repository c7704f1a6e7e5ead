"""`tritongemm.nn.Linear`: a linear layer on our kernels, with an optional activation."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from tritongemm.compat import callers, weight_readers
from tritongemm.dispatch import checks
from tritongemm.ops.linear import linear

__all__ = ["Linear"]

torch.fx.wrap("linear")  # Symbolic tracing records the call, and does not look inside it.


class Linear(torch.nn.Linear):
    """`torch.nn.Linear` and then an activation, with the same initialisation and `state_dict`."""

    # These defaults are for a layer whose `__class__` was set to this one.
    activation: str | None = None
    precision: str | None = None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str | None = None,
        precision: str | None = None,
    ) -> None:
        checks.activation("Linear", activation)
        checks.precision("Linear", precision, takes_fp8=True)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.activation, self.precision = activation, precision

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "activation" and value:
            weight_readers.insist_on_being_called(self)

    def forward(self, input: Tensor) -> Tensor:
        return linear(
            input, self.weight, self.bias, activation=self.activation, precision=self.precision
        )

    def extra_repr(self) -> str:
        options = {"activation": self.activation, "precision": self.precision}
        return super().extra_repr() + "".join(f", {name}={x}" for name, x in options.items() if x)

    @property
    def base_layer(self) -> NoReturn:
        """Refuse a PEFT adapter, which looks for this attribute in the layer that it wraps."""
        if self.activation and callers.is_inside("peft", "get_base_layer"):
            self._refuse("a PEFT adapter would add its change after")
        raise AttributeError("base_layer")

    def __getstate__(self) -> dict[str, Any]:
        """Refuse to have a batch norm folded in, which starts with a copy of the layer."""
        if self.activation and callers.is_inside("torch", "fuse_linear_bn_eval"):
            self._refuse("fuse_linear_bn_eval would move the batch norm in front of")
        return super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.activation:
            weight_readers.insist_on_being_called(self)

    def _refuse(self, mistake: str) -> NoReturn:
        raise ValueError(
            f"Linear: {mistake} the layer's activation, {self.activation}; "
            "give the activation a module of its own"
        )
