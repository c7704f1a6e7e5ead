"""The derivatives of a formula, which are formulas too."""

from functools import lru_cache
from typing import NamedTuple

import torch

from tritongemm.formulas.expression import Expression, apply, expressions, formula, tensor, where
from tritongemm.formulas.operators import OPERATORS, through
from tritongemm.spec.formula import FLOAT, Formula

CHANGE = "change_"


class Derived(NamedTuple):
    formula: Formula
    # For each derivative that was asked for, which output holds it. None if it is zero.
    outputs: tuple[int | None, ...]


def change_name(of: str | int) -> str:
    """Name the input that holds the gradient of an output, or the tangent of an input."""
    return f"{CHANGE}{of}"


@lru_cache(1024)
def backward(original: Formula, outputs: tuple[int, ...], inputs: tuple[str, ...]) -> Derived:
    """Derive the gradients of `inputs` from those of `outputs`, without summing any broadcast."""
    steps = expressions(original)
    gradients: dict[Expression, Expression] = {}
    for output in outputs:
        _accumulate(gradients, steps[original.outputs[output]], _change(original, output))
    for step in reversed(steps):
        if step in gradients:
            for argument, term in zip(step.arguments, _terms(step, gradients[step]), strict=True):
                _accumulate(gradients, argument, term)
    leaves = {step.label: step for step in steps if step.operator == "input"}
    return _derived([gradients.get(leaves[name]) if name in leaves else None for name in inputs])


@lru_cache(1024)
def forward(original: Formula, inputs: tuple[str, ...]) -> Derived:
    """Derive the tangents of the outputs from those of `inputs`."""
    steps = expressions(original)
    tangents: dict[Expression, Expression] = {}
    for step in steps:
        if step.operator == "input" and step.label in inputs:
            tangents[step] = _change(original, step.label)
        for position, argument in enumerate(step.arguments):
            if argument in tangents and step.operator == "no_grad":
                tangents[step] = apply("no_grad", tangents[argument])
            elif argument in tangents:
                _accumulate(tangents, step, _terms(step, tangents[argument])[position])
    return _derived([tangents.get(steps[position]) for position in original.outputs])


def _change(original: Formula, of: str | int) -> Expression:
    """Return a gradient or a tangent as an input. It is float64 if the formula is."""
    change = tensor(change_name(of))
    return through(torch.float64, change) if original.is_wide else change


def _terms(step: Expression, change: Expression) -> list[Expression | None]:
    """Return `change` times the step's partial derivative by each of its arguments."""
    derivative = OPERATORS[step.operator].derivative if step.arguments else None
    if derivative is None:
        return [None] * len(step.arguments)
    terms = derivative(change, step, *step.arguments)
    last_term = change.arguments[1] if change.operator == "add" else change
    if last_term.operator != "where":
        return list(terms)
    # The branch that `where` did not take adds nothing, even if its slope is infinite or NaN.
    is_zero = apply("eq", change, 0)
    return [x if x is None or x is change else where(is_zero, 0, x) for x in terms]


def _accumulate(
    sums: dict[Expression, Expression], of: Expression, term: Expression | None
) -> None:
    if term is not None and of.kind == FLOAT:
        sums[of] = sums[of] + term if of in sums else term


def _derived(derivatives: list[Expression | None]) -> Derived:
    """Make one formula, in which equal derivatives (a product's and its bias's) share an output."""
    every = formula(*(x for x in derivatives if x is not None))
    distinct, steps = tuple(dict.fromkeys(every.outputs)), iter(every.outputs)
    positions = tuple(None if x is None else distinct.index(next(steps)) for x in derivatives)
    return Derived(Formula(every.steps, distinct), positions)
