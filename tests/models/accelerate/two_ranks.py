"""`python -m tests.models.accelerate.two_ranks FILE`: DDP and FSDP2 on two gloo ranks."""

import copy
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import tritongemm
from tests.models.accelerate.tools import assert_same, changed, gradients, tiny, tokens
from tests.spying import record_launches
from tritongemm.models.accelerate import fp8_layers


def shard(model, *parts):
    mesh = init_device_mesh("cpu", (2,))
    for module in *parts, *model.model.layers, model:
        fully_shard(module, mesh=mesh)
    return model


# Each gives the model to call, and whether its loss is still fused.
def replicated(model):
    return DistributedDataParallel(model), tritongemm.accelerate(model), True


def finding_unused(model):
    handle = tritongemm.accelerate(model)
    return DistributedDataParallel(model, find_unused_parameters=True), handle, True


def sharded_first(model):
    return shard(model), tritongemm.accelerate(model), True


def sharded_afterwards(model):
    handle = tritongemm.accelerate(model)
    return shard(model), handle, True


def sharded_by_layer(model):
    handle = tritongemm.accelerate(model)
    return shard(model, model.lm_head, model.model.layers[0].mlp.up_proj), handle, False


def in_fp8(rank, original, x, launches):
    """A weight's gradient has scales of its own on each rank, so one process takes them in turn."""
    fp8_layers.MIN_WORK_FOR_A_CAST = 1
    original.zero_grad()
    tritongemm.accelerate(original, precision="fp8")
    models = {wrap: copy.deepcopy(original) for wrap in (DistributedDataParallel, shard)}
    for row in x[:, None]:
        (original(row, labels=row).loss / 2).backward()
    for wrap, model in models.items():
        launches.clear()
        wrapped = wrap(model)
        wrapped(x[rank, None], labels=x[rank, None]).loss.backward()
        assert_same(whole_gradients(model), gradients(original))
        assert "fp8_codes" in launches
        print(wrap.__name__, "in fp8 passed", flush=True)


def whole_gradients(model):
    return {name: getattr(x, "full_tensor", x.clone)() for name, x in gradients(model).items()}


def main(rank, file):
    dist.init_process_group("gloo", f"file://{file}", rank=rank, world_size=2)
    launches = record_launches()
    torch.manual_seed(0)
    original, x = tiny("llama"), tokens()
    models = {wrap: copy.deepcopy(original) for wrap in WRAPS}
    original(x, labels=x).loss.backward()
    for wrap, model in models.items():
        launches.clear()
        wrapped, handle, is_fused = wrap(model)
        output = wrapped(x[rank, None], labels=x[rank, None])
        output.loss.backward()
        assert_same(whole_gradients(model), gradients(original))
        assert launches
        assert ("with its loss" in changed(handle)) == is_fused
        assert not is_fused or output.logits.product.why_computed is None
        print(wrap.__name__, "passed", flush=True)
    in_fp8(rank, original, x, launches)
    dist.destroy_process_group()


WRAPS = replicated, finding_unused, sharded_first, sharded_afterwards, sharded_by_layer

if __name__ == "__main__":
    torch.multiprocessing.spawn(main, (sys.argv[1],), nprocs=2)
