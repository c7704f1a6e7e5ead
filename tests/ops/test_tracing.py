"""The operator under torch.compile, export, meta tensors and the FLOP counter."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import tritongemm
from tests.reference import DEVICE, randn


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


def mlps():
    """The same two-layer model on our kernels and on torch's."""
    ours, theirs = (
        torch.nn.Sequential(nn.Linear(16, 32), torch.nn.Tanh(), nn.Linear(32, 8)).to(DEVICE)
        for nn in (tritongemm.nn, torch.nn)
    )
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def step(model, x):
    result = model(x)
    return result, torch.autograd.grad(result.square().sum(), list(model.parameters()))


@pytest.mark.parametrize("with_bias", [False, True])
def test_opcheck(with_bias):
    a, b = randn(2, 3, 8, grad=True), randn(4, 8).T.requires_grad_()
    bias = randn(4, grad=True) if with_bias else None
    report = torch.library.opcheck(
        torch.ops.tritongemm.gemm, (a, b, bias, 0.5, 2.0, None, None, None)
    )
    assert set(report.values()) == {"SUCCESS"}


def test_compile_with_dynamic_shapes(launches):
    ours, theirs = mlps()
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(ours, backend=counter, fullgraph=True, dynamic=True)
    for shape in (3, 5), (4, 7):
        x = randn(*shape, 16)
        assert_close(step(compiled, x), step(theirs, x))
    assert counter.frame_count == 1
    assert len(launches) >= 10


def test_compile_with_out_and_autocast():
    def function(a, b, out):
        tritongemm.matmul(a, b, out=out)
        with torch.autocast(DEVICE, torch.bfloat16):
            return tritongemm.matmul(a[0], b)

    a, b, out = randn(4, 8), randn(8, 2), randn(4, 2)
    result = torch.compile(function, backend="aot_eager", fullgraph=True)(a, b, out)
    assert_close(out, a @ b)
    assert_close(result, a[0].bfloat16() @ b.bfloat16())


@pytest.mark.gpu
def test_reduce_overhead(timings, launches):
    ours, theirs = mlps()
    compiled = torch.compile(ours, mode="reduce-overhead", fullgraph=True)
    for _ in range(5):
        launches.clear()
        torch.compiler.cudagraph_mark_step_begin()
        x = randn(8, 16)
        assert_close(step(compiled, x), step(theirs, x))
    assert timings
    assert not launches, "the last step should have been a replay"


@pytest.mark.parametrize("strict", [False, True])
def test_export_save_and_load(strict, tmp_path, launches):
    ours, theirs = mlps()
    rows = [{0: torch.export.Dim("rows")}]
    program = torch.export.export(ours, (randn(4, 16),), dynamic_shapes=rows, strict=strict)
    torch.export.save(program, tmp_path / "model.pt2")
    x = randn(9, 16)
    assert_close(torch.export.load(tmp_path / "model.pt2").module()(x), theirs(x))
    assert len(launches) == 2


def test_symbolic_trace(launches):
    ours, theirs = mlps()
    x = randn(4, 16)
    assert_close(torch.fx.symbolic_trace(ours)(x), theirs(x))
    assert len(launches) == 2


def test_flop_counter():
    counts = []
    for model in mlps():
        with FlopCounterMode(display=False) as counter:
            model(randn(3, 5, 16)).sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


def test_meta_tensors(launches):
    a, b = (torch.empty(s, dtype=torch.half, device="meta") for s in ((5, 1, 4, 8), (3, 8, 2)))
    result = tritongemm.matmul(a, b, out_dtype=torch.float32)
    assert (result.shape, result.dtype, result.is_meta) == ((5, 3, 4, 2), torch.float32, True)
    assert not launches


def layers(dtype=torch.bfloat16):
    """The fused, gated, grouped and scaled products in one function, and arguments for it."""

    def function(x, weight, bias, experts, ends, small, scale):
        x = tritongemm.linear(x, weight, bias, activation="gelu", residual=x)
        x = tritongemm.gated_linear(x, weight, experts[0]) / 16
        x = tritongemm.grouped_mm(x, experts.mT, offs=ends)
        return x + tritongemm.scaled_mm(small, small.T, scale, scale, out_dtype=dtype)[0]

    shapes = (24, 16), (16, 16), (16,), (2, 16, 16)
    trained = [randn(*shape, dtype=dtype, grad=True) for shape in shapes]
    ends = torch.tensor([5, 24], dtype=torch.int32, device=DEVICE)
    return function, [*trained, ends, randn(16, 16).to(torch.float8_e4m3fn), randn(1)]


def test_the_other_products_compile(launches):
    function, args = layers(torch.float32)
    compiled = torch.compile(function, fullgraph=True, dynamic=True)

    def step(f):
        result = f(*args)
        return result, torch.autograd.grad(result.sum(), args[:4])

    expected = step(function)
    launches.clear()
    assert_close(step(compiled), expected, rtol=1e-4, atol=1e-3)
    assert len(launches) >= 12


def test_opcheck_of_the_other_operators():
    _, (x, weight, bias, experts, ends, small, scale) = layers(torch.float64)
    ops = torch.ops.tritongemm
    codes = small.view(torch.int8)
    for op, args in [
        (ops.fused, (x, weight, experts[0].detach(), bias, None, "silu", None, True)),
        (ops.fused, (x, weight, experts[0].detach(), bias, None, "silu", None, False)),
        (ops.gemm, (x, experts, None, 1.0, 1.0, None, None, ends)),
        (ops.scaled, (codes, codes, scale, scale, None, torch.float32, None)),
    ]:
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


def test_flops_of_the_other_products():
    function, args = layers()
    with FlopCounterMode(display=False) as counter:
        function(*args).sum().backward()
    assert counter.get_total_flops() == 2 * 16 * 16 * (24 * 4 * 3 + 16)


@pytest.mark.gpu
def test_the_other_products_in_a_graph(cold):
    function, args = layers()
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        with torch.cuda.graph(graph):
            result = function(*args)
        args[0].normal_()
        graph.replay()
        assert torch.equal(result, function(*args))
