"""DTensors: each rank takes the loss of its own tokens, with the whole weight."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tritongemm.dispatch import sharding
from tritongemm.spec.sizes import contiguous_strides


def on_each_rank(
    local_loss: Callable[..., Tensor], input: Any, weight: Any, bias: Any, target: Any, summed: bool
) -> Tensor:
    """Run `local_loss` on this rank's tokens as plain tensors, and return a DTensor.

    An argument that is a plain tensor counts as replicated.
    """
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    input, weight, bias, target = sharding.distributed((input, weight, bias, target))
    mesh = input.device_mesh
    everywhere = [Replicate()] * mesh.ndim

    def of_tokens(of_input: Any, of_weight: Any) -> Any:
        """Place the tokens on one axis of the mesh. If it shards the weight, it shards them."""
        if type(of_input) is Shard and of_input.dim < target.dim():
            return of_input
        if of_weight.is_shard() and target.dim():
            return Shard(max(range(target.dim()), key=lambda dim: target.shape[dim]))
        return Replicate()

    tokens = list(map(of_tokens, input.placements, weight.placements))
    sums = [Partial() if placement.is_shard() else Replicate() for placement in tokens]

    def gathered(x: Any) -> Tensor | None:
        return x if x is None else x.redistribute(mesh, everywhere).to_local(grad_placements=sums)

    input, local_target = (x.redistribute(mesh, tokens).to_local() for x in (input, target))
    result = local_loss(input, gathered(weight), gathered(bias), local_target)
    if summed:
        return DTensor.from_local(result, mesh, sums).redistribute(mesh, everywhere)
    shape = *target.shape, *result.shape[target.dim() :]  # A token may have several results.
    return DTensor.from_local(
        result, mesh, tokens, shape=torch.Size(shape), stride=contiguous_strides(shape)
    )


def replicated(x: Any, *, like: Any) -> Tensor:
    """Return x as a DTensor that every rank of `like`'s mesh has whole."""
    from torch.distributed.tensor import DTensor, Replicate

    mesh, everywhere = like.device_mesh, [Replicate()] * like.device_mesh.ndim
    if sharding.is_distributed(x):
        return x.redistribute(mesh, everywhere)
    return DTensor.from_local(x, mesh, everywhere)


def whole(x: Any) -> Tensor:
    """Return all of x as a plain tensor, on every rank."""
    return x.full_tensor() if sharding.is_distributed(x) else x
