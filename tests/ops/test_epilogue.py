"""`@epilogue`, as a user calls it."""

import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import tritongemm
from tests import calls
from tests.forcing import forced, operands
from tests.formulas import functions
from tests.kernels.compile_for import specialisations, written
from tests.kernels.test_configs import a_wave_and_a_bit, peeled
from tests.memory import with_peak
from tests.reference import DEVICE, DTYPES, ON_GPU, Guarded, assert_within, randn
from tritongemm import epilogue
from tritongemm.kernels.device import epilogue as device_epilogue
from tritongemm.runtime import choosing
from tritongemm.spec.config import Config
from tritongemm.tuning.cost import estimates

BF16 = torch.bfloat16
capped, rbf = epilogue(functions.capped), epilogue(functions.rbf)


@epilogue
def squared_relu(product):
    """Its own words."""
    return F.relu(product) ** 2


def every_axis(product, scalar, row, column, tile, number):
    value = product * row * scalar + column
    return value.tanh() * number + tile, value.float(), value > 0


def assert_rounded_once(results, function, a, b, *args):
    wide = [x.double() if torch.is_tensor(x) and x.is_floating_point() else x for x in args]
    exact, theirs = function(a.double() @ b.double(), *wide), function(a @ b, *args)
    if torch.is_tensor(results):
        results, exact, theirs = [results], [exact], [theirs]
    for result, right, torchs in zip(results, exact, theirs, strict=True):
        assert result.dtype == torchs.dtype
        assert_within(result, right.double(), 2e-4)


def every_axis_arguments(m, n, batch=()):
    tile = Guarded(*batch, m, n, dtype=BF16).tensor
    return randn(), randn(*batch, m, 1, dtype=BF16), randn(n, dtype=BF16), tile, 3


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_one_launch_rounded_once(dtype, launches):
    a, b, bias = randn(40, 24, dtype=dtype), randn(24, 56, dtype=dtype), randn(56, dtype=dtype)
    assert_rounded_once(capped(a, b, bias, cap=3.0), functions.capped, a, b, bias, 3.0)
    assert len(launches) == 1


@pytest.mark.parametrize("batch", [(), (2,)], ids=str)
@pytest.mark.parametrize(
    "kind",
    [
        {"kernel": "general"},
        {"kernel": "general", "swap": True, "splits": 2},
        {"kernel": "persistent"},
        {"kernel": "persistent", "swap": True},
        {"kernel": "persistent", "block_n": 192},
    ],
    ids=str,
)
def test_every_kernel_and_rewrite(kind, batch):
    args = *operands(24, 208, 328, batch=batch), *every_axis_arguments(24, 208, batch)
    assert_rounded_once(calls.run(forced(written(every_axis, *args), **kind)), every_axis, *args)


def test_on_split_float32_and_on_repacked_operands():
    for dtype, kind in (
        (torch.float32, {"kernel": "split_float32"}),
        (BF16, {"kernel": "persistent", "repack": True}),
    ):
        args = *operands(33, 35, 37, dtype), *every_axis_arguments(33, 35)
        assert_rounded_once(
            calls.run(forced(written(every_axis, *args), **kind)), every_axis, *args
        )


@pytest.mark.parametrize("tall", [False, True])
def test_peeled(tall, launches):
    m, n = a_wave_and_a_bit(tall)
    args = *operands(m, n, 16), randn(m, 1), randn(n), 0.5

    def function(product, row, column, number):
        return (product * row + column).sin() * number

    assert_rounded_once(calls.run(peeled(written(function, *args))), function, *args)
    assert len(launches) >= 2


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    "shapes",
    [
        ((8,), (8, 4), (4,)),
        ((3, 8), (8,), (3,)),
        ((8,), (2, 8, 4), (2, 4)),
        ((8,), (8,), ()),
        ((0, 8), (8, 4), (4,)),
        ((3, 0), (0, 4), (3, 1)),
        ((2, 1, 3, 8), (5, 8, 4), (5, 1, 4)),
    ],
    ids=str,
)
def test_shapes_as_matmuls(shapes, grad):
    a, b, bias = args = [randn(*shape, grad=grad) for shape in shapes]
    results = capped(a, b, bias, 2), functions.capped(a @ b, bias, 2)
    assert_close(*results)
    if grad:
        assert_close(*(torch.autograd.grad(y.sum(), args) for y in results))


def binaries_of(function, *args):
    problem = calls.described(
        90, written(function, calls.meta(256, 256), calls.meta(256, 256), *args)
    )
    return {wanted.key() for wanted in specialisations(problem, estimates.ranked(problem)[0])}


def test_a_new_number_is_no_new_binary():
    def option(product, slope):
        return F.leaky_relu(product, slope) / math.sqrt(slope)

    bias = calls.meta(256)
    assert binaries_of(functions.capped, bias, 30.0) == binaries_of(functions.capped, bias, 7)
    assert binaries_of(option, 0.25) == binaries_of(option, 0.5)
    a, b = randn(4, 4), randn(4, 4)
    for slope in 0.25, 0.5:
        assert_close(epilogue(option)(a, b, slope), option(a @ b, slope))


class Annealed:
    """It reads its state in each way in which a number can reach an operator."""

    def __call__(self, product, bias, scale):
        value = F.softplus(product / self.t + torch.tensor(self.t), beta=self.t) * scale
        return value.clamp(max=3 * self.t) + self.t**bias + value ** (self.t + 4)


def test_changing_state_has_one_binary_and_one_entry_in_the_store(timings):
    function, binaries = Annealed(), set()
    fused, a, b, bias = epilogue(function), randn(24, 16) / 8, randn(16, 24), randn(24)
    for function.t in 1.0, 0.5, 2.0, 0.37, 3:
        assert_close(fused(a, b, bias, 0.1), function(a @ b, bias, 0.1), rtol=1e-4, atol=1e-4)
        binaries.add(frozenset(binaries_of(function, calls.meta(256), 0.1)))
    assert len(binaries) == len(timings) == 1


def test_namesakes_share_a_binary_but_no_value():
    def times(factor):
        return lambda product: product * factor

    a, b = randn(4, 4), randn(4, 4)
    assert binaries_of(times(2)) == binaries_of(times(3))
    for factor in 2, 3:
        assert_close(epilogue(times(factor))(a, b), a @ b * factor)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_captured_number_may_change(compiled):
    factor, a, b = 2.0, randn(4, 4), randn(4, 4)
    function = epilogue(lambda product: product * factor)
    function = (
        torch.compile(function, backend="aot_eager", fullgraph=True) if compiled else function
    )
    for factor in 2.0, 3.0:
        assert_close(function(a, b), a @ b * factor)


def test_settings_choose_a_branch():
    @epilogue
    def layer(product, bias=None, mode="keep"):
        product = product if bias is None else product + bias
        return product.relu() if mode == "'); import os #" else product

    a, b, bias = randn(4, 4), randn(4, 4), randn(4)
    assert_close(layer(a, b), a @ b)
    assert_close(layer(a, b, bias, mode="'); import os #"), (a @ b + bias).relu())


def test_a_written_gelu_is_the_built_in_one():
    x, bias = calls.meta(256, 256), calls.meta(256)
    problem = calls.described(90, calls.fused(x, x, bias, "gelu"))
    built_in = {wanted.key() for wanted in specialisations(problem, estimates.ranked(problem)[0])}
    assert binaries_of(lambda product, bias: F.gelu(product + bias), bias) == built_in


@pytest.mark.parametrize(
    ("function", "is_rough"),
    [(lambda p: F.silu(p) * p / 2 + 1, True), (lambda p: F.gelu(p).abs().log(), False)],
)
def test_an_activation_is_rough_only_if_no_step_magnifies_its_error(function, is_rough):
    x = calls.meta(256, 256)
    functions = device_epilogue.argument(calls.described(90, written(function, x, x))).formula
    assert f"ROUGH: tl.constexpr = {is_rough}" in functions.late.from_text[0]


def smooth(product, row, column, tile):
    return (product * row + column).sin() * tile, product.sigmoid() + row, product > 0


def test_derivatives_of_every_order_and_mode():
    shapes = (3, 2), (2, 4), (3, 1), (4,), (3, 4)
    args = [randn(*shape, dtype=torch.float64, grad=True) for shape in shapes]

    def function(*args):
        return epilogue(smooth)(*args)[:2]

    checks = {"fast_mode": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(function, args, check_forward_ad=True, **checks)
    assert torch.autograd.gradgradcheck(function, args, check_fwd_over_rev=True, **checks)


def test_vmap():
    a, b, bias = randn(3, 4, 8), randn(8, 5), randn(5, 3)
    ours = torch.vmap(capped, (0, None, 1, None))(a, b, bias, 2.0)
    assert_close(ours, functions.capped(a @ b, bias.T[:, None], 2.0))


def test_the_product_is_saved_only_if_a_gradient_reads_it():
    a, b, scale = randn(4, 8, grad=True), randn(8, 5) / 8, randn(5)
    for function, saved in (lambda p, s: p * s + 1, False), (lambda p, s: (p * s).exp(), True):
        shapes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x, s=shapes: s.append(x.shape) or x, lambda x: x
        ):
            results = epilogue(function)(a, b, scale)
        assert ((4, 5) in shapes) == saved
        assert_close(*(torch.autograd.grad(y.sum(), a) for y in (results, function(a @ b, scale))))


def test_autocast():
    a, b, bias = args = randn(16, 8, grad=True), randn(8, 16, grad=True), randn(16, grad=True)
    with torch.autocast(DEVICE, BF16):
        results = capped(a, b, bias, 2.0), functions.capped(a @ b, bias, 2.0)
        assert squared_relu(a, b).dtype == BF16
    assert_rounded_once(results[0], functions.capped, a.to(BF16), b.to(BF16), bias, 2.0)
    assert_close(*(torch.autograd.grad(y.sum(), args) for y in results), rtol=0.05, atol=0.1)


def test_compiled(launches):
    def model(a, b, bias, cap):
        return capped(a, b, bias, cap) + squared_relu(a, b)

    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for rows, cap in (5, 2.0), (7, 3.0):
        args = randn(rows, 8, grad=True), randn(8, 6, grad=True), randn(6, grad=True)
        expected = model(*args, cap)
        launches.clear()
        result = compiled(*args, cap)
        assert len(launches) == 2
        assert_close(*((y, torch.autograd.grad(y.sum(), args)) for y in (result, expected)))


@pytest.mark.parametrize("strict", [False, True])
def test_exported(strict, tmp_path, launches):
    @epilogue
    def fused(product, bias, cap):
        with torch.autocast(DEVICE, enabled=False):
            return functions.capped(product, bias, cap)

    class Model(torch.nn.Module):
        def forward(self, a, b, bias):
            return fused(a, b, bias, 2.0)

    args = randn(4, 8), randn(8, 6), randn(6)
    torch.export.save(torch.export.export(Model(), args, strict=strict), tmp_path / "model.pt2")
    result = torch.export.load(tmp_path / "model.pt2").module()(*args)
    assert_close(result, functions.capped(args[0] @ args[1], args[2], 2.0))
    assert len(launches) == 1


def test_it_is_an_ordinary_function():
    assert (squared_relu.__name__, squared_relu.__doc__) == ("squared_relu", "Its own words.")
    assert pickle.loads(pickle.dumps(squared_relu)) is squared_relu


def test_without_a_kernel_the_function_runs_in_torch(launches):
    a, function = torch.complex(randn(4, 4), randn(4, 4)), epilogue(lambda p, x: p * x)
    with pytest.raises(RuntimeError, match=r"no kernel for torch\.complex64"):
        function(a, a, 2)
    with tritongemm.options(strict=False):
        through_e8m0 = epilogue(lambda p: p.abs().to(torch.float8_e8m0fnu).float())
        assert_close(through_e8m0(a.real, a.real), through_e8m0.__wrapped__(a.real @ a.real))
        assert_close(function(a, a, 2), a @ a * 2)
        assert_close(function(a.real, a.real, a), a.real @ a.real * a)
        assert_close(function(a.real, a.real, a.real.double()), a.real @ a.real * a.real.double())
    assert not launches


def test_torch_does_not_round_the_product_when_it_stands_in(cold, monkeypatch, launches):
    monkeypatch.setattr("tritongemm.runtime.background.why_torch_keeps", lambda _: "a test")
    a = torch.full((4, 64), 64.0, dtype=torch.float16, device=DEVICE)
    with tritongemm.options(strict=False, tuning="background"):
        result = epilogue(lambda p: p / 1024)(a, a.T)
    assert_close(result, a.new_full((4, 4), 256.0))
    assert not launches


def test_bad_calls(launches):
    a, b = randn(4, 8), randn(8, 6)
    for error, message, call in [
        (RuntimeError, r"capped: .*\(4,\) does not broadcast", lambda: capped(a, b, randn(4), 1)),
        (RuntimeError, "capped: .*inner sizes", lambda: capped(a, a, randn(8), 1)),
        (RuntimeError, "capped: .*dtypes", lambda: capped(a, b.half(), 1, 1)),
        (TypeError, "capped: .*not list", lambda: capped(a, b, [1], 1)),
        (TypeError, "capped: expected a Tensor", lambda: capped(a, 2, 1, 1)),
        (TypeError, "missing 1 required", lambda: capped(a, b, 1)),
        (TypeError, "must return a tensor", lambda: epilogue(lambda p: None)(a, b)),
        (ValueError, "8 is the most", lambda: epilogue(lambda p: (p,) * 9)(a, b)),
        (ValueError, "16 is the most", lambda: epilogue(lambda *x: sum(x))(a, b, *[b[0]] * 17)),
        (TypeError, "expected a function", lambda: epilogue("relu")),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert not launches


def test_tuned(timings, caplog):
    args = *operands(24, 40, 64), *every_axis_arguments(24, 40)
    assert_rounded_once(epilogue(every_axis)(*args), every_axis, *args)
    epilogue(lambda p: (p * 1e4).sin().log().floor())(*args[:2])  # Chaotic, stepped and often NaN.
    assert len(timings) == 2
    assert "wrong" not in caplog.text


def test_a_config_that_outgrows_its_estimate_gives_way():
    """A sum of a row and a column can take a whole tile of shared memory."""
    size = 2048 if ON_GPU else 32
    args = *operands(size, size, 16), randn(size, 1).abs(), randn(size).abs(), 0.01
    problem = calls.problem_of(written(functions.rbf, *args))
    configs = [Config("persistent", 128, 128, 64, 5, 4), *estimates.ranked(problem)]
    config = choosing.first_that_fits(problem, configs, "").config
    result = calls.run(written(functions.rbf, *args), config=config)
    assert_rounded_once(result, functions.rbf, *args)


@pytest.mark.gpu
def test_in_a_graph_and_with_no_memory_but_its_result():
    a, b, bias = (randn(*shape, dtype=BF16) / 4 for shape in ((2048, 512), (512, 2048), (2048,)))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = capped(a, b, bias, 30.0)
    a.neg_()
    graph.replay()
    result, peak = with_peak(lambda: capped(a, b, bias, 30.0))
    assert peak == result.nbytes
    assert torch.equal(captured, result)
    assert_rounded_once(result, functions.capped, a, b, bias, 30.0)
