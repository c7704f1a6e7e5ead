"""A layer of experts in four launches, and its derivative.

The forward pass sorts the choices, multiplies the gathered tokens by the first weights with the
gate in the epilogue, multiplies by the second weights, and sums each token's rows. Of all that has
a row for each choice, backward needs only the heads, which are the gate's inputs.
"""

from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritongemm.compat import dispatcher
from tritongemm.dispatch import routing
from tritongemm.dispatch.description import SECOND_PRODUCT
from tritongemm.dispatch.product import Product
from tritongemm.dispatch.recomputing import recomputed_gradients
from tritongemm.formulas import expression
from tritongemm.formulas.parsing import parse
from tritongemm.formulas.reductions import PRODUCT
from tritongemm.mixture import steps, unfused
from tritongemm.mixture.layer import NAME, Gate, Layer
from tritongemm.mixture.steps import Order
from tritongemm.runtime.call import Call

# A bias's gradient is a product with one column. So many copies make a row that TMA can read.
COLUMNS_OF_WEIGHTS = 8

_PLAIN = Product(NAME)


def run(layer: Layer, gate: Gate) -> Tensor:
    """Compute a checked layer whose input is a matrix, and which is not empty."""
    with _without_autocast(layer.input):
        if dispatcher.is_tracked(*layer.tensors):
            return Mixture.apply(gate, *layer)
        return _forward(layer, gate, saves=False)[0]


def _without_autocast(x: Tensor) -> AbstractContextManager[Any]:
    """Turn autocast off. The layer's casts have been made, and each product would look for more."""
    is_on = dispatcher.is_any_autocast_enabled() and not x.is_meta
    return torch.autocast(x.device.type, enabled=False) if is_on else nullcontext()


def _forward(layer: Layer, gate: Gate, saves: bool) -> tuple[Tensor, Order, list[Tensor]]:
    """Return the result, the sorted choices, and with `saves` the heads."""
    order = Order(*steps.sort(layer.top_k_index, layer.experts))
    options: Any = {"skips_rest": True, "takes_weights": not layer.is_transposed}
    formula, count = (
        _with_heads(gate.formula, 2 if gate.pairing else 1) if saves else (gate.formula, 1)
    )
    hidden, *heads = _by_experts(
        layer.input,
        layer.gate_up_weight,
        {"offsets": order.ends, "a_rows": order.tokens, "group_bias": layer.gate_up_bias},
        gate.numbers,
        dtypes=(layer.input.dtype,) * count,
        formula=formula,
        pairing=gate.pairing,
        **options,
    )
    named = {"offsets": order.ends, "group_bias": layer.down_bias}
    (values,) = _by_experts(hidden, layer.down_weight, named, **options)
    del hidden
    return steps.sum_choices(values, order.places, layer.top_k_weights)[0], order, heads


@lru_cache(256)
def _with_heads(gate: str, heads: int) -> tuple[str, int]:
    """Return a formula that has the heads as further outputs, and how many outputs that makes."""
    saved = map(expression.tensor, (PRODUCT, SECOND_PRODUCT)[:heads])
    return expression.formula(*expression.substituted(parse(gate)), *saved).text, 1 + heads


def _by_experts(
    a: Tensor, b: Tensor, named: dict[str, Any], numbers: tuple[float, ...] = (), **fields: Any
) -> list[Tensor]:
    """Run a grouped product, with those of the named tensors that are not None."""
    others = {name: x for name, x in named.items() if x is not None}
    product = Product(NAME, tuple(others), **fields)
    return routing.run_all(Call(product, (a, b, None, *others.values()), numbers))


class Wanted(NamedTuple):
    """Which of a layer's tensors need a gradient."""

    input: bool
    gate_up_weight: bool
    down_weight: bool
    top_k_index: bool
    top_k_weights: bool
    gate_up_bias: bool
    down_bias: bool


class Mixture(torch.autograd.Function):
    """The fused layer as a node of autograd. It is given the gate, and the fields of a `Layer`."""

    @staticmethod
    def forward(ctx: Any, gate: Gate, *fields: Any) -> Tensor:
        layer = Layer(*fields)
        result, order, heads = _forward(layer, gate, saves=True)
        ctx.gate, ctx.is_transposed = gate, layer.is_transposed
        ctx.save_for_backward(*layer.tensors, *order, *heads)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, wanted = ctx.saved_tensors, Wanted(*ctx.needs_input_grad[1:-1])
        layer = Layer._make((*saved[: len(wanted)], ctx.is_transposed))
        tokens, places, ends, *heads = saved[len(wanted) :]
        with _without_autocast(grad):
            if torch.is_grad_enabled() or dispatcher.is_batched_gradient(grad):
                names = [name for name in Wanted._fields if getattr(wanted, name)]
                found = recomputed_gradients(
                    partial(unfused.run, gate=ctx.gate), layer, names, grad
                )
            else:
                order = Order(tokens, places, ends)
                found = _gradients(layer, ctx.gate, wanted, grad, order, heads)
        return None, *[found.get(name) for name in Wanted._fields], None


def _gradients(
    layer: Layer, gate: Gate, wanted: Wanted, grad: Tensor, order: Order, heads: list[Tensor]
) -> dict[str, Tensor]:
    """Return the wanted gradients by name. Each large tensor is freed after its last use."""
    found, groups = {}, {"offsets": order.ends}
    options: Any = {"skips_rest": True, "takes_weights": layer.is_transposed}

    def of_weight(inputs: Tensor, grad_outputs: Tensor) -> Tensor:
        left, right = (inputs, grad_outputs) if layer.is_transposed else (grad_outputs, inputs)
        return _by_experts(left.T, right, groups)[0]

    # A weight's gradient sums over the choices, and no loop gathers along K. So it takes a copy.
    is_copied = wanted.down_weight or wanted.down_bias
    rows = grad.index_select(0, order.tokens) if is_copied else grad
    index = None if is_copied else order.tokens
    (grad_hidden,) = _by_experts(rows, layer.down_weight, groups | {"a_rows": index}, **options)
    wants_heads = wanted.input or wanted.gate_up_weight or wanted.gate_up_bias
    of_heads, scored_hidden, of_scores = steps.gate_gradients(
        [grad_hidden, order.places, layer.top_k_weights, *heads],
        *gate,
        [wants_heads, wanted.down_weight],
    )
    del grad_hidden
    if wanted.down_weight:
        found["down_weight"] = of_weight(scored_hidden, rows)
    if wanted.down_bias:
        scores = steps.score_of_each_row(layer.top_k_weights, order.places)
        found["down_bias"] = _weighted_sums(rows, scores, order)
    del rows, scored_hidden

    if wanted.input:
        (values,) = _by_experts(of_heads, layer.gate_up_weight, groups, **options)
        found["input"] = steps.sum_choices(values, order.places, None)[0]
        del values
    if wanted.gate_up_weight:
        found["gate_up_weight"] = of_weight(layer.input.index_select(0, order.tokens), of_heads)
    if wanted.gate_up_bias:
        found["gate_up_bias"] = _weighted_sums(of_heads, of_heads.new_ones(()), order)
    if wanted.top_k_weights:
        found["top_k_weights"] = of_scores
        if layer.down_bias is not None:
            found["top_k_weights"] = of_scores + _with_chosen_biases(grad, layer, layer.down_bias)
    return found


def _weighted_sums(rows: Tensor, weights: Tensor, order: Order) -> Tensor:
    """Return the sum of each expert's rows, each times its weight. It is a bias's gradient.

    No expert reads another's rows. Giving those a weight of zero would spread their infinities.
    """
    columns = weights.to(rows.dtype)[..., None].expand(rows.shape[0], COLUMNS_OF_WEIGHTS)
    return _by_experts(rows.T, columns.contiguous(), {"offsets": order.ends})[0][..., 0]


def _with_chosen_biases(grad: Tensor, layer: Layer, bias: Tensor) -> Tensor:
    """Return the second bias's term in the scores' gradient: grad · bias, for each choice."""
    with_each = routing.run(Call(_PLAIN, (grad, bias.to(grad.dtype).T, None)))
    matches = layer.top_k_index[..., None] == torch.arange(layer.experts, device=grad.device)
    return with_each[:, None].where(matches, 0).sum(2)
