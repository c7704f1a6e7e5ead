"""A formula in torch's own operators, for wherever a kernel cannot go."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from tritongemm.formulas.expression import constant_value, values
from tritongemm.formulas.operators import OPERATORS
from tritongemm.formulas.reductions import REDUCTIONS, Extent
from tritongemm.spec.formula import BOOL, FLOAT, INT, Formula, Step


def evaluate(
    formula: Formula,
    inputs: Mapping[str, Tensor],
    numbers: Sequence[float] = (),
    products: Sequence[Tensor] = (),
) -> list[Tensor]:
    """The outputs, neither rounded nor broadcast. As in a kernel, floats are at least float32."""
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
        if step.operator in REDUCTIONS:
            return REDUCTIONS[step.operator](arguments[0], Extent.of(step))
        return OPERATORS[step.operator].in_torch(*arguments).to(dtype)

    computed = values(formula, compute)
    return [computed[position] for position in formula.outputs]
