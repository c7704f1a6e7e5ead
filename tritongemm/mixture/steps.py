"""The launches of a layer of experts that are not products. Each is an operator for compilers.

Each has an operation with one config, whose reference lets torch stand in for its kernel.
`kernels/mixture/` explains the words.
"""

from collections.abc import Callable, Sequence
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
from tritongemm.mixture.layer import NAME
from tritongemm.runtime.call import Call, Result
from tritongemm.spec.device import Device
from tritongemm.spec.formula import Formula
from tritongemm.spec.program import Program


class Order(NamedTuple):
    """The choices in the order of their experts, with the absent ones last. All are int32."""

    tokens: Tensor  # The token of each row.
    places: Tensor  # For each token, the row of each of its choices, or -1 for an absent one.
    ends: Tensor  # Where each expert's rows end.


class Sort(NamedTuple):
    """Its tensor is the expert of each choice, and its results are the fields of an `Order`."""

    experts: int
    name: str = NAME

    def results(self, tensors: Sequence[Any]) -> list[Result]:
        tokens, k = tensors[0].shape
        return [Result(x, torch.int32) for x in ((tokens * k,), (tokens, k), (self.experts,))]

    def program(self, device: Device, layouts: Sequence[Any]) -> Program:
        return sorting.program(device, *layouts)

    def reference(self, call: Call) -> list[Tensor]:
        return list(sorted_in_torch(call.tensors[0], self.experts))


def sorted_in_torch(chosen: Tensor, experts: int) -> Order:
    is_present = (chosen >= 0) & (chosen < experts)
    keys, order = chosen.where(is_present, experts).flatten().sort(stable=True)
    every = torch.arange(experts, dtype=keys.dtype, device=keys.device)
    places = order.argsort().view(chosen.shape).where(is_present, -1)
    ends = torch.searchsorted(keys, every, right=True)
    return Order((order // max(chosen.shape[1], 1)).int(), places.int(), ends.int())


class Sum(NamedTuple):
    """Its tensors are a row of values for each choice, the places, and any scores."""

    name: str = NAME

    def results(self, tensors: Sequence[Any]) -> list[Result]:
        values, places, scores = tensors
        _check_alike(places, scores)
        return [Result((places.shape[0], values.shape[1]), values.dtype)]

    def program(self, device: Device, layouts: Sequence[Any]) -> Program:
        return summing.program(device, *layouts)

    def reference(self, call: Call) -> list[Tensor]:
        return [summed_in_torch(*call.tensors)]


def summed_in_torch(values: Tensor, places: Tensor, scores: Tensor | None) -> Tensor:
    """Return the sum of each token's rows, each times its score if there are scores."""
    dtype, is_present = wide(values.dtype), places >= 0
    terms = values[places].where(is_present[..., None], 0).to(dtype)
    if scores is not None:
        terms = terms * scores.where(is_present, 0).to(dtype)[..., None]
    return terms.sum(1).to(values.dtype)


class GateGradients(NamedTuple):
    """Its tensors are the gradient of the gate's output, the places, the scores and the heads.

    Its results are the heads' gradient, laid out as the first product is; the gate's output times
    the scores, for the second weight's gradient; and the scores' gradient. In the first two, the
    rows of absent choices hold anything, and there are no rows at all unless they are wanted.
    """

    gate: str  # The text of its formula.
    is_interleaved: bool
    wants_heads: bool
    wants_hidden: bool
    name: str = NAME

    def results(self, tensors: Sequence[Any]) -> list[Result]:
        change, places, scores, *heads = tensors
        _check_alike(places, scores)
        _check_alike(change, *heads)
        count, width = change.shape
        return [
            Result((count if self.wants_heads else 0, len(heads) * width), change.dtype),
            Result((count if self.wants_hidden else 0, width), change.dtype),
            Result(tuple(scores.shape), scores.dtype),
        ]

    def program(self, device: Device, layouts: Sequence[Any]) -> Program:
        change, places, scores, *heads, of_heads, scored_hidden, of_scores = layouts
        return gating.program(
            device,
            _with_gradients(self.gate, len(heads)),
            grad_hidden=change,
            heads=heads,
            grad_heads=of_heads if self.wants_heads else None,
            scored_hidden=scored_hidden if self.wants_hidden else None,
            interleaved=self.is_interleaved and len(heads) == 2,
            places=places,
            scores=scores,
            grad_scores=of_scores,
        )

    def reference(self, call: Call) -> list[Tensor]:
        """The absent choices, whose place is -1, read and write one more row at the end."""
        grad_hidden, places, scores, *heads = call.tensors
        change = grad_hidden.to(wide(grad_hidden.dtype))
        by_row = change.new_zeros(len(change) + 1).index_put_((places,), scores.to(change.dtype))
        by_row, formula = by_row[:-1, None], _with_gradients(self.gate, len(heads))
        values = evaluate(formula, {}, call.numbers, [change * by_row, *heads])
        hidden, *of_heads = (x.expand(change.shape) for x in values)
        found = (
            torch.stack(of_heads, 2 if self.is_interleaved else 1).flatten(1),
            hidden * by_row,
            F.pad((hidden * change).sum(1), (0, 1))[places],
        )
        pairs = zip(found, self.results(call.tensors), strict=True)
        return [x[: shape[0]].to(dtype) for x, (shape, dtype) in pairs]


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


def _check_alike(first: Tensor, *others: Tensor | None) -> None:
    """An operator's arguments may come from a file, and its kernel trusts their shapes."""
    for x in others:
        if x is not None and x.shape != first.shape:
            raise RuntimeError(f"{NAME}: a step's shapes {first.shape} and {x.shape} must be equal")


def _call(operation: Any, *tensors: Tensor | None, numbers: Sequence[float] = ()) -> Call:
    """The kernels read only contiguous tensors."""
    return Call(operation, tuple(x if x is None else x.contiguous() for x in tensors), (*numbers,))


def _gate_call(
    tensors: list[Tensor], gate: str, numbers: list[float], pairing: str | None, wanted: list[bool]
) -> Call:
    serializing.check_numbers(parse(gate), len(numbers))
    wants_heads, wants_hidden = wanted
    operation = GateGradients(gate, pairing == INTERLEAVED, wants_heads, wants_hidden)
    return _call(operation, *tensors, numbers=numbers)


def _define(schema: str, call_from: Callable[..., Call]) -> Callable[..., list[Tensor]]:
    """Define an operator. Return a function that calls it, or in eager code goes round it."""

    def compute(call: Call) -> list[Tensor]:
        if not call.tensors[0].numel():  # A launch needs at least one block.
            return call.operation.reference(call)
        return operators.below_autograd(call)

    def without_derivative(below: Callable[..., Any], *args: Any) -> Any:
        checks.no_derivative("a step of moe", call_from(*args).tensors)
        return below(*args)

    operator = operators.define(
        f"{schema} -> Tensor[]",
        kernel=lambda *args: compute(call_from(*args)),
        fake=lambda *args: operators.uninitialised(call_from(*args)),
        derivative=without_derivative,
        flops=lambda *_, **__: 0,
    )

    def run(*args: Any) -> list[Tensor]:
        if dispatcher.is_eager():
            call = call_from(*args)
            if all(x is None or dispatcher.is_ordinary(x) for x in call.tensors):
                return compute(call)
        return operator(*args)

    return run


sort = _define(
    "moe_sort(Tensor chosen, int experts)", lambda chosen, experts: _call(Sort(experts), chosen)
)
sum_choices = _define(
    "moe_sum(Tensor values, Tensor places, Tensor? scores)", lambda *args: _call(Sum(), *args)
)
gate_gradients = _define(
    "moe_gate_gradients(Tensor[] tensors, str gate, float[] numbers, str? pairing, bool[] wanted)",
    _gate_call,
)
