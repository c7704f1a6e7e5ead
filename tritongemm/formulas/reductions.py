"""The steps of a written epilogue that reduce, with the meaning that torch gives them.

A kernel never sees these. `partial_reductions.py` has the steps that it runs in their place.
"""

import json
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from tritongemm.formulas.expression import Expression, cast, expressions, formula, tensor, values
from tritongemm.spec.formula import BOOL, FLOAT, INT, MAX_OUTPUTS, Formula, Parts, Step
from tritongemm.spec.layout import COLUMNS, ROWS
from tritongemm.spec.sizes import ceil_div

PRODUCT = "product"  # The input that a written function's first argument is.
MAX_K = 128  # This limits `topk`, whose second pass computes k parts of each row again.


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


def _entropy(x: Tensor, extent: Extent) -> Tensor:
    logarithms = x.log_softmax(extent.dims[0])
    terms = logarithms.exp() * logarithms.clamp(min=torch.finfo(x.dtype).min / 2**64)
    return -terms.sum(extent.dims, extent.keepdim)


# Each reduction in torch. `amax` shares a gradient among ties, and `max` gives it all to the first.
REDUCTIONS = {
    **{x: _over_dims(getattr(torch, x)) for x in ("sum", "mean", "logsumexp", "amax", "amin")},
    "entropy": _entropy,  # It is that of the softmax. Only `linear_log_probs` uses it.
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
# The reduction of the same values whose result each one's derivative reads.
COMPANIONS = {
    **{name: f"arg{name}" for name in ("max", "min", "largest", "smallest")},
    "entropy": "logsumexp",
}


def reduce(name: str, x: Expression, extent: Extent) -> Expression:
    """Apply one of `REDUCTIONS`, after casting x to the kind that it works on."""
    if name in ("mean", "logsumexp", "entropy"):
        x = cast(x, FLOAT)
    elif x.kind == BOOL:
        x = cast(x, INT)
    return Expression(name, INT if name.startswith("arg") else x.kind, (x,), extent.label)


def has_reductions(original: Formula) -> bool:
    return bool(reduced_steps(original))


@lru_cache(1024)
def reduced_steps(original: Formula) -> frozenset[int]:
    """Return the positions of its reductions, and of all the steps that follow from one."""
    found = values(original, lambda step, earlier: step.operator in REDUCTIONS or any(earlier))
    return frozenset(position for position, is_reduced in enumerate(found) if is_reduced)


def output_shapes(fused: Formula, whole: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Return the shapes of a kernel's outputs, or of a `Split`'s fused ones."""

    def shape(step: Step, parts: Parts | None) -> tuple[int, ...]:
        sizes = list(whole)
        if parts:
            return ceil_div(sizes.pop(parts.dim), parts.width), *sizes
        if step.operator in REDUCTIONS:
            (dim,), _, k = Extent.of(step)
            if step.operator in TOP_K and k > sizes[dim]:
                raise RuntimeError(f"topk: k={k} is out of range for rows of {sizes[dim]} values")
            sizes[dim] = k
        return tuple(sizes)

    return list(map(shape, (fused.steps[x] for x in fused.outputs), fused.output_parts))


class Finish(NamedTuple):
    """How the reduction that was written follows from the kernel's.

    The kernel reduces only one dimension, keeps that dimension, and gives a sum for a mean.
    """

    output: int  # Its position among the fused formula's outputs.
    name: str
    extent: Extent
    dim: int

    def of(self, fused: list[Tensor], whole: tuple[int, ...]) -> Tensor:
        x = fused[self.output] / whole[self.dim] if self.name == "mean" else fused[self.output]
        if len(self.extent.dims) > 1:
            return REDUCTIONS[self.name](x, self.extent)
        return x if self.extent.keepdim or self.name in TOP_K else x.squeeze(self.dim)


class Split(NamedTuple):
    """A formula, cut just after its reductions of the whole product."""

    fused: Formula  # Its outputs are the whole results, and then the reductions.
    whole: tuple[int, ...]  # The positions of the whole results among the original's.
    finishes: dict[str, Finish]  # `after` reads each of these as the input of its name.
    after: Formula  # Its outputs are the other results.


@lru_cache(1024)
def split(original: Formula) -> Split:
    """Cut a formula into the steps that a kernel runs, and those that follow its reductions."""
    steps, reduced = expressions(original), reduced_steps(original)
    whole = tuple(i for i, position in enumerate(original.outputs) if position not in reduced)
    outputs = [steps[original.outputs[i]] for i in whole]
    known: dict[tuple[str, int, Extent], int] = {}
    finishes: dict[str, Finish] = {}

    def fused_output(name: str, argument: int, extent: Extent) -> int:
        if (name, argument, extent) not in known:
            known[name, argument, extent] = len(outputs)
            outputs.append(reduce(name, steps[argument], extent))
            if name in COMPANIONS:
                fused_output(COMPANIONS[name], argument, extent)
        return known[name, argument, extent]

    def rebuilt(step: Step, arguments: list[Expression]) -> Expression:
        if step.operator not in REDUCTIONS or step.arguments[0] in reduced:
            return Expression.of(step, arguments)
        extent, label = Extent.of(step), f"reduced_{len(finishes)}"
        dim, name = max(extent.dims), "sum" if step.operator == "mean" else step.operator
        output = fused_output(name, step.arguments[0], Extent((dim,), name not in TOP_K, extent.k))
        finishes[label] = Finish(output, step.operator, extent, dim)
        return tensor(label, step.kind)

    after = values(original, rebuilt)
    rest = [after[position] for position in original.outputs if position in reduced]
    return Split(formula(*outputs), whole, finishes, formula(*rest))


def check(original: Formula) -> None:
    """Raise ValueError if its reductions cannot be fused. The message names what cannot be."""

    def origin(step: Step, arguments: list[set[str]]) -> set[str]:
        """Return which of "whole" (the product) and "reduced" the step's value comes from."""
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

    values(original, origin)
    if (count := len(split(original).fused.outputs)) > MAX_OUTPUTS and has_reductions(original):
        raise ValueError(
            f"{count} reductions and whole results ({MAX_OUTPUTS} is the most, "
            "and max, min and topk each count twice)"
        )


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
