"""What breaks matmul libraries, tried on every public product.

Each is called as a function of two operands, and must then be a @ b, give or take its epilogue.
"""

import warnings
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import pytest
import torch
from triton.runtime import _allocation

import tritongemm
from tests.reference import (
    DEVICE,
    ON_GPU,
    Guarded,
    assert_fused,
    assert_right,
    assert_scaled,
    ones,
    randn,
)
from tritongemm import gated_linear, grouped_mm, linear, matmul, scaled_mm


class Product(NamedTuple):
    run: Any
    check: Any = assert_right
    dtype: torch.dtype = torch.bfloat16

    def random(self, *shape):
        return (randn(*shape) * (1 if self.dtype.is_floating_point else 20)).to(self.dtype)


def scalar(like, value=1.0, dtype=torch.float32):
    return torch.full((1,), value, dtype=dtype, device=like.device)


def zero(like):
    return scalar(like, 0, like.dtype)


def overridden(a, b):
    with tritongemm.override():
        return torch.mm(a, b)


def one_group(a, b, end):
    return grouped_mm(a, b, offs=scalar(a, end, torch.int32))


PRODUCTS = {
    "matmul": Product(matmul),
    "float32": Product(matmul, dtype=torch.float32),
    "int8": Product(lambda a, b: matmul(a, b, out_dtype=torch.int32), dtype=torch.int8),
    "mm": Product(tritongemm.mm),
    "bmm": Product(lambda a, b: tritongemm.bmm(a[None], b[None])[0]),
    "addmm": Product(lambda a, b: tritongemm.addmm(zero(a), a, b)),
    "baddbmm": Product(lambda a, b: tritongemm.baddbmm(zero(a), a[None], b[None])[0]),
    "linear": Product(
        lambda a, b: linear(a, b.T, zero(a), activation="gelu", residual=zero(a)),
        lambda result, a, b: assert_fused(result, a, b, None, "gelu"),
    ),
    "gated_linear": Product(
        lambda a, b: gated_linear(a, b.T, b.T),
        lambda result, a, b: assert_fused(result, a, b, None, "silu", b),
    ),
    "scaled_mm": Product(
        lambda a, b: scaled_mm(a, b, scalar(a), scalar(a)),
        lambda result, a, b: assert_scaled(result, a, b, scalar(a), scalar(a)),
        torch.float8_e4m3fn,
    ),
    "groups of rows": Product(lambda a, b: one_group(a, b[None], len(a))),
    "groups of columns": Product(lambda a, b: one_group(a[None], b, b.shape[1])),
    "groups along K": Product(lambda a, b: one_group(a, b, min(len(b), 2**31 - 1))[0]),
    "plan": Product(lambda a, b: tritongemm.plan(a, b)(a, b)),
    "override": Product(overridden),
}
pytestmark = pytest.mark.parametrize("product", PRODUCTS.values(), ids=PRODUCTS)

SIDE = 64 if ON_GPU else 16  # The interpreter takes its time over each tile.
SQUARE = SIDE, SIDE
STRIDED = {
    "transposed": lambda x: x[:SIDE, :SIDE].T,
    "odd row stride": lambda x: x.as_strided(SQUARE, (SIDE + 1, 1)),
    "offset of 1": lambda x: x.as_strided(SQUARE, (SIDE, 1), 1),
    "stepped": lambda x: x[::2, ::3],
    "expanded rows": lambda x: x[:1, :SIDE].expand(SQUARE),
    "expanded columns": lambda x: x[:SIDE, :1].expand(SQUARE),
    "expanded scalar": lambda x: x[0, 0].expand(SQUARE),
    "overlapping rows": lambda x: x.as_strided(SQUARE, (8, 1)),
}


@pytest.mark.parametrize("view", STRIDED)
def test_strides_right_after_an_aligned_call(product, view, launches):
    plain, odd = product.random(*SQUARE), STRIDED[view](product.random(2 * SIDE, 3 * SIDE))
    for a, b in (plain, plain), (odd, plain), (plain, odd):
        product.check(product.run(a, b), a, b)
    assert len(launches) >= 3


@pytest.mark.parametrize("stride", [0, 7, 2**40])
def test_any_stride_on_a_dimension_of_size_one(product, stride):
    x = product.random(SIDE)
    row, column = x.as_strided((1, SIDE), (stride, 1)), x.as_strided((SIDE, 1), (1, stride))
    for a, b in (row, column), (column, row):
        product.check(product.run(a, b), a, b)


@pytest.mark.parametrize(("m", "n", "k"), [(0, 4, 8), (4, 0, 8), (4, 4, 0)])
def test_empty(product, m, n, k):
    result = product.run(product.random(m, k), product.random(k, n))
    assert result.shape == (m, n)
    assert not result.any()


def test_ragged_views_inside_nan(product):
    a, b = (Guarded(*shape, dtype=product.dtype) for shape in ((100, 101), (101, 99)))
    product.check(product.run(a.tensor, b.tensor), a.tensor, b.tensor)
    a.assert_intact()
    b.assert_intact()


def test_float32_is_neither_tf32_nor_spoilt_by_special_values(product):
    """On a GPU, this is large enough for the split into pieces."""
    if product.dtype.itemsize == 1:
        pytest.skip("takes no float32")
    size = 1024 if ON_GPU else 16
    a, b = torch.eye(size, device=DEVICE), torch.full((size, size), 2049.0, device=DEVICE)
    product.check(product.run(a, b), a, b)
    a[1, 1], a[2, 2] = torch.inf, torch.nan
    finite = product.run(a, b).isfinite()
    assert not finite[1:3].any()
    assert finite[3:].all()


def test_partial_sums_stay_wide(product):
    if product.dtype.itemsize == 1:
        pytest.skip("takes no float16")
    a, b = 256 * ones(16, 8192, dtype=torch.float16), ones(8192, 1, dtype=torch.float16)
    b[4096:] = -1
    assert not product.run(a, b).any()


@pytest.mark.parametrize("strides", [(2**26, 1), (1, 2**26)], ids=["rows", "columns"])
@pytest.mark.usefixtures("gigabytes")
def test_offsets_past_32_bits(product, strides):
    """On the CPU the gaps cost no memory."""
    near = product.random(40, 40)
    far = torch.empty_strided((40, 40), strides, dtype=product.dtype, device=DEVICE).copy_(near)
    product.check(product.run(far, far), near, near)


def test_sizes_past_the_limit_are_refused(product, launches):
    long = product.random(1, 1).expand(1, 2**31)
    with pytest.raises(RuntimeError, match=r"1×1×2147483648 .* at most \d+"):
        product.run(long, long.T)
    assert not launches


def test_bad_operands(product):
    a, b = product.random(4, 8), product.random(9, 2)
    with pytest.raises(RuntimeError, match="inner sizes 8 and 9"):
        product.run(a, b)
    with pytest.raises(RuntimeError, match=r"torch\.float64"):
        product.run(a, b[:8].double())
    if product.run is not overridden:  # torch sends this one to its meta kernel.
        with pytest.raises(RuntimeError, match=r"same device.*meta"):
            product.run(a, b[:8].to("meta"))


def test_another_default_device(product, timings):
    a, b = product.random(16, 32), product.random(32, 16)
    with torch.device("meta"):
        result = product.run(a, b)
    product.check(result, a, b)
    assert timings


def test_threads_on_a_cold_cache_leave_the_globals_alone(product, timings):
    def state():
        return (
            torch.get_rng_state().tolist(),
            torch.cuda.get_rng_state().tolist() if ON_GPU else None,
            list(warnings.filters),
            _allocation._allocator.get(),
            torch.backends.cuda.matmul.fp32_precision,
            torch.is_grad_enabled(),
        )

    pairs = [(product.random(rows, 32), product.random(32, 16)) for rows in [16] * 6 + [32, 64]]
    before = state()
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda pair: product.run(*pair), pairs))
    assert state() == before
    for result, pair in zip(results, pairs, strict=True):
        product.check(result, *pair)
    assert len(timings) == 3


@pytest.mark.gpu
@pytest.mark.usefixtures("gigabytes")
def test_more_than_2_to_the_31_results(product):
    a, b = (product.random(1, 1).expand(x).contiguous() for x in ((32769, 16), (16, 65536)))
    result = product.run(a, b)
    assert result.min() == result.max()
    product.check(result[-1:, -1:], a[:1], b[:, :1])


@pytest.mark.gpu
def test_cold_captures_replayed_at_once_on_two_streams(product, timings):
    pairs = [(product.random(64, 8192), product.random(64, 8192).T) for _ in range(2)]
    graphs, results = [torch.cuda.CUDAGraph() for _ in pairs], []
    for graph, pair in zip(graphs, pairs, strict=True):
        with torch.cuda.graph(graph):
            results.append(product.run(*pair))
    assert not timings
    for a, b in pairs:
        a.copy_(product.random(*a.shape))
        product.run(a[:16], b)
    streams = [torch.cuda.Stream() for _ in pairs]
    torch.cuda.synchronize()
    for index in [0, 1] * 20:
        with torch.cuda.stream(streams[index]):
            graphs[index].replay()
    torch.cuda.synchronize()
    for result, pair in zip(results, pairs, strict=True):
        product.check(result, *pair)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_gpu_that_is_not_current(product):
    a, b = (product.random(64, 64).to("cuda:1") for _ in range(2))
    product.check(product.run(a, b), a, b)
    assert torch.cuda.current_device() == 0
