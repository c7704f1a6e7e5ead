"""From a product with a `QuantizedWeight` in it, ours or torch's, to one of its packed tensors."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from tritongemm.compat import dispatcher
from tritongemm.dispatch import checks, chunks, product_operator, reference, results, routing
from tritongemm.dispatch.description import HALVES, OPERANDS, PACKED_SCALES, WEIGHTS, Quantization
from tritongemm.dispatch.product import Product, call_of, with_factors
from tritongemm.quantized import compiling, strips
from tritongemm.quantized.weight import Kind, QuantizedWeight, dense_of, for_autograd
from tritongemm.runtime.call import Call
from tritongemm.runtime.launching import native

aten = torch.ops.aten


def run(call: Call) -> list[Tensor]:
    """Run the call of a public function. With no gradient, it skips the dispatcher."""
    if torch.compiler.is_dynamo_compiling():
        return compiling.on_packed_tensors(call) or routing.through_dispatcher(call)
    is_plain = dispatcher.is_plain(x for x in call.tensors if type(x) is not QuantizedWeight)
    if is_plain and (values := _on_packed_tensors(call)):
        return values
    return routing.through_dispatcher(call._replace(tensors=for_autograd(call.tensors)))


def repeat(call: Call) -> list[Tensor] | None:
    """Offer a call to the C++ runner, which knows only those that have passed every check."""
    weights = _weights(call)
    for x in weights:
        if type(x) is not QuantizedWeight or x._order is not None or x._kind != weights[0]._kind:
            return None
    try:
        return native.run_public(_packed(call, weights))
    except TypeError:  # An option cannot be hashed. The checks will name it.
        return None


def dequantized(call: Call) -> Call:
    """Return the call with dense values in place of each weight, in the input's dtype."""
    a = call.tensors[0]
    dtype = a.dtype if a.dtype in checks.FLOATS else None
    tensors = [x.dequantize(dtype) if type(x) is QuantizedWeight else x for x in call.tensors]
    return call._replace(tensors=tuple(tensors))


def _weights(call: Call) -> list[Any]:
    """Return b, and the second b if there is one. That is always the first of the others."""
    is_gated = call.operation.others[:1] == ("second_b",) and call.tensors[3] is not None
    return [call.tensors[1], call.tensors[3]] if is_gated else [call.tensors[1]]


def _packed(call: Call, weights: list[QuantizedWeight]) -> Call:
    """Return the call with each weight's words in its place, and their scales at the end."""
    a, _, bias, *others = call.tensors
    b, *second = weights
    if second:
        others[0] = second[0]._words
    product = _packed_product(call.operation, b._kind, len(weights))
    return Call(product, (a, b._words, bias, *others, *[x._scales for x in weights]), call.numbers)


@lru_cache(1024)
def _packed_product(product: Product, kind: Kind, weights: int) -> Product:
    """Describe the product that takes the packed tensors of one weight, or of two."""
    sums_along_rows = kind.transposed != product.takes_weights
    quantizes_input = sums_along_rows and kind.activations is not None
    return product._replace(
        others=(*product.others, *PACKED_SCALES[:weights]),
        quantization=Quantization(kind.scheme, kind.transposed, quantizes_input),
    )


def _on_packed_tensors(call: Call) -> list[Tensor] | None:
    """Run a call on the weights' codes. Return None if no single kernel has this product."""
    product, weights, (a, b, *_) = call.operation, _weights(call), call.tensors
    quantized = [x for x in call.tensors if type(x) is QuantizedWeight]
    if list(map(id, quantized)) != list(map(id, weights)) or not isinstance(a, Tensor):
        return None
    # Whether two orders of columns are equal is known only on the device.
    if len(weights) > 1 and any(x._kind != b._kind or x._order is not None for x in weights):
        return None
    is_grouped = "offsets" in product.others
    if product.is_scaled or not product.reads_product or (is_grouped and b._words.dim() != 3):
        return None
    results.check_options(product)
    call, order = _packed(call, weights), b._order
    quantizes_input = call.operation.quantization.quantizes_input
    if not (a.dtype in checks.HALVES or (quantizes_input and a.dtype == torch.float32)):
        return None
    if product.pairing and not _can_pair(call):
        return None
    if quantizes_input and "a_rows" in product.others:  # A row's scale could not follow its index.
        named = call.operation.named(call.tensors)
        named["a"] = a.index_select(0, named.pop("a_rows"))
        call = call_of(call.operation, named, call.numbers)
    if order is not None:
        return _in_order(call, order) if a.dim() else None
    if quantizes_input and dispatcher.is_eager():
        return chunks.with_bounded_input(call, routing.run_all)
    return routing.run_all(call)


def _can_pair(call: Call) -> bool:
    """Whether a kernel can tell apart the two heads that one packed weight makes."""
    product = call.operation
    if product.pairing != HALVES:
        return not product.quantization.quantizes_input
    rows = product.named(call.tensors)["b_scales"].shape[-1]
    return product.sums_along_weight_rows and rows % (2 * product.quantization.scheme.band) == 0


def _in_order(call: Call, order: Tensor) -> list[Tensor] | None:
    """Run a product with a weight whose columns were sorted into their groups."""
    product, (a, *rest) = call.operation, call.tensors
    if product.sums_along_weight_rows and not product.wanted:
        a = a.index_select(-1, order) if a.shape[-1] == len(order) else a  # Or else it is an error.
        return routing.run_all(call._replace(tensors=(a, *rest)))
    names = set(product.named(call.tensors))
    if product.formula or "group_bias" in names or names - set(OPERANDS):
        return None
    return [torch.empty_like(x).index_copy(-1, order.long(), x) for x in routing.run_all(call)]


def _below_autograd(call: Call) -> list[Tensor]:
    """Run a call that has reached the weight's `__torch_dispatch__`."""
    if values := _on_packed_tensors(call):
        return values
    if len(_weights(call)) > 1 or call.operation.pairing:  # The heads may still have a kernel.
        return reference.in_steps(call, lambda head: _below_autograd(head)[0])
    if strips.are_needed(call):
        return reference.in_steps(call, strips.multiply)
    named = call.operation.named(call.tensors)
    for name, x in named.items():
        if type(x) is QuantizedWeight:
            named[name] = dense_of(x, named["a"].dtype if name in WEIGHTS else None)
    return routing.run_all(call_of(call.operation, named, call.numbers))


def _addmm(bias: Any, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return _below_autograd(with_factors(Call(Product("product"), (a, b, bias)), alpha, beta))[0]


def _grouped_mm(
    a: Tensor, b: Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> Any:
    if bias is not None or out_dtype not in (None, a.dtype):
        return NotImplemented
    named = {"a": a, "b": b, "offsets": results.never_decreasing(a, b, offs)}
    return _below_autograd(call_of(Product("grouped_mm"), named))[0]


OPERATORS = {
    product_operator.product: lambda *args: _below_autograd(product_operator.call_from(*args)),
    aten.mm.default: lambda a, b: _addmm(None, a, b),
    aten.bmm.default: lambda a, b: _addmm(None, a, b),
    aten.addmm.default: _addmm,
    aten.baddbmm.default: _addmm,
    aten._grouped_mm.default: _grouped_mm,
}
