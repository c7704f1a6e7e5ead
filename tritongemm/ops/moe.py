"""`moe`: a whole layer of gated experts."""

from torch import Tensor

from tritongemm.dispatch import checks
from tritongemm.dispatch.description import HALVES, SECOND_PRODUCT
from tritongemm.formulas.expression import apply, formula, tensor
from tritongemm.formulas.operators import ACTIVATIONS
from tritongemm.formulas.reductions import PRODUCT
from tritongemm.mixture import routing
from tritongemm.mixture.layer import NAME, Gate, Layer

FORMULAS = {
    name: formula(apply(name, tensor(PRODUCT)) * tensor(SECOND_PRODUCT)).text
    for name in ACTIVATIONS
}


def moe(
    input: Tensor,
    gate_up_weight: Tensor,
    down_weight: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    *,
    activation: str = "silu",
) -> Tensor:
    """Send each token through the k experts that it chose, and return their weighted sum.

    An expert computes `(activation(x @ gate.T) * (x @ up.T)) @ down.T`. The layout is that of
    transformers: `input` is (..., H), `gate_up_weight` is (E, 2I, H) with the gate's rows first,
    `down_weight` is (E, H, I), and `top_k_index` and `top_k_weights` are (..., k). An index outside
    0 to E - 1, such as that of another rank's expert, adds nothing. The weights may be quantised.
    """
    checks.activation(NAME, activation, optional=False)
    layer = Layer(input, gate_up_weight, down_weight, top_k_index, top_k_weights)
    return routing.run(layer, Gate(FORMULAS[activation], (), HALVES))
