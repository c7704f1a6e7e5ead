"""How the operator shards under DTensor."""

import functools
import sys
from typing import Any

from tritongemm import ops
from tritongemm.compat import runtime


@runtime.run_while_tracing
def register_if_needed() -> None:
    """Importing DTensor takes seconds, and no DTensor exists until someone else has done so."""
    if "torch.distributed.tensor" in sys.modules:
        _register()


@functools.cache
def _register() -> None:
    from torch.distributed.tensor.experimental import register_sharding

    register_sharding(ops.gemm)(_strategies)


def _strategies(a: Any, b: Any, bias: Any, *_: Any) -> list[tuple[list[Any], list[Any]]]:
    """The ([result], [a, b, bias]) placements that need no communication, on one mesh dimension."""
    from torch.distributed.tensor import Partial, Replicate, Shard

    rank = max(a.ndim, b.ndim)

    def along(x: Any, dim: int, size: int) -> Any:
        """The placement of x when the result's `dim`, counted from the end, is sharded."""
        broadcast = x is None or x.ndim < -dim or x.shape[dim] != size
        return Replicate() if broadcast else Shard(x.ndim + dim)

    rows: list[tuple[Any, ...]] = [
        (Replicate(), Replicate(), Replicate(), Replicate()),
        (Shard(rank - 2), Shard(a.ndim - 2), Replicate(), along(bias, -2, a.shape[-2])),
        (Shard(rank - 1), Replicate(), Shard(b.ndim - 1), along(bias, -1, b.shape[-1])),
        # With K sharded the ranks' results add up, so each must get only its part of the bias.
        (Partial(), Shard(a.ndim - 1), Shard(b.ndim - 2), Partial()),
    ]
    for dim in range(-rank, -2):
        size = max(x.shape[dim] for x in (a, b) if x.ndim >= -dim)
        rows.append((Shard(rank + dim), *(along(x, dim, size) for x in (a, b, bias))))
    count = 2 if bias is None else 3
    return [([result], inputs[:count]) for result, *inputs in rows]
