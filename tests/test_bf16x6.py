"""float32 on the tensor cores gives what IEEE arithmetic gives."""

import math

import pytest
import torch

import tritongemm
from tests.forcing import LAYOUTS, check, operands, pick
from tests.reference import DEVICE, assert_right, randn
from tritongemm import planning
from tritongemm.call import Call

F32 = torch.float32


def split_product(a, b, **kind):
    return tritongemm.plan(a, b, config=pick(a, b, "bf16x6", **kind))(a, b)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("splits", [1, 2])
def test_ragged_layouts(layout, splits, launches):
    a, b = operands(100, 99, 201, F32, layout, shift=1)
    check(pick(a, b, "bf16x6", splits=splits), a, b, shift=1)
    assert launches[:3] == ["bf16x6_split", "bf16x6_split", "bf16x6"]


@pytest.mark.parametrize("shared", [None, 0])
def test_batches_with_a_bias_and_swapped(shared):
    a, b = operands(8, 72, 72, F32, batch=(3,))
    a, bias = a[:1].expand(3, -1, -1) if shared == 0 else a, randn(72)
    for kind in {}, {"swap": True}:
        call = Call("baddbmm", a, b, bias, 0.5, 3, config=pick(a, b, "bf16x6", **kind))
        assert_right(planning.run(call), a, b, bias, alpha=0.5, beta=3)


def test_identity_is_exact():
    x = randn(72, 72) * 2.0 ** torch.randint(-60, 60, (72, 72), device=DEVICE)
    identity = torch.eye(72, device=DEVICE)
    assert torch.equal(split_product(x, identity), x)
    assert torch.equal(split_product(identity, x), x)


@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan, 3.4e38, 1e-38, 1e-45])
@pytest.mark.parametrize("splits", [1, 2])
def test_values_with_no_exact_split(value, splits):
    x = randn(136, 72)
    x[130, 70] = value
    weights = torch.eye(72, device=DEVICE)
    for a, b in (x, weights), (weights, x.T):
        expected = (a.double()[:, :, None] * b.double()).sum(1).float()
        result = split_product(a, b, splits=splits)
        torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


def test_wide_range_in_one_row():
    a = torch.tensor([[1e20, 1.0]], device=DEVICE).repeat(72, 1)
    b = torch.tensor([[1e-20], [1.0]], device=DEVICE).repeat(1, 72)
    assert_right(split_product(a, b), a, b)


def test_only_ieee_is_used_on_request():
    a = randn(64, 64)
    assert {c.kernel for c in tritongemm.plan(a, a, precision="ieee").candidates} == {"general"}


@pytest.mark.gpu
def test_is_the_default_for_large_products_and_needs_no_sync(launches):
    a, b = randn(2048, 2048), randn(2048, 2048)
    pick(a, b, "bf16x6")
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = tritongemm.matmul(a, b)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    exact = a.double() @ b.double()
    assert (result - exact).norm() <= (a @ b - exact).norm()
    assert "bf16x6" in launches
