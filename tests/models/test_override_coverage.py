"""The less usual operators and arguments that reach `override()`."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import tritongemm
from tests.reference import DEVICE, ON_GPU, assert_fused, assert_right, ones, randn

# Each takes an addend and two matrices.
ADDING = {
    "addmm": torch.addmm,
    "addmm.out": lambda c, a, b, **k: torch.addmm(c, a, b, out=a.new_empty(0), **k),
    "addmm_": lambda c, a, b, **k: c.clone().addmm_(a, b, **k),
    "baddbmm": lambda c, a, b, **k: torch.baddbmm(c, a[None], b[None], **k)[0],
    "baddbmm_": lambda c, a, b, **k: c[None].clone().baddbmm_(a[None], b[None], **k)[0],
    "addbmm": lambda c, a, b, **k: torch.addbmm(c, a[None], b[None], **k),
}
ADDBMM = {
    "addbmm": torch.addbmm,
    "addbmm.out": lambda c, a, b, **k: torch.addbmm(c, a, b, out=a.new_empty(0), **k),
    "addbmm_": lambda c, a, b, **k: c.expand(4, 6).clone().addbmm_(a, b, **k),
}


@pytest.mark.parametrize("shape", [(0,), (3, 5)])
@pytest.mark.parametrize("name", ["addmm", "addmm.out"])
def test_beta_zero_ignores_the_shape_of_input(name, shape, launches):
    """As torch does on CUDA."""
    a, b = randn(4, 8), randn(8, 6)
    with tritongemm.override():
        result = ADDING[name](randn(*shape), a, b, beta=0)
        with pytest.raises(RuntimeError):
            ADDING[name](randn(*shape), a, b, beta=1)
    assert_right(result, a, b)
    assert len(launches) == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("call", ADDING.values(), ids=ADDING)
def test_alpha_zero_does_not_read_the_matrices(call, dtype):
    c, a, b = randn(4, 6, dtype=dtype), ones(4, 8, dtype=dtype), ones(8, 6, dtype=dtype)
    with tritongemm.override():
        assert torch.equal(call(c, a * torch.nan, b, alpha=0), c)
        assert torch.equal(call(c, a, b * torch.inf, alpha=0, beta=2), 2 * c)
        assert not call(c * torch.nan, a * torch.nan, b, alpha=0, beta=0).any()


@pytest.mark.parametrize("call", ADDING.values(), ids=ADDING)
def test_complex_scalars_with_real_operands(call):
    c, a, b = randn(4, 6), randn(4, 8), randn(8, 6)
    with tritongemm.override():
        result = call(c, a, b, alpha=2 + 0j, beta=3 + 0j)
        with pytest.raises(RuntimeError):
            call(c, a, b, alpha=2 + 1j)
    assert_close(result, call(c, a, b, alpha=2 + 0j, beta=3 + 0j))


@pytest.mark.parametrize("call", ADDBMM.values(), ids=ADDBMM)
def test_addbmm(call, launches):
    c, a, b = randn(6), randn(3, 4, 8), randn(3, 6, 8).mT
    with tritongemm.override():
        result = call(c, a, b, alpha=2, beta=0.5)
        assert launches
        of_no_batch = call(c, a[:0], b[:0], beta=2)
    assert_close(result, call(c, a, b, alpha=2, beta=0.5))
    assert torch.equal(of_no_batch, 2 * c.expand(4, 6))


def test_addbmm_gradients(launches):
    inputs = randn(4, 6, grad=True), randn(3, 4, 8, grad=True), randn(3, 8, 6, grad=True)
    with tritongemm.override():
        result = torch.addbmm(*inputs, alpha=2)
        assert launches
        gradients = torch.autograd.grad(result.sum(), inputs)
    assert_close(gradients, torch.autograd.grad(torch.addbmm(*inputs, alpha=2).sum(), inputs))


@pytest.mark.parametrize("with_out", [False, True])
@pytest.mark.parametrize("use_gelu", [False, True])
def test_addmm_activation(use_gelu, with_out, launches):
    bias, a, b = randn(16), randn(16, 8) / 2, randn(8, 16)
    out = {"out": randn(16, 16)} if with_out else {}
    with tritongemm.override():
        result = torch._addmm_activation(bias, a, b, use_gelu=use_gelu, **out)
    gelu = "gelu_tanh" if ON_GPU else "gelu"  # As torch's are.
    assert_fused(out.get("out", result), a, b, bias, gelu if use_gelu else "relu")
    assert len(launches) == 1


@pytest.mark.parametrize("use_gelu", [False, True])
def test_addmm_activation_with_scalars(use_gelu, launches):
    inputs = randn(4, 6), randn(4, 8), randn(8, 6)
    keywords = {"alpha": 0.5, "beta": 2, "use_gelu": use_gelu}
    with tritongemm.override():
        result = torch._addmm_activation(*inputs, **keywords)
    assert_close(result, torch._addmm_activation(*inputs, **keywords))
    assert launches


@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_encoder_layer_in_eval(activation, launches):
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, activation=activation, batch_first=True)
    layer, x = layer.to(DEVICE).eval(), randn(2, 4, 16)
    with torch.no_grad():
        with tritongemm.override():
            layer.self_attn(x, x, x, need_weights=False)
            of_attention = len(launches)
            launches.clear()
            result = layer(x)
        assert_close(result, layer(x), atol=1e-4, rtol=1e-4)
    assert len(launches) == of_attention + 2


VIEWS = {
    "sliced": lambda x: x[:, :2],
    "transposed": lambda x: x.transpose(0, 1),
    "stepped": lambda x: x[:, ::2],
    "expanded": lambda x: x[:, :1].expand(2, 3, 2),
    "4-D": lambda x: x[None, :, :2],
    "1-D": lambda x: x[0, 0],
}


@pytest.mark.parametrize("grad", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_linear_rounds_once_whatever_the_strides(view, grad):
    """256 + 1 + 1 is 258 in bfloat16, but 256 if the bias is added to the rounded product."""
    x = torch.tensor([256, 1], dtype=torch.bfloat16, device=DEVICE).repeat(2, 3, 1)
    weight, bias = ones(3, 2).requires_grad_(grad), ones(3).requires_grad_(grad)
    with tritongemm.override(), tritongemm.options(batch_invariant=True):
        assert (F.linear(view(x), weight, bias) == 258).all()
        assert (F.linear(x[:1, :2], weight, bias) == 258).all()


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_layer_is_batch_invariant_on_strided_input(dtype, inference):
    layer = torch.nn.Linear(16, 16, device=DEVICE, dtype=dtype)
    x = randn(2, 3, 16, dtype=dtype)[:, :2]
    with (
        tritongemm.override(),
        tritongemm.options(batch_invariant=True),
        torch.inference_mode(inference),
    ):
        assert torch.equal(layer(x), torch.cat([layer(x[:1]), layer(x[1:])]))


def test_gradients_of_linear_on_strided_input():
    x, weight, bias = inputs = [randn(*s, grad=True) for s in [(2, 3, 8), (4, 8), (4,)]]

    def gradients():
        return torch.autograd.grad(F.linear(x[:, :2], weight, bias).sin().sum(), inputs)

    with tritongemm.override(), tritongemm.options(batch_invariant=True):
        results = gradients()
    assert_close(results, gradients())


# Each takes a matrix, a vector that it multiplies, and an addend.
WITH_VECTORS = {
    "mv": lambda a, x, c: a @ x,
    "mv.out": lambda a, x, c: torch.mv(a, x, out=a.new_empty(0)),
    "addmv": lambda a, x, c: torch.addmv(c, a, x, alpha=2, beta=-1),
    "addmv.out": lambda a, x, c: torch.addmv(c[:1], a, x, out=a.new_empty(0)),
    "addmv_": lambda a, x, c: c.clone().addmv_(a, x, beta=0.5),
    "dot": lambda a, x, c: a[1] @ x,
    "dot.out": lambda a, x, c: torch.dot(a[:, 0], c, out=a.new_empty(())),
    "vdot": lambda a, x, c: torch.vdot(x, x),
}


@pytest.mark.parametrize("call", WITH_VECTORS.values(), ids=WITH_VECTORS)
def test_products_with_vectors(call, launches):
    a, x, c = randn(5, 9), randn(9), randn(5)
    with tritongemm.override():
        result = call(a, x, c)
    assert launches
    assert_close(result, call(a, x, c))


def test_forward_mode_through_a_dot_with_one_tangent():
    x, y, tangent = randn(7), randn(7), randn(7)
    with tritongemm.override():
        _, result = torch.func.jvp(lambda x: x @ y, (x,), (tangent,))
    assert_close(result, tangent @ y)


def test_vectors_of_the_wrong_shape_are_refused():
    a, x = randn(5, 9), randn(9)
    with tritongemm.override():
        for call in (
            lambda: torch.mv(a, a.T),
            lambda: torch.dot(a, x),
            lambda: torch.dot(x, x[1:]),
            lambda: torch.addmv(x, a, x),
            lambda: randn(1).addmv_(a, x),
        ):
            with pytest.raises(RuntimeError):
                call()
