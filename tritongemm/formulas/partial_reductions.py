"""Reductions as kernels run them: a part of each line at a time.

No tile sees a whole row. So a kernel reduces each part of a row or a column to one value, and
stores those partial results. Passes over them then merge them, in the same way and a fixed order.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

from tritongemm.formulas.expression import Expression, apply, formula, tensor, where
from tritongemm.spec.formula import INT, PER_PART, Formula, Parts

# The logarithm of a probability that is 0 even in float64. Unlike -inf, 0 times it is 0.
LOWEST_LOGARITHM = -1000.0


def over(name: str, x: Expression, parts: Parts) -> Expression:
    """Reduce each part of x. Later steps may use the value on every element of its part.

    `name` is "sum", "max", "min", "fmin" (which passes over NaN) or "first" (the place in the part
    of a mask's first true element).
    """
    return Expression(f"part_{name}", INT if name == "first" else x.kind, (x,), parts.label)


def per_part(x: Expression, parts: Parts) -> Expression:
    """Mark an output that is stored once for each part."""
    return Expression(PER_PART, x.kind, (x,), parts.label)


def bounded_below(logarithm: Expression) -> Expression:
    return where(logarithm < LOWEST_LOGARITHM, LOWEST_LOGARITHM, logarithm)


def _softmax(x: Expression, parts: Parts, entropies: Expression | None = None) -> list[Expression]:
    """Return the logsumexp of each part, and the entropy of its softmax.

    With `entropies`, each x is the logsumexp of a group of values, which has that entropy.
    """
    largest = over("max", x, parts)
    shift = where(apply("eq", apply("abs", largest), math.inf), 0, largest)  # inf - inf is NaN.
    powers = apply("quick_exp", x - shift)
    total = over("sum", powers, parts)
    logarithms = bounded_below(x - shift)
    logarithms = logarithms if entropies is None else logarithms - entropies
    entropy = apply("quick_log", total) - over("sum", powers * logarithms, parts) / total
    # A part that is all -inf has no weight when it is merged, and must not bring in a NaN.
    return [apply("quick_log", total) + shift, where(apply("eq", total, 0), 0, entropy)]


class Reducer(NamedTuple):
    """How one reduction is taken in parts. Its result is the last of its partial results."""

    of_values: Callable[..., list[Expression]]  # It is given the parts and the values.
    of_partials: Callable[..., list[Expression]]  # It is given the parts and the partial results.


def _same_at_each_level(reduce: Callable[..., list[Expression]]) -> Reducer:
    return Reducer(reduce, reduce)


def _plain(name: str) -> Reducer:
    return _same_at_each_level(lambda parts, x: [over(name, x, parts)])


def _with_index(name: str) -> Reducer:
    """Describe `argmax` or `argmin`, whose partial results are an extreme and its first index."""

    def of_values(parts: Parts, x: Expression) -> list[Expression]:
        best = over(name, x, parts)
        return [best, over("first", apply("same", x, best), parts)]

    def of_partials(parts: Parts, x: Expression, index: Expression) -> list[Expression]:
        best = over(name, x, parts)
        return [best, over("min", where(apply("same", x, best), index, 2**62), parts)]

    return Reducer(of_values, of_partials)


REDUCERS = {
    "sum": _plain("sum"),
    # `topk` looks for its values in the parts with the best extremes. It sorts NaN above all.
    **dict.fromkeys(["amax", "max", "largest", "arglargest"], _plain("max")),
    **dict.fromkeys(["amin", "min"], _plain("min")),
    **dict.fromkeys(["smallest", "argsmallest"], _plain("fmin")),
    "argmax": _with_index("max"),
    "argmin": _with_index("min"),
    "logsumexp": _same_at_each_level(lambda parts, x: _softmax(x, parts)[:1]),
    "entropy": _same_at_each_level(lambda parts, x, *rest: _softmax(x, parts, *rest)),
}


@lru_cache(256)
def merging(name: str, kinds: tuple[str, ...], parts: Parts, has_starts: bool) -> Formula:
    """Return the formula of a pass over partial results, which it names "0", "1" and so on.

    With `has_starts`, the indices count from the start of their part, which is the input "starts".
    """
    partials = [tensor(str(position), kind) for position, kind in enumerate(kinds)]
    if has_starts:
        partials[-1] += tensor("starts", INT)
    return formula(*(per_part(x, parts) for x in REDUCERS[name].of_partials(parts, *partials)))
