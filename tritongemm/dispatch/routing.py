"""Sends a product straight to its kernel, through autograd and the dispatcher, or to torch."""

from functools import partial
from typing import Any, Protocol, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tritongemm.compat import dispatcher
from tritongemm.dispatch import checks, derivative, product_operator, reference, results, sharding
from tritongemm.dispatch.description import OPERANDS, WEIGHTS
from tritongemm.dispatch.fp8 import layer as fp8_layer
from tritongemm.dispatch.product import PLAIN, call_of, with_factors
from tritongemm.runtime import cache, devices, outputs
from tritongemm.runtime.call import Call, NoKernelError
from tritongemm.runtime.launching import native


class QuantizedProducts(Protocol):
    """The functions for calls with a `QuantizedWeight`, which a higher layer supplies."""

    def run(self, call: Call) -> list[Tensor]: ...

    def repeat(self, call: Call) -> list[Tensor] | None:
        """Have the C++ runner repeat the call, or return None if it does not know it."""

    def dequantized(self, call: Call) -> Call:
        """Return the call with dense weights, since torch would hand any other back to us."""


quantized = cast(QuantizedProducts, None)  # `wiring.py` sets this, and fills `sample_types`.
# The subclasses on which `accelerate()` tries a forward. Their products are always torch's.
sample_types: set[type] = set()


def run(call: Call) -> Tensor:
    """Run the call of a public function that has one result."""
    if not is_dynamo_compiling() and (results := native.run_public(call)):
        return results[0]
    return _in_python(call)[0]


def run_all(call: Call) -> list[Tensor]:
    """Run a call, and return all of its results."""
    return (not is_dynamo_compiling() and native.run_public(call)) or _in_python(call)


def _in_python(call: Call) -> list[Tensor]:
    """Run a call that the C++ runner did not take."""
    out = call.out
    may_repeat = checks.is_quantized(call.tensors[1]) and out is None and not is_dynamo_compiling()
    if may_repeat and (results := quantized.repeat(call)):
        return results
    try:
        if not dispatcher.is_plain(call.tensors if out is None else (*call.tensors, out)):
            return dispatched(call) if out is None else [_into(out, call)]
        if call.operation.rounds_to_fp8 and out is None:
            return through_dispatcher(call)
        if call.operation.reduces:
            return product_operator.compute(call)
        results = cache.run(call)
    except NoKernelError as error:
        error.raise_if_strict()
        return call.operation.reference(quantized.dequantized(call))
    if out is not None:
        torch.autograd.graph.increment_version(out)
    return results


def dispatched(call: Call) -> list[Tensor]:
    """Run a call that has a gradient, autocast, a tracer or a tensor subclass."""
    if any(checks.is_quantized(x) for x in call.tensors):
        return quantized.run(call)
    if any(type(x) in sample_types for x in call.tensors):
        return call.operation.reference(call)
    subclasses = checks.subclasses(call.operation.name, call.tensors)
    try:
        return through_dispatcher(call)
    except Exception as error:
        checks.raise_if_refusal(call.operation.name, subclasses, error)
        raise


def _into(out: Tensor, call: Call) -> Tensor:
    """Run a call through the dispatcher, and copy its result to `out`.

    As in torch, a call with `out=` has neither autograd nor autocast.
    """
    name = call.operation.name
    (result,) = call.operation.results(call.tensors)
    outputs.check(name, out, result.dtype, call.tensors[0].device)
    tensors = *call.tensors, out
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors):
        raise RuntimeError(
            f"{name}: functions with out= don't support automatic differentiation, "
            "but an argument requires grad"
        )
    with torch.autocast("cuda" if out.is_cuda else "cpu", enabled=False):
        return outputs.copy(name, dispatched(call._replace(out=None))[0], out)


def through_dispatcher(call: Call) -> list[Tensor]:
    """Check a call, and run it in the one form that autograd and the operator take."""
    call = product_operator.autocast(call)
    product = call.operation
    product.results(call.tensors)
    _check_device(call)
    named = product.named(call.tensors)
    if not product.reads_bias and "bias" in named:  # Then it need not even broadcast.
        is_usable = checks.broadcasts(named["bias"], results.shape(product, named))
        named["bias"] = named["bias"] if is_usable else None
    alpha, beta = reference.factors(call)
    if isinstance(alpha, complex):  # The derivative's factors are real, so these go before it.
        if product.reads_product:
            named["a"] = named["a"] * alpha
        if product.reads_bias:
            named["bias"] = named["bias"] * beta
        alpha, beta = float(product.reads_product), float(product.reads_bias)
    if product.takes_weights and not product.quantization:
        named |= {name: reference.transposed(named[name]) for name in WEIGHTS if name in named}
        product = product._replace(takes_weights=False)

    is_row, is_column = named["a"].dim() == 1, named["b"].dim() == 1
    named = {name: _as_matrix(name, x, is_row, is_column) for name, x in named.items()}
    call = call_of(product._replace(name=PLAIN.name), named, call.numbers)
    call = with_factors(call, alpha, beta) if product.has_factors else call
    eagerly = fp8_layer.run_checked if product.rounds_to_fp8 else None
    run = partial(derivative.through_autograd, eagerly=eagerly)
    if sharding.is_distributed(*call.tensors):
        values = sharding.on_each_rank(call, run)
    elif product.quantization:
        values = derivative.through_operator(call)
    else:
        values = run(call)
    values = [x.squeeze(-2) if is_row else x for x in values]
    return [x.squeeze(-1) if is_column else x for x in values]


def _check_device(call: Call) -> None:
    """Raise NoKernelError if the whole call must be left to torch on its device."""
    device = call.tensors[0].device
    # A call with a quantised weight comes here again, once that weight has been unwrapped.
    is_quantized = any(checks.is_quantized(x) for x in call.tensors)
    # On a CPU, torch stands in for each step of these, so they keep their chunks and roundings.
    has_steps = call.operation.reduces or call.operation.rounds_to_fp8
    if is_quantized or (device.type == "cpu" and has_steps):
        return
    if reason := devices.why_unsupported(device):
        raise NoKernelError(f"{call.operation.name}: no kernel for {reason}")


def _as_matrix(name: str, x: Any, is_row: bool, is_column: bool) -> Any:
    """Give a vector operand a second dimension, and the same to what broadcasts to the product."""
    is_broadcast = name not in OPERANDS and x is not None
    if is_column and (name == "b" or (is_broadcast and x.dim() > 0)):
        x = x.unsqueeze(-1)
    if is_row and (name == "a" or (is_broadcast and x.dim() > 1)):
        x = x.unsqueeze(-2)
    return x
