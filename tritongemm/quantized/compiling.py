"""How Dynamo traces the inference of a layer whose weight is a `QuantizedWeight`.

A graph with a tensor subclass among its inputs must unwrap it on each call, which takes torch 2.11
about 8 µs a weight. So the graph is given the packed tensors. Dynamo reads them from the module
for each call and still guards the weight, which may therefore be replaced, reloaded or moved.
"""

from typing import Any

import torch
from torch import Tensor

from tritongemm.compat import dispatcher, dynamo
from tritongemm.dispatch import checks, product_operator, serializing
from tritongemm.dispatch.description import PACKED_SCALES, WEIGHTS, Quantization
from tritongemm.dispatch.product import PLAIN, Product, call_of
from tritongemm.quantized.weight import QuantizedWeight
from tritongemm.runtime import devices
from tritongemm.runtime.call import Call


def on_packed_tensors(call: Call) -> list[Tensor] | None:
    """Trace a call as a product of packed tensors. Return None if it needs the weights whole."""
    product = call.operation
    is_layer = product.takes_weights and product.formula is None
    if not is_layer or torch.is_grad_enabled() or dispatcher.is_transforming():
        return None
    for name, x in product.named(call.tensors).items():
        is_packed = type(x) is QuantizedWeight and isinstance(x, torch.nn.Parameter)
        if not (is_packed if name in WEIGHTS else type(x) in dispatcher.PLAIN_TYPES):
            return None
    call = product_operator.autocast(call)
    product.results(call.tensors)
    named = product.named(call.tensors)
    if named["a"].dtype not in checks.HALVES or named["a"].dim() < 2:
        return None

    first, second = named["b"], named.get("second_b")
    for name, scales in zip(WEIGHTS, PACKED_SCALES, strict=True):
        if name in named:
            named[name], named[scales] = named[name]._words, named[name]._scales
    packed = call_of(product, named)
    if not (description := _description(first, second, *packed.operation)):
        return None
    a, words, bias, *others = packed.tensors
    return torch.ops.tritongemm.product.default(a, words, bias, others, [], description)


@dynamo.run_while_tracing
def _description(first: QuantizedWeight, second: QuantizedWeight | None, *fields: Any) -> str:
    """Return the operator's text for a product of these weights, or "" if they must stay whole.

    Dynamo has one guard on a weight's `Kind`, and would add another for each field that it read.
    """
    kind = first._kind
    if torch.compiler.is_exporting() or devices.why_unsupported(first.device):
        return ""
    for x in first, first if second is None else second:
        if x._kind != kind or x._order is not None or not dynamo.has_fixed_address(x._words):
            return ""
    # As in every other call of the operator, b is the transpose of the layer's weight.
    transposed = not kind.transposed
    quantization = Quantization(kind.scheme, transposed, transposed and bool(kind.activations))
    product = Product(*fields)._replace(name=PLAIN.name, takes_weights=False)
    return serializing.text(*product._replace(quantization=quantization))
