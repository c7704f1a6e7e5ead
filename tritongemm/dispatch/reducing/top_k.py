"""The k largest or smallest values of each row.

They lie in the k parts of the row with the best extremes. So the product's kernel stores only each
part's extreme, and those k parts are then computed again, and sorted. The best parts are found in
the same way, from the extremes of groups of parts.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tritongemm.dispatch import chunks, operators, reference
from tritongemm.dispatch.product import Product, call_of
from tritongemm.dispatch.reducing import merging
from tritongemm.runtime.call import Call
from tritongemm.spec.formula import Formula
from tritongemm.spec.layout import COLUMNS

# Wider parts mean fewer extremes to store, but more columns of b to gather again.
PART_WIDTH = 32
MAX_GATHERED_BYTES = 256 << 20  # Of b's columns, at once.


class Search(NamedTuple):
    name: str  # "largest" or "smallest".
    k: int
    values: Formula  # What is compared, from the product.


class Selection(NamedTuple):
    values: Tensor
    indices: Tensor


def select(call: Call, search: Search, extremes: Tensor) -> Selection:
    """`extremes` is (parts, *batch, rows). Of equal values, the first in the row comes first."""
    call = reference.dequantized(call) if call.operation.quantization else call
    (*lines, size), a = chunks.shape_of(call), call.tensors[0]
    columns = _members(_best_parts(search, extremes), PART_WIDTH)
    shape, inside = (*lines, columns.shape[-1]), columns.clamp(max=size - 1)
    dim = chunks.longest(shape, without=[COLUMNS])
    spans = chunks.spans(shape, dim, MAX_GATHERED_BYTES / max(a.shape[-1] * a.itemsize, 1))
    values = [
        _computed(chunks.chunk(call, dim, x), search, chunks.narrowed(inside, dim, x), extremes)
        for x in spans
    ]
    return _best(search, torch.cat(values, dim), columns, size)


def _best_parts(search: Search, extremes: Tensor) -> Tensor:
    """Return each row's best k parts, or all if it has fewer, in the order that they lie in."""
    count, values = len(extremes), extremes.movedim(0, -1)
    if count <= max(search.k, 1) * merging.MANY:
        candidates = torch.arange(count, device=values.device).expand(values.shape)
    else:
        (of_groups,) = merging.once(search.name, [extremes])
        candidates = _members(_best_parts(search, of_groups), merging.MANY)
        values = values.gather(-1, candidates.clamp(max=count - 1))
    return _best(search, values, candidates, count).indices.sort().values


def _members(groups: Tensor, width: int) -> Tensor:
    return torch.add(
        torch.arange(width, device=groups.device), groups[..., None], alpha=width
    ).flatten(-2)


def _best(search: Search, values: Tensor, candidates: Tensor, size: int) -> Selection:
    """Candidates past `size` get the worst value. They come last, so they lose even a tie."""
    is_largest = search.name == "largest"
    if values.is_floating_point():
        worst = -math.inf if is_largest else math.nan
        values = values.masked_fill(values.isnan(), math.nan)  # A GPU sorts NaNs by their bits.
    else:
        worst = torch.iinfo(values.dtype).min if is_largest else torch.iinfo(values.dtype).max
    values = values.masked_fill(candidates >= size, worst)
    values, order = (x[..., : search.k] for x in values.sort(stable=True, descending=is_largest))
    return Selection(values, candidates.gather(-1, order))


def _computed(call: Call, search: Search, columns: Tensor, like: Tensor) -> Tensor:
    """Return the values in each row's own columns: a batch of products of one row each."""
    product, size = call.operation, call.tensors[1].shape[COLUMNS]
    named = product.named(call.tensors)
    a, b = named["a"], named["b"]
    matrices = [
        torch.arange(count, device=b.device).view(-1, *[1] * (b.dim() - 1 - dim))
        for dim, count in enumerate(b.shape[:-2])
    ]
    gathered = {"a": a.unsqueeze(-2), "b": b.mT[(*matrices, columns)].mT}
    for name in set(search.values.inputs) & set(named):
        whole = named[name].expand(*columns.shape[:-1], size)
        gathered[name] = (
            whole.gather(-1, columns) if whole.stride(-1) else whole[..., :1]
        ).unsqueeze(-2)
    again = Product(
        product.name,
        dtypes=(like.dtype,),
        precision=product.precision,
        formula=search.values,
        sums_like_operands=True,
    )
    gathered = dict(sorted(gathered.items()))
    return operators.below_autograd(call_of(again, gathered, call.numbers))[0].squeeze(-2)
