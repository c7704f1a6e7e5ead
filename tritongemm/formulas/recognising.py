"""Finds the functions that a compiler has taken apart, where we have a quicker whole form."""

from tritongemm.formulas.expression import Expression, apply, constant_value, mapped
from tritongemm.spec.formula import Formula


def with_sigmoids(original: Formula) -> Formula:
    """Write x / (1 + exp(-y)) as x * sigmoid(y), which is as accurate in half the instructions."""
    return mapped(original, _as_sigmoid)


def _as_sigmoid(step: Expression) -> Expression:
    if step.operator != "div" or step.arguments[1].operator != "add":
        return step
    dividend, divisor = step.arguments
    for one, power in divisor.arguments, divisor.arguments[::-1]:
        if _is_one(one) and power.operator == "exp" and power.arguments[0].operator == "neg":
            sigmoid = apply("sigmoid", *power.arguments[0].arguments)
            return sigmoid if _is_one(dividend) else dividend * sigmoid
    return step


def _is_one(x: Expression) -> bool:
    return x.operator == "constant" and constant_value(x) == 1
