"""Sends a layer of experts to its fused form or its unfused one, through an operator if need be."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tritongemm.compat import dispatcher
from tritongemm.dispatch import checks, operators, serializing
from tritongemm.dispatch.description import PAIRINGS
from tritongemm.dispatch.product import Product
from tritongemm.formulas.parsing import parse
from tritongemm.mixture import fused, unfused
from tritongemm.mixture.layer import NAME, Gate, Layer, check, check_dtypes
from tritongemm.quantized.weight import for_autograd


def run(layer: Layer, gate: Gate) -> Tensor:
    """Check a layer and compute it. Compilers and transforms see one operator."""
    check(layer, heads=2 if gate.pairing else 1)
    # A compiler's own subclasses take any operator. Others may know only torch's.
    if not (torch.compiler.is_compiling() or all(map(_is_known, layer.tensors))):
        return _on_matrices(unfused.run, layer, gate)
    if dispatcher.is_eager():
        return _on_matrices(_fused_if_possible, layer, gate)
    return torch.ops.tritongemm.moe(*layer, gate.formula, list(gate.numbers), gate.pairing)


def _is_known(x: Tensor | None) -> bool:
    return x is None or type(x) in dispatcher.PLAIN_TYPES or checks.is_quantized(x)


def run_with_functions(
    layer: Layer, gate: Callable[[Tensor], Tensor], norm: unfused.Norm | None, heads: int
) -> Tensor:
    """Check a layer and compute it unfused, with a gate and any norm that run in torch."""
    check(layer, heads)
    return _on_matrices(partial(unfused.run, norm=norm), layer, gate)


def _on_matrices(compute: Callable[[Layer, Any], Tensor], layer: Layer, gate: Any) -> Tensor:
    """Apply autocast, and give `compute` a row for each token."""
    input = layer.input
    if input.dim() != 2:
        tokens = math.prod(input.shape[:-1])
        with_rows = {"input": input, "top_k_index": layer.top_k_index}
        with_rows["top_k_weights"] = layer.top_k_weights
        matrices: Any = {name: x.reshape(tokens, x.shape[-1]) for name, x in with_rows.items()}
        return _on_matrices(compute, layer._replace(**matrices), gate).reshape(input.shape)
    if dispatcher.is_any_autocast_enabled():
        layer = layer._replace(
            input=operators.autocast(input),
            gate_up_weight=operators.autocast(layer.gate_up_weight),
            down_weight=operators.autocast(layer.down_weight),
        )
    check_dtypes(layer)
    return compute(Layer._make(for_autograd(layer)), gate)


def _fused_if_possible(layer: Layer, gate: Gate) -> Tensor:
    is_empty = 0 in (*layer.top_k_index.shape, *layer.down_weight.shape)
    if is_empty or dispatcher.is_transformed(*layer.tensors):
        return unfused.run(layer, gate)
    return fused.run(layer, gate)


def _operator(*args: Any) -> Tensor:
    """Check the operator's arguments, which may come from a file, and compute the layer."""
    *fields, formula, numbers, pairing = args
    layer, gate = Layer(*fields), Gate(formula, tuple(numbers), pairing)
    if pairing not in (None, *PAIRINGS):
        raise ValueError(f"{NAME}: the pairing must be None or one of {PAIRINGS}, not {pairing!r}")
    check(layer, heads=2 if pairing else 1)
    serializing.check_fit(parse(formula), Product(NAME, (), (layer.input.dtype,), pairing=pairing))
    serializing.check_numbers(parse(formula), len(numbers))
    return _on_matrices(_fused_if_possible, layer, gate)


operators.define_composite(
    "moe(Tensor input, Tensor gate_up_weight, Tensor down_weight, Tensor top_k_index,"
    " Tensor top_k_weights, Tensor? gate_up_bias, Tensor? down_bias, bool is_transposed,"
    " str gate, float[] numbers, str? pairing) -> Tensor",
    _operator,
)
