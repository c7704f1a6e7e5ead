"""complex64, on the float32 kernels."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import tritongemm
from tests.reference import DEVICE

VIEWS = {
    "plain": lambda x: x,
    "conj": lambda x: x.conj_physical().conj(),
    "by columns": lambda x: x.mT.contiguous().mT,
    "mH": lambda x: x.mH.resolve_conj().contiguous().mH,
    "strided": lambda x: x.repeat_interleave(2, -1)[..., 1::2],
}


def random(*shape, grad=False):
    return torch.randn(shape, dtype=torch.complex64, device=DEVICE, requires_grad=grad)


def assert_product(result, a, b, bias=None, alpha=1, beta=1):
    wide_a, wide_b = a.detach().cdouble(), b.detach().cdouble()
    addend = beta * bias.detach().cdouble() if bias is not None else 0
    exact, size = alpha * wide_a @ wide_b + addend, abs(alpha) * wide_a.abs() @ wide_b.abs()
    assert (result.shape, result.dtype) == (exact.shape, torch.complex64)
    assert ((result - exact).abs() <= 2**-22 * (a.shape[-1] + 2) * (size + abs(addend))).all()


@pytest.mark.parametrize("left", VIEWS)
@pytest.mark.parametrize("right", ["plain", "mH", "strided"])
@pytest.mark.parametrize("shape", [(40, 3, 24), (3, 40, 24), (20, 19, 5)], ids=str)
def test_views(left, right, shape, launches):
    m, n, k = shape
    a, b = VIEWS[left](random(m, k)), VIEWS[right](random(k, n))
    result = tritongemm.matmul(a, b)
    assert_product(result, a, b)
    assert result.is_contiguous()
    assert "complex_copy" in launches


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((7,), (7,)),
        ((5, 7), (7,)),
        ((7,), (3, 7, 2)),
        ((3, 5, 7), (7, 4)),
        ((5, 7), (3, 7, 4)),
        ((2, 1, 5, 7), (3, 7, 4)),
        ((5, 1), (1, 4)),
        ((5, 0), (0, 4)),
        ((0, 3), (3, 4)),
    ],
    ids=str,
)
def test_ranks_and_batches(a, b):
    a, b = random(*a), random(*b)
    assert_product(tritongemm.matmul(a, b.conj()), a, b.conj())


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(("alpha", "beta"), [(1, 1), (2, -3), (1 - 2j, 0.5j), (1j, 0), (0, 1j)])
def test_addmm(alpha, beta, grad):
    a, b, bias = random(9, 12, grad=grad), random(12, 5).conj(), random(5).conj()
    result = tritongemm.addmm(bias, a, b, alpha=alpha, beta=beta)
    assert_product(result, a, b, bias, alpha, beta)


@pytest.mark.parametrize("view", VIEWS)
def test_out(view):
    a, b, out = random(9, 12), random(12, 9), VIEWS[view](random(9, 9))
    tritongemm.matmul(a, b, out=out)
    assert_product(out, a, b)
    before = out.clone()
    tritongemm.addmm(out, a, b, out=out)
    assert_product(out, a, b, before)
    before = out.clone()
    tritongemm.mm(out, out, out=out)
    assert_product(out, before, before)


def test_a_matrix_by_its_own_transposes():
    x = random(12, 20)
    for b in x.T, x.mH:
        assert_product(tritongemm.matmul(x, b), x, b)


def test_an_infinity_gives_ieee_s_parts():
    a, b = random(12, 3), random(3, 4)
    b[0, 0] = math.inf
    result = torch.view_as_real(tritongemm.matmul(a, b))
    assert torch.equal(result[:, 0], torch.view_as_real(a[:, 0]) * math.inf)
    assert result[:, 1:].isfinite().all()


@pytest.mark.parametrize(
    ("ours", "theirs", "shapes"),
    [
        (tritongemm.matmul, torch.matmul, [(2, 5, 6), (6, 4)]),
        (tritongemm.baddbmm, torch.baddbmm, [(4,), (2, 5, 6), (2, 6, 4)]),
        (tritongemm.linear, F.linear, [(5, 6), (4, 6), (4,)]),
    ],
)
def test_gradients(ours, theirs, shapes, launches):
    inputs = [random(*shape, grad=True) for shape in shapes]

    def derivatives(function):
        result = function(inputs[0].conj(), *inputs[1:])
        first = torch.autograd.grad((result**2).imag.sum(), inputs, create_graph=True)
        return first, torch.autograd.grad(first[1].abs().sum(), inputs)

    assert_close(derivatives(ours), derivatives(theirs), rtol=1e-4, atol=1e-4)
    assert launches.count("complex_copy") >= 3


def test_under_override(launches):
    a, b, v = random(6, 5), random(6, 4), random(6)
    functions = [
        lambda: a.mH @ b,
        lambda: a.mH @ v,
        lambda: torch.vdot(v, b[:, 0]),
        lambda: torch.addmv(a[0], a.T, v, alpha=1j),
        lambda: torch.addbmm(b[0], a.T[None], b[None], beta=2j),
    ]
    for function in functions:
        launches.clear()
        with tritongemm.override():
            result = function()
        assert "complex_copy" in launches
        assert_close(result, function())


def test_rows_do_not_depend_on_their_number_under_batch_invariance():
    a, b = random(64, 48), random(48, 32)
    with tritongemm.options(batch_invariant=True):
        whole = tritongemm.mm(a, b)
        assert all(torch.equal(tritongemm.mm(a[:rows], b), whole[:rows]) for rows in (1, 8))


def test_a_factor_that_changes_compiles():
    a, b, bias = random(4, 6), random(6, 5), random(5)
    scaled = torch.compile(
        lambda alpha: tritongemm.addmm(bias, a, b, alpha=alpha), backend="aot_eager", fullgraph=True
    )
    for alpha in 2.0, 3.0:
        assert_product(scaled(alpha), a, b, bias, alpha)


def test_factors_make_no_nan_of_their_own():
    a, b, bias = random(4, 6), random(6, 5), random(4, 5)
    assert torch.equal(tritongemm.addmm(bias, a[:, :0], b[:0], alpha=math.nan), bias)
    bias[0, 0] = math.inf
    assert not tritongemm.addmm(bias, a, b, alpha=2).isnan().any()


def test_an_addend_that_is_not_read_has_a_gradient_of_zeros():
    a, b, bias = random(4, 6), random(6, 5), random(5, grad=True)
    result = tritongemm.addmm(bias, a, b, alpha=1j, beta=0)
    assert not torch.autograd.grad(result, bias, result.detach())[0].any()


def test_fused_and_grouped_products_have_no_kernel():
    x = random(2, 4, 4)
    with pytest.raises(RuntimeError, match=r"no kernel for torch\.complex64"):
        tritongemm.linear(x, x[0], residual=x)
    with pytest.raises(RuntimeError, match=r"no kernel for torch\.complex64"):
        tritongemm.grouped_mm(x, x)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [256, 2048])
def test_the_error_is_no_greater_than_torch_s(size, launches):
    a, b = random(size, size), random(size, size)
    exact = a.cdouble() @ b.cdouble()
    assert (tritongemm.matmul(a, b) - exact).norm() <= (a @ b - exact).norm()
    assert size < 2048 or "split_float32" in launches or torch.cuda.get_device_capability() < (9, 0)
