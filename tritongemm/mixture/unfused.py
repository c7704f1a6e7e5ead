"""A layer of experts as two grouped products with torch's operators around them.

It copies the tokens for each choice, but it has every derivative, and takes any gate.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tritongemm.compat import dispatcher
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

Norm = Callable[[Tensor, Tensor], Tensor]  # Of the second product's rows, and the expert of each.


def run(layer: Layer, gate: Gate | Callable[[Tensor], Tensor], norm: Norm | None = None) -> Tensor:
    """Compute a layer whose input is a matrix. A gate that is a function gets all the heads.

    In place of a stack of weights, the layer may have an object with a `project(rows, ends)`.
    """
    experts, scores = len(layer.down_weight), layer.top_k_weights
    tokens, places, ends = steps.sorted_in_torch(layer.top_k_index, experts)

    def project(rows: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
        if isinstance(weight, Tensor):
            rows = routing.run(Call(GROUPED, (rows, layer.as_operand(weight), None, ends)))
        else:
            rows = weight.project(rows, ends)
        if bias is None:
            return rows
        return rows + reference.bias_of_each_row(bias, ends, rows.shape[0]).to(rows.dtype)

    apply_gate = partial(_in_torch, gate) if isinstance(gate, Gate) else gate
    hidden = apply_gate(project(layer.input[tokens], layer.gate_up_weight, layer.gate_up_bias))
    values = project(hidden, layer.down_weight, layer.down_bias)
    del hidden
    if norm is not None:  # The absent choices come last, and pass for the last expert's.
        positions = torch.arange(values.shape[0], dtype=ends.dtype, device=ends.device)
        values = norm(values, torch.searchsorted(ends[:-1], positions, right=True))
    # The kernel has no derivative, but it makes no float32 copies of the rows.
    if dispatcher.is_plain((values, scores)):
        return steps.sum_choices(values, places, scores)[0]
    return steps.summed_in_torch(values, places, scores)


def _in_torch(gate: Gate, both: Tensor) -> Tensor:
    """Apply a gate's formula to the first product, with torch's operators."""
    heads = {PRODUCT: both}
    if gate.pairing:
        first, second = paired_columns(gate.pairing, both.shape[1])
        heads = {PRODUCT: both[:, first], SECOND_PRODUCT: both[:, second]}
    formula, shape = parse(gate.formula), heads[PRODUCT].shape
    return evaluation.results(formula, heads, gate.numbers, shape, [both.dtype])[0]
