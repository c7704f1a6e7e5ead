"""What the backend fuses, and that our kernels then run it."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import tritongemm
from tests.models.inductor.tools import assert_like_eager, compiled, fused, left
from tests.reference import DEVICE, randn
from tritongemm.dispatch import operators

BF16, F32 = torch.bfloat16, torch.float32
pytestmark = pytest.mark.usefixtures("quick")


def tensors(*shapes, dtype=BF16, grad=False):
    return [(randn(*shape) / 2).to(dtype).requires_grad_(grad) for shape in shapes]


def gated(x, gate, up, down):
    return x + F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


MLP = (2, 20, 32), (48, 32), (48, 32), (32, 48)


@pytest.mark.parametrize("dtype", [BF16, torch.float16, F32])
def test_a_bias_and_an_activation(dtype, launches):
    args = tensors((2, 20, 32), (48, 32), (48,), dtype=dtype)
    assert_like_eager(lambda *x: F.gelu(F.linear(*x)), *args)
    assert "erf" in fused()
    assert launches


def test_a_gated_mlp_is_two_launches(launches):
    assert_like_eager(gated, *tensors(*MLP))
    assert "the next product of its input, and" in fused()
    assert len(launches) == 2


def test_its_backward_has_the_derivative_in_an_epilogue(launches):
    assert_like_eager(gated, *tensors(*MLP, grad=True))
    assert "sub" in fused()  # Only the derivative has 1 - sigmoid.
    assert len(launches) == 2 + 6


def test_two_weights_with_biases_share_a_launch(launches):
    def keys_and_values(x, *weights):
        return F.linear(x, *weights[:2]), F.linear(x, *weights[2:])

    assert_like_eager(keys_and_values, *tensors((3, 32), *[(48, 32), (48,)] * 2))
    assert len(launches) == 1


def test_a_factor_for_each_image_of_a_batch(launches):
    def block(x, weight, stream, amounts):
        return stream + amounts.chunk(2, dim=-1)[1] * F.linear(x, weight)

    assert_like_eager(block, *tensors((3, 16, 32), (48, 32), (3, 16, 48), (3, 1, 96)))
    assert fused() == "with mul, add"
    assert len(launches) == 1


def test_inputs_that_vary_over_different_shapes_of_the_rows():
    def function(x, weight, first, second):
        return ((x @ weight).view(4, 6, 16) * first).view(6, 4, 16) + second

    assert_like_eager(function, *tensors((24, 32), (32, 16), (4, 1, 16), (4, 1)))
    assert "add" not in fused()


def test_products_that_are_summed_accumulate(free_epilogues):
    def function(x, y, z, weight):
        return F.rms_norm(x @ weight + y @ weight.T + z @ weight, (32,))

    assert_like_eager(function, *tensors(*[(40, 32)] * 3, (32, 32)))
    assert fused() == "with add"


def test_a_batch_of_products():
    assert_like_eager(
        lambda a, b, c: (a @ b).tanh() * c, *tensors((3, 9, 16), (3, 16, 24), (3, 1, 1))
    )
    assert fused() == "with tanh, mul"


def test_a_residual_that_feeds_a_norm_stays_in_inductors_float32(free_epilogues):
    def block(x, weight):
        return F.rms_norm(x + F.linear(x.sin(), weight), (32,))

    assert_like_eager(block, *tensors((40, 32), (32, 32)))
    assert not fused()


@pytest.mark.parametrize(
    "reduce",
    [
        lambda x: x.sum((0, 1)),
        lambda x: x.mean(-1, keepdim=True),
        lambda x: x.amax(-1),
        lambda x: x.float().argmin(-1),
    ],
)
def test_a_reduction_ends_an_epilogue(reduce, free_epilogues):
    x, weight = (torch.randint(-3, 4, shape, device=DEVICE).to(BF16) for shape in MLP[:2])
    assert_like_eager(lambda *args: reduce(F.linear(*args).abs()), x, weight)
    assert "abs, " in fused()


def test_the_gradient_of_a_bias(free_epilogues):
    def mlp(x, first, bias, second):
        return F.linear(F.linear(x, first, bias).tanh(), second)

    assert_like_eager(mlp, *tensors((2, 20, 32), (48, 32), (48,), (32, 48), grad=True))
    assert "sum" in fused()


@pytest.mark.parametrize("format", ["int4", "fp8"])
def test_quantised_weights(format, launches):
    x, *weights = tensors((2, 3, 128), (128, 128), (128, 128), (128, 128))
    weights = [tritongemm.quantize(w / 8, format) for w in weights]
    with torch.no_grad():
        result = compiled(gated)(x, *weights)
    assert launches == ["packed"] * 2
    assert_close(result, gated(x, *(w.dequantize() for w in weights)), atol=0.03, rtol=0.02)


def test_a_product_of_ours_takes_more_steps(launches):
    def function(x, weight, bias):
        return tritongemm.linear(x, weight, bias, activation="relu").square() - 1

    assert_like_eager(function, *tensors((2, 20, 32), (48, 32), (48,)))
    assert fused() == "with pow, sub"
    assert len(launches) == 3  # Two are of the eager calls.


def test_the_derivative_of_our_gated_layer_is_fused_too():
    def function(x, gate, up, down):
        return tritongemm.linear(tritongemm.gated_linear(x, gate, up), down)

    assert_like_eager(function, *tensors(*MLP, grad=True))
    assert "sigmoid" in fused()


@pytest.mark.parametrize(
    ("shape", "dtype", "is_ours"),
    [
        ((1024, 1024, 1024), BF16, False),
        ((1023, 1025, 1027), BF16, True),
        ((4, 4096, 4096), BF16, True),
        ((1024, 1024, 1024), F32, True),
        ((1024, 1024, 1024), torch.float64, False),
    ],
)
def test_a_bare_product_is_ours_where_we_win(shape, dtype, is_ours, monkeypatch):
    """Nothing is multiplied, which would take the interpreter minutes."""
    ran, (m, n, k) = [], shape
    monkeypatch.setattr(
        operators, "below_autograd", lambda call: ran.append(call) or operators.uninitialised(call)
    )
    with tritongemm.options(strict=False):
        compiled(F.linear)(*tensors((m, k), (n, k), dtype=dtype))
    assert bool(ran) == is_ours
    assert ("cuBLAS is as fast" in left()) != is_ours


@pytest.mark.parametrize("option", ["strict", "batch_invariant"])
def test_some_options_leave_no_product_to_inductor(option, launches):
    with tritongemm.options(**{"strict": False, option: True}):
        assert_like_eager(F.linear, *tensors((20, 32), (48, 32), grad=True))
    assert len(launches) == 3
    assert not left()


def test_groups(launches):
    x, weights = tensors((24, 32), (3, 16, 32))
    ends = torch.tensor([8, 8, 24], dtype=torch.int32, device=DEVICE)

    def experts(x, weights):
        return F.grouped_mm(x, weights.mT, offs=ends)

    with tritongemm.options(strict=False):
        assert_close(compiled(experts)(x, weights), experts(x, weights))
    assert len(launches) == 1
