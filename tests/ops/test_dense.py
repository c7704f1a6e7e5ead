"""`mm`, `bmm`, `addmm`, `baddbmm`, `linear` and `nn.Linear`."""

import functools

import pytest
import torch

import tritongemm
from tests.reference import DEVICE, DTYPES, assert_right, randn

OPERATORS = {
    **{name: getattr(tritongemm, name) for name in ("matmul", "mm", "bmm", "addmm", "baddbmm")},
    "nn.functional.linear": tritongemm.linear,
}


@functools.cache
def opinfo(name):
    from torch.testing._internal.common_methods_invocations import op_db

    return next(op for op in op_db if op.name == name and not op.variant_test_name)


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("contiguous", [True, False])
def test_torchs_own_samples(name, contiguous, launches):
    op = opinfo(name)
    for sample in op.sample_inputs(DEVICE, torch.float64, requires_grad=True):
        sample = sample if contiguous else sample.noncontiguous()
        args = sample.input, *sample.args
        expected = op(*args, **sample.kwargs)
        with torch.no_grad():
            torch.testing.assert_close(OPERATORS[name](*args, **sample.kwargs), expected)
        result, grad = OPERATORS[name](*args, **sample.kwargs), torch.randn_like(expected)
        torch.testing.assert_close(
            (result, torch.autograd.grad(result, args, grad)),
            (expected, torch.autograd.grad(expected, args, grad)),
        )
    assert launches


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("batch", [(), (3,)])
def test_alpha_beta_and_bias_are_in_the_one_launch(dtype, batch, launches):
    function = tritongemm.baddbmm if batch else tritongemm.addmm
    a, b, c = (randn(*batch, *shape, dtype=dtype) for shape in ((24, 16), (16, 40), (24, 40)))
    for alpha, beta in (1, 1), (0.1, -1 / 3), (1, 2):
        result = function(c, a, b, alpha=alpha, beta=beta)
        assert_right(result, a, b, c, alpha=alpha, beta=beta)
    assert len(launches) == 3


@pytest.mark.parametrize("grad", [False, True])
def test_beta_zero_ignores_nan(grad):
    a, b, c = randn(8, 8, grad=grad), randn(8, 8), randn(8, 8) * torch.nan
    with tritongemm.override():
        results = [torch.addmm(c, a, b, beta=0), tritongemm.addmm(c, a, b, beta=0)]
    for result in *results, tritongemm.baddbmm(c, a[None], b[None], beta=0)[0]:
        assert_right(result, a, b)


def in_place(a, b, out):
    with tritongemm.override():
        return out.baddbmm_(a, b, beta=0)


@pytest.mark.parametrize(
    "function",
    [
        tritongemm.bmm,
        lambda a, b, out: tritongemm.baddbmm(out, a, b, beta=0, out=out),
        lambda a, b, out: tritongemm.plan(a, b)(a, b, out),
        in_place,
    ],
    ids=["bmm", "baddbmm", "plan", "override"],
)
def test_out_may_be_an_operand(function):
    a, b = randn(2, 2, 80, 80)
    before = a.clone()
    assert_right(function(a, b, out=a), before, b)


def test_a_weight_is_named_as_it_was_given():
    with pytest.raises(RuntimeError, match=r"\(4, 8\) by the transpose of a \(8, 6\) weight"):
        tritongemm.linear(randn(4, 8), randn(8, 6))


def test_no_depth_gives_the_bias():
    bias = randn(4)
    result = tritongemm.addmm(bias, randn(3, 0), randn(0, 4), beta=2)
    assert torch.equal(result, 2 * bias.expand(3, 4))


@pytest.mark.parametrize("view", [lambda c: c, lambda c: c.T, lambda c: c[0]])
def test_out_may_be_the_bias(view):
    a, b, c = randn(200, 8), randn(8, 200), randn(200, 200)
    bias = view(c).clone()
    assert_right(tritongemm.addmm(view(c), a, b, out=c), a, b, bias)


def test_float32_bias_with_float32_output():
    a, b, c = randn(8, 16).half(), randn(16, 8).half(), randn(8, 8)
    assert_right(tritongemm.addmm(c, a, b, torch.float32), a, b, c)


@pytest.mark.parametrize(
    ("name", "shapes", "message"),
    [
        ("mm", [(2, 4, 8), (8, 2)], r"\(2, 4, 8\) by \(8, 2\): both must be 2-D"),
        ("bmm", [(4, 8), (8, 2)], "both must be 3-D"),
        ("bmm", [(1, 4, 8), (3, 8, 2)], "batch sizes 1 and 3"),
        ("addmm", [(3,), (4, 8), (8, 2)], r"cannot add \(3,\) to a product of shape \(4, 2\)"),
        ("addmm", [(1, 4, 2), (4, 8), (8, 2)], "cannot add"),
        ("baddbmm", [(2,), (3, 4, 8), (3, 7, 2)], "inner sizes 8 and 7"),
        ("linear", [(4, 8), (2, 2, 8)], "weight must be 1-D or 2-D"),
    ],
)
@pytest.mark.parametrize("grad", [False, True])
def test_bad_shapes(name, shapes, message, grad):
    with pytest.raises(RuntimeError, match=f"{name}: .*{message}"):
        getattr(tritongemm, name)(*(randn(*shape, grad=grad) for shape in shapes))


def test_bad_addends():
    x = randn(4, 4)
    with pytest.raises(TypeError, match="Tensor, not NoneType"):
        tritongemm.addmm(None, x, x)
    with pytest.raises(TypeError, match="alpha must be a number, not '2'"):
        tritongemm.addmm(x, x, x, alpha="2")
    with pytest.raises(RuntimeError, match="beta is 1j"):
        tritongemm.addmm(x, x, x, beta=1j)
    with pytest.raises(RuntimeError, match=r"cannot add torch\.float64"):
        tritongemm.addmm(x.double(), x, x)


def test_module_loads_torchs_state_dict(launches):
    theirs, ours = torch.nn.Linear(16, 8, device=DEVICE), tritongemm.nn.Linear(16, 8, device=DEVICE)
    ours.load_state_dict(theirs.state_dict())
    x = randn(2, 3, 16)
    assert_right(ours(x), x, theirs.weight.T, theirs.bias)
    assert len(launches) == 1
