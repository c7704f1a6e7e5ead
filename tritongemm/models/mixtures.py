"""The forward of transformers' modules of experts, for `accelerate()` and `from_pretrained`."""

from typing import Any

import torch
from torch import Tensor

from tritongemm.compat import experts as interface
from tritongemm.mixture import routing, unfused
from tritongemm.mixture.layer import Layer
from tritongemm.models import gates

DOWN = "down_proj"  # The name of the second stack of weights. A stack's bias is `{name}_bias`.


def up_name(module: Any) -> str:
    """Name the first stack of weights."""
    return "gate_up_proj" if module.has_gate else "up_proj"


def forward(
    module: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    *,
    is_gate_checked: bool = False,
) -> Tensor:
    """Compute the mixture, given the tokens, each one's experts, and those experts' shares.

    A gate that asks what its input is may act otherwise on a stand-in. So one that is not
    transformers' own is fused only if the caller has checked that on a sample.
    """
    name, input = up_name(module), hidden_states
    up, down = getattr(module, name), getattr(module, DOWN)
    biases: Any = [getattr(module, f"{x}_bias") if module.has_bias else None for x in (name, DOWN)]
    are_stacked = isinstance(up, Tensor) and isinstance(down, Tensor)
    if are_stacked and input.dtype != up.dtype and not torch.is_autocast_enabled(input.device.type):
        input = input.to(up.dtype)  # As transformers does.
    layer = Layer._make(
        (input, up, down, top_k_index, top_k_weights, *biases, module.is_transposed)
    )
    norm, may_trace = interface.norm(module), is_gate_checked or interface.has_stock_gate(module)
    if not are_stacked:
        result = unfused.run(layer, interface.activation(module), norm)
    elif norm is None and may_trace and (gate := gates.of(module, layer)):
        result = routing.run(layer, gate)
    else:
        heads = 2 if module.has_gate else 1
        result = routing.run_with_functions(layer, interface.activation(module), norm, heads)
    return result.to(hidden_states.dtype)
