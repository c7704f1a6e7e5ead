"""How the operators shard under DTensor."""

import functools
import sys
from typing import Any

from tritongemm import ops
from tritongemm.compat import runtime

# The (results, tensor arguments) placements that need no communication, on one mesh dimension.
Strategies = list[tuple[list[Any], list[Any]]]


@runtime.run_while_tracing
def register_if_needed() -> None:
    """Importing DTensor takes seconds, and no DTensor exists until someone else has done so."""
    if "torch.distributed.tensor" in sys.modules:
        _register()


def splits_the_sum(a: Any, *weights: Any) -> bool:
    """Whether K is sharded, so that each rank has only a part of a product."""
    inner = [(a, a.ndim - 1), *[(b, b.ndim - 2) for b in weights if b is not None]]
    return any(p.is_shard(dim) for x, dim in inner for p in getattr(x, "placements", ()))


@functools.cache
def _register() -> None:
    from torch.distributed.tensor.experimental import register_sharding

    register_sharding(ops.gemm)(_gemm)
    register_sharding(ops.fused)(_fused)
    runtime.key_sharding_by_every_argument(ops.fused)


def _gemm(a: Any, b: Any, bias: Any, *rest: Any) -> Strategies:
    from torch.distributed.tensor import Partial, Replicate, Shard

    addends = [] if bias is None else [bias]
    if rest[-1] is not None:  # Groups.
        return [([Replicate()], [Replicate()] * (3 + len(addends)))]
    # With K sharded the ranks' results add up, so each must get only its part of the bias.
    summed = [Partial()], [Shard(a.ndim - 1), Shard(b.ndim - 2), *[Partial() for _ in addends]]
    return [*_independent(a, [b], addends), summed]


def _fused(a: Any, b: Any, up: Any, bias: Any, residual: Any, *_: Any) -> Strategies:
    from torch.distributed.tensor import Shard

    weights, addends = ([x for x in xs if x is not None] for xs in ((b, up), (bias, residual)))
    return [
        ([out, Shard(out.dim + 1) if out.is_shard() else out], inputs)
        for (out,), inputs in _independent(a, weights, addends)
    ]


def _independent(a: Any, weights: list[Any], addends: list[Any]) -> Strategies:
    """Those in which each rank computes a part of the result in full."""
    from torch.distributed.tensor import Replicate, Shard

    def along(x: Any, dim: int, size: int) -> Any:
        """The placement of x when the result's `dim`, counted from the end, is sharded."""
        return Replicate() if x.ndim < -dim or x.shape[dim] != size else Shard(x.ndim + dim)

    operands, rank = [a, *weights], max(a.ndim, weights[0].ndim)
    strategies: Strategies = [([Replicate()], [Replicate() for _ in operands + addends])]
    for dim in range(-rank, 0):
        # Rows come from a alone, and columns from the weights.
        cut = {-2: [a], -1: weights}.get(dim, operands)
        size = max(x.shape[dim] for x in cut if x.ndim >= -dim)
        left = Replicate() if dim == -1 else along(a, dim, size)
        right = [Replicate() if dim == -2 else along(x, dim, size) for x in weights]
        strategies.append(
            ([Shard(rank + dim)], [left, *right, *(along(x, dim, size) for x in addends)])
        )
    return strategies
