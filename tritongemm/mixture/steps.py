"""The launches of a layer of experts that are not products: the sort, the sum, and one in backward.

A choice is one of a token's k experts, and it is absent if its index names no expert. The heads are
the parts of the first product that the gate reads, which are usually the gate's and the up columns.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tritongemm.dispatch import serializing
from tritongemm.dispatch.description import INTERLEAVED, SECOND_PRODUCT, wide
from tritongemm.dispatch.steps import Step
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
    """Sorts the choices. Given each one's expert, it returns the fields of an `Order`."""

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
    """Sort the choices by expert. Those of one expert stay in the order of their tokens."""
    is_present = (chosen >= 0) & (chosen < experts)
    keys, order = chosen.where(is_present, experts).flatten().sort(stable=True)
    every = torch.arange(experts, dtype=keys.dtype, device=keys.device)
    places = order.argsort().view(chosen.shape).where(is_present, -1)
    ends = torch.searchsorted(keys, every, right=True)
    return Order((order // max(chosen.shape[1], 1)).int(), places.int(), ends.int())


def score_of_each_row(scores: Tensor, places: Tensor) -> Tensor:
    """Put the scores in the order of the rows. Absent choices go to a spare row, which is cut."""
    return scores.new_zeros(places.numel() + 1).index_put((places,), scores)[:-1]


class Sum(NamedTuple):
    """Sums each token's rows. It is given a row for each choice, the places, and any scores."""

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
    """The part of backward that lies between the two products.

    Its tensors are the gradient of the gate's output, the places, the scores and the heads.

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
        """Compute it in torch. Absent choices, whose place is -1, read a zero at the end."""
        grad_hidden, places, scores, *heads = call.tensors
        change = grad_hidden.to(wide(grad_hidden.dtype))
        by_row = score_of_each_row(scores, places).to(change.dtype)[:, None]
        formula = _with_gradients(self.gate, len(heads))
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
    """Return a formula of the gate's output and of each head's gradient, for `gating.program`."""
    original, names = parse(gate), (PRODUCT, SECOND_PRODUCT)[:heads]
    leaves = derivatives.change_name(0), *names
    products = {name: expression.product(position) for position, name in enumerate(leaves)}
    derived = derivatives.backward(original, (0,), names)
    found = expression.substituted(derived.formula, **products)
    gradients = [expression.expression(0.0) if x is None else found[x] for x in derived.outputs]
    return expression.formula(*expression.substituted(original, **products), *gradients)


def _check_alike(first: Tensor, *others: Tensor | None) -> None:
    """Raise unless the shapes are equal. The kernels trust them, and they may come from a file."""
    for x in others:
        if x is not None and x.shape != first.shape:
            raise RuntimeError(f"{NAME}: a step's shapes {first.shape} and {x.shape} must be equal")


def _call(operation: Any, *tensors: Tensor | None, numbers: Sequence[float] = ()) -> Call:
    """Return a call of the operation on contiguous tensors, which are all that its kernel reads."""
    return Call(operation, tuple(x if x is None else x.contiguous() for x in tensors), (*numbers,))


def _gate_call(
    tensors: list[Tensor], gate: str, numbers: list[float], pairing: str | None, wanted: list[bool]
) -> Call:
    serializing.check_numbers(parse(gate), len(numbers))
    wants_heads, wants_hidden = wanted
    operation = GateGradients(gate, pairing == INTERLEAVED, wants_heads, wants_hidden)
    return _call(operation, *tensors, numbers=numbers)


sort = Step(
    "moe_sort(Tensor chosen, int experts)", lambda chosen, experts: _call(Sort(experts), chosen)
)
sum_choices = Step(
    "moe_sum(Tensor values, Tensor places, Tensor? scores)", lambda *args: _call(Sum(), *args)
)
gate_gradients = Step(
    "moe_gate_gradients(Tensor[] tensors, str gate, float[] numbers, str? pairing, bool[] wanted)",
    _gate_call,
)
