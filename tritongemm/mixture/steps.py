"""The launches of a layer of experts that are not products. Each is an operator for compilers.

Where a step has no kernel, or none yet, torch does it. `kernels/mixture/` explains the words.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tritongemm.compat import dispatcher
from tritongemm.dispatch import checks, operators, serializing
from tritongemm.dispatch.description import INTERLEAVED, SECOND_PRODUCT, wide
from tritongemm.formulas import derivatives, expression
from tritongemm.formulas.evaluation import evaluate
from tritongemm.formulas.parsing import parse
from tritongemm.formulas.reductions import PRODUCT
from tritongemm.kernels.mixture import gating, sorting, summing
from tritongemm.mixture.layer import NAME, check_size
from tritongemm.runtime import cache
from tritongemm.runtime.call import Call, NoKernelError
from tritongemm.runtime.fixed import Fixed
from tritongemm.spec.formula import Formula

_SORT = Fixed(NAME, sorting.program)
_SUM = Fixed(NAME, summing.program)
_GATE_GRADIENTS = Fixed(NAME, gating.program)


def _step(schema: str, compute: Callable[..., Any], allocate: Callable[..., Any]) -> Any:
    """Define an operator. Return a function that calls it, or in eager code goes round it."""
    name = schema.partition("(")[0]

    def without_derivative(below: Callable[..., Any], *args: Any) -> Any:
        checks.no_derivative(name, args)
        return below(*args)

    operator = operators.define(
        schema,
        kernel=compute,
        fake=allocate,
        derivative=without_derivative,
        flops=lambda *_, **__: 0,
    )

    def call(*args: Any) -> Any:
        is_plain = dispatcher.is_eager() and dispatcher.is_ordinary(args[0])
        return compute(*args) if is_plain else operator(*args)

    return call


def _launched(call: Call) -> bool:
    """Run a step's kernel, or return False if torch must stand in."""
    try:
        cache.run(call)
    except NoKernelError as error:
        error.raise_if_strict()
        return False
    return True


def _check_alike(name: str, first: Tensor, *others: Tensor | None) -> None:
    """An operator's arguments may come from a file, and its kernel trusts their shapes."""
    for x in others:
        if x is not None and x.shape != first.shape:
            raise RuntimeError(f"{name}: the shapes {first.shape} and {x.shape} must be the same")


class Sorted(NamedTuple):
    """The choices in the order of their experts, with the absent ones last. All are int32."""

    tokens: Tensor  # The token of each row.
    places: Tensor  # For each token, the row of each of its choices, or -1 for an absent one.
    ends: Tensor  # Where each expert's rows end.


def sorted_in_torch(chosen: Tensor, experts: int) -> Sorted:
    is_present = (chosen >= 0) & (chosen < experts)
    keys, order = chosen.where(is_present, experts).flatten().sort(stable=True)
    every = torch.arange(experts, dtype=keys.dtype, device=keys.device)
    places = order.argsort().view(chosen.shape).where(is_present, -1)
    ends = torch.searchsorted(keys, every, right=True)
    return Sorted((order // max(chosen.shape[1], 1)).int(), places.int(), ends.int())


def _unsorted(chosen: Tensor, experts: int) -> Sorted:
    shapes = (chosen.numel(),), chosen.shape, (experts,)
    return Sorted(*(chosen.new_empty(shape, dtype=torch.int32) for shape in shapes))


def _sort(chosen: Tensor, experts: int) -> tuple[Tensor, ...]:
    check_size(chosen.numel())
    results = _unsorted(chosen, experts)
    call = _SORT.call({"chosen": chosen.contiguous(), **results._asdict()})
    return tuple(
        results if chosen.numel() and _launched(call) else sorted_in_torch(chosen, experts)
    )


sort = _step(
    "moe_sort(Tensor chosen, int experts) -> (Tensor, Tensor, Tensor)",
    compute=_sort,
    allocate=lambda *args: tuple(_unsorted(*args)),
)


def summed_in_torch(values: Tensor, places: Tensor, scores: Tensor | None) -> Tensor:
    """Return the sum of each token's rows, each times its score if there are scores."""
    dtype, is_present = wide(values.dtype), places >= 0
    terms = values[places].where(is_present[..., None], 0).to(dtype)
    if scores is not None:
        terms = terms * scores.where(is_present, 0).to(dtype)[..., None]
    return terms.sum(1).to(values.dtype)


def _unsummed(values: Tensor, places: Tensor, scores: Tensor | None) -> Tensor:
    return values.new_empty(places.shape[0], values.shape[1])


def _sum(values: Tensor, places: Tensor, scores: Tensor | None) -> Tensor:
    _check_alike("moe_sum", places, scores)
    out = _unsummed(values, places, scores)
    tensors = {"values": values.contiguous(), "out": out, "places": places.contiguous()}
    call = _SUM.call({**tensors, "scores": None if scores is None else scores.contiguous()})
    return out if values.numel() and _launched(call) else summed_in_torch(values, places, scores)


sum_choices = _step(
    "moe_sum(Tensor values, Tensor places, Tensor? scores) -> Tensor", _sum, _unsummed
)


class GateGradients(NamedTuple):
    """One that was not wanted has no rows. The rows of absent choices hold anything."""

    of_heads: Tensor  # Laid out as the first product is.
    scored_hidden: Tensor  # The gate's output times the score, for the second weight's gradient.
    of_scores: Tensor


@lru_cache(256)
def _with_gradients(gate: str, heads: int) -> Formula:
    """Return the formula that `gating.program` asks for."""
    original, names = parse(gate), (PRODUCT, SECOND_PRODUCT)[:heads]
    leaves = derivatives.change_name(0), *names
    products = {name: expression.product(position) for position, name in enumerate(leaves)}
    derived = derivatives.backward(original, (0,), names)
    found = expression.substituted(derived.formula, **products)
    gradients = [expression.expression(0.0) if x is None else found[x] for x in derived.outputs]
    return expression.formula(*expression.substituted(original, **products), *gradients)


def _no_gradients(grad_hidden: Tensor, heads: list[Tensor], *args: Any) -> GateGradients:
    _places, scores, *_gate, (wants_heads, wants_hidden) = args
    count, width = grad_hidden.shape
    return GateGradients(
        of_heads=grad_hidden.new_empty(count if wants_heads else 0, len(heads) * width),
        scored_hidden=grad_hidden.new_empty(count if wants_hidden else 0, width),
        of_scores=scores.new_empty(scores.shape),
    )


def _gate_gradients(
    grad_hidden: Tensor,
    heads: list[Tensor],
    places: Tensor,
    scores: Tensor,
    gate: str,
    numbers: list[float],
    pairing: str | None,
    wanted: list[bool],
) -> tuple[Tensor, ...]:
    _check_alike("moe_gate_gradients", places, scores)
    _check_alike("moe_gate_gradients", grad_hidden, *heads)
    results = _no_gradients(grad_hidden, heads, places, scores, wanted)
    formula, (wants_heads, wants_hidden) = _with_gradients(gate, len(heads)), wanted
    serializing.check_numbers(formula, len(numbers))
    tensors = {
        "grad_hidden": grad_hidden.contiguous(),
        "first_head": heads[0].contiguous(),
        "second_head": heads[1].contiguous() if heads[1:] else None,
        "places": places.contiguous(),
        "scores": scores.contiguous(),
        "grad_heads": results.of_heads if wants_heads else None,
        "scored_hidden": results.scored_hidden if wants_hidden else None,
        "grad_scores": results.of_scores,
    }
    constants = {"formula": formula, "interleaved": pairing == INTERLEAVED and len(heads) == 2}
    if grad_hidden.numel() and _launched(_GATE_GRADIENTS.call(tensors, numbers, **constants)):
        return tuple(results)

    # The absent choices, whose place is -1, read and write one more row at the end.
    change = grad_hidden.to(wide(grad_hidden.dtype))
    by_row = change.new_zeros(len(change) + 1).index_put_((places,), scores.to(change.dtype))
    by_row = by_row[:-1, None]
    values = evaluate(formula, {}, numbers, [change * by_row, *heads])
    hidden, *of_heads = (x.expand(change.shape) for x in values)
    if wants_heads:
        results.of_heads.copy_(torch.stack(of_heads, 2 if pairing == INTERLEAVED else 1).flatten(1))
    if wants_hidden:
        results.scored_hidden.copy_(hidden * by_row)
    results.of_scores.copy_(F.pad((hidden * change).sum(1), (0, 1))[places])
    return tuple(results)


gate_gradients = _step(
    "moe_gate_gradients(Tensor grad_hidden, Tensor[] heads, Tensor places, Tensor scores, str gate,"
    " float[] numbers, str? pairing, bool[] wanted) -> (Tensor, Tensor, Tensor)",
    compute=_gate_gradients,
    allocate=lambda *args: tuple(_no_gradients(*args)),
)
