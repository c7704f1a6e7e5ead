"""Just enough algebra to tell that two spellings of an activation are the same formula.

A formula is multiplied out into a sum of terms, so that the order and grouping of its factors no
longer matter. Nothing is ever cancelled: `(x + 1e4) - 1e4` equals `x` on paper, but rounds it.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

# No activation needs more than `x * up + x * up * tanh(x + x**3)`. These keep the search short.
MAX_TERMS, MAX_FACTORS = 2, 3
# Every activation's coefficients lie within this factor of 1. Larger ones could undo each other on
# paper, as in `x * 1e-6 * 1e6`, and still overflow or underflow in 16 bits.
MAX_SCALE = 64
# Constants count as equal if float32 could not tell them apart, since √(2/π) is often written out.
TOLERANCE = 2**-24


class NoMatchError(Exception):
    """The formula has a step that no activation of ours has."""


class Factor(NamedTuple):
    """A variable, or a function of a polynomial."""

    text: str  # Its spelling without coefficients, as in "tanh(x + x*x*x)".
    coefficients: tuple[float, ...] = ()


class Term(NamedTuple):
    factors: tuple[Factor, ...]  # They are sorted. A constant has none.
    coefficient: float

    @property
    def text(self) -> str:
        return "*".join(factor.text for factor in self.factors) or "1"


class Polynomial:
    """A sum of terms, in an order that does not depend on how it was written."""

    def __init__(self, terms: Iterable[Term]) -> None:
        self.terms = sorted(terms, key=lambda term: term.text)
        has_like_terms = len({term.text for term in self.terms}) < len(self.terms)
        if has_like_terms or len(self.terms) > MAX_TERMS:
            raise NoMatchError
        for term in self.terms:
            is_moderate = 1 / MAX_SCALE <= abs(term.coefficient) <= MAX_SCALE
            if len(term.factors) > MAX_FACTORS or not is_moderate:
                raise NoMatchError

    @property
    def text(self) -> str:
        return " + ".join(term.text for term in self.terms)

    @property
    def coefficients(self) -> tuple[float, ...]:
        """Each term's own coefficient, followed by those inside its factors."""
        found: list[float] = []
        for term in self.terms:
            found += [term.coefficient, *(x for inner in term.factors for x in inner.coefficients)]
        return tuple(found)

    def matches(self, other: "Polynomial") -> bool:
        return self.text == other.text and all(
            math.isclose(ours, theirs, rel_tol=TOLERANCE)
            for ours, theirs in zip(self.coefficients, other.coefficients, strict=True)
        )

    def __add__(self, other: "Polynomial | float") -> "Polynomial":
        return Polynomial([*self.terms, *of(other).terms])

    def __mul__(self, other: "Polynomial | float") -> "Polynomial":
        return Polynomial(
            Term(tuple(sorted(a.factors + b.factors)), a.coefficient * b.coefficient)
            for a in self.terms
            for b in of(other).terms
        )

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, divisor: object) -> "Polynomial":
        if not isinstance(divisor, int | float) or divisor == 0:
            raise NoMatchError
        return self * (1 / divisor)

    def __pow__(self, exponent: object) -> "Polynomial":
        if exponent not in (2, 3):
            raise NoMatchError
        return self * self if exponent == 2 else self * self * self


def of(value: object) -> Polynomial:
    """Return a polynomial as it is, and a number as a constant polynomial."""
    if isinstance(value, Polynomial):
        return value
    if not isinstance(value, int | float):
        raise NoMatchError
    return Polynomial([Term((), value)])


def variable(name: str) -> Polynomial:
    return Polynomial([Term((Factor(name),), 1)])


def apply(function: str, argument: Polynomial) -> Polynomial:
    """Apply a function that is not multiplied out, such as "tanh". No activation nests two."""
    if "(" in argument.text:
        raise NoMatchError
    return Polynomial([Term((Factor(f"{function}({argument.text})", argument.coefficients),), 1)])
