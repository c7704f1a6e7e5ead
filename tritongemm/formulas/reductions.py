"""The steps of a written epilogue that reduce, with the meaning that torch gives them.

A kernel never sees these. `partial_reductions.py` has the steps that it runs in their place.
"""

import json
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tritongemm.formulas.expression import Expression, cast, values
from tritongemm.spec.formula import BOOL, FLOAT, INT, Formula, Step
from tritongemm.spec.layout import COLUMNS, ROWS

PRODUCT = "product"  # The input that a written function's first argument is.
MAX_K = 128  # Of `topk`. Its second pass computes k parts of each row again.


class Extent(NamedTuple):
    """What a reduction runs over. It is the label of its step."""

    dims: tuple[int, ...]  # Counted from the end, so they are negative.
    keepdim: bool = False
    k: int = 1  # Only `topk` keeps more than one value.

    @property
    def label(self) -> str:
        return json.dumps(self)

    @classmethod
    def of(cls, step: Step | Expression) -> "Extent":
        dims, keepdim, k = json.loads(step.label)
        return cls(tuple(map(int, dims)), bool(keepdim), int(k))


def _over_dims(function: Callable[..., Tensor]) -> Callable[[Tensor, Extent], Tensor]:
    return lambda x, extent: function(x, extent.dims, extent.keepdim)


def _selecting(function: Callable[..., Tensor], field: str) -> Callable[[Tensor, Extent], Tensor]:
    return lambda x, extent: getattr(function(x, *extent.dims, extent.keepdim), field)


def _top(largest: bool, field: str) -> Callable[[Tensor, Extent], Tensor]:
    return lambda x, extent: getattr(torch.topk(x, extent.k, extent.dims[0], largest), field)


# Each in torch. `amax` shares a gradient among ties, and `max` gives it all to the first of them.
REDUCTIONS = {
    **{x: _over_dims(getattr(torch, x)) for x in ("sum", "mean", "logsumexp", "amax", "amin")},
    "max": _selecting(torch.max, "values"),
    "min": _selecting(torch.min, "values"),
    "argmax": _selecting(torch.max, "indices"),
    "argmin": _selecting(torch.min, "indices"),
    "largest": _top(largest=True, field="values"),
    "smallest": _top(largest=False, field="values"),
    "arglargest": _top(largest=True, field="indices"),
    "argsmallest": _top(largest=False, field="indices"),
}
TOP_K = "largest", "smallest", "arglargest", "argsmallest"
# Over several dimensions, these give the same result and gradient if they take one at a time.
SEPARABLE = "sum", "mean", "logsumexp"


def reduce(name: str, x: Expression, extent: Extent) -> Expression:
    """One of `REDUCTIONS`, with its argument cast to the kind that it works on."""
    if name in ("mean", "logsumexp"):
        x = cast(x, FLOAT)
    elif x.kind == BOOL:
        x = cast(x, INT)
    return Expression(name, INT if name.startswith("arg") else x.kind, (x,), extent.label)


def has_reductions(formula: Formula) -> bool:
    return any(step.operator in REDUCTIONS for step in formula.steps)


def check(formula: Formula) -> None:
    """Raise ValueError if its reductions cannot be fused. The message names what cannot be."""

    def origin(step: Step, arguments: list[set[str]]) -> set[str]:
        """Whether the step's value comes from the whole product, from a reduction, or neither."""
        origins = set[str]().union(*arguments)
        if step.operator == "input" and step.label == PRODUCT:
            return {"whole"}
        if origins == {"whole", "reduced"}:
            raise ValueError(
                "a reduced value that is used on the whole product again, as softmax does "
                "(return it, and pass it to a second epilogue)"
            )
        if step.operator not in REDUCTIONS:
            return origins
        if not origins:
            raise ValueError(f"{step.operator} of an argument alone (reduce it before the call)")
        if origins == {"whole"}:
            _check_extent(step.operator, Extent.of(step))
        return {"reduced"}

    values(formula, origin)


def _check_extent(name: str, extent: Extent) -> None:
    """Check a reduction of the whole product. One of a reduced value is left to torch."""
    if not {ROWS, COLUMNS} & set(extent.dims):
        raise ValueError(f"{name} over the batch (only the rows and the columns can be reduced)")
    if name in TOP_K and extent.dims != (COLUMNS,):
        raise ValueError("topk along a column (swap the operands, and take it along a row)")
    if not 0 <= extent.k <= MAX_K:
        raise ValueError(f"topk with k={extent.k} ({MAX_K} is the most)")
    if len(extent.dims) > 1 and name not in SEPARABLE:
        raise ValueError(f"{name} over several dimensions at once (reduce one at a time)")
