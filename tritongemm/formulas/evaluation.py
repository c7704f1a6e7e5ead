"""A formula in torch's own operators, for wherever a kernel cannot go."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from tritongemm.formulas.expression import constant_value, values
from tritongemm.formulas.operators import OPERATORS, narrowed
from tritongemm.formulas.reductions import REDUCTIONS, Extent, reduced_steps
from tritongemm.spec.formula import BOOL, FLOAT, INT, PER_PART, Formula, Parts, Step


def evaluate(
    formula: Formula,
    inputs: Mapping[str, Tensor],
    numbers: Sequence[float] = (),
    products: Sequence[Tensor] = (),
) -> list[Tensor]:
    """Return the outputs, neither rounded nor broadcast. Floats are at least float32."""
    tensors = [*products, *inputs.values()]
    is_wide = formula.is_wide or any(x.dtype == torch.float64 for x in tensors)
    dtypes = {BOOL: torch.bool, INT: torch.int64, FLOAT: torch.double if is_wide else torch.float}

    def compute(step: Step, arguments: list[Tensor]) -> Tensor:
        dtype = dtypes[step.kind]
        if step.operator == "product":
            return products[int(step.label)].to(dtype)
        if step.operator == "input":
            return inputs[step.label].to(dtype)
        if step.operator in ("number", "constant"):
            value = numbers[int(step.label)] if step.operator == "number" else constant_value(step)
            return torch.full((), value, dtype=dtype, device=tensors[0].device)
        if parts := Parts.of(step):
            return _of_parts(step.operator, arguments[0], parts)
        if step.operator in REDUCTIONS:
            return REDUCTIONS[step.operator](arguments[0], Extent.of(step))
        return OPERATORS[step.operator].in_torch(*arguments).to(dtype)

    computed = values(formula, compute)
    return [computed[position] for position in formula.outputs]


def results(
    formula: Formula,
    inputs: Mapping[str, Tensor],
    numbers: Sequence[float],
    shape: Sequence[int],
    dtypes: Sequence[torch.dtype],
) -> list[Tensor]:
    """Return the outputs as a call on a product of this shape gives them."""
    if formula.parts:  # A part is a run of lines, so every input needs all of them.
        inputs = {name: x.expand(shape) for name, x in inputs.items()}
    reduced, found = reduced_steps(formula), []
    each = zip(evaluate(formula, inputs, numbers), formula.outputs, dtypes, strict=True)
    for x, position, dtype in each:
        if parts := Parts.of(formula.steps[position]):
            x = x.movedim(parts.dim, 0)
        elif position not in reduced:
            x = x.expand(shape)
        found.append(narrowed(x, dtype).contiguous())
    return found


def _of_parts(operator: str, x: Tensor, parts: Parts) -> Tensor:
    """Give every element its part's value, or for PER_PART keep one element of each part."""
    lines = x.movedim(parts.dim, -1)
    if operator == PER_PART:
        return lines[..., :: parts.width].movedim(-1, parts.dim)
    size = lines.shape[-1]
    # Repeating the last line changes no extreme, and zeros change no sum.
    last = torch.zeros_like(lines[..., -1:]) if operator == "part_sum" else lines[..., -1:]
    padded = torch.cat([lines, last.expand(*lines.shape[:-1], -size % parts.width)], -1)
    runs = padded.unflatten(-1, (-1, parts.width))
    values = _PART_STEPS[operator](runs).unsqueeze(-1).expand(runs.shape)
    return values.flatten(-2)[..., :size].movedim(-1, parts.dim)


def _least_number(runs: Tensor) -> Tensor:
    if not runs.is_floating_point():
        return runs.amin(-1)
    is_nan = runs.isnan()
    return runs.masked_fill(is_nan, math.inf).amin(-1).masked_fill(is_nan.all(-1), math.nan)


_PART_STEPS = {
    "part_sum": lambda runs: runs.sum(-1),
    "part_max": lambda runs: runs.amax(-1),
    "part_min": lambda runs: runs.amin(-1),
    "part_fmin": _least_number,
    "part_first": lambda runs: runs.byte().argmax(-1),
}
