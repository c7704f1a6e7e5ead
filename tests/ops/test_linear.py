"""`linear` with an activation or a residual, and `gated_linear`."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import tritongemm
from tests import calls
from tests.calls import run
from tests.forcing import forced, operands
from tests.memory import with_peak
from tests.reference import ACTIVATIONS, DEVICE, DTYPES, Guarded, assert_fused, assert_right, randn
from tritongemm import gated_linear, linear
from tritongemm.runtime import cache
from tritongemm.runtime.launching import linking
from tritongemm.tuning import ranking

BF16 = torch.bfloat16
NAMES = [name for name in ACTIVATIONS if name]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_one_launch_does_it_all(activation, dtype, launches):
    shapes = (2, 12, 16), (40, 16), (40,), (2, 12, 40)
    x, weight, bias, residual = (randn(*shape, dtype=dtype) for shape in shapes)
    result = linear(x, weight, bias, activation=activation, residual=residual)
    assert_fused(result, x, weight.T, bias, activation, residual=residual)
    assert (len(launches), result.dtype) == (1, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", NAMES)
def test_each_activation_over_its_whole_range(activation, dtype):
    far = torch.tensor([-6e4, -300, -30, 30, 300, 6e4])
    x = torch.cat([torch.linspace(-8, 8, 506), far]).to(DEVICE, dtype)[:, None]
    one = x.new_ones(1, 1)
    assert_fused(linear(x, one, activation=activation), x, one, activation=activation)
    special = linear(x.new_tensor([[math.inf], [math.nan]]), one, activation=activation)
    assert special[0] == math.inf
    assert special[1].isnan()


KINDS = [
    {"kernel": "general"},
    {"kernel": "persistent"},
    {"kernel": "persistent", "block_n": 192},
    {"kernel": "persistent", "swap": True},
    {"kernel": "general", "splits": 3},
]


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_every_kernel_saves_what_the_gradient_needs(kind):
    (a, b), bias = operands(24, 200, 328, layout="NT"), randn(200, dtype=BF16)
    residual = Guarded(24, 200, dtype=BF16).tensor
    result, *saved = run(
        forced(calls.fused(a, b, bias, "silu", None, residual, saves=True), **kind)
    )
    assert_fused(result, a, b, bias, "silu", residual=residual)
    assert_right(saved[0], a, b, bias)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", ["silu", "gelu"])
def test_gated(activation, dtype, launches):
    x, gate, up = (randn(*shape, dtype=dtype) for shape in ((2, 5, 32), (24, 32), (24, 32)))
    result = gated_linear(x, gate, up, activation=activation)
    assert_fused(result, x, gate.T, None, activation, up.T)
    assert len(launches) == 1


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_gated_with_a_sliced_batch_and_unlike_weights(dtype, launches):
    """The copy of the input lets its batch join the rows, and so the problem is folded twice."""
    x = randn(2, 8, 32, dtype=dtype)[:, :4]
    gate, up = randn(16, 32, dtype=dtype), randn(32, 16, dtype=dtype).T
    assert_fused(gated_linear(x, gate, up), x, gate.T, None, "silu", up.T)
    assert "repack" in launches


WEIGHTS = {
    "in order": lambda w: (w[0], w[1]),
    "reversed": lambda w: (w[1], w[0]),
    "the same": lambda w: (w[0], w[0]),
    "apart": lambda w: (w[0].clone(), w[1].clone()),
}


@pytest.mark.parametrize("weights", WEIGHTS.values(), ids=WEIGHTS)
@pytest.mark.parametrize("kernel", ["general", "persistent"])
def test_gated_weights_anywhere_in_memory(kernel, weights, launches):
    a, (gate, up) = randn(136, 72, dtype=BF16), weights(randn(2, 200, 72, dtype=BF16))
    result, *saved = run(forced(calls.fused(a, gate.T, None, "silu", up.T, saves=True), kernel))
    assert_fused(result, a, gate.T, None, "silu", up.T)
    assert_right(torch.stack(saved), a, torch.stack([gate.T, up.T]))
    assert launches == [kernel]


def test_gated_weights_further_apart_than_tma_can_step(monkeypatch):
    a, (up, gate) = randn(24, 72, dtype=BF16), Guarded(9, 40, 72, dtype=BF16).tensor.mT[::8]
    monkeypatch.setattr(linking, "MAX_STRIDE_BYTES", (gate.data_ptr() - up.data_ptr()) // 2)
    call = calls.fused(a, gate, None, "relu", up)
    assert_fused(run(forced(call, "persistent")), a, gate, None, "relu", up)


def test_the_weights_that_tuning_makes_are_never_too_far_apart(monkeypatch, timings):
    """An allocator may put two blocks a terabyte apart. Here a megabyte is too far."""
    a, (gate, up) = randn(24, 72, dtype=BF16), randn(2, 40, 72, dtype=BF16).mT
    empty, reach = torch.empty, 2**20

    def far_from_others(size, *, dtype=None, **options):
        if not isinstance(size, int):
            return empty(size, dtype=dtype, **options)
        return empty(size + reach, dtype=dtype, **options)[:size]

    monkeypatch.setattr(linking, "MAX_STRIDE_BYTES", reach)
    monkeypatch.setattr(torch, "empty", far_from_others)
    monkeypatch.setattr(ranking, "short_list", lambda _: [config])
    call = calls.fused(a, gate, None, "relu", up)
    config = forced(call, "persistent").config
    assert_fused(run(call), a, gate, None, "relu", up)
    assert len(timings) == 1


def test_repacked_weights_are_never_too_far_apart(monkeypatch):
    a, gate = randn(24, 64, dtype=BF16), randn(40, 64, dtype=BF16).T
    up = Guarded(64, 40, dtype=BF16, transposed=True, shift=1).tensor
    call = calls.fused(a, gate, None, "relu", up)
    executable = cache.find(forced(call, "persistent", repack=True))
    executable.choose()
    monkeypatch.setattr(torch, "stack", None)  # It would run before the copies are written.
    assert_fused(executable(call, None)[0], a, gate, None, "relu", up)


@pytest.mark.parametrize("kernel", ["general", "persistent"])
@pytest.mark.parametrize("odd", [{"shift": 1}, {"transposed": False}, {"step": 2}], ids=str)
def test_gated_ragged_and_unlike_weights(kernel, odd):
    a, gate = operands(50, 99, 104, layout="NT")
    up = Guarded(104, 99, dtype=BF16, **{"transposed": True} | odd).tensor
    for first, second in (gate, up), (up, gate):
        call = calls.fused(a, first, None, "gelu", second)
        result = run(forced(call, kernel, repack=True))
        assert_fused(result, a, first, None, "gelu", second)
        assert_fused(run(call), a, first, None, "gelu", second)


@pytest.mark.parametrize("shapes", [((0, 8), (4, 8)), ((3, 0), (4, 0)), ((8,), (4, 8))], ids=str)
def test_empty_and_one_dimensional(shapes):
    x, gate, up = (randn(*shape, grad=True) for shape in (*shapes, shapes[1]))
    bias = randn(4, grad=True)
    ours = gated_linear(x, gate, up) + linear(x, up, bias, activation="gelu", residual=bias)
    theirs = F.silu(x @ gate.T) * (x @ up.T) + F.gelu(x @ up.T + bias) + bias
    assert_close(*((y, torch.autograd.grad(y.sum(), (x, gate, up, bias))) for y in (ours, theirs)))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", NAMES)
@pytest.mark.parametrize("gated", [False, True])
def test_gradients_are_as_good_as_torchs(gated, activation, dtype, launches):
    args = [randn(*shape, dtype=dtype).div(2).requires_grad_() for shape in [(40, 24)] * 3]
    grad = randn(40, 40, dtype=dtype).T

    def ours(x, gate, up):
        if gated:
            return gated_linear(x, gate, up, activation=activation)
        return linear(x, gate, up[:, 0], activation=activation)

    def theirs(x, gate, up):
        function = ACTIVATIONS[activation]
        return function(x @ gate.T) * (x @ up.T) if gated else function(F.linear(x, gate, up[:, 0]))

    exact = torch.autograd.grad(theirs(*(x.double() for x in args)), args, grad.double())
    results = (torch.autograd.grad(f(*args), args, grad) for f in (ours, theirs))
    for mine, torchs, right in zip(*results, exact, strict=True):
        floor = 2 * torch.finfo(dtype).eps * right.norm()
        assert (mine - right).norm() <= 2 * max((torchs - right).norm(), floor)
    assert "pointwise" in launches


def test_the_product_is_written_only_when_a_gradient_needs_it(monkeypatch):
    made, find = [], cache.find
    monkeypatch.setattr(cache, "find", lambda call: made.append(call) or find(call))
    x, weight, residual = randn(4, 8, grad=True), randn(4, 8), randn(4, 4, grad=True)
    with torch.no_grad():
        linear(x, weight, activation="gelu")
    linear(x, weight, activation="relu")
    linear(x, weight, residual=residual)
    linear(x.detach(), weight, activation="gelu", residual=residual).sum().backward()
    linear(x, weight, activation="gelu")
    assert [call.operation.saves for call in made] == [False] * 4 + [True]
    assert (residual.grad == 1).all()


def test_the_result_can_be_changed_in_place_as_torchs_can():
    x, weight = randn(4, 8, grad=True), randn(4, 8)
    ours, theirs = linear(x, weight, activation="gelu").mul_(2), F.gelu(x @ weight.T).mul_(2)
    assert_close(*(torch.autograd.grad(y.sum(), x) for y in (ours, theirs)))
    with pytest.raises(RuntimeError, match="inplace"):
        linear(x, weight, activation="relu").neg_().sum().backward()


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_autocast_leaves_a_float32_residual_stream_wide(dtype):
    x, weight, up, residual = (randn(16, 16, grad=True) for _ in range(4))
    with torch.autocast(DEVICE, dtype):
        result = linear(x, weight, activation="gelu", residual=residual)
        gated = gated_linear(x, weight, up)
    assert (result.dtype, gated.dtype) == (torch.float32, dtype)
    narrow = x.to(dtype), weight.T.to(dtype)
    assert_fused(result, *narrow, None, "gelu", residual=residual)
    assert_fused(gated, *narrow, None, "silu", up.T.to(dtype))
    theirs = F.gelu(x @ weight.T) + residual + F.silu(x @ weight.T) * (x @ up.T)
    gradients = (torch.autograd.grad(y.sum(), (weight, residual)) for y in (result + gated, theirs))
    assert_close(*gradients, rtol=0.05, atol=0.5)


def test_saved_tensor_hooks_may_change_the_strides():
    x, gate, up, grad = randn(6, 8, grad=True), randn(4, 8), randn(4, 8), randn(6, 4)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.mT.contiguous(), lambda t: t.mT):
        results = gated_linear(x, gate, up), F.silu(x @ gate.T) * (x @ up.T)
    assert_close(*(torch.autograd.grad(y, x, grad) for y in results))


def test_batched_gradients():
    x, weight = randn(2, 8), randn(4, 8)
    functions = lambda x: linear(x, weight, activation="gelu"), lambda x: F.gelu(x @ weight.T)
    assert_close(*(torch.autograd.functional.jacobian(f, x, vectorize=True) for f in functions))


def test_module():
    layer, x = tritongemm.nn.Linear(8, 4, device=DEVICE, activation="silu"), randn(3, 8)
    layer.load_state_dict(torch.nn.Linear(8, 4).state_dict())
    assert_fused(layer(x), x, layer.weight.T, layer.bias, "silu")
    assert "activation=silu" in repr(layer)
    with pytest.raises(ValueError, match="not 'swish'"):
        tritongemm.nn.Linear(8, 4, activation="swish")


@pytest.mark.parametrize("grad", [False, True])
def test_bad_calls(grad, launches):
    x, w = randn(4, 8, grad=grad), randn(2, 8)
    for error, message, call in [
        (ValueError, "'relu', .* not 'tanh'", lambda: linear(x, w, activation="tanh")),
        (ValueError, r"not \[\]", lambda: linear(x, w, activation=[])),
        (ValueError, "not None", lambda: gated_linear(x, w, w, activation=None)),
        (RuntimeError, r"cannot add \(4, 8\)", lambda: linear(x, w, residual=x)),
        (RuntimeError, "float64 residual", lambda: linear(x, w, residual=randn(2).double())),
        (TypeError, "not float", lambda: linear(x, w, residual=1.0)),
        (RuntimeError, r"\(2, 8\) and \(4, 8\)", lambda: gated_linear(x, w, x)),
        (RuntimeError, "float32 and torch.float64", lambda: gated_linear(x, w, w.double())),
        (TypeError, "not NoneType", lambda: gated_linear(x, w, None)),
    ]:
        with pytest.raises(error, match=f"linear: .*{message}"):
            call()
    assert not launches


@pytest.mark.gpu
@pytest.mark.parametrize("gated", [False, True])
def test_memory(gated):
    x, gate, up = (randn(2048, 2048, dtype=BF16, grad=True) for _ in range(3))

    def peak(function):
        """Autograd's thread may free the last call's gradients late, which hides as much."""
        function()
        return max(with_peak(function)[1] for _ in range(3))

    def ours():
        return gated_linear(x, gate, up) if gated else linear(x, gate, activation="gelu")

    def theirs():
        return F.silu(x @ gate.T) * (x @ up.T) if gated else F.gelu(x @ gate.T)

    def with_backward(function):
        return lambda: torch.autograd.grad(function(), (x, gate, up), x, allow_unused=True)

    assert peak(torch.no_grad()(ours)) == x.nbytes
    assert peak(with_backward(ours)) <= peak(with_backward(theirs))
