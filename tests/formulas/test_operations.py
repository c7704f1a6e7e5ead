"""Each operation that an epilogue may use gives torch's values and gradients, or is refused."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tests.formulas.functions import OPERATIONS, everything
from tests.reference import DEVICE, ON_GPU, randn
from tritongemm import epilogue


def arguments(dtype, grad=False):
    a, b, vector = (randn(*shape, dtype=dtype, grad=grad) for shape in ((5, 2), (2, 24), (24,)))
    return a, b, vector, torch.arange(5, device=DEVICE)[:, None], 1.5


# On a GPU each would be compiled apart, so there they run as one.
@pytest.mark.parametrize("name", ["everything"] if ON_GPU else OPERATIONS)
def test_values_and_gradients(name, launches):
    function = OPERATIONS.get(name, everything)
    a, b, vector, *rest = arguments(torch.float32 if ON_GPU else torch.float64, grad=True)
    results = epilogue(function)(a, b, vector, *rest), function(a @ b, vector, *rest)
    assert len(launches) == 1
    grad = torch.randn_like(results[1])
    gradients = [
        torch.autograd.grad(y, (a, b, vector), grad, materialize_grads=True) for y in results
    ]
    tolerance = {"rtol": 1e-3, "atol": 1e-3} if ON_GPU else {"rtol": 1e-6, "atol": 1e-6}
    assert_close(*results, **tolerance)
    assert_close(*gradients, **tolerance)


def test_gradients_at_corners_are_torchs():
    def function(p):
        return F.hardsigmoid(p) + F.hardswish(p) + F.relu6(p) + p.abs() + torch.atan2(p, 0 * p)

    a = torch.tensor([[-3.0], [0], [3], [6]], device=DEVICE, requires_grad=True)
    one = torch.ones(1, 1, device=DEVICE)
    results = epilogue(function)(a, one), function(a)
    assert_close(*(torch.autograd.grad(y.sum(), a) for y in results))


def test_nan_and_infinity_go_where_torch_sends_them():
    def function(p, x):
        extremes = torch.maximum(p, x), torch.minimum(x, p), p.clamp(min=x), x.relu() + p
        return *extremes, x.nan_to_num(), x.isinf(), x.tanh(), torch.where(x > 0, x, -math.inf)

    x = torch.tensor([math.nan, math.inf, -math.inf, -0.0, 1], device=DEVICE)
    a, b = randn(3, 4), randn(4, 5)
    expected = [y.expand(3, 5) for y in function(a @ b, x)]
    assert_close(epilogue(function)(a, b, x), expected, equal_nan=True)


@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.int8, torch.int64, torch.float8_e4m3fn], ids=str
)
def test_a_cast_rounds_as_torchs(dtype):
    def function(p):
        return p.to(dtype), p.to(dtype).float() - p

    a, one = randn(64, 1) * 20, torch.ones(1, 1, device=DEVICE)
    for ours, theirs in zip(epilogue(function)(a, one), function(a), strict=True):
        assert ours.dtype == theirs.dtype
        assert torch.equal(ours.double(), theirs.double())


def test_large_integers_are_compared_exactly():
    ids = 2**40 + torch.arange(4, device=DEVICE)
    same = epilogue(lambda p, i, j, k: (i == j) & (i != k))
    result = same(randn(4, 4), randn(4, 4), ids[:, None], ids, 2**40 + 1)
    assert torch.equal(result, torch.diag(ids != 2**40 + 1))


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda p: p.prod(), "prod"),
        (lambda p: p.cumsum(0), "cumsum"),
        (lambda p: p @ p, "mm"),
        (lambda p: p.T, "permute"),
        (lambda p: p.flip(0), "flip"),
        (lambda p: p.tril(), "tril"),
        (lambda p: F.dropout(p), "dropout"),
        (torch.nn.PReLU().forward, "prelu"),
        (lambda p: p.__setitem__(p > 0, 0), "masked_fill"),
        (lambda p: torch.lgamma(p), "lgamma"),
        (lambda p: p if p > 0 else -p, "branch on data"),
        (lambda p: p * p.item(), "branch on data"),
        (lambda p: p / p.shape[-1], "shape"),
        (lambda p: p if p.is_contiguous() else -p, "is_contiguous"),
        (lambda p: p / p.size(0), "size"),
        (lambda p: (p.expand_as(p), p.neg_()), "has a view"),
        (lambda p: p[:, :2], "indexing"),
        (lambda p: p.int() & 3, "bitwise_and"),
        (lambda p, outside=torch.ones(4): p + outside, "not an argument"),  # noqa: B008
    ],
)
def test_what_cannot_be_fused_is_named(function, named, launches):
    with pytest.raises(NotImplementedError, match=f"{function.__name__}: cannot fuse .*{named}"):
        epilogue(function)(randn(4, 4), randn(4, 4))
    assert not launches


def test_an_argument_cannot_be_written_to():
    with pytest.raises(NotImplementedError, match="add_ on an argument"):
        epilogue(lambda p, total: total.add_(p))(randn(4, 4), randn(4, 4), randn(4, 4))


def test_tanh_keeps_its_digits_at_every_size():
    x = torch.logspace(-30, 3, 1000, device=DEVICE)
    x = torch.cat([x, -x, torch.linspace(-1, 1, 1000, device=DEVICE)])[:, None]
    result = epilogue(torch.tanh)(x, torch.ones(1, 1, device=DEVICE))
    assert_close(result.double(), x.double().tanh(), rtol=2**-18, atol=0)
