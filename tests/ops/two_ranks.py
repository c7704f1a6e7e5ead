"""`python -m tests.ops.two_ranks FILE`: sharded models against one process, on two gloo ranks.

The ranks compute on the CPU, in the interpreter: gloo lacks some collectives for CUDA tensors.
"""

import itertools
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close

import tritongemm
from tests.formulas.functions import capped
from tests.ops.moe_reference import assert_near, draw, exact, with_gradients
from tests.spying import record_launches


def mlp(nn):
    torch.manual_seed(0)
    return torch.nn.Sequential(nn.Linear(8, 16), torch.nn.Tanh(), nn.Linear(16, 8))


def step(model, x):
    x = x.clone().requires_grad_()
    result = model(x)
    result.square().sum().backward()
    grads = [p.grad for p in model.parameters()]
    return result, x.grad, [g.full_tensor() if hasattr(g, "full_tensor") else g for g in grads]


def tensor_parallel(mesh, x):
    styles = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    model = parallelize_module(mlp(tritongemm.nn), mesh, styles)
    assert_close(step(model, x), step(mlp(torch.nn), x))
    with CommDebugMode() as communication:
        model(x)
    assert communication.get_total_counts() == 1, "only the final all-reduce is needed"


def overridden(mesh, x):
    model = parallelize_module(
        mlp(torch.nn), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()}
    )
    with tritongemm.override():
        results = step(model, x)
    assert_close(results, step(mlp(torch.nn), x))


def fully_sharded(mesh, x):
    rank, model = mesh.get_rank(), fully_shard(mlp(tritongemm.nn), mesh=mesh)
    result, x_grad, grads = step(model, x[rank])
    expected, expected_x_grad, sums = step(mlp(torch.nn), x)
    assert_close((result, x_grad), (expected[rank], expected_x_grad[rank]))
    assert_close(grads, [total / 2 for total in sums])


def placements(mesh, x):
    a, b, c = x, x.mT.cos(), x[0, :, :1].sin()
    for layout in itertools.product([Replicate(), Shard(0), Shard(1), Shard(2)], repeat=2):
        left, right = (distribute_tensor(t, mesh, [p]) for t, p in zip((a, b), layout, strict=True))
        result = tritongemm.baddbmm(distribute_tensor(c, mesh), left, right, alpha=2, beta=3)
        assert_close(result.full_tensor(), torch.baddbmm(c, a, b, alpha=2, beta=3))


def fused(mesh, x):
    """The activation comes after the ranks' parts of K are added, and columns need no exchange."""
    weight, up, bias = x[0].cos(), x[1].sin(), x[0, :, 0]
    expected = F.gelu(F.linear(x, weight, bias)) + bias, F.silu(x @ weight.T) * (x @ up.T)
    for of_x, of_weights in (Shard(2), Shard(1)), (Replicate(), Shard(0)), (Shard(0), Replicate()):
        rows, addend = distribute_tensor(x, mesh, [of_x]), distribute_tensor(bias, mesh)
        gate, other = (distribute_tensor(w, mesh, [of_weights]) for w in (weight, up))
        with torch.no_grad():  # What DTensor learns here must not be used for training.
            tritongemm.gated_linear(rows, gate, other)
        with CommDebugMode() as communication:
            first = tritongemm.linear(rows, gate, addend, activation="gelu", residual=addend)
            second = tritongemm.gated_linear(rows, gate.requires_grad_(), other)
        assert bool(communication.get_total_counts()) == (of_x == Shard(2))
        assert_close((first.full_tensor(), second.full_tensor()), expected)
        second.sum().backward()
        whole = weight.clone().requires_grad_()
        (F.silu(x @ whole.T) * (x @ up.T)).sum().backward()
        assert_close(gate.grad.full_tensor(), whole.grad)


def scaled(mesh, x):
    a, b = (torch.arange(4 * 256).view(4, 256) % size for size in (7, 5))
    a, b, bias = a.to(torch.int8), b.to(torch.int8).T, x[0, 0, :4]
    for scales in (x[0, :4, :1], x[1, :1, :4]), (x[0, :4, :2], x[1, :2, :1]):  # Lines, and blocks.
        expected = tritongemm.scaled_mm(a, b, *scales, bias=bias, out_dtype=torch.float32)
        for of_a, of_b in (Shard(0), Replicate()), (Replicate(), Shard(1)), (Shard(1), Shard(0)):
            operands = distribute_tensor(a, mesh, [of_a]), distribute_tensor(b, mesh, [of_b])
            *factors, addend = (distribute_tensor(t.contiguous(), mesh) for t in (*scales, bias))
            with CommDebugMode() as communication:
                result = tritongemm.scaled_mm(
                    *operands, *factors, bias=addend, out_dtype=torch.float32
                )
            if of_a == Shard(0) or scales[0].shape[1] == 1:
                assert not communication.get_total_counts()
            assert_close(result.full_tensor(), expected, rtol=1e-5, atol=1e-3)


def written(mesh, x):
    a, b, bias = x[0], x[1].T.cos(), x[0, :, 0]
    for layout in itertools.product([Replicate(), Shard(0), Shard(1)], repeat=2):
        left, right = (distribute_tensor(t, mesh, [p]) for t, p in zip((a, b), layout, strict=True))
        result = tritongemm.epilogue(capped)(left, right, distribute_tensor(bias, mesh), 2.0)
        assert_close(result.full_tensor(), capped(a @ b, bias, 2.0))
        totals = tritongemm.epilogue(lambda p: p.logsumexp(-1))(left, right)
        assert_close(totals.full_tensor(), (a @ b).logsumexp(-1))


def log_probs(mesh, x):
    weight, target = x[1].cos().requires_grad_(), torch.arange(10).view(2, 5) % 5
    sharded = distribute_tensor(weight.detach(), mesh, [Shard(0)]).requires_grad_()
    results = tritongemm.linear_log_probs(distribute_tensor(x, mesh), sharded, target)
    results = [y.full_tensor() for y in results]
    expected = tritongemm.linear_log_probs(x, weight, target)
    for each in results, expected:
        sum(each).square().sum().backward()
    assert_close((*results, sharded.grad.full_tensor()), (*expected, weight.grad))


def compiled(mesh, x):
    styles = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    model = parallelize_module(mlp(tritongemm.nn), mesh, styles)
    model = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_close(step(model, x), step(mlp(torch.nn), x))


def experts(mesh, _):
    """Each rank has half of the experts. One marks the other's with -1, and the other with E."""
    torch.manual_seed(0)
    input, gate_up, down, index, scores = draw(5, 8, 8, experts=4, dtype=torch.float32)
    rank, own = mesh.get_rank(), slice(2 * mesh.get_rank(), 2 * mesh.get_rank() + 2)
    local = (index - own.start).where(index // 2 == rank, 2 if rank else -1)
    shard = input, gate_up[own], down[own], local, scores
    results = with_gradients(tritongemm.moe, shard)
    for position in 0, 1, 4:  # The result, and the gradients of what both ranks have.
        dist.all_reduce(results[position])
    rights = exact([input, gate_up, down, index, scores])
    rights[2:4] = [x[own] for x in rights[2:4]]
    assert_near(results, rights, 1e-5)


def main(rank, rendezvous):
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    launches = record_launches()
    x = torch.randn(2, 5, 8, generator=torch.Generator().manual_seed(1))
    checks = tensor_parallel, overridden, fully_sharded, placements, fused, scaled, written
    for check in *checks, log_probs, compiled, experts:
        launches.clear()
        check(mesh, x)
        assert len(launches) >= 6
        print(check.__name__, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    # Forked ranks share this process's imports, which take longer than the checks.
    torch.multiprocessing.start_processes(main, (sys.argv[1],), nprocs=2, start_method="fork")
