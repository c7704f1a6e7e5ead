"""Products with a `QuantizedWeight`, through every way in."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import tritongemm
from tests.memory import with_peak
from tests.reference import (
    DEVICE,
    assert_fused,
    assert_right,
    assert_within,
    python,
    randn,
    spread_groups,
)
from tests.weights.making import BF16, FORMATS, FP16, dense, shuffled, weight
from tritongemm.dispatch import chunks
from tritongemm.rewrites import fp8_input
from tritongemm.runtime import cache

OURS = {"packed", "specialised_packed", "unpack"}
PRODUCTS = {
    "linear": tritongemm.linear,
    "F.linear": F.linear,
    "@": lambda x, w: x @ w.T,
    "matmul": lambda x, w: tritongemm.matmul(x, w.t()),
    "torch.mm": lambda x, w: torch.mm(x, w.mT),
    "torch.addmm": lambda x, w: torch.addmm(x.new_zeros(()), x, w.mT),
    "epilogue": lambda x, w: tritongemm.epilogue(lambda p: p * 1)(x, w.T),
}


def test_the_functions_take_it(launches):
    x, w = randn(3, 128, dtype=BF16), weight(24, 128)
    for name, product in PRODUCTS.items():
        launches.clear()
        assert_right(product(x, w), x, w.dequantize().T)
        assert OURS & set(launches), name


@pytest.mark.parametrize("dtype", [BF16, FP16, torch.float32], ids=str)
@pytest.mark.parametrize("own", [BF16, FP16, torch.float32], ids=str)
def test_it_is_decoded_to_the_dtype_of_the_input(own, dtype, launches):
    w = weight(24, 128, dtype=own)
    for x in randn(3, 128, dtype=dtype), randn(3, 128, dtype=dtype, grad=True):
        assert_right(F.linear(x, w), x, w.dequantize(dtype).T)
    assert launches
    assert bool(OURS & set(launches)) == (dtype != torch.float32)


def test_any_leading_dimensions(launches):
    x, w, bias = randn(2, 3, 129, dtype=BF16), weight(5, 128), randn(5, dtype=BF16)
    for rows in x[0, 0, :128], x[:, 1:, :128], x[..., 1:], x[:0, :, :128]:
        assert_right(F.linear(rows, w, bias), rows, w.dequantize().T, bias)
    assert OURS & set(launches)


@pytest.mark.parametrize("is_made_inside", [False, True])
def test_in_inference_mode(is_made_inside, launches):
    with torch.inference_mode(is_made_inside):
        w, x = weight(2, 8, 128), randn(3, 128, dtype=BF16)
    with torch.inference_mode():
        dense, ends = w.dequantize(), torch.tensor([0, 3], dtype=torch.int32, device=DEVICE)
        results = [F.grouped_mm(x, w.mT, offs=ends), x @ w[1].detach().T, x.mm(w[1].t())]
        with torch.autocast(DEVICE, BF16):
            results.append(F.linear(x.float(), w.half()[1]))
    for result in results:
        assert_right(result, x, dense[1].T)
    assert len([name for name in launches if name in OURS]) == 4


def test_a_view_crosses_a_graph_break():
    def product(x, w):
        view = w.T
        torch._dynamo.graph_break()
        return x @ view

    x, w = randn(3, 128, dtype=BF16), weight(8, 128)
    assert_right(torch.compile(product, backend="aot_eager")(x, w), x, w.dequantize().T)


def test_batches_of_experts(launches):
    w = weight(3, 8, 128)
    for x in (
        randn(3, 1, 128, dtype=BF16),
        randn(1, 128, dtype=BF16),
        randn(2, 1, 4, 128, dtype=BF16),
    ):
        assert_right(x @ w.mT, x, w.dequantize().mT)
    assert_right(F.linear(x, w[2]), x, w.dequantize()[2].T)
    assert len([name for name in launches if name in OURS]) == 4


@pytest.mark.parametrize("grouped_mm", [tritongemm.grouped_mm, F.grouped_mm])
def test_experts_and_their_gradient(grouped_mm, launches):
    w, x = weight(3, 16, 64, format="mxfp4"), randn(9, 64, dtype=BF16, grad=True)
    ends, grad = torch.tensor([2, 2, 9], dtype=torch.int32, device=DEVICE), randn(9, 16, dtype=BF16)
    result = grouped_mm(x, w.mT, offs=ends)
    result.backward(grad)
    assert_right(result, *spread_groups(x, w.dequantize().mT, ends))
    assert_right(x.grad, *spread_groups(grad, w.dequantize(), ends))
    assert len([name for name in launches if name in OURS]) == 2


def mlp(x, gate, up, down, bias):
    hidden = tritongemm.gated_linear(x, gate, up)
    return tritongemm.linear(hidden, down, bias, activation="gelu", residual=x)


@pytest.mark.parametrize("run", ["eager", "compiled", "autocast"])
def test_gradients_are_those_of_the_dense_weights(run, launches):
    weights = [weight(128, 128, format=name) for name in ("int4", "int4", "nf4")]
    dtype = torch.float32 if run == "autocast" else BF16
    x, bias = randn(2, 3, 128, dtype=dtype, grad=True), randn(128, dtype=dtype, grad=True)
    function = torch.compile(mlp, fullgraph=True, backend="aot_eager") if run == "compiled" else mlp
    with torch.autocast(DEVICE, BF16, enabled=run == "autocast"):
        expected = mlp(x, *(w.dequantize() for w in weights), bias)
        launches.clear()
        result = function(x, *weights, bias)
    grads = torch.autograd.grad(result, (x, bias), expected)
    assert len([name for name in launches if name in OURS]) >= 5
    assert_close(result, expected, atol=0.02, rtol=0.02)

    # The two round a sum of gradients at different places, so each is measured against float64.
    gate, up, down = (w.dequantize().double() for w in weights)
    hidden = F.silu(F.linear(x.double(), gate)) * F.linear(x.double(), up)
    exact = F.gelu(F.linear(hidden, down, bias.double())) + x
    wide, theirs = (torch.autograd.grad(y, (x, bias), expected.to(y)) for y in (exact, expected))
    for ours, of_dense, right in zip(grads, theirs, wide, strict=True):
        assert (ours - right).norm() <= 1.5 * (of_dense - right).norm() < 0.03 * right.norm()


@pytest.mark.parametrize("options", [{}, {"format": "fp8", "activations": "fp8"}], ids=str)
def test_a_compiled_layer(options, launches):
    layer = torch.nn.Linear(128, 16, device=DEVICE, dtype=BF16)
    layer.weight = torch.nn.Parameter(weight(16, 128, **options), requires_grad=False)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for rows in 3, 5:
        x = randn(2, rows, 128, dtype=BF16)
        with torch.no_grad():
            launches.clear()
            result = compiled(x)
            assert {*OURS, "fp8_rows"} & set(launches)
            assert result.equal(layer(x))


@pytest.mark.parametrize("options", [{}, {"format": "fp8", "activations": "fp8"}], ids=str)
def test_an_exported_layer(options, tmp_path, launches):
    layer, x = torch.nn.Linear(128, 16, device=DEVICE, dtype=BF16), randn(3, 128, dtype=BF16)
    layer.weight = torch.nn.Parameter(weight(16, 128, **options), requires_grad=False)
    program = torch.export.export(layer, (x,), dynamic_shapes=[{0: torch.export.Dim("rows")}])
    torch.export.save(program, tmp_path / "layer.pt2")
    result = torch.export.load(tmp_path / "layer.pt2").module()(x)
    assert {*OURS, "fp8_rows"} & set(launches)
    assert result.equal(layer(x))


def test_lora_trains_on_it(launches):
    peft = pytest.importorskip("peft")
    model = torch.nn.Sequential(torch.nn.Linear(128, 16, device=DEVICE, dtype=BF16))
    model[0].weight = torch.nn.Parameter(weight(16, 128, format="nf4"), requires_grad=False)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"]))
    optimizer, x = torch.optim.Adam(model.parameters(), 0.03), randn(8, 128, dtype=BF16, grad=True)
    losses = []
    for _ in range(4):
        losses.append(model(x).float().square().mean())
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.8 * losses[0]
    assert OURS & set(launches)
    with pytest.raises(RuntimeError, match="cannot be written to"):
        model.merge_and_unload()


def test_gates_that_are_quantised_differently(launches):
    x, gate = randn(3, 128, dtype=BF16), weight(16, 128)
    for up in weight(16, 128, format="int8"), dense(16, 128), shuffled(16, 128):
        for first, second in (gate, up), (up, gate):
            plain = [w.dequantize() if hasattr(w, "format") else w for w in (first, second)]
            expected = F.silu(F.linear(x, plain[0])) * F.linear(x, plain[1])
            launches.clear()
            assert_close(tritongemm.gated_linear(x, first, second), expected)
            assert OURS & set(launches)


def test_columns_in_another_order(launches):
    x, w, bias = randn(3, 128, dtype=BF16, grad=True), shuffled(16, 128), randn(16, dtype=BF16)
    result = tritongemm.linear(x, w, bias, activation="relu")
    assert_fused(result, x, w.dequantize().T, bias, "relu")
    (grad,) = torch.autograd.grad(F.linear(x, w), x, result)
    assert_right(grad, result, w.dequantize())
    assert len([name for name in launches if name in OURS]) == 3


@pytest.mark.parametrize("format", FORMATS)
def test_batch_invariance(format):
    rows, k, n = (4096, 4096, 1024) if DEVICE == "cuda" else (20, 256, 16)
    x, w = randn(rows, k, dtype=BF16), weight(n, k, format=format)
    with tritongemm.options(batch_invariant=True):
        whole = F.linear(x, w)
        for count in 1, 17, 100:
            assert F.linear(x[:count], w).equal(whole[:count])


def _assert_fp8(result, x, w, bias=0):
    """Against the product of what both sides were rounded to. Tensor cores keep 14 bits of it."""
    rounded, exact_w = fp8_input.in_torch(x.detach()).double(), w.dequantize(torch.float32).double()
    summing = 2**-9 if DEVICE == "cuda" else 2**-20
    assert_within(result, rounded @ exact_w.mT + bias, summing * (rounded.abs() @ exact_w.abs().mT))


@pytest.mark.parametrize("dtype", [BF16, FP16, torch.float32], ids=str)
@pytest.mark.parametrize("k", [37, 2064])
def test_fp8_activations_on_ragged_shapes(k, dtype, launches):
    w = weight(20, k, format="fp8", dtype=dtype, activations="fp8")
    x, bias = dense(2, 4, k, dtype=dtype), randn(20, dtype=dtype)
    x[0, 1] = 0
    for rows in x[:, 1:], x[1, 0]:
        _assert_fp8(F.linear(rows, w, bias), rows, w, bias)
    assert launches[0] == "fp8_rows"
    assert (fp8_input.in_torch(x) - x).norm() < 2**-4 * x.float().norm()


@pytest.mark.parametrize("is_invariant", [False, True])
@pytest.mark.parametrize("rows", [16, 129])
def test_fp8_activations_of_one_sign_are_summed_accurately(rows, is_invariant):
    """Only a GPU's tensor cores fall short, so the interpreter looks at what is asked of them."""
    k = 8192 if DEVICE == "cuda" else 256
    w = tritongemm.quantize(torch.full((16, k), 3.0, device=DEVICE), "fp8", activations="fp8")
    x = torch.full((rows, k), 1 / 32, device=DEVICE, dtype=BF16)
    with tritongemm.options(batch_invariant=is_invariant):
        assert (F.linear(x, w) == 3 * k / 32).all()
        assert cache.executables()[-1].problem.promotes


def test_fp8_activations_keep_a_bad_row_to_itself():
    w, x = weight(16, 32, format="fp8", activations="fp8"), randn(3, 32, dtype=BF16)
    x[0, 3], x[1, 4] = torch.nan, torch.inf
    assert F.linear(x, w).isfinite().sum(1).tolist() == [0, 0, 16]


def test_fp8_activations_in_gates_experts_and_gradients(launches):
    w, x = weight(2, 24, 64, format="fp8", activations="fp8"), randn(7, 64, dtype=BF16, grad=True)
    result = tritongemm.grouped_mm(x, w.mT, offs=torch.tensor([3, 6], device=DEVICE))
    _assert_fp8(result[:3], x[:3], w[0])
    _assert_fp8(result[3:6], x[3:6], w[1])
    assert not result[6].any()
    expected = F.silu(F.linear(x, w[0])) * F.linear(x, w[1])
    assert_close(tritongemm.gated_linear(x, w[0], w[1]), expected, atol=0.02, rtol=0.02)
    assert launches.count("fp8_rows") == 4
    _assert_fp8(x[0] @ w.mT, x[0], w)
    (grad,) = torch.autograd.grad(F.linear(x, w[0]), x, result)
    assert_right(grad, result, w[0].dequantize())


def test_fp8_activations_of_many_rows_go_in_strips(monkeypatch, launches):
    w, x = (
        weight(2, 16, 32, format="fp8", activations="fp8"),
        randn(2, 3, 32, dtype=BF16, grad=True),
    )
    bias, ends = randn(16, dtype=BF16), torch.tensor([1, 6], device=DEVICE)
    products = [
        lambda: tritongemm.linear(x, w[0], bias, activation="silu", residual=x[..., :16]),
        lambda: tritongemm.grouped_mm(x.flatten(0, 1), w.mT, offs=ends),
        lambda: x @ w.mT,
    ]
    whole = [product() for product in products]
    monkeypatch.setattr(chunks, "MAX_QUANTIZED_INPUT_BYTES", 150)
    launches.clear()
    in_strips = [product() for product in products]
    assert launches.count("fp8_rows") >= 9
    assert_close(in_strips, whole)
    assert_close(*(torch.autograd.grad(results[0].sum(), x) for results in (in_strips, whole)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, w: F.linear(x[:, :64], w), "inner sizes 64 and 128 differ"),
        (lambda x, w: tritongemm.linear(x, w, x[0, :3]), "cannot add"),
        (lambda x, w: tritongemm.linear(x.to("meta"), w), "same device"),
        (lambda x, w: tritongemm.linear(x.int(), w), "int32"),
        (lambda x, w: tritongemm.gated_linear(x, w, weight(8, 128)), "of one shape"),
    ],
)
def test_bad_calls(call, message):
    with pytest.raises(RuntimeError, match=message):
        call(randn(3, 128, dtype=BF16), weight(16, 128))


def test_an_input_that_has_no_kernel_goes_to_torch():
    class Own(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return super().__torch_function__(func, types, args, kwargs)

    x, w = randn(3, 128, dtype=BF16), weight(16, 128)
    with tritongemm.options(strict=False):
        assert F.linear(x.as_subclass(Own), w).equal(F.linear(x, w.dequantize()))


def test_off_the_gpu_it_goes_through_dequantize():
    code = """
import torch, torch.nn.functional as F, tritongemm
from tritongemm.rewrites.fp8_input import in_torch
for dtype in torch.bfloat16, torch.float32:
    x, dense = torch.randn(3, 128, dtype=dtype).requires_grad_(), torch.randn(8, 128, dtype=dtype)
    w = tritongemm.quantize(dense, "int4")
    result, expected = F.linear(x, w), F.linear(x, w.dequantize())
    assert result.equal(expected) and tritongemm.linear(x.detach(), w).equal(expected)
    assert torch.autograd.grad(result.sum(), x)[0].equal(torch.autograd.grad(expected.sum(), x)[0])
    compiled = torch.compile(lambda x: F.linear(x, w), backend="aot_eager", fullgraph=True)
    assert compiled(x).equal(expected)
    w = tritongemm.quantize(dense, "fp8", activations="fp8")
    assert F.linear(x, w).equal(F.linear(in_torch(x).to(dtype), w.dequantize()))
"""
    python("-c", code, TRITON_INTERPRET=None, TRITONGEMM_STRICT=None, CUDA_VISIBLE_DEVICES="")


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"format": "fp8", "activations": "fp8"}], ids=str)
def test_in_a_graph(options):
    x, w, graph = randn(4, 2048, dtype=BF16), weight(520, 2048, **options), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = F.linear(x, w)
    x.normal_()
    graph.replay()
    assert result.equal(F.linear(x, w))


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"format": "fp8", "activations": "fp8"}], ids=str)
def test_the_workspace_is_bounded(options):
    x, w = randn(10240, 14336, dtype=BF16), weight(8192, 14336, **options)
    F.linear(x, w)
    result, peak = with_peak(lambda: F.linear(x, w))
    assert peak <= result.nbytes + 128_000_000
    expected = x[-9:].float() @ w.dequantize().float().T
    assert (result[-9:] - expected).norm() < (0.04 if options else 0.004) * expected.norm()
