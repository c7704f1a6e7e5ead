"""The operators with which FSDP2 and tensor parallelism cut a `QuantizedWeight` into shards.

A shard is a `QuantizedWeight` too. Most are copies, where torch's would be views, so these
operators answer only those two callers.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tritongemm.compat import distributed, subclasses
from tritongemm.quantized import views
from tritongemm.quantized.weight import QuantizedWeight, dense_of, packed_of, plain_of
from tritongemm.weights import packing
from tritongemm.weights.packing import Packed

aten = torch.ops.aten


def _split(weight: QuantizedWeight, size: int, dim: int = 0) -> Any:
    """Cut a weight into the ranks' shards, each with `size` entries along `dim`."""
    dim, length = dim % weight.dim(), weight.shape[dim]
    if distributed.is_in_fully_shard():
        if dim:
            raise ValueError(f"fully_shard: {weight} can be sharded only along dimension 0")
    elif not distributed.is_in_distribute_tensor():
        return NotImplemented
    elif length % size:
        raise ValueError(f"distribute_tensor: the ranks cannot share {weight} evenly along {dim}")

    if weight.dim() == 3 and dim == 0:
        stacks = zip(*(x.split(size) for x in packed_of(weight)), strict=True)
        return [QuantizedWeight(Packed(*x), weight._order, weight._kind) for x in stacks]
    plain, starts = plain_of(weight), range(0, length, size)
    is_along_rows = (dim == weight.dim() - 1) == weight.is_transposed
    try:
        pieces = [(plain.rows if is_along_rows else plain.columns)(i, i + size) for i in starts]
    except ValueError as error:
        raise ValueError(f"distribute_tensor: {weight}: {error}") from None
    shards = [QuantizedWeight.from_plain(x, weight.dtype, weight.activations) for x in pieces]
    return [views.mapped(x, Tensor.detach, transposed=weight.is_transposed) for x in shards]


def _new_zeros(weight: QuantizedWeight, shape: list[int], **_: Any) -> Any:
    """Make room for a shard. FSDP2 pads each to the length of the first."""
    if not distributed.is_in_fully_shard():
        return NotImplemented
    kind = weight._kind._replace(whole_length=weight._kind.whole_length or len(weight))
    empty = packing.first(packed_of(weight), kind.scheme, 0)
    lines = packing.to_lines(empty, kind.scheme, length=shape[0])
    return QuantizedWeight(packing.from_lines(lines, kind.scheme), weight._order, kind)


def _slice(weight: QuantizedWeight, dim: int, start: int, end: int, step: int = 1) -> Any:
    """Return a shard without its padding, as a true view."""
    if (dim, start, step) != (0, 0, 1) or not distributed.is_in_fully_shard():
        return NotImplemented
    packed = packing.first(packed_of(weight), weight._kind.scheme, end)
    return QuantizedWeight(packed, weight._order, weight._kind)


def _empty_like(weight: QuantizedWeight, **_: Any) -> Any:
    """Make room for the shard that this rank is about to receive."""
    if not distributed.is_in_distribute_tensor():
        return NotImplemented
    return views.mapped(weight, torch.empty_like)


def _clone(weight: QuantizedWeight, memory_format: Any = None) -> Tensor:
    """Copy a weight. The copy is dense when a DTensor is being gathered.

    A gathered DTensor has the dense values, and torch 2.11 first makes each shard contiguous.
    """
    if memory_format == torch.contiguous_format and distributed.is_in_redistribute():
        return dense_of(weight).contiguous()
    return views.mapped(weight, Tensor.clone)


def _or_itself(op: Any) -> Callable[..., Any]:
    """Wrap a view operator, so that it gives FSDP2 the weight as it is.

    FSDP2 keeps a flat view that it never reads, and restates the gathered weight's strides.
    """

    def view(weight: QuantizedWeight, *args: Any) -> Any:
        if distributed.is_in_fully_shard():
            return views.mapped(weight, Tensor.detach)
        return views.OPERATORS[op](weight, *args)

    return view


def _is_contiguous(weight: QuantizedWeight, *args: Any, **kwargs: Any) -> bool:
    """Tell FSDP2 that any stack is contiguous, since it refuses a parameter that is not.

    Each expert does lie in one piece, even if the stack is transposed.
    """
    if weight.dim() == 3 and not torch.compiler.is_compiling() and distributed.is_in_fully_shard():
        return True
    with subclasses.ignoring_functions():
        return weight.is_contiguous(*args, **kwargs)


FUNCTIONS: dict[Any, Callable[..., Any]] = {Tensor.is_contiguous: _is_contiguous}
OPERATORS: dict[Any, Callable[..., Any]] = {
    aten.clone.default: _clone,
    aten.split.Tensor: _split,
    aten.new_zeros.default: _new_zeros,
    aten.slice.Tensor: _slice,
    aten.empty_like.default: _empty_like,
    **{op: _or_itself(op) for op in (aten.view.default, aten.as_strided.default)},
}
