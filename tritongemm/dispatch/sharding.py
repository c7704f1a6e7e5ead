"""A product of DTensors, as a product of each rank's local tensors.

Along each dimension of the mesh, the ranks share out one dimension of the work: that of the larger
operand's shards, so that the least data moves. A plain tensor among DTensors counts as replicated.
"""

from typing import Any

from torch import Size, Tensor

from tritongemm.dispatch import reference, results
from tritongemm.dispatch.description import WEIGHTS
from tritongemm.runtime.call import Call, Run
from tritongemm.spec.layout import COLUMNS, ROWS
from tritongemm.spec.sizes import contiguous_strides

K = 0  # The dimension that is summed over. Those of the product count from its end.


def is_distributed(*tensors: Any) -> bool:
    """Whether any is a DTensor. It looks for an attribute, since the import takes seconds."""
    return any(hasattr(x, "placements") for x in tensors)


def distributed(tensors: Any) -> list[Any]:
    """Return the tensors as DTensors, on the mesh of one that already is. None stays None."""
    from torch.distributed.tensor import DTensor, Replicate

    mesh = next(x.device_mesh for x in tensors if is_distributed(x))
    everywhere = [Replicate()] * mesh.ndim
    return [
        x if x is None or is_distributed(x) else DTensor.from_local(x, mesh, everywhere)
        for x in tensors
    ]


def on_each_rank(call: Call, run: Run) -> list[Tensor]:
    """Run a call of DTensors. `run` computes one of plain tensors, with its derivative."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    product, call = call.operation, call._replace(tensors=tuple(distributed(call.tensors)))
    named = product.named(call.tensors)
    mesh, shape = named["a"].device_mesh, results.shape(product, named)
    has_blocks = product.is_scaled and results.has_block_scales(named)
    cuts = [_cut(named, shape, index, has_blocks) for index in range(mesh.ndim)]
    has_tail = product.formula or product.activation or "second_b" in named or "residual" in named
    if product.reduces or (has_tail and K in cuts):  # The ranks' sums must be added up first.
        return reference.in_steps(call, lambda head: on_each_rank(head, run)[0])

    def local(name: str, x: Any) -> Tensor | None:
        """Return this rank's share of one of the call's tensors."""
        if x is None:
            return None
        dims = [_dim_of(name, x, cut, shape, has_blocks) for cut in cuts]
        placements = [Replicate() if dim is None else Shard(x.dim() + dim) for dim in dims]
        # Every rank that holds all of a tensor finds only a part of its gradient.
        of_gradient = [
            Partial() if cut is not None and dim is None else placement
            for cut, dim, placement in zip(cuts, dims, placements, strict=True)
        ]
        x = x.redistribute(mesh, placements).to_local(grad_placements=of_gradient)
        for index, cut in enumerate(cuts):
            x = x / mesh.size(index) if name == "bias" and cut == K else x  # Each rank adds it.
        return x

    tensors = tuple(map(local, product.names, call.tensors))
    placements = [
        Replicate() if cut is None else Partial() if cut == K else Shard(len(shape) + cut)
        for cut in cuts
    ]
    return [
        DTensor.from_local(x, mesh, placements, shape=Size(shape), stride=contiguous_strides(shape))
        for x in run(Call(product, tensors, call.numbers))
    ]


def _cut(named: dict[str, Any], shape: tuple[int, ...], index: int, has_blocks: bool) -> int | None:
    """Return the dimension that the ranks along one dimension of the mesh share out, if any."""
    from torch.distributed.tensor import Shard

    if "offsets" in named:
        return None
    # A shard of N or K could end inside a block of scales.
    allowed = [ROWS] if has_blocks else [K, *range(-len(shape), 0)]
    for name in ("a", "b") if named["a"].numel() > named["b"].numel() else ("b", "a"):
        x, placement = named[name], named[name].placements[index]
        for cut in allowed if type(placement) is Shard else ():
            if _dim_of(name, x, cut, shape, has_blocks) == placement.dim - x.dim():
                return cut
    return None


def _dim_of(name: str, x: Any, cut: int | None, shape: Any, has_blocks: bool) -> int | None:
    """Return the dimension of a tensor that runs along `cut`, if one does."""
    if cut is None or (name == "scale_b" and has_blocks):
        return None
    if cut == K:
        return COLUMNS if name == "a" else ROWS if name in WEIGHTS else None
    if (name == "a" and cut == COLUMNS) or (name in WEIGHTS and cut == ROWS):
        return None
    return cut if x.dim() >= -cut and x.shape[cut] == shape[cut] != 1 else None
