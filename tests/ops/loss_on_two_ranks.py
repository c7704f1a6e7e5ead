"""`python -m tests.ops.loss_on_two_ranks FILE`: the loss on DTensors, on two gloo ranks."""

import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.testing import assert_close

from tests.ops.loss_reference import draw, in_torch, step
from tests.spying import record_launches
from tritongemm import linear_cross_entropy

# Of the input, the weight and the target. None is a plain tensor.
PLACEMENTS = [
    (Shard(0), Replicate(), Shard(0)),
    (Shard(1), Replicate(), Replicate()),
    (Replicate(), Shard(0), None),
    (Shard(1), Shard(0), Shard(1)),
    (Shard(2), Shard(1), Replicate()),
    (Replicate(), Replicate(), Replicate()),
]


def main(rank, rendezvous):
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)
    mesh, launches = init_device_mesh("cpu", (2,)), record_launches()
    torch.manual_seed(0)
    # No size divides evenly, and one rank has no part of the batch.
    input, weight, target = draw(1, 5, vocabulary=7, width=3, dtype=torch.float32)
    target[0, 1], bias = -100, torch.randn(7)
    for index, placements in enumerate(PLACEMENTS):
        sharded = [
            x if placement is None else distribute_tensor(x, mesh, [placement])
            for x, placement in zip((input, weight, target), placements, strict=True)
        ]
        for options in (
            {"label_smoothing": 0.1} if index % 2 else {"class_weights": bias.abs()},
            {"reduction": "none"},
        ):
            results = step(linear_cross_entropy, *sharded, distribute_tensor(bias, mesh), **options)
            expected = step(in_torch, input, weight, target, bias, **options)
            assert_close([x.full_tensor() for x in results], list(expected))
    assert "softmax" in launches
    print("matched", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(main, (sys.argv[1],), nprocs=2)
