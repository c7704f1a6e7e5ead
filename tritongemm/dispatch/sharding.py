"""What the operators' DTensor rules share."""

import sys
from collections.abc import Callable
from typing import Any

from tritongemm.compat import dispatcher, dynamo

# The (results, tensor arguments) placements that need no communication, on one mesh dimension.
Strategies = list[tuple[list[Any], list[Any]]]

unregistered: dict[Any, Callable[..., Strategies]] = {}  # Each operator's rule.


@dynamo.run_while_tracing
def register_if_needed() -> None:
    """Importing DTensor takes seconds, and no DTensor exists until someone else has done so."""
    if unregistered and "torch.distributed.tensor" in sys.modules:
        from torch.distributed.tensor.experimental import register_sharding

        for op, rule in list(unregistered.items()):
            register_sharding(op)(rule)
            dispatcher.key_sharding_by_every_argument(op)
        unregistered.clear()


def is_distributed(*tensors: Any) -> bool:
    return any(hasattr(x, "placements") for x in tensors)


def splits_the_sum(a: Any, *weights: Any) -> bool:
    """Whether K is sharded, so that each rank has only a part of a product."""
    inner = [(a, a.ndim - 1), *[(b, b.ndim - 2) for b in weights if b is not None]]
    return any(p.is_shard(dim) for x, dim in inner for p in getattr(x, "placements", ()))


def summed(a: Any, b: Any, factors: list[Any], addends: list[Any]) -> Strategies:
    """K is sharded. The ranks' results add up, so each must get only its part of an addend."""
    from torch.distributed.tensor import Partial, Replicate, Shard

    others = [Replicate() for _ in factors] + [Partial() for _ in addends]
    return [([Partial()], [Shard(a.ndim - 1), Shard(b.ndim - 2), *others])]


def independent(a: Any, weights: list[Any], broadcast: list[Any]) -> Strategies:
    """Those in which each rank computes a part of the result in full. The first replicates."""
    from torch.distributed.tensor import Replicate, Shard

    def along(x: Any, dim: int, size: int) -> Any:
        """The placement of x when the result's `dim`, counted from the end, is sharded."""
        return Replicate() if x.ndim < -dim or x.shape[dim] != size else Shard(x.ndim + dim)

    operands, rank = [a, *weights], max(a.ndim, weights[0].ndim)
    strategies: Strategies = [([Replicate()], [Replicate() for _ in operands + broadcast])]
    for dim in range(-rank, 0):
        # Rows come from a alone, and columns from the weights.
        cut = {-2: [a], -1: weights}.get(dim, operands)
        size = max(x.shape[dim] for x in cut if x.ndim >= -dim)
        left = Replicate() if dim == -1 else along(a, dim, size)
        right = [Replicate() if dim == -2 else along(x, dim, size) for x in weights]
        others = [along(x, dim, size) for x in broadcast]
        strategies.append(([Shard(rank + dim)], [left, *right, *others]))
    return strategies
