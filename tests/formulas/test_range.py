"""No step overflows, underflows or cancels where torch's does not."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tests.reference import DEVICE
from tritongemm import epilogue

INT64_MIN = -(2**63)


def column(values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)[:, None]


def of_itself(function, x, *args):
    """The epilogue of a product that equals x."""
    return epilogue(function)(x, x.new_ones(1, 1), *args)


def test_integers_become_floats_before_they_can_wrap(launches):
    def function(p, n):
        powers = n**4.0, n**-20.0, n**-1e9, n**30.0
        return *(p * x for x in powers), p.hypot(n * 2**30), torch.add(p, n, alpha=2**50)

    n = column([100_000, 16, 1, -3], torch.int64)
    p = torch.ones_like(n, dtype=torch.float32)
    results = of_itself(function, p, n)
    assert_close(results, function(p, n), rtol=1e-5, atol=0)
    assert (results[0][0].item(), results[1][1].item()) == pytest.approx(
        (1e20, 16**-20), abs=0, rel=1e-5
    )
    assert len(launches) == 1


def test_integers_keep_every_digit():
    def function(p, n, m):
        whole = n.floor() + n.ceil() + n.round() + n.trunc() + n.relu() + n.detach()
        powers = n**m, 3**m, n**70, n ** (10**9)
        return whole, *powers, n // 3, n.where(m > 3, INT64_MIN)

    n = column([2**24 + 1, -(2**40) - 1, 3, -1, 7, INT64_MIN], torch.int64)
    m = column([2, 1, 39, -3, -1, 64], torch.int64)
    results = of_itself(function, n.float(), n, m)
    assert_close(results, function(None, n, m), rtol=0, atol=0)


# Each function is taken at these values, with a gradient as large as a loss scale makes it.
EXTREMES = {
    "hypot": (lambda x: x.hypot(x / 2), [3e19, 1e-25, -2e38]),
    "negative powers": (lambda x: x**-2 + x**-3, [1e-8, 1e12, -1e8]),
    "expm1": (lambda x: F.elu(x) + F.selu(x) + F.celu(x, 0.5), [-20, -50, -1e-20]),
    "logarithm": (lambda x: x.log() + x.log1p(), [3e38, 1e-30]),
    "inverse hyperbolic": (lambda x: x.asinh() + x.acosh(), [1e25, 1.0001]),
    "activations": (
        lambda x: F.silu(x) / 4 + F.gelu(x) / 4 + F.mish(x) / 4,
        [3e38, -3e38, 1e-30],
    ),
    "logit": (lambda x: x.logit() + x.logit(1e-3), [0, 1, 1e-30]),
    "xlogy": (lambda x: torch.xlogy(x, x + 3), [0, 1]),
    "rounded division": (
        lambda x: x % 0.3 + (-1 // x + 1 // (x - x)).clamp(max=5).detach(),
        [1, 2],
    ),
    "double": (lambda x: (x.double() * 1e200 / 1e199 + 1 - 1).float(), [1e-9, 1e30]),
}


@pytest.mark.parametrize("name", EXTREMES)
def test_values_and_gradients_at_extremes(name, launches):
    function, values = EXTREMES[name]
    x = column(values).requires_grad_()
    results = of_itself(function, x), function(x.double()).float()
    assert len(launches) == 1
    assert_close(*results, rtol=1e-5, atol=1e-37)
    gradients = [torch.autograd.grad(y, x, torch.full_like(y, 1024)) for y in results]
    assert_close(*gradients, rtol=1e-3, atol=1e-37)


def test_subnormals_are_not_taken_for_zero():
    def function(p, x):
        return x.log(), x.sqrt(), x.rsqrt(), x**0.25, x.ceil(), x.atan2(2 * x), x.hypot(x) / x

    x = column([1e-39, 3e-39])
    assert_close(of_itself(function, torch.ones_like(x), x), function(None, x), rtol=1e-4, atol=0)


def test_a_float16_product_is_infinite_where_torchs_is():
    def function(p):
        return p.nan_to_num(), p.isinf(), torch.where(p.isfinite(), p, 0)

    a, b = column([300, -300, 2], torch.float16), column([300], torch.float16)
    assert_close(epilogue(function)(a, b), function(a * b))


def test_an_argument_compares_with_a_number_as_in_torch():
    def function(p, mask, threshold):
        return mask == -10000, mask <= threshold, p.bfloat16() > threshold

    mask = column([-10000, 0.1, 0.3], torch.bfloat16)
    assert_close(of_itself(function, mask.float(), mask, 0.1), function(mask.float(), mask, 0.1))


def test_a_branch_that_is_not_taken_adds_nothing_however_often_it_uses_a_value():
    def function(p):
        root = p.sqrt()
        return torch.where(p > 0, root * root.sin(), p)

    x = column([-1.0]).requires_grad_()
    (gradient,) = torch.autograd.grad(of_itself(function, x).sum(), x)
    assert gradient.item() == 1


def test_fp8_saturates_in_a_tangent_as_in_a_kernel():
    def fused(x):
        return of_itself(lambda p: p.to(torch.float8_e4m3fn).float() * p, x)

    x = column([1000.0])
    value, tangent = torch.func.jvp(fused, (x,), (torch.ones_like(x),))
    assert (value.item(), tangent.item()) == (448 * 1000, 448 + 1000)
