"""The operators that programs exported by earlier releases hold, each as a case of the product.

`gemm` also serves the gradients that need an operator without lists, and the C++ derivative.
"""

from typing import Any

import torch
from torch import Tensor

from tritongemm.dispatch import operators, results, routing
from tritongemm.dispatch.description import Quantization
from tritongemm.dispatch.product import Product, call_of, with_factors
from tritongemm.weights.packing import Scheme


def _gemm(*args: Any) -> Tensor:
    a, b, bias, alpha, beta, out_dtype, precision, offsets = args
    named = {"a": a, "b": b, "bias": bias, "offsets": results.never_decreasing(a, b, offsets)}
    product = Product("gemm", dtypes=(out_dtype,) if out_dtype else (), precision=precision)
    return routing.run(with_factors(call_of(product, named), alpha, beta))


def _fused(*args: Any) -> tuple[Tensor, Tensor]:
    a, b, up, bias, residual, activation, precision, save = args
    named = {"a": a, "b": b, "bias": bias, "second_b": up, "residual": residual}
    product = Product("fused", precision=precision, activation=activation, saves=save)
    out, *heads = routing.run_all(call_of(product, named))
    return out, torch.stack(heads) if save else a.new_empty(0, *out.shape)


def _scaled(*args: Any) -> Tensor:
    *tensors, out_dtype, precision = args
    named = dict(zip(("a", "b", "scale_a", "scale_b", "bias"), tensors, strict=True))
    return routing.run(call_of(Product("scaled_mm", (), (out_dtype,), precision), named))


def _quantized(*args: Any) -> list[Tensor]:
    a, weights, bias, residual, offsets, *scheme, table = args[:-4]
    transposed, quantizes_input, activation, save = args[-4:]
    named = {"a": a, "bias": bias, "residual": residual, "offsets": offsets}
    named |= zip(("b", "b_scales", "second_b", "second_b_scales"), weights, strict=False)
    whole_scheme = Scheme(*scheme)._replace(table=tuple(table) if table else None)
    quantization = Quantization(whole_scheme, transposed, quantizes_input)
    product = Product("linear", activation=activation, saves=save, quantization=quantization)
    out, *heads = routing.through_dispatcher(call_of(product, named))
    return [out, torch.stack(heads)] if save else [out]


DECOMPOSITIONS = {
    "gemm(Tensor a, Tensor b, Tensor? bias, float alpha, float beta, ScalarType? out_dtype,"
    " str? precision, Tensor? offsets) -> Tensor": _gemm,
    "fused(Tensor a, Tensor b, Tensor? up, Tensor? bias, Tensor? residual, str? activation,"
    " str? precision, bool save) -> (Tensor, Tensor)": _fused,
    "scaled(Tensor a, Tensor b, Tensor scale_a, Tensor scale_b, Tensor? bias, ScalarType out_dtype,"
    " str? precision) -> Tensor": _scaled,
    "quantized(Tensor a, Tensor[] weights, Tensor? bias, Tensor? residual, Tensor? offsets,"
    " str format, int group_size, ScalarType scale_dtype, int columns, int band, float[]? table,"
    " bool transposed, bool quantizes_input, str? activation, bool save) -> Tensor[]": _quantized,
}


def define() -> None:
    for schema, decomposition in DECOMPOSITIONS.items():
        operators.define_composite(schema, decomposition)
