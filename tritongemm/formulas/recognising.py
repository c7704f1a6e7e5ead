"""Finds the functions that a compiler has taken apart, and writes them in fewer instructions.

An epilogue runs on few warps, so it is bound by its instructions where a pass would not be.
"""

from functools import partial

from tritongemm.formulas.expression import Expression, apply, constant_value, mapped, where
from tritongemm.spec.formula import FLOAT, Formula

# The logarithm of erfc(y) for y ≥ 0, by powers of y from the first. It is a minimax fit, which
# gives 1 + erf within 2⁻¹⁴ of its value, or within the 2⁻²⁴ that float32's own sum loses.
LOG_ERFC = -1.1278354, -0.639286, -0.099061848, 0.018151277, -0.001565101


def shortened(original: Formula, *, is_16_bit: bool) -> Formula:
    """Return the same function. With `is_16_bit`, it is exact only to well within that rounding."""
    return mapped(mapped(original, partial(_function, is_16_bit=is_16_bit)), _contracted)


def _function(step: Expression, is_16_bit: bool) -> Expression:
    """Return a shorter form of the step, if it is a sigmoid, 1 + tanh or 1 + erf."""
    power = _added_to_one(step.arguments[1], "exp") if step.operator == "div" else None
    if power is not None and power.operator == "neg":
        dividend, sigmoid = step.arguments[0], apply("sigmoid", *power.arguments)
        return sigmoid if _is_constant(dividend, 1) else dividend * sigmoid
    if (y := _added_to_one(step, "tanh")) is not None:
        return apply("sigmoid", y * 2.0) * 2.0
    if is_16_bit and (y := _added_to_one(step, "erf")) is not None:
        size = apply("abs", y)
        logarithm = size * LOG_ERFC[-1]
        for coefficient in reversed(LOG_ERFC[:-1]):
            logarithm = (logarithm + coefficient) * size
        tail = apply("quick_exp", logarithm)
        return where(y < 0.0, tail, 2.0 - tail)
    return step


def _added_to_one(step: Expression, function: str) -> Expression | None:
    """Return y if the step is 1 + function(y)."""
    if step.operator == "add":
        for one, other in step.arguments, step.arguments[::-1]:
            if _is_constant(one, 1) and other.operator == function:
                return other.arguments[0]
    return None


def _contracted(step: Expression) -> Expression:
    """Write a product with a sum as one step, as Inductor's kernels do, and drop a factor of 1."""
    if step.kind == FLOAT and step.operator in ("add", "mul"):
        for x, y in step.arguments, step.arguments[::-1]:
            if step.operator == "add" and x.operator == "mul":
                return apply("fma", *x.arguments, y)
            if step.operator == "mul" and _is_constant(x, 1):
                return y
    return step


def _is_constant(x: Expression, value: float) -> bool:
    return x.operator == "constant" and constant_value(x) == value
