"""`python -m tests.quantized.two_ranks FILE`: quantised weights on two gloo ranks, against one.

The ranks compute on the CPU, in the interpreter: gloo lacks some collectives for CUDA tensors.
"""

import copy
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import tritongemm
from tests.spying import record_launches
from tests.weights.making import FORMATS, FP16, shuffled, weight
from tritongemm import QuantizedWeight


class Adapted(nn.Module):
    """A frozen quantised layer with LoRA, as PEFT builds it."""

    def __init__(self, w):
        super().__init__()
        n, k = w.shape
        self.base = nn.Linear(k, n, dtype=FP16).requires_grad_(False)
        self.base.weight = nn.Parameter(w.half(), requires_grad=False)
        self.down, self.up = nn.Linear(k, 2, False, dtype=FP16), nn.Linear(2, n, False, dtype=FP16)

    def forward(self, x):
        return (self.base(x) + self.up(self.down(x))).tanh()


class Experts(nn.Module):
    """Three experts, stored as (E, K, N), of which two ranks get unequal shares."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(weight(3, 32, 32, format="nvfp4", dtype=FP16).mT, False)

    def forward(self, x):
        return sum(x @ expert for expert in self.weight)


def adapted(seed=0):
    """Its last layer has an odd number of rows, and the one before shards inside a band."""
    torch.manual_seed(seed)
    layers = (
        shuffled(32, 64),
        weight(20, 32, format="nf4", group_size=32),
        weight(1, 20, format="int8"),
    )
    return nn.Sequential(Adapted(layers[0]), Experts(), *map(Adapted, layers[1:]))


def train(model, x):
    """Two steps, since FSDP2 refills in the second what it made in the first."""
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.SGD(trained, lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        result = model(x)
        result.float().square().mean().backward()
        optimizer.step()
    return result, [p.grad.full_tensor() if hasattr(p, "placements") else p.grad for p in trained]


def assert_near(found, expected):
    """A few of fp16's roundings."""
    assert (found - expected).float().norm() <= 0.01 * expected.float().norm(), (found, expected)


def assert_trains_like_the_dense_twin(model, x):
    result, grads = train(model, x[dist.get_rank()])
    expected, expected_grads = train(tritongemm.dequantize(adapted()), x)
    for pair in zip([result, *grads], [expected[dist.get_rank()], *expected_grads], strict=True):
        assert_near(*pair)


def replicated(mesh, x):
    """Each rank starts with other weights, and DDP must give it the first rank's."""
    model = DistributedDataParallel(adapted(seed=mesh.get_rank()))
    assert_trains_like_the_dense_twin(model, x)


def fully_sharded(mesh, x):
    whole, model = adapted(), adapted()
    tritongemm.accelerate(model)
    for module in *model, model:
        fully_shard(module, mesh=mesh)
    assert_trains_like_the_dense_twin(model, x)

    served = fully_shard(adapted(), mesh=mesh, reshard_after_forward=True)
    with torch.inference_mode():
        for rows in x:
            assert served(rows).equal(whole(rows))

    shard = model[0].base.weight.to_local()
    held = sum(x.untyped_storage().nbytes() for x in (shard._words, shard._scales))
    assert held == (whole[0].base.weight.nbytes - shard._order.nbytes) // 2
    for name, expected in whole.named_parameters():
        if isinstance(expected, QuantizedWeight):
            assert type(model.get_parameter(name).to_local()) is QuantizedWeight
            assert model.get_parameter(name).full_tensor().equal(expected.dequantize())
    model.load_state_dict(copy.deepcopy(model.state_dict()))
    with pytest.raises(ValueError, match=r"0\.base\.weight is sharded"):
        tritongemm.dequantize(model)


def mixed_precision(mesh, x):
    """Between passes, the gathered codes are freed."""
    model, gathered = adapted().float(), []
    model[0].base.register_forward_hook(lambda layer, *_: gathered.append(layer.weight))
    for module in *model, model:
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(FP16, torch.float32))
    assert_trains_like_the_dense_twin(model, x)
    assert gathered[0].dtype == FP16 and not gathered[0]._words.untyped_storage().nbytes()


def tensor_parallel(mesh, x):
    for is_accelerated in False, True:
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 16)).half()
        for layer, options in (model[0], {"group_size": 32}), (model[2], {"format": "int8"}):
            layer.weight = nn.Parameter(weight(*layer.weight.shape, dtype=FP16, **options), False)
        twin = tritongemm.dequantize(copy.deepcopy(model))
        if is_accelerated:
            tritongemm.accelerate(model)
        parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
        assert [model[i].weight.to_local().shape for i in (0, 2)] == [(32, 64), (16, 32)]
        results = []
        for module in model.requires_grad_(False), twin:
            input = x.clone().requires_grad_()
            result = module(input)
            results.append((result, *torch.autograd.grad(result.square().sum(), input)))
        for pair in zip(*results, strict=True):
            assert_near(*pair)


def each_format_and_side(mesh, _):
    rank = mesh.get_rank()
    for format in FORMATS:
        torch.manual_seed(0)
        first = weight(2, 12, 256, format=format)
        own = weight(2, 12, 256, format=format) if rank else first
        for view, dim in (
            (lambda x: x, 0),
            (lambda x: x, 1),
            (lambda x: x[0], 1),
            (torch.Tensor.adjoint, 1),
        ):
            shard = distribute_tensor(view(own), mesh, [Shard(dim)]).to_local()
            assert shard.format == format
            assert shard.dequantize().equal(view(first).dequantize().chunk(2, dim)[rank])
        everywhere = distribute_tensor(own, mesh, [Replicate()]).to_local()
        assert everywhere.dequantize().equal(first.dequantize())


def refusals(mesh, _):
    for w, dim, message in [
        (weight(8, 384), 1, "a share of 192 inputs would cut its groups of 128"),
        (weight(9, 128), 0, "cannot share .* evenly"),
        (shuffled(8, 128), 1, "act-order"),
    ]:
        with pytest.raises(ValueError, match=message):
            distribute_tensor(w, mesh, [Shard(dim)])
    with pytest.raises(ValueError, match="only along dimension 0"):
        fully_shard(adapted()[0].base, mesh=mesh, shard_placement_fn=lambda x: Shard(x.dim() - 1))


CHECKS = replicated, fully_sharded, mixed_precision, tensor_parallel, each_format_and_side, refusals


def main(rank, file):
    dist.init_process_group("gloo", f"file://{file}", rank=rank, world_size=2)
    mesh, launches = init_device_mesh("cpu", (2,)), record_launches()
    torch.manual_seed(1)
    x = torch.randn(2, 3, 64, dtype=FP16)
    for check in CHECKS:
        launches.clear()
        check(mesh, x)
        assert "packed" in launches or check in (each_format_and_side, refusals)
        print(check.__name__, "passed", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(main, (sys.argv[1],), nprocs=2)
