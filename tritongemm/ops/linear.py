"""A transformer's layers: `linear` with an activation and a residual, and `gated_linear`."""

from torch import Tensor

from tritongemm.dispatch import checks, routing
from tritongemm.dispatch.product import Product
from tritongemm.runtime.call import Call

# Making one of these on each call would take a seventh of a warm call's time.
USUAL = Product("linear", others=("residual",), takes_weights=True)
_SWIGLU = Product("gated_linear", others=("second_b",), activation="silu", takes_weights=True)


def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
    precision: str | None = None,
) -> Tensor:
    """activation(input @ weight.T + bias) + residual, in one kernel.

    `activation` is "relu", "gelu", "gelu_tanh" or "silu". With neither it nor a residual, this is
    `torch.nn.functional.linear`. With `precision="fp8"` the product and both of its gradients run
    on the fp8 tensor cores.
    """
    product = USUAL
    if activation is not None or precision is not None:
        product = Product("linear", USUAL.others, (), precision, activation, takes_weights=True)
    return routing.run(Call(product, (input, weight, bias, residual)))


def gated_linear(
    input: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    *,
    activation: str = "silu",
    precision: str | None = None,
) -> Tensor:
    """activation(input @ gate_weight.T) * (input @ up_weight.T), in one kernel: SwiGLU or GeGLU."""
    checks.tensor("gated_linear", up_weight)
    product = _SWIGLU
    if activation != "silu" or precision is not None:
        product = _SWIGLU._replace(activation=activation, precision=precision)
    return routing.run(Call(product, (input, gate_weight, None, up_weight)))
