"""`precision="fp8"` on the layers."""

import copy
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tritongemm
from tests.calls import gpu
from tests.ops import fp8_reference
from tests.ops.fp8_reference import PRODUCT_ERROR, error, with_gradients
from tests.reference import DEVICE, DTYPES, Guarded, python, randn
from tritongemm.dispatch.fp8.casts import Cast
from tritongemm.formulas.expression import formula, tensor
from tritongemm.kernels import KERNELS
from tritongemm.runtime import cache, devices
from tritongemm.runtime.call import Call

BF16 = torch.bfloat16
linear = partial(tritongemm.linear, precision="fp8")
gated_linear = partial(tritongemm.gated_linear, precision="fp8")


def operands(m=37, n=21, k=50, dtype=BF16):
    return randn(m, k, dtype=dtype), randn(n, k, dtype=dtype) * k**-0.5


def assert_alike(results, rights, bound=0.01):
    for result, right in zip(results, rights, strict=True):
        assert (result.shape, result.dtype) == (right.shape, right.dtype)
        assert error(result, right) <= bound


def assert_same_bits(results, rights):
    for result, right in zip(results, rights, strict=True):
        assert torch.equal(result.view(torch.uint8), right.view(torch.uint8))


@pytest.mark.parametrize("sides", [(True, False), (False, True), (True, True)])
@pytest.mark.parametrize("layout", [{}, {"transposed": True}, {"shift": 1, "step": 2}])
def test_a_ragged_cast_has_torchs_bits(sides, layout):
    x = Guarded(131, 141, dtype=BF16, **layout).tensor
    x[3], x[:, 5] = 0, 0
    call = Call(Cast(*sides), (x,))
    assert_same_bits(cache.run(call), call.operation.reference(call))


def test_a_long_ragged_row():
    call = Call(Cast(True, False), (randn(2, 9001),))
    assert_same_bits(cache.run(call), call.operation.reference(call))


def test_a_ragged_cast_computes_its_matrices():
    """Their values past the edges are not zeros, and must not reach a scale or the padding."""
    x, y, row, column = (tensor(name) for name in ("x", "y", "row", "column"))
    steps = formula(x * y + 500.0, x * row - column)
    named = {"x": randn(50, 130), "y": randn(50, 130), "row": randn(130), "column": randn(50, 1)}
    named = {name: (x * 4).round() for name, x in named.items()}  # So that each step is exact.
    call = Call(Cast(True, True, steps), tuple(named[name] for name in steps.inputs))
    assert_same_bits(cache.run(call), call.operation.reference(call))


@pytest.mark.parametrize("dtype", DTYPES[:3])
def test_all_three_products_are_ours_and_in_fp8(dtype, launches, cold):
    x, weight = operands(dtype=dtype)
    results = with_gradients(linear, x, weight)
    assert_alike(results, with_gradients(fp8_reference.linear, x, weight))
    for result, exact in zip(results, with_gradients(F.linear, x.cpu(), weight.cpu()), strict=True):
        assert 0.01 < error(result.cpu(), exact) < PRODUCT_ERROR
    assert sum(name in KERNELS for name in launches) == 3
    problems = [x.problem for x in cache.executables()]
    assert all(x.dtype == torch.float8_e4m3fn and x.promotes for x in problems)
    # The input and the gradient are each read once for both copies. The weight is rounded twice.
    assert (launches.count("fp8_codes"), launches.count("fp8_rows")) == (3, 1)


@pytest.mark.parametrize(
    ("activation", "bias"), [("gelu", (21,)), ("relu", (2, 1, 21)), (None, ())]
)
def test_the_rest_of_a_layer(activation, bias):
    args = randn(2, 9, 50), operands(dtype=torch.float32)[1], randn(*bias), randn(9, 21)

    def layer(function, x, weight, bias, residual):
        return function(x, weight, bias, activation=activation, residual=residual)

    rights = with_gradients(partial(layer, fp8_reference.linear), *args)
    assert_alike(with_gradients(partial(layer, linear), *args), rights)


def test_a_gated_pair_shares_its_input(launches):
    (x, gate), (_, up) = operands(dtype=torch.float32), operands(dtype=torch.float32)
    rights = with_gradients(fp8_reference.gated_linear, x, gate, up)
    assert_alike(with_gradients(gated_linear, x, gate, up), rights)
    assert launches.count("fp8_codes") == 1 + 2 + 2  # The input, the gradients and the weights.


@pytest.mark.parametrize(
    ("input", "weight"), [((50,), (21, 50)), ((3, 50), (50,)), ((1, 1), (1, 1))]
)
def test_vectors(input, weight):
    args = randn(*input).abs(), randn(*weight).abs()
    assert_alike(with_gradients(linear, *args), with_gradients(F.linear, *args), 2 * PRODUCT_ERROR)


@pytest.mark.parametrize("sizes", [(0, 8, 8), (8, 0, 8), (8, 8, 0)])
def test_empty(sizes):
    m, n, k = sizes
    args = randn(m, k), randn(n, k), randn(n)
    assert_close(with_gradients(linear, *args), with_gradients(F.linear, *args))


def test_a_weights_gradient_has_its_layout():
    x, weight = operands()
    stored = weight.T.contiguous()
    assert with_gradients(linear, x, weight)[2].is_contiguous()
    _, _, transposed = with_gradients(lambda x, w: linear(x, w.T), x, stored)
    assert transposed.is_contiguous()
    assert error(transposed.T, with_gradients(linear, x, weight)[2]) < 1e-3


def test_small_lines_and_outliers_keep_their_relative_error():
    (x, weight), grad = operands(128, 128, 128), randn(128, 128, dtype=BF16)
    plain = with_gradients(linear, x, weight, grad=grad)
    x[0, 0], x[1], grad[2] = 1e5, 0, 0
    grad[3] *= 1e-7
    grad[:, 4] *= 1e-7
    results = with_gradients(linear, x, weight, grad=grad)
    exact = with_gradients(F.linear, x.double(), weight.double(), grad=grad)
    assert torch.equal(results[0][2:], plain[0][2:])
    assert not results[0][1].any() and not results[1][2].any()
    assert error(results[0][0], exact[0][0]) < PRODUCT_ERROR
    assert error(results[1][3:], exact[1][3:], dim=1) < 2 * PRODUCT_ERROR
    for dim in 0, 1:
        assert error(results[2][:, dim:], exact[2][:, dim:], dim=dim) < 2 * PRODUCT_ERROR


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter.
@pytest.mark.parametrize("bad", [torch.inf, -torch.inf, torch.nan])
def test_what_is_not_finite_reaches_just_the_lines_that_read_it(bad):
    (x, weight), grad = operands(), randn(37, 21, dtype=BF16)
    x[5, 6], grad[7, 8] = bad, bad
    rights = with_gradients(F.linear, x.double(), weight.double(), grad=grad)
    for result, right in zip(with_gradients(linear, x, weight, grad=grad), rights, strict=True):
        assert torch.equal(result.isfinite(), right.isfinite())


def test_a_gradient_scaler_skips_a_step_that_overflowed():
    layer = tritongemm.nn.Linear(16, 16, device=DEVICE, precision="fp8")
    before, optimiser = layer.weight.clone(), torch.optim.SGD(layer.parameters(), lr=1)
    scaler = torch.amp.GradScaler(DEVICE, init_scale=2.0**30)
    with torch.autocast(DEVICE, torch.float16):
        loss = layer(randn(8, 16)).float().sum()
    scaler.scale(loss).backward(inputs=[layer.weight])
    scaler.step(optimiser)
    assert torch.equal(layer.weight, before) and layer.weight.grad.dtype == torch.float32


def saved_by(function):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        result = function()
    return result, saved


@pytest.mark.parametrize("is_frozen", [False, True])
def test_what_is_saved(is_frozen, launches):
    x, weight = operands(256, 16, 32)
    _, saved = saved_by(lambda: linear(x.requires_grad_(), weight.requires_grad_(not is_frozen)))
    new = [(y.dtype, *y.shape) for y in saved if y.data_ptr() != weight.data_ptr()]
    assert new == ([] if is_frozen else [(torch.float8_e4m3fn, 32, 256), (torch.float32, 32, 1)])
    assert ("fp8_codes" in launches) != is_frozen


def test_layers_save_one_copy_of_an_input_until_it_changes():
    (x, first), (_, second) = operands(), operands()
    x, first, second = x.requires_grad_() * 1, first.requires_grad_(), second.requires_grad_()

    def two_layers(change):
        results = [linear(x, first)]
        change()
        return [*results, linear(x, second)]

    for change, copies in (lambda: None, 1), (x.relu_, 2), (lambda: x.data.mul_(3), 1):
        (_, result), saved = saved_by(partial(two_layers, change))
        assert error(result, fp8_reference.linear(x, second)) < 0.01
        assert len({y.data_ptr() for y in saved if y.itemsize == 1}) == copies
        (grad,) = torch.autograd.grad(result, second, torch.ones_like(result))
        right = with_gradients(fp8_reference.linear, x, second, grad=torch.ones_like(result))
        assert error(grad, right[2]) < 0.01


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_gives_the_same_bits(is_reentrant):
    def block(x, weight):
        x = x.sin()
        return linear(x, weight) * linear(x, weight * 2)

    def gradients(function):
        args = [x.detach().requires_grad_() for x in given]
        function(*args).sum().backward()
        return [x.grad for x in args]

    given = operands()
    ours = gradients(partial(checkpoint, block, use_reentrant=is_reentrant))
    assert_close(ours, gradients(block), rtol=0, atol=0)


def test_autocast():
    x, weight = operands(dtype=torch.float32)
    results = with_gradients(torch.autocast(DEVICE, BF16)(linear), x, weight)
    assert [x.dtype for x in results] == [BF16, torch.float32, torch.float32]
    rights = with_gradients(linear, x.to(BF16), weight.to(BF16))
    assert_close([x.to(BF16) for x in results], list(rights), rtol=0, atol=0)


def test_meta_tensors():
    x, weight = (torch.empty(8, 16, device="meta", requires_grad=True) for _ in range(2))
    linear(x, weight, activation="gelu").sum().backward()
    assert weight.grad.shape == weight.shape


def test_modes_and_tracers_give_the_same_bits():
    x, weight = operands()
    layer = tritongemm.nn.Linear(50, 21, False, DEVICE, BF16, activation="relu", precision="fp8")
    layer.weight.data, right = weight, linear(x, weight, activation="relu")
    assert "precision=fp8" in repr(layer) and list(layer.state_dict()) == ["weight"]
    exported = torch.export.export(layer, (x,))
    variants = pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer), exported.module()
    decomposed = exported.run_decompositions().module()
    with pytest.raises(RuntimeError, match="fp8_cast: it has no derivative"):
        decomposed(x)
    variants += torch.no_grad()(decomposed), torch.inference_mode()(layer)
    for variant in *variants, torch.no_grad()(torch.vmap(layer)):
        assert torch.equal(variant(x), right)
    with FlopCounterMode(display=False) as counter:
        counted = with_gradients(linear, x, weight)
    assert counter.get_total_flops() >= 3 * 2 * 37 * 21 * 50
    assert_close(counted, with_gradients(linear, x, weight), rtol=0, atol=0)


@pytest.mark.gpu
def test_a_captured_step_follows_new_data():
    x, weight = operands(300, 200, 100)
    with_gradients(linear, x, weight)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = with_gradients(linear, x, weight)
    x.normal_(std=100)
    graph.replay()
    assert_close(results, with_gradients(linear, x, weight), rtol=0, atol=0)


def test_torch_rounds_in_the_same_way_without_a_gpu():
    code = """
import torch, tritongemm
from tests.ops.fp8_reference import *
args = torch.randn(37, 50), torch.randn(21, 50), torch.randn(21, 50)
ours = with_gradients(lambda *args: tritongemm.gated_linear(*args, precision="fp8"), *args)
assert max(map(error, ours, with_gradients(gated_linear, *args))) < 0.003
assert {row.ran_by for row in tritongemm.stats()} == {"torch"}
"""
    python("-c", code, TRITON_INTERPRET=None, TRITONGEMM_STRICT=None, CUDA_VISIBLE_DEVICES="")


def test_refusals():
    x, weight = operands(8, 8, 128)
    tracked = x.clone().requires_grad_()
    for call in (
        lambda: tritongemm.matmul(x, weight.T, precision="fp8"),
        lambda: tritongemm.options(precision="fp8").__enter__(),
    ):
        with pytest.raises(ValueError, match="only linear, gated_linear"):
            call()
    with pytest.raises(ValueError, match=r"'fp8'.*not 'fp4'"):
        tritongemm.nn.Linear(8, 8, precision="fp4")
    with pytest.raises(ValueError, match="needs dense weights"):
        linear(x, tritongemm.quantize(weight, "int8"))
    with pytest.raises(RuntimeError, match=r"not torch\.float64"):
        linear(x.double(), weight.double())
    for derivative in (
        lambda: torch.autograd.grad(linear(tracked, weight).sum(), tracked, create_graph=True),
        lambda: torch.autograd.functional.jacobian(partial(linear, x), weight, vectorize=True),
        lambda: torch.func.jvp(lambda x: linear(x, weight), (x,), (x,)),
        lambda: torch.func.grad(lambda x: linear(x, weight).sum())(x),
    ):
        with pytest.raises(NotImplementedError, match="only first derivatives"):
            derivative()


def test_an_older_gpu_is_refused(monkeypatch):
    monkeypatch.setattr(devices, "describe", lambda _: gpu(80))
    with torch._subclasses.FakeTensorMode(), pytest.raises(RuntimeError, match="sm_89"):
        linear(*(torch.empty(8, 8, device="cuda") for _ in range(2)))
