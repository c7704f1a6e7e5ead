"""float32 on the tensor cores gives what IEEE arithmetic gives."""

import math
from dataclasses import replace

import pytest
import torch

import tritongemm
from tests import calls
from tests.calls import run
from tests.forcing import LAYOUTS, check, crossed, operands, pick
from tests.reference import DEVICE, ON_GPU, assert_right, randn
from tritongemm.kernels.device import pieces

F32 = torch.float32


SCHEMES = pytest.mark.parametrize("precision", ["bf16x6", "fp16x3"])


EXACT_KERNELS = pytest.mark.parametrize("kernel", ["split_float32", "split_in_loop"])


def split_product(a, b, precision="bf16x6", kernel="split_float32", **kind):
    config = pick(a, b, kernel, precision=precision, **kind)
    return tritongemm.plan(a, b, precision=precision, config=config)(a, b)


@SCHEMES
@pytest.mark.parametrize(("layout", "splits"), crossed(LAYOUTS, [1, 2]))
def test_ragged_layouts(precision, layout, splits, launches):
    a, b = operands(140, 99, 201, F32, layout, shift=1)
    config = pick(a, b, "split_float32", splits=splits, precision=precision)
    check(config, a, b, precision=precision, shift=1)
    assert launches[:3] == ["float32_pieces", "float32_pieces", "split_float32"]


@SCHEMES
@pytest.mark.parametrize("shared", [None, 0])
def test_batches_with_a_bias_and_swapped(precision, shared):
    a, b = operands(8, 72, 72, F32, batch=(3,))
    a, bias = a[:1].expand(3, -1, -1) if shared == 0 else a, randn(72)
    b[1] *= 1000
    for swap in False, True:
        config = replace(pick(a, b, "split_float32", precision=precision), swap=swap)
        call = calls.dense(a, b, bias, 0.5, 3, precision=precision)._replace(config=config)
        assert_right(run(call), a, b, bias, alpha=0.5, beta=3, precision=precision)


@pytest.mark.parametrize("exponent", [-100, -40, 0, 40, 100])
def test_fp16x3_at_any_scale(exponent):
    a, b = randn(200, 200) * 2.0**exponent, randn(200, 200) * 2.0 ** (-exponent // 2)
    a[128:], b[64:128] = a[128:] / 2**20, b[64:128] * 2**10
    assert_right(split_product(a, b, "fp16x3"), a, b, precision="fp16x3")


def test_fp16x3_keeps_22_bits_and_is_not_ieee_in_disguise():
    x = randn(136, 136) * 2.0 ** torch.randint(-4, 4, (136, 136), device=DEVICE)
    result = split_product(x, torch.eye(136, device=DEVICE), "fp16x3")
    torch.testing.assert_close(result, x, rtol=2**-22, atol=0)
    assert (result != x).float().mean() > 0.1


@EXACT_KERNELS
@pytest.mark.parametrize("exponents", [(-60, 60), (-149, -100), (-149, 125)], ids=str)
def test_identity_is_exact(kernel, exponents):
    x = randn(72, 72) * 2.0 ** torch.randint(*exponents, (72, 72), device=DEVICE)
    identity = torch.eye(72, device=DEVICE)
    assert torch.equal(split_product(x, identity, kernel=kernel), x)
    assert torch.equal(split_product(identity, x, kernel=kernel), x)


@EXACT_KERNELS
@pytest.mark.parametrize("scale", [1e-30, 1e-42, 1e30])
def test_at_any_scale(kernel, scale):
    a, b = randn(72, 136) * scale, randn(136, 72) * (1e6 if scale < 1e-40 else 1)
    assert_right(split_product(a, b, kernel=kernel), a, b)


@EXACT_KERNELS
def test_a_lifted_sum_that_overflows_is_computed_again(kernel):
    a, b = randn(72, 136), randn(136, 72) * 1e35
    a[:, 3] = 1e-40
    assert_right(split_product(a, b, kernel=kernel), a, b)


@pytest.mark.skipif(ON_GPU, reason="it counts the interpreter's calls")
@pytest.mark.parametrize(("value", "ieee_steps"), [(1e-36, 0), (1e-44, 0), (-math.inf, 1)])
def test_only_the_steps_that_need_it_are_left_to_ieee(value, ieee_steps, monkeypatch):
    steps, add = [], pieces.add_in_ieee
    monkeypatch.setattr(pieces, "add_in_ieee", lambda *args: steps.append(args) or add(*args))
    a, b = randn(64, 512), randn(512, 64)
    a[:, 200] = value
    result = split_product(a, b, block_m=64, block_k=64)
    torch.testing.assert_close(result, (a.double() @ b.double()).float(), rtol=1e-5, atol=1e-4)
    assert len(steps) == ieee_steps


@pytest.mark.parametrize(
    ("value", "splits"), crossed([math.inf, -math.inf, math.nan, 3.4e38, 1e-38, 1e-45], [1, 2])
)
@pytest.mark.parametrize(
    ("precision", "kernel"),
    [("bf16x6", "split_float32"), ("fp16x3", "split_float32"), ("bf16x6", "split_in_loop")],
)
def test_values_with_no_exact_split(value, splits, precision, kernel):
    x = randn(136, 72).half().float()
    x[130, 70] = value
    weights = torch.eye(72, device=DEVICE)
    for a, b in (x, weights), (weights, x.T):
        expected = (a.double()[:, :, None] * b.double()).sum(1).float()
        result = split_product(a, b, precision, kernel, splits=splits)
        torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


@SCHEMES
def test_wide_range_in_one_row(precision):
    a = torch.tensor([[1e20, 1.0]], device=DEVICE).repeat(72, 1)
    b = torch.tensor([[1e-20], [1.0]], device=DEVICE).repeat(1, 72)
    assert_right(split_product(a, b, precision), a, b)


@pytest.mark.parametrize("exponent", [-20, -28, -30, -33, -36, -40, -50])
def test_fp16x3_where_two_small_values_meet(exponent):
    a = torch.cat(
        [torch.ones(1, device=DEVICE), (torch.rand(63, device=DEVICE) + 1) * 2.0**exponent]
    )
    a = a.bfloat16().float().diag()
    torch.testing.assert_close(split_product(a, a, "fp16x3"), a * a, rtol=2**-17, atol=0)


def test_only_ieee_is_used_on_request():
    a = randn(64, 64)
    assert {c.kernel for c in tritongemm.plan(a, a, precision="ieee").candidates} == {"general"}


@pytest.mark.gpu
def test_is_the_default_for_large_products_and_needs_no_sync(launches):
    a, b = randn(2048, 2048), randn(2048, 2048)
    pick(a, b, "split_float32")
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = tritongemm.matmul(a, b)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    exact = a.double() @ b.double()
    assert (result - exact).norm() <= (a @ b - exact).norm()
    assert "split_float32" in launches
