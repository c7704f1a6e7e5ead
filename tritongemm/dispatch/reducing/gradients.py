"""The gradients of a product that reduces.

A chunk at a time, one kernel computes the product again and turns it into its own gradient. Two
more products make that into the gradients of a and b. The loop is inside the operator, which is
given the names of the wanted tensors, so that a compiled graph does not depend on its length.
"""

import itertools
from typing import Any

import torch
from torch import Tensor

from tritongemm.compat import dispatcher
from tritongemm.dispatch import checks, chunks, derivative, operators, reference
from tritongemm.dispatch.description import OPERANDS, float_dtype, wide
from tritongemm.dispatch.pointwise import Pointwise
from tritongemm.dispatch.product import PLAIN, Product, call_of
from tritongemm.dispatch.reducing import forward
from tritongemm.formulas import reduction_gradients
from tritongemm.formulas.derivatives import change_name
from tritongemm.formulas.expression import formula, output_expressions, output_steps
from tritongemm.formulas.reduction_gradients import (
    NEED_WHOLE_LINES,
    Wanted,
    companion,
    positions_name,
    result_name,
)
from tritongemm.formulas.reductions import PRODUCT, REDUCTIONS, TOP_K, Extent
from tritongemm.runtime.call import Call, Run
from tritongemm.spec.formula import Formula
from tritongemm.spec.layout import COLUMNS, ROWS

# This bounds a chunk of the product's gradient. Each chunk costs a pass over an operand's gradient.
MAX_CHUNK_BYTES = 256 << 20
# For `amax` and `topk`, each element also needs its value, its gradient and a step between them.
WHOLE_LINE_BYTES = 12


def tracked(call: Call, compute: Run) -> list[Tensor]:
    """Return the results that `compute` gives below autograd, with their history."""
    if not dispatcher.is_tracked(*call.tensors) or call.operation.wanted:
        return compute(call)
    if dispatcher.is_transformed(*call.tensors):
        return _unfused(call)
    return list(Reduce.apply(compute, call, *call.tensors))


def _unfused(call: Call) -> list[Tensor]:
    """Compute the whole product and then torch's steps, which have every kind of derivative."""
    return reference.in_steps(call, lambda head: derivative.through_autograd(head)[0])


class Reduce(dispatcher.OperatorFunction):
    """The node of autograd for a product that reduces.

    Its arguments are the function that computes the results, the call, and the call's tensors.
    """

    @staticmethod
    def forward(ctx: Any, compute: Run, call: Call, *tensors: Any) -> tuple[Tensor, ...]:
        results = compute(call)
        ctx.product, ctx.numbers = call.operation, call.numbers
        names = [step.operator for step in output_steps(call.operation.written)]
        is_read = [x.startswith("arg") or x in ("logsumexp", "entropy") for x in names]
        kept = [x if reads else None for x, reads in zip(results, is_read, strict=True)]
        ctx.save_for_backward(*tensors, *kept)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(x for x in results if not x.is_floating_point()))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        product, saved, needs = ctx.product, ctx.saved_tensors, ctx.needs_input_grad[2:]
        call = Call(product, saved[: len(needs)], ctx.numbers)
        wanted = tuple(itertools.compress(product.names, needs))
        given = {output: x for output, x in enumerate(grads) if x is not None}
        if not given:
            return (None,) * len(ctx.needs_input_grad)
        if torch.is_grad_enabled() or any(map(dispatcher.is_batched_gradient, given.values())):
            found = _differentiable(call, wanted, given)
        else:
            found = _fused(call, wanted, given, results=saved[len(needs) :])
        return None, None, *map(dict(zip(wanted, found, strict=True)).get, product.names)


def _differentiable(call: Call, wanted: tuple[str, ...], given: dict[int, Tensor]) -> Any:
    """Return gradients that have derivatives of their own, as `create_graph=True` needs.

    They are taken with respect to views of the tensors, in case one tensor was made from another.
    """
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        named = call.operation.named(call.tensors)
        named |= {name: named[name].view_as(named[name]) for name in wanted}
        results = _unfused(call_of(call.operation, named, call.numbers))
    tracked = {results[i]: grad for i, grad in given.items() if results[i].requires_grad}
    leaves, grads = [named[name] for name in wanted], list(tracked.values())
    return torch.autograd.grad(
        list(tracked), leaves, grads, create_graph=create_graph, allow_unused=True
    )


def _fused(call: Call, wanted: tuple[str, ...], given: dict[int, Tensor], results: Any) -> Any:
    """Return the gradients from one call of the operator, which ends up in `compute`."""
    named = call.operation.named(call.tensors)
    # A layer's weight then gets its gradient in its own layout, with no copy.
    b = named["b"]
    is_weight = "b" in wanted and b.dim() == 2 and derivative.Operand.of(b).is_column_major
    named["b"] = b.t() if is_weight else b
    named |= {change_name(output): x for output, x in given.items()}
    named |= {result_name(output): x for output, x in enumerate(results)}
    product = call.operation._replace(wanted=wanted, takes_weights=bool(is_weight))
    found = derivative.through_operator(call_of(product, named, call.numbers))
    return [
        x.t() if name == "b" and is_weight else x for name, x in zip(wanted, found, strict=True)
    ]


def compute(call: Call) -> list[Tensor]:
    """Run a call that has wanted tensors, on real tensors and below autograd."""
    call.operation.results(call.tensors)
    product, shape = call.operation, chunks.shape_of(call)
    named, steps = product.named(call.tensors), output_steps(product.written)
    given = [output for output in range(len(steps)) if change_name(output) in named]
    lines = {i: Extent.of(steps[i]).dims[0] for i in given if steps[i].operator in NEED_WHOLE_LINES}

    def without(outputs: list[int]) -> Call:
        return call_of(product, named | dict.fromkeys(map(change_name, outputs)), call.numbers)

    if len(set(lines.values())) > 1:  # No chunk has both whole rows and whole columns.
        of_columns = [output for output in given if lines.get(output) == ROWS]
        others = [output for output in given if output not in of_columns]
        return list(map(torch.add, compute(without(of_columns)), compute(without(others))))
    if product.quantization and (ROWS in lines.values() or named["b"].dim() > 2):
        return compute(reference.dequantized(call))

    for output in given:
        if steps[output].operator in ("max", "min"):
            (dim,) = Extent.of(steps[output]).dims
            positions = torch.arange(shape[dim], device=named["a"].device, dtype=torch.int32)
            named[positions_name(dim)] = positions[:, None] if dim == ROWS else positions
    packed_together = [COLUMNS] if product.quantization else []
    dim = chunks.longest(shape, without=[*lines.values(), *packed_together])
    element_bytes = named["a"].itemsize + WHOLE_LINE_BYTES * len(lines)
    spans = chunks.spans(shape, dim, MAX_CHUNK_BYTES / element_bytes)
    if dim == COLUMNS:
        spans = chunks.with_ragged_end_apart(spans)
        # No gradient of a `topk` is given then, and its indices have no column for each span.
        named |= {result_name(i): None for i, step in enumerate(steps) if step.operator in TOP_K}
    return _in_chunks(call_of(product, named, call.numbers), tuple(given), dim, spans)


def _in_chunks(call: Call, given: tuple[int, ...], dim: int, spans: list[slice]) -> list[Tensor]:
    """Return the wanted gradients, from one chunk of the product for each span of `dim`.

    A tensor that runs along `dim` gets its gradient a span at a time. For any other, the chunks'
    gradients are added up.
    """
    product, named = call.operation, call.operation.named(call.tensors)
    dims = {name: chunks.dim_of(call, name, named[name], dim) for name in product.wanted}
    totals = {}
    for name, x in ((name, named[name]) for name in product.wanted):
        is_sum = dims[name] is None and len(spans) > 1
        totals[name] = x.new_empty(x.shape, dtype=wide(x.dtype) if is_sum else x.dtype)

    for span in spans:
        chunk = chunks.chunk(call, dim, span)
        found = _of_chunk(chunk, given)
        for name, total in totals.items():
            target = chunks.narrowed(total, dims[name], span)
            adds = dims[name] is None and span.start > 0
            if (PRODUCT if name in OPERANDS else name) not in found:
                target.zero_()
            elif name in OPERANDS:
                _multiply_into(target, chunk, name, found[PRODUCT], adds)
            else:
                (target.add_ if adds else target.copy_)(found[name].sum_to_size(target.shape))
        del found  # It is freed before the next chunk's is allocated.
    return [totals.pop(name).to(named[name].dtype) for name in product.wanted]


def _of_chunk(call: Call, given: tuple[int, ...]) -> dict[str, Tensor]:
    """Return the gradients of the product and of the wanted inputs, less any that are zero."""
    product, shape = call.operation, chunks.shape_of(call)
    named, tail = product.named(call.tensors), product.written
    for output in given:
        if output_steps(tail)[output].operator in NEED_WHOLE_LINES:
            named[change_name(output)] = _spread_change(call, tail, output)

    wanted = [Wanted(PRODUCT)] if set(product.wanted) & set(OPERANDS) else []
    for name in (name for name in product.wanted if name not in OPERANDS):
        rows, columns = (1, 1, *named[name].shape)[-2:]
        wanted.append(Wanted(name, COLUMNS if columns == 1 else ROWS if rows == 1 else None))
    derived, names = reduction_gradients.backward(tail, given, tuple(wanted))
    floats = float_dtype(derived, named["a"].dtype)
    dtypes = tuple(named["a"].dtype if name == PRODUCT else floats for name in names)
    return dict(zip(names, _run(call, derived, dtypes, named, shape), strict=True)) if names else {}


def _run(
    call: Call, steps: Formula, dtypes: Any, named: dict[str, Tensor], shape: tuple[int, ...]
) -> list[Tensor]:
    """Run another formula on the same product. It need not read the product at all."""
    if PRODUCT not in steps.inputs:
        return _without_product(call, steps, dtypes, named, shape)
    product = call.operation._replace(
        formula=steps, dtypes=dtypes, wanted=(), sums_like_operands=True
    )
    read = {name: x for name, x in named.items() if name in (*OPERANDS, *steps.inputs)}
    call = call_of(product, read, call.numbers)
    return forward.compute(call) if product.reduces else operators.below_autograd(call)


def _without_product(
    call: Call, steps: Formula, dtypes: Any, named: dict[str, Tensor], shape: tuple[int, ...]
) -> list[Tensor]:
    """Run a formula that does not read the product, such as the derivative of a linear one.

    Its sums over a broadcast are left to the caller.
    """
    outputs = output_expressions(steps)
    whole = formula(*(x.arguments[0] if x.operator in REDUCTIONS else x for x in outputs))
    tensors = tuple(named[name].expand(shape) for name in whole.inputs)
    pointwise = Pointwise(call.operation.name, whole, dtypes)
    return operators.below_autograd(Call(pointwise, tensors, call.numbers))


def _spread_change(call: Call, tail: Formula, output: int) -> Tensor:
    """Return the gradient of each value that `amax` or `topk` chose from."""
    named, shape = call.operation.named(call.tensors), chunks.shape_of(call)
    step, change = output_expressions(tail)[output], named[change_name(output)]
    (dim,) = Extent.of(step).dims
    if step.operator in TOP_K:
        indices = named[result_name(companion(tail, output))]
        return change.new_zeros(shape).scatter_(dim, indices, change)
    # Ties share the gradient. They are found anew, since another kernel may round differently.
    (values,) = _run(call, formula(*step.arguments), (change.dtype,), named, shape)
    is_best = values.eq_(REDUCTIONS[step.operator](values, Extent.of(step)))
    return is_best.mul_(change / is_best.sum(dim, keepdim=True))


def _multiply_into(target: Tensor, call: Call, name: str, grad: Tensor, adds: bool) -> None:
    """Write or add a chunk's part of the gradient of a or b, from that of the product."""
    product, (a, b, *_) = call.operation, call.tensors
    dtypes = () if target.dtype == a.dtype else (target.dtype,)
    plain = Product(PLAIN.name, (), dtypes, product.precision, sums_like_operands=True)
    if quantization := product.quantization:
        other_way = quantization._replace(
            transposed=not product.sums_along_weight_rows, quantizes_input=False
        )
        plain = plain._replace(quantization=other_way)
        named = {"a": grad, "b": b, "b_scales": product.named(call.tensors)["b_scales"]}
    else:
        if name == "a":
            left, right = grad, b if product.takes_weights else b.mT
        else:
            left, right = (grad.mT, a) if product.takes_weights else (a.mT, grad)
        left, right = derivative.with_broadcast_in_k(left, right, target.shape[:-2])
        target = target.view(checks.Shapes(product.name, left.shape, right.shape).product())
        named = {"a": left, "b": right}
    operators.below_autograd(
        call_of(plain, named | {"bias": target if adds else None})._replace(out=target)
    )
