"""`python -m tests.models.inductor.two_ranks FILE`: compiled DDP and FSDP2, on two gloo ranks."""

import copy
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from tests.models.inductor import tools


class Block(nn.Sequential):
    def forward(self, x):
        """Dynamo starts no graph in torch's own code."""
        return super().forward(x)


def replicated(model):
    return tools.compiled(DistributedDataParallel(model), fullgraph=False)


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    for block in model:
        block.compile(backend="tritongemm")
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def main(rank, file):
    dist.init_process_group("gloo", f"file://{file}", rank=rank, world_size=2)
    torch.manual_seed(0)
    blocks = [Block(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16)) for _ in range(2)]
    original, x = nn.Sequential(*blocks), torch.randn(2, 8, 16)
    models = {wrap: copy.deepcopy(original) for wrap in (replicated, sharded)}
    original(x).square().mean().backward()
    for wrap, model in models.items():
        tools.forget()
        wrapped = wrap(model)  # DDP reduces no gradient once it is gone.
        wrapped(x[rank]).square().mean().backward()
        grads = [getattr(x.grad, "full_tensor", x.grad.clone)() for x in model.parameters()]
        assert_close(grads, [x.grad for x in original.parameters()])
        assert "relu" in tools.fused(), tools.notes()
        print(wrap.__name__, "passed", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(main, (sys.argv[1],), nprocs=2)
