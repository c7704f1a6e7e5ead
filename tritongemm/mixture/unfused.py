"""A layer of experts as two grouped products with torch's operators around them.

It copies the tokens for each choice, but it has every derivative, and takes any gate.
"""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from tritongemm.dispatch import reference, routing
from tritongemm.dispatch.description import SECOND_PRODUCT, paired_columns
from tritongemm.dispatch.product import Product
from tritongemm.formulas import evaluation
from tritongemm.formulas.parsing import parse
from tritongemm.formulas.reductions import PRODUCT
from tritongemm.mixture import steps
from tritongemm.mixture.layer import NAME, Gate, Layer
from tritongemm.runtime.call import Call

GROUPED = Product(NAME, others=("offsets",))


def run(layer: Layer, gate: Gate | Callable[[Tensor], Tensor]) -> Tensor:
    """Compute a checked layer whose input is a matrix. A function is given all the heads."""
    tokens, places, ends = steps.sorted_in_torch(layer.top_k_index, layer.experts)

    def project(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        rows = routing.run(Call(GROUPED, (rows, layer.as_operand(weight), None, ends)))
        if bias is None:
            return rows
        return rows + reference.bias_of_each_row(bias, ends, rows.shape[0]).to(rows.dtype)

    apply_gate = partial(_in_torch, gate) if isinstance(gate, Gate) else gate
    hidden = apply_gate(project(layer.input[tokens], layer.gate_up_weight, layer.gate_up_bias))
    values = project(hidden, layer.down_weight, layer.down_bias)
    return steps.summed_in_torch(values, places, layer.top_k_weights)


def _in_torch(gate: Gate, both: Tensor) -> Tensor:
    heads = {PRODUCT: both}
    if gate.pairing:
        first, second = paired_columns(gate.pairing, both.shape[1])
        heads = {PRODUCT: both[:, first], SECOND_PRODUCT: both[:, second]}
    formula, shape = parse(gate.formula), heads[PRODUCT].shape
    return evaluation.results(formula, heads, gate.numbers, shape, [both.dtype])[0]
