"""Merging partial results, whose shape is (parts, *batch, lines), by passes over them."""

import torch
from torch import Tensor

from tritongemm.dispatch import operators
from tritongemm.dispatch.pointwise import Pointwise
from tritongemm.formulas import partial_reductions
from tritongemm.formulas.expression import kind_of
from tritongemm.runtime.call import Call
from tritongemm.spec.formula import Parts
from tritongemm.spec.layout import ROWS

# The parts that one pass merges into one. Few parts would leave most of the wide tile empty.
# `top_k` sorts up to 128 times MANY values, and torch sorts up to 4096 in one launch.
FEW, MANY = 8, 32


def once(name: str, partials: list[Tensor], starts: Tensor | None = None) -> list[Tensor]:
    """Merge each MANY parts of a reduction into one. `starts` are added to each part's indices."""
    count, *lines = partials[0].shape
    parts = Parts(ROWS, FEW if count <= FEW else MANY)
    kinds = tuple(kind_of(x.dtype) for x in partials)
    formula = partial_reductions.merging(name, kinds, parts, starts is not None)
    named = {str(position): x.flatten(1) for position, x in enumerate(partials)}
    tensors = tuple(named.get(x, starts) for x in formula.inputs)
    dtypes = tuple(x.dtype if x.is_floating_point() else torch.int64 for x in partials)
    merged = operators.below_autograd(Call(Pointwise(name, formula, dtypes), tensors))
    return [x.unflatten(1, lines) for x in merged]


def fully(name: str, partials: list[Tensor], starts: Tensor | None = None) -> list[Tensor]:
    """Merge until one part is left."""
    while starts is not None or len(partials[0]) > 1:
        partials, starts = once(name, partials, starts), None
    return partials
