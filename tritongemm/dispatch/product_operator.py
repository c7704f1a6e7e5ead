"""`torch.ops.tritongemm.product`: the one operator that autograd and compilers see of a product."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tritongemm.dispatch import chunks, derivative, operators, serializing
from tritongemm.dispatch.description import COMPILED, SCALES
from tritongemm.dispatch.fp8 import layer as fp8_layer
from tritongemm.dispatch.reducing import forward, gradients
from tritongemm.formulas.parsing import parse
from tritongemm.runtime.call import Call
from tritongemm.runtime.launching import native


def call_from(
    a: Any, b: Any, bias: Any, others: list[Any], numbers: list[float], description: str
) -> Call:
    """Return the call that the operator's arguments stand for. They may come from a file."""
    product = serializing.product_of(description)
    if len(others) != len(product.others):
        raise ValueError(f"tritongemm: a product names {product.others}, and has {len(others)}")
    if product.formula is not None:
        serializing.check_numbers(parse(product.formula), len(numbers))
    return Call(product, (a, b, bias, *others), tuple(numbers))


def compute(call: Call) -> list[Tensor]:
    """Run any product on real tensors, below autograd."""
    product = call.operation
    if product.rounds_to_fp8:
        return fp8_layer.run(call)
    if product.reduces:
        return gradients.compute(call) if product.wanted else forward.compute(call)
    if product.quantization and product.quantization.quantizes_input:
        return chunks.with_bounded_input(call, operators.below_autograd)
    return operators.below_autograd(call)


def _kernel(*args: Any) -> list[Tensor]:
    """Run a call that the C++ runner's kernel, which stands in front of this one, does not know."""
    call = call_from(*args)
    results = compute(call)
    # A reduction or an fp8 layer is several calls, with Python between them.
    if not (call.operation.reduces or call.operation.rounds_to_fp8):
        native.describe(args[-1], call.operation)
    return results


def _derivative(below: Callable[..., list[Tensor]], *args: Any) -> list[Tensor]:
    """Run the operator under autograd. `below` runs it without recording anything."""
    call = call_from(*args)
    if call.operation.rounds_to_fp8:  # A compiler then sees its casts and products one by one.
        return fp8_layer.run(call)
    tracked = gradients.tracked if call.operation.reduces else derivative.tracked
    return tracked(call, lambda x: below(*(args if x is call else derivative.arguments_of(x))))


def autocast(call: Call) -> Call:
    """Cast the operands and the bias, as autocast does for torch's products."""
    product = call.operation
    # A reduction's gradient must find the very product that its forward pass did.
    if product.is_scaled or product.quantization or product.wanted or product.name == COMPILED:
        return call
    a, b, bias, *others = call.tensors
    pairs = zip(product.others, others, strict=True)
    others = [operators.autocast(x) if name == "second_b" else x for name, x in pairs]
    tensors = *(operators.autocast(x) for x in (a, b, bias)), *others
    return Call(product, tensors, call.numbers)


def _flops(*args: Any, out_shape: Any, **_: Any) -> int:
    """Count a call's operations for torch's FLOP counter, which gives shapes for tensors."""
    call = call_from(*args)
    product, (a, b, *_rest) = call.operation, call.tensors
    named, shape = product.named(call.tensors), out_shape[0]
    if product.reduces:
        meta = [x if x is None else torch.empty(x, device="meta") for x in call.tensors]
        shape = chunks.shape_of(call._replace(tensors=tuple(meta)))
    if "offsets" in named and len(a) == len(b):  # Such groups share K out among them.
        shape = shape[-2:]
    heads = 2 if "second_b" in named or product.pairing else 1
    gradients = len({"a", "b"} & set(product.wanted))
    return (heads + gradients) * 2 * math.prod(shape) * a[-1]


def _vmap(info: Any, in_dims: Any, *args: Any) -> tuple[list[Tensor], list[int]]:
    """Run a call under vmap, as one larger batch if it can be, and else an index at a time."""
    call, (*dims, of_others, _, _) = call_from(*args), in_dims
    product = call.operation
    dims += of_others or [None] * len(product.others)
    mapped = product.named(dims)

    def run(*tensors: Any) -> list[Tensor]:
        return derivative.through_operator(call._replace(tensors=tensors))

    has_mapped_pair = "second_b" in product.others and {"b", "second_b"} & set(mapped)
    if has_mapped_pair or product.wanted or {"offsets", *SCALES} & set(product.others):
        results = operators.one_at_a_time(run, info.batch_size, dims, call.tensors)
    else:
        results = run(*_mapped_in_front(info.batch_size, dims, call.tensors))
    return results, [0] * len(results)


def _mapped_in_front(size: int, dims: list[Any], tensors: tuple[Any, ...]) -> list[Any]:
    """Return the tensors with the mapped dimension as their outermost batch dimension."""
    rank = max(x.dim() - (dim is not None) for x, dim in zip(tensors[:2], dims, strict=False))

    def lead(x: Tensor, dim: int | None) -> Tensor:
        if dim is None:
            return x
        return x.movedim(dim, 0)[(slice(None), *[None] * (rank + 1 - x.dim()))]

    a, *rest = map(lead, tensors, dims)
    if dims[0] is None:  # Every product then has the dimension, whatever else is mapped.
        a = lead(a.expand(size, *a.shape), 0)
    return [a, *rest]


product = operators.define(
    "product(Tensor a, Tensor b, Tensor? bias, Tensor[] others, float[] numbers, str description)"
    " -> Tensor[]",
    kernel=_kernel,
    fake=lambda *args: operators.uninitialised(call_from(*args)),
    derivative=_derivative,
    flops=_flops,
    cast=lambda *args: derivative.arguments_of(autocast(call_from(*args))),
    vmap=_vmap,
)
