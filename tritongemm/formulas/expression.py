"""Formulas are written as Python expressions: `formula(product() * 2 + tensor("bias"))`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch

from tritongemm.spec.formula import BOOL, FLOAT, INT, KINDS, Formula, Step

T = TypeVar("T")

_COMPARISONS = ("lt", "le", "eq", "ne", "same")
_LOGICAL = ("and", "or", "not")
_EXACT_ON_INTEGERS = (
    *("add", "sub", "mul", "neg", "abs"),
    *("minimum", "maximum", "relu", "fmod", "remainder"),
)
_ONLY_ON_INTEGERS = ("quotient", "integer_power")


@dataclass(frozen=True, eq=False)
class Expression:
    """A step of a formula that holds its arguments themselves, where a `Step` has positions."""

    operator: str
    kind: str
    arguments: tuple["Expression", ...] = ()
    label: str = ""

    @classmethod
    def of(cls, step: Step, arguments: Sequence["Expression"]) -> "Expression":
        return cls(step.operator, step.kind, tuple(arguments), step.label)

    def __add__(self, other: "Value") -> "Expression":
        return apply("add", self, other)

    def __sub__(self, other: "Value") -> "Expression":
        return apply("sub", self, other)

    def __rsub__(self, other: "Value") -> "Expression":
        return apply("sub", other, self)

    def __mul__(self, other: "Value") -> "Expression":
        return apply("mul", self, other)

    def __truediv__(self, other: "Value") -> "Expression":
        return apply("div", self, other)

    def __rtruediv__(self, other: "Value") -> "Expression":
        return apply("div", other, self)

    def __neg__(self) -> "Expression":
        return apply("neg", self)

    def __lt__(self, other: "Value") -> "Expression":
        return apply("lt", self, other)

    def __le__(self, other: "Value") -> "Expression":
        return apply("le", self, other)

    def __gt__(self, other: "Value") -> "Expression":
        return apply("lt", other, self)

    def __ge__(self, other: "Value") -> "Expression":
        return apply("le", other, self)

    def __and__(self, other: "Value") -> "Expression":
        return apply("and", self, other)

    def __or__(self, other: "Value") -> "Expression":
        return apply("or", self, other)

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value: use where()")

    __radd__, __rmul__ = __add__, __mul__


Value = Expression | float


def kind_of(dtype: torch.dtype) -> str:
    return FLOAT if dtype.is_floating_point else BOOL if dtype == torch.bool else INT


def product(position: int = 0) -> Expression:
    return Expression("product", FLOAT, label=str(position))


def tensor(name: str, kind: str = FLOAT) -> Expression:
    return Expression("input", kind, label=name)


def number(position: int, kind: str = FLOAT) -> Expression:
    return Expression("number", kind, label=str(position))


def is_int64(x: object) -> bool:
    return isinstance(x, int) and -(2**63) <= x < 2**63


def expression(x: Value) -> Expression:
    """Return an expression as it is, and a Python number as a constant."""
    if isinstance(x, Expression):
        return x
    kind = BOOL if isinstance(x, bool) else INT if is_int64(x) else FLOAT
    return Expression("constant", kind, label=repr(float(x) if kind == FLOAT else int(x)))


def constant_value(step: Step | Expression) -> float:
    return float(step.label) if step.kind == FLOAT else int(step.label)


def cast(value: Value, kind: str) -> Expression:
    """Convert a value to a kind: a mask, an integer or a float."""
    x = expression(value)
    if x.kind == kind:
        return x
    if x.operator == "constant":
        return expression({BOOL: bool, INT: int, FLOAT: float}[kind](constant_value(x)))
    if x.operator == "number" and kind == FLOAT:  # So that 2 and 2.0 give one formula.
        return replace(x, kind=FLOAT)
    return Expression(f"to_{kind}", kind, (x,))


def _common_kind(values: Sequence[Value], at_least: str) -> str:
    return max([at_least, *(expression(x).kind for x in values)], key=KINDS.index)


def apply(operator: str, *values: Value) -> Expression:
    """Apply one of `operators.OPERATORS`, after casting the values to the kind that it works on."""
    if operator in _LOGICAL:
        kind = BOOL
    elif operator in _ONLY_ON_INTEGERS:
        kind = INT
    elif operator in _COMPARISONS + _EXACT_ON_INTEGERS:
        kind = _common_kind(values, at_least=INT)
    else:
        kind = FLOAT
    arguments = tuple(cast(x, kind) for x in values)
    return Expression(operator, BOOL if operator in _COMPARISONS else kind, arguments)


def where(condition: Value, x: Value, y: Value) -> Expression:
    kind = _common_kind([x, y], at_least=BOOL)
    return Expression("where", kind, (cast(condition, BOOL), cast(x, kind), cast(y, kind)))


def formula(*outputs: Expression) -> Formula:
    """List the steps that these outputs need, in order, and each distinct step only once."""
    positions: dict[Step, int] = {}
    placed: dict[Expression, int] = {}
    pending = list(reversed(outputs))  # Recursion would exhaust Python's stack on a long chain.
    while pending:
        x = pending[-1]
        if missing := [argument for argument in x.arguments if argument not in placed]:
            pending += reversed(missing)
            continue
        step = Step(x.operator, x.kind, tuple(placed[y] for y in x.arguments), x.label)
        placed[pending.pop()] = positions.setdefault(step, len(positions))
    return Formula(tuple(positions), tuple(placed[x] for x in outputs))


def values(formula: Formula, compute: Callable[[Step, list[Any]], T]) -> list[T]:
    """Return what `compute` gives for each step, from that step and its arguments' values."""
    computed: list[T] = []
    for step in formula.steps:
        computed.append(compute(step, [computed[position] for position in step.arguments]))
    return computed


def mapped(original: Formula, change: Callable[[Expression], Expression]) -> Formula:
    """Return the formula with `change` applied to every step, from the leaves on."""
    every = values(original, lambda step, arguments: change(Expression.of(step, arguments)))
    return formula(*(every[position] for position in original.outputs))


def expressions(formula: Formula) -> list[Expression]:
    """Return the expression of every step."""
    return values(formula, Expression.of)


def output_expressions(formula: Formula) -> list[Expression]:
    return substituted(formula)


def output_steps(formula: Formula) -> list[Step]:
    return [formula.steps[position] for position in formula.outputs]


def substituted(formula: Formula, **inputs: Expression) -> list[Expression]:
    """Return the expression of each output, with these in place of the inputs of their names."""

    def rebuilt(step: Step, arguments: list[Expression]) -> Expression:
        is_replaced = step.operator == "input" and step.label in inputs
        return inputs[step.label] if is_replaced else Expression.of(step, arguments)

    every = values(formula, rebuilt)
    return [every[position] for position in formula.outputs]
