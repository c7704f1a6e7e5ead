"""Sending a `QuantizedWeight` to other ranks or GPUs, as its packed tensors."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tritongemm.compat import distributed, subclasses
from tritongemm.quantized.weight import QuantizedWeight, tensors_of


def join_buckets() -> None:
    """Let DDP and `DataParallel` send weights in their buckets, beside dense tensors."""
    distributed.on_bucketing(QuantizedWeight, flatten, unflatten)


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    """Put a bucket of DDP's or `DataParallel`'s into one buffer of bytes."""
    return torch.cat([x.reshape(-1).view(torch.uint8) for t in tensors for x in _parts(t).values()])


def unflatten(flat: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Cut a buffer from `flatten` into tensors of the same kinds and shapes as these."""
    pieces = iter(flat.split([x.nbytes for t in tensors for x in _parts(t).values()]))

    def like(tensor: Tensor) -> Tensor:
        parts = {  # A piece is cloned, since it may start at any byte.
            name: next(pieces).clone().view(x.dtype).view(x.shape)
            for name, x in _parts(tensor).items()
        }
        if isinstance(tensor, QuantizedWeight):
            return QuantizedWeight.__tensor_unflatten__(parts, tensor._kind)
        return parts[""]

    return [like(x) for x in tensors]


def _parts(tensor: Tensor) -> dict[str, Tensor]:
    return tensors_of(tensor) if isinstance(tensor, QuantizedWeight) else {"": tensor}


def _for_each_part(op: Any, outputs: list[Tensor], *rest: Any, **kwargs: Any) -> Any:
    """Run a collective that overwrites `outputs`, once for each of the packed tensors."""
    (output,) = outputs
    if not isinstance(output, QuantizedWeight):
        return NotImplemented
    work = None
    for name in tensors_of(output):
        if work is not None:
            work.wait()
        part = partial(lambda name, x: tensors_of(x)[name], name)
        _, work = op(*subclasses.map_only(QuantizedWeight, part, (outputs, *rest)), **kwargs)
    return outputs, work


OPERATORS: dict[Any, Callable[..., Any]] = {
    op: partial(_for_each_part, op)
    for op in (torch.ops.c10d.broadcast_.default, torch.ops.c10d.scatter_.default)
}
