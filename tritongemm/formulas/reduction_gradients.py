"""The derivative of a formula whose outputs may be reductions, as a formula of the product again.

It reads the outputs' gradients and some of their values, by `change_name` and `result_name`.
"""

from functools import lru_cache
from typing import NamedTuple

from tritongemm.formulas import derivatives
from tritongemm.formulas.derivatives import change_name
from tritongemm.formulas.expression import (
    Expression,
    apply,
    formula,
    output_expressions,
    output_steps,
    substituted,
    tensor,
    where,
)
from tritongemm.formulas.partial_reductions import bounded_below
from tritongemm.formulas.reductions import COMPANIONS, REDUCTIONS, Extent, reduce
from tritongemm.spec.formula import INT, Formula

# For these, the caller gives the gradient of the reduced values themselves, made from whole lines.
NEED_WHOLE_LINES = "amax", "amin", "largest", "smallest"


class Wanted(NamedTuple):
    """An input whose gradient is wanted."""

    name: str
    summed: int | None = None  # A dimension that it is broadcast along, for the kernel to sum over.


def result_name(output: int) -> str:
    """Name the input that holds the value of an output."""
    return f"result_{output}"


def positions_name(dim: int) -> str:
    """Name the input that holds 0, 1, 2 and so on along a dimension."""
    return f"positions_{-dim}"


def companion(original: Formula, output: int) -> int:
    """Return the output that this one's derivative reads, such as the indices of a maximum."""
    steps = output_steps(original)
    own = steps[output]
    wanted = COMPANIONS[own.operator], own.arguments, own.label
    return [(x.operator, x.arguments, x.label) for x in steps].index(wanted)


def _change(original: Formula, output: int, step: Expression) -> Expression:
    """Return the gradient of the values that an output reduces."""
    change, result, (x,) = tensor(change_name(output)), tensor(result_name(output)), step.arguments
    if step.operator == "logsumexp":
        return change * apply("quick_exp", x - result)
    if step.operator == "entropy":  # -p * (log(p) + the entropy), where p is the softmax.
        logarithm = x - tensor(result_name(companion(original, output)))
        slope = apply("fma", bounded_below(logarithm), -change, -change * result)
        return slope * apply("quick_exp", logarithm)
    if step.operator in ("max", "min"):
        positions = tensor(positions_name(Extent.of(step).dims[0]), INT)
        indices = tensor(result_name(companion(original, output)), INT)
        return where(apply("eq", positions, indices), change, 0)
    return change


@lru_cache(256)
def backward(
    original: Formula, outputs: tuple[int, ...], wanted: tuple[Wanted, ...]
) -> tuple[Formula, tuple[str, ...]]:
    """Return the gradients from those of `outputs`, and the names of those that are not zero."""
    steps = output_expressions(original)
    before, changes = [], {}
    for position, output in enumerate(outputs):
        step = steps[output]
        is_reduced = step.operator in REDUCTIONS
        before.append(step.arguments[0] if is_reduced else step)
        own = _change(original, output, step) if is_reduced else tensor(change_name(output))
        changes[change_name(position)] = own
    names = tuple(x.name for x in wanted)
    derived = derivatives.backward(formula(*before), tuple(range(len(before))), names)
    values, gradients = substituted(derived.formula, **changes), {}
    for (name, summed), found in zip(wanted, derived.outputs, strict=True):
        if found is not None:
            value, extent = values[found], Extent((summed or 0,), keepdim=True)
            gradients[name] = value if summed is None else reduce("sum", value, extent)
    return formula(*gradients.values()), tuple(gradients)
