"""Epilogues that reduce. Small integers make every product exact, and give many ties."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import tritongemm
from tests.memory import with_peak
from tests.reference import DEVICE, DTYPES, ON_GPU, randn
from tests.weights.making import shuffled, weight
from tritongemm import epilogue
from tritongemm.dispatch.product import Product
from tritongemm.dispatch.reducing import forward, gradients, merging, top_k
from tritongemm.kernels.persistent import TILES
from tritongemm.runtime import cache
from tritongemm.spec.config import Config
from tritongemm.weights import packing

F16, BF16, F32, F64 = DTYPES
ALONG_A_LINE = ["sum", "mean", "logsumexp", "amax", "amin", "max", "min", "argmax", "argmin"]


def integers(*shape, dtype=F32, grad=False):
    return torch.randint(-2, 3, shape, device=DEVICE).to(dtype).requires_grad_(grad)


def listed(results):
    return [results] if torch.is_tensor(results) else list(results)


def widened(x):
    is_float = torch.is_tensor(x) and x.is_floating_point()
    if isinstance(x, tritongemm.QuantizedWeight):
        return x.dequantize().double()
    return x.detach().double().requires_grad_(x.requires_grad) if is_float else x


def assert_near(results, exacts):
    for result, exact in zip(results, exacts, strict=True):
        if exact is None or not exact.is_floating_point():
            assert exact is result is None or result.equal(exact)
            continue
        size = exact.nan_to_num(0, 0, 0).abs().max().item() if exact.numel() else 0
        unit = max(2 * torch.finfo(result.dtype).eps, 1e-12 if result.dtype == F64 else 1e-5)
        assert_close(result.double(), exact, rtol=unit, atol=unit * size, equal_nan=True)


def check(function, *args, fused=None):
    """Its results have torch's dtypes and float64's values, and so do the gradients."""
    wide = list(map(widened, args))
    results = listed((fused or epilogue(function))(*args))
    exacts = listed(function(wide[0] @ wide[1], *wide[2:]))
    in_torch = listed(function((wide[0] @ wide[1]).to(args[0].dtype), *args[2:]))
    assert [x.dtype for x in results] == [x.dtype for x in in_torch]
    assert_near(results, exacts)

    def gradients_of(outputs, arguments):
        leaves = [x for x in arguments if torch.is_tensor(x) and x.requires_grad]
        pairs = [(x, change) for x, change in zip(outputs, changes, strict=True) if x.requires_grad]
        total = sum((x * change).sum() for x, change in pairs)
        return torch.autograd.grad(total, leaves) if leaves else ()

    changes = [integers(*x.shape) for x in results]
    assert_near(gradients_of(results, args), gradients_of(exacts, wide))


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(forward, "MAX_ELEMENTS", 3000)
    monkeypatch.setattr(gradients, "MAX_CHUNK_BYTES", 16000)
    monkeypatch.setattr(top_k, "MAX_BYTES", 40000)


@pytest.mark.parametrize("dim", [-1, 0])
@pytest.mark.parametrize("name", ALONG_A_LINE)
def test_each_reduction_with_its_gradients(name, dim, launches):
    a, b = integers(70, 8, grad=True), integers(8, 67, grad=True)
    bias, scale = integers(67, grad=True), integers(70, 1, grad=True)

    def function(p, bias, scale):
        return getattr(p * scale + bias, name)(dim, keepdim=dim == 0)

    if name.startswith("arg"):
        a, b, bias, scale = (x.detach() for x in (a, b, bias, scale))
    check(function, a, b, bias, scale)
    assert "pointwise" in launches


@pytest.mark.parametrize("dtype", DTYPES)
def test_several_results_and_steps_after_them(dtype, launches):
    def function(p, norms, offset):
        distances = norms - 2 * p
        nearest = distances.min(-1)
        counts = (p > 0).sum(-2)
        return (nearest.values + offset).exp2().clamp(max=9), nearest.indices, p.relu(), counts

    a, b = integers(130, 8, dtype=dtype, grad=True), integers(8, 131, dtype=dtype)
    check(function, a, b, integers(131, dtype=dtype), integers(130, dtype=dtype, grad=True))
    assert launches


@pytest.mark.parametrize("tile", [(128, 256, 64, 4, 8), (128, 128, 64, 3, 4), *TILES["reducing"]])
def test_blocks_that_reduce_several_tiles(tile, monkeypatch, launches):
    if ON_GPU and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("these tiles are Hopper's")
    config, run = Config("persistent", *tile), cache.run

    def with_the_tile(call):
        is_product = isinstance(call.operation, Product)
        return run(call._replace(config=config) if is_product else call)

    monkeypatch.setattr(cache, "run", with_the_tile)
    m, n = (4099, 5003) if ON_GPU else (130, 260)
    args = integers(m, 200, dtype=BF16), integers(n, 200, dtype=BF16).T
    check(lambda p: (*p.max(1), p.logsumexp(0)), *args)
    assert "persistent" in launches


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize(("k", "n"), [(1, 5), (3, 200), (3, 300), (40, 40), (128, 131)])
def test_topk(k, n, largest, monkeypatch):
    """Only with 300 columns are the candidates so sparse that their columns are gathered."""
    monkeypatch.setattr(merging, "MANY", merging.FEW)  # So that 300 columns take two levels.
    a, b, bias = integers(3, 8, grad=True), integers(8, n, grad=True), randn(n)
    check(lambda p, bias: (p + bias).topk(k, largest=largest), a, b, bias)
    # Of equal values, the first come first.
    values, indices = epilogue(lambda p: p.topk(k, largest=largest))(a, b)
    expected = (a @ b).sort(stable=True, descending=largest)
    assert_close((values, indices), (expected.values[:, :k], expected.indices[:, :k]))


def test_a_topk_that_gets_no_gradient_beside_a_loss_that_does():
    """Backward then takes its chunks along the columns, of which the indices have only k."""
    a, b, noise = integers(3, 8, grad=True), integers(8, 40), randn(40)
    check(lambda p, noise: ((p + noise).topk(2).indices, p.logsumexp(-1)), a, b, noise)


@pytest.mark.parametrize("largest", [True, False])
def test_topk_of_special_values_and_of_integers(largest):
    a, b, bias = integers(4, 8), integers(8, 70), torch.zeros(4, 70, device=DEVICE)
    bias[0], bias[1], bias[2, 2:], bias[3, 40] = -math.inf, math.nan, math.nan, math.nan
    bias[2, 69], bias[3, 3] = math.inf, math.inf
    for function in (lambda p, x: p + x), (lambda p, x: (p > 0).int() + (x == 0)):
        found = epilogue(lambda p, x, f=function: f(p, x).topk(5, largest=largest))(a, b, bias)
        whole = function(a @ b, bias)
        assert_close(found.values, whole.topk(5, largest=largest).values, equal_nan=True)
        assert_close(whole.gather(-1, found.indices), found.values, equal_nan=True)
        assert all(len(set(row)) == 5 for row in found.indices.tolist())


@pytest.mark.parametrize("name", ALONG_A_LINE)
def test_nan_and_infinities(name):
    a, b, bias = integers(7, 8), integers(8, 70), torch.zeros(7, 70, device=DEVICE)
    bias[0], bias[1], bias[2, :64] = -math.inf, math.inf, -math.inf
    bias[3, 66], bias[3, 68], bias[4, 1], bias[4, 2] = math.nan, math.nan, math.inf, math.nan
    bias[5, 3], bias[5, 65], bias[6, 9] = math.inf, -math.inf, 1e30
    results = listed(epilogue(lambda p, x: getattr(p + x, name)(-1))(a, b, bias))
    assert_close(results, listed(getattr(a @ b + bias, name)(-1)), equal_nan=True)


@pytest.mark.parametrize("sizes", [(0, 5, 4), (5, 0, 4), (5, 3, 0), (1, 1, 1)], ids=str)
def test_empty_and_single(sizes):
    m, n, k = sizes
    a, b = integers(m, k, grad=True), integers(k, n, grad=True)
    check(lambda p: (p.sum(-1), p.logsumexp(-2), (p * p).mean(-1)), a, b)
    if n:
        check(lambda p: p.max(-1), a, b)
    else:
        with pytest.raises(IndexError, match="non-zero size"):
            epilogue(lambda p: p.amax(-1))(a, b)


@pytest.mark.parametrize(
    "shapes",
    [
        ((3, 5, 8), (8, 6)),
        ((5, 8), (3, 8, 6)),
        ((3, 1, 8), (8, 6)),
        ((5, 8), (3, 8, 1)),
        ((2, 1, 5, 8), (3, 8, 6)),
    ],
    ids=str,
)
def test_batches(shapes):
    a, b = (integers(*shape, grad=True) for shape in shapes)
    check(lambda p: p.logsumexp(-1), a, b)
    check(lambda p: (*p.max(-2), p.sum()), a, b)
    check(lambda p: (p + 0.0).topk(1).values.sum(-1) * 0 + p.amax(-1), a, b)


def test_vectors():
    check(lambda p: p.max(0), integers(8, grad=True), integers(8, 9, grad=True))
    check(lambda p: p.logsumexp(-1), integers(2, 9, 8, grad=True), integers(8, grad=True))


@pytest.mark.parametrize("shapes", [((90, 8), (8, 70)), ((20, 8), (8, 300)), ((9, 20, 8), (8, 30))])
def test_chunks(shapes, small_chunks, launches):
    a, b = (integers(*shape, grad=True) for shape in shapes)
    bias, scale = (
        integers(b.shape[-1], grad=True),
        torch.tensor(0.5, device=DEVICE).requires_grad_(),
    )

    def smooth(p, bias, scale):
        logits = p * scale + bias
        return logits.logsumexp(-1), logits.logsumexp(-2), *logits.max(-2)

    check(smooth, a, b, bias, scale)
    check(lambda p: p.amin(-1).sum() + p.amin(-2).sum(), a, b)
    check(lambda p, noise: (p + noise).topk(2), a, b, randn(b.shape[-1]))
    assert len(launches) > 40


def test_a_layers_weight_gets_its_gradient_in_its_own_layout(small_chunks):
    x, w = integers(40, 8, dtype=BF16, grad=True), integers(531, 8, dtype=BF16, grad=True)
    check(lambda p: p.logsumexp(-1), x, w.T)
    (grad,) = torch.autograd.grad(epilogue(lambda p: p.logsumexp(-1).sum())(x, w.T), w)
    assert grad.is_contiguous()


@pytest.mark.parametrize("kind", ["int4", "act-order", "summed across"])
def test_quantised_weights(kind, launches):
    w = shuffled(140, 128) if kind == "act-order" else weight(140, 128)
    x = randn(5, 140 if kind == "summed across" else 128, dtype=BF16, grad=True)
    b = w if kind == "summed across" else w.T
    check(lambda p: (p.logsumexp(-1), p.argmax(-1), p.topk(2).values), x, b)
    assert {"packed", "unpack"} & set(launches) or kind == "act-order"


@pytest.mark.gpu
def test_topk_of_short_rows_in_bounded_memory():
    """Every column is then a candidate."""
    a, b = integers(200_003, 64, dtype=BF16), integers(64, 2048, dtype=BF16)
    values, peak = with_peak(lambda: epilogue(lambda p: p.topk(64).values)(a, b))
    assert peak < 3 * top_k.MAX_BYTES
    assert_close(values, (a @ b).topk(64).values)


def test_topk_makes_no_dense_copy_of_a_quantised_weight(monkeypatch):
    x, w = randn(1, 128, dtype=BF16), weight(512, 128)
    expected = (x.float() @ w.dequantize().float().T).topk(2).indices
    monkeypatch.setattr(packing, "dequantize", None)
    assert epilogue(lambda p: p.topk(2).indices)(x, w.T).equal(expected)


def test_backward_ignores_an_autocast_that_forward_did_not_have():
    a, b = randn(8, 64, grad=True), randn(64, 40)
    total = epilogue(lambda p: (p * 10).logsumexp(-1))(a, b).sum()
    (expected,) = torch.autograd.grad(total, a, retain_graph=True)
    with torch.autocast(DEVICE, BF16):
        assert torch.autograd.grad(total, a)[0].equal(expected)


def test_results_do_not_share_memory():
    fused = epilogue(lambda p: (p.sum(-1), p.sum(-1, keepdim=True), p.sum(-1)))
    assert len({x.data_ptr() for x in fused(randn(3, 8), randn(8, 5))}) == 3


def test_the_bits_repeat_and_a_row_does_not_depend_on_the_others():
    a, b = randn(150, 32, dtype=BF16), randn(32, 1100, dtype=BF16)
    fused = epilogue(lambda p: (p.float().logsumexp(-1), p.float().sin().sum(-1)))
    assert_close(fused(a, b), fused(a, b), rtol=0, atol=0)
    with tritongemm.options(batch_invariant=True):
        alone, among = fused(a[147:148], b), fused(a, b)
    assert_close(alone, [x[147:148] for x in among], rtol=0, atol=0)


def contrastive(p, scale):
    return (p * scale).logsumexp(0) + (p * scale).logsumexp(1)


def test_other_kinds_of_derivative():
    a, b = randn(5, 4, dtype=F64, grad=True), randn(4, 5, dtype=F64, grad=True)
    fused, tangents = epilogue(contrastive), (torch.ones_like(a), torch.ones_like(b))

    def derivatives(function):
        first = torch.autograd.grad(function(a, b).square().sum(), (a, b), create_graph=True)
        second = torch.autograd.grad(first[0].square().sum(), (a, b))
        changes = torch.eye(5, dtype=F64, device=DEVICE)
        batched = torch.autograd.grad(function(a, b), a, changes, is_grads_batched=True)
        of_func = torch.func.grad(lambda a: function(a, b).sum())(a)
        mapped = torch.vmap(function, (0, None))(torch.stack([a, 2 * a]), b)
        of_mapped = torch.autograd.grad(mapped.sum(), b)
        return (
            second,
            batched,
            of_func,
            mapped,
            of_mapped,
            torch.func.jvp(function, (a, b), tangents),
        )

    expected = derivatives(lambda a, b: contrastive(a @ b, 0.5))
    assert_close(derivatives(lambda a, b: fused(a, b, 0.5)), expected)


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled(dynamic, launches):
    def function(p, bias):
        return (p + bias).logsumexp(1).mean(), *(p + bias).max(0), (p + bias).topk(2).values

    fused = epilogue(function)
    compiled = torch.compile(
        lambda *args: fused(*args), backend="aot_eager", fullgraph=True, dynamic=dynamic
    )
    for m in (6, 9, 7)[: 1 + 2 * dynamic]:
        with torch._dynamo.config.patch(error_on_recompile=m != 6):
            args = randn(m, 8, grad=True), randn(8, 10, grad=True), randn(10, grad=True)
            check(function, *args, fused=compiled)
    assert launches


def test_export_autocast_and_flops(tmp_path, launches):
    class Model(torch.nn.Module):
        def forward(self, a, b):
            return epilogue(contrastive)(a, b, 0.5)

    a, b = integers(6, 8, grad=True), integers(8, 6)
    torch.export.save(torch.export.export(Model(), (a, b)), tmp_path / "program.pt2")
    program = torch.export.load(tmp_path / "program.pt2")
    for module in program.module(), program.run_decompositions().module():
        launches.clear()
        check(lambda p: contrastive(p, 0.5), a, b, fused=module)
        assert launches
    with torch.autocast(DEVICE, BF16), FlopCounterMode(display=False) as counter:
        result = Model()(a, b)
        result.sum().backward()
    assert_close(result, contrastive(a @ b, 0.5).to(result.dtype))
    assert counter.get_total_flops() == 3 * 2 * 6 * 6 * 8


def test_without_kernels_torch_keeps_the_chunks(launches, monkeypatch):
    monkeypatch.setattr("tritongemm.runtime.devices.why_unsupported", lambda _: "this device")
    monkeypatch.setattr(forward, "MAX_ELEMENTS_IN_TORCH", 3000)
    cache.clear()
    a, b = integers(90, 8, grad=True), integers(8, 70, grad=True)
    with pytest.raises(RuntimeError, match="this device, and strict=True"):
        epilogue(contrastive)(a[:70], b, 0.5)
    with tritongemm.options(strict=False):
        check(lambda p: (p.logsumexp(-1), *p.min(0), p.sum(0), p.amax(1)), a, b)
        check(lambda p, noise: (p + noise).topk(3, largest=False), a, b, randn(70))
    assert not launches


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda p: p.softmax(-1), NotImplementedError, "used on the whole product again"),
        (lambda p: F.normalize(p), NotImplementedError, "used on the whole product again"),
        (lambda p: p.sum(0), NotImplementedError, "over the batch"),
        (lambda p: p.topk(2, dim=1), NotImplementedError, "along a column"),
        (lambda p: p.topk(129), NotImplementedError, "128 is the most"),
        (lambda p: p.topk(7), RuntimeError, "k=7 is out of range for rows of 6"),
        (lambda p: sum((p * i).sum(-1) for i in range(9)), NotImplementedError, "8 is the most"),
    ],
)
def test_refusals(function, error, message):
    with pytest.raises(error, match=message):
        epilogue(function)(randn(2, 5, 4), randn(4, 6))


@pytest.mark.gpu
def test_a_product_that_would_not_fit_in_memory():
    """It has 2³⁶ elements, and 128 GB in bf16."""
    x, y = (F.normalize(randn(2**18, 64)).to(BF16).requires_grad_() for _ in range(2))

    def step():
        total = epilogue(contrastive)(x, y.T, 4.0)
        return torch.autograd.grad(total.sum(), (x, y)), epilogue(lambda p: p.topk(3))(x, y.T)

    (_, found), peak = with_peak(step)
    assert peak < 2**30
    assert_close(found.values[-9:], (x[-9:].float() @ y.float().T).topk(3).values.to(BF16))


@pytest.mark.gpu
def test_in_a_cuda_graph():
    a, b = integers(300, 64, dtype=BF16), integers(64, 1000, dtype=BF16)
    fused, graph = epilogue(lambda p: (p.argmin(0), p.topk(4).values)), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = fused(a, b)
    a.copy_(integers(300, 64))
    graph.replay()
    assert_close(results, ((a @ b).argmin(0), (a @ b).topk(4).values))
