"""The k largest or smallest values of each row.

They lie in the k parts of the row with the best extremes. So the product's kernel stores only each
part's extreme, and those k parts are then computed again, and sorted. The best parts are found in
the same way, from the extremes of groups of parts.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tritongemm.dispatch import chunks, operators
from tritongemm.dispatch.description import OPERANDS
from tritongemm.dispatch.product import call_of
from tritongemm.dispatch.reducing import merging
from tritongemm.runtime.call import Call
from tritongemm.spec.formula import Formula
from tritongemm.spec.layout import COLUMNS, ROWS

# Wider parts mean fewer extremes to store, but more columns of b to gather again.
PART_WIDTH = 32
MAX_BYTES = 256 << 20  # Sorting candidates takes at most this much, and so does computing them.
CANDIDATE_BYTES = 40  # A candidate has a value, a column and masks, and the sort copies them.
# Gathering a column of b for one row takes about as long as so many elements of a whole product.
GATHERING_COST = 128


class Search(NamedTuple):
    name: str  # "largest" or "smallest".
    k: int
    values: Formula  # What is compared, from the product.


class Selection(NamedTuple):
    values: Tensor
    indices: Tensor


def select(call: Call, search: Search, extremes: Tensor) -> Selection:
    """Return each row's best k values and their columns. Of equal values, the earlier wins.

    `extremes` holds the best value of each part, in the shape (parts, *batch, rows).
    """
    *lines, _ = chunks.shape_of(call)
    shape = *lines, min(search.k, len(extremes)) * PART_WIDTH
    dim = chunks.longest(shape, without=[COLUMNS])
    found = [
        _of_chunk(chunks.chunk(call, dim, span), search, chunks.narrowed(extremes, dim + 1, span))
        for span in chunks.spans(shape, dim, MAX_BYTES / CANDIDATE_BYTES)
    ]
    return Selection(*(torch.cat(each, dim) for each in zip(*found, strict=True)))


def _of_chunk(call: Call, search: Search, extremes: Tensor) -> Selection:
    """Compute the values in each row's best parts again, and select among them."""
    whole, a, product = chunks.shape_of(call), call.tensors[0], call.operation
    columns, size = _members(_best_parts(search, extremes), PART_WIDTH), whole[COLUMNS]
    # With very few rows, a second reading of all of b would cost more than the gathering.
    are_sparse = size > columns.shape[COLUMNS] * min(GATHERING_COST, whole[ROWS])
    shape: tuple[int, ...]
    if are_sparse and not product.quantization:
        compute, shape, element_bytes = _by_gathering, columns.shape, a.shape[-1] * a.itemsize
    else:
        compute, shape, element_bytes = _from_whole_rows, whole, extremes.itemsize

    again = product._replace(dtypes=(extremes.dtype,), formula=search.values)
    read = (*OPERANDS, *search.values.inputs)
    named = {name: x for name, x in product.named(call.tensors).items() if name in read}
    call, inside = call_of(again, named, call.numbers), columns.clamp(max=size - 1)
    dim = chunks.longest(shape, without=[COLUMNS])
    values = [
        compute(chunks.chunk(call, dim, span), chunks.narrowed(inside, dim, span))
        for span in chunks.spans(shape, dim, MAX_BYTES / max(element_bytes, 1))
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
    """Return the positions in each of these groups, which are runs of `width` positions."""
    return torch.add(
        torch.arange(width, device=groups.device), groups[..., None], alpha=width
    ).flatten(-2)


def _best(search: Search, values: Tensor, candidates: Tensor, size: int) -> Selection:
    """Return the best k of each row's values, with the candidates that they belong to.

    Candidates from `size` on do not exist. They get the worst value, and since they come last they
    lose even a tie.
    """
    is_largest = search.name == "largest"
    if values.is_floating_point():
        worst = -math.inf if is_largest else math.nan
        values = values.masked_fill(values.isnan(), math.nan)  # A GPU sorts NaNs by their bits.
    else:
        worst = torch.iinfo(values.dtype).min if is_largest else torch.iinfo(values.dtype).max
    values = values.masked_fill(candidates >= size, worst)
    values, order = (x[..., : search.k] for x in values.sort(stable=True, descending=is_largest))
    return Selection(values.clone(), candidates.gather(-1, order))  # A view would keep them all.


def _from_whole_rows(call: Call, columns: Tensor) -> Tensor:
    """Return the values in each row's own columns, by computing all of the row."""
    return operators.below_autograd(call)[0].gather(-1, columns)


def _by_gathering(call: Call, columns: Tensor) -> Tensor:
    """Return the values in each row's own columns, from a batch of products of one row each."""
    named = call.operation.named(call.tensors)
    a, b = named.pop("a"), named.pop("b")
    matrices = [
        torch.arange(count, device=b.device).view(-1, *[1] * (b.dim() - 1 - dim))
        for dim, count in enumerate(b.shape[:-2])
    ]
    gathered = {"a": a.unsqueeze(-2), "b": b.mT[(*matrices, columns)].mT}
    for name, x in named.items():
        x = x.expand(*columns.shape[:-1], b.shape[COLUMNS])
        gathered[name] = (x.gather(-1, columns) if x.stride(-1) else x[..., :1]).unsqueeze(-2)
    return operators.below_autograd(call_of(call.operation, gathered, call.numbers))[0].squeeze(-2)
