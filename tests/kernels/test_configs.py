"""Every kernel and config, forced, on operands inside buffers of NaN."""

import math
from dataclasses import replace
from itertools import product

import pytest
import torch

import tritongemm
from tests import calls
from tests.calls import problem_of, run
from tests.forcing import LAYOUTS, check, operands, pick
from tests.ops.test_scaled import quantized
from tests.reference import (
    DEVICE,
    ON_GPU,
    ON_HOPPER,
    Guarded,
    assert_fused,
    assert_right,
    assert_scaled,
    ones,
    randn,
)
from tritongemm import rewrites
from tritongemm.kernels import KERNELS, persistent
from tritongemm.kernels.device import overlap
from tritongemm.kernels.device.tiles import BAND_OF_WIDE_TILES
from tritongemm.runtime import devices
from tritongemm.runtime.launching import linking
from tritongemm.spec.config import Config
from tritongemm.spec.program import Integer
from tritongemm.tuning.candidates import candidates, is_legal

BF16 = torch.bfloat16
MODES = {
    1: [(torch.int8, None)],  # test_scaled.py has fp8.
    2: [(BF16, None), (torch.float16, None)],
    4: [(torch.float32, "ieee"), (torch.float32, "tf32")],
    8: [(torch.float64, None)],
    **{name: [(torch.float32, name)] for name in ("bf16x6", "fp16x3")},
}
# Five kernels, and two kinds of tile.
TESTED_APART = (
    "packed",
    "pointwise",
    "specialised",
    "specialised_packed",
    "thin",
    "reducing",
    "short groups",
)
NARROW_KERNELS = [
    name for name, kernel in KERNELS.items() if 2 in kernel.tiles and name not in TESTED_APART
]


def every_tile():
    for name, kernel in KERNELS.items():
        for kind, tiles in kernel.tiles.items() if name not in TESTED_APART else ():
            if kind in TESTED_APART:
                continue
            for (index, tile), (dtype, precision) in product(enumerate(tiles), MODES[kind]):
                layout = LAYOUTS[(index + (dtype == BF16)) % 4]
                if name == "persistent" and kind in (1, 4):
                    layout = "NT"
                if (name, precision) != ("persistent", "ieee"):
                    label = f"{name}-{'x'.join(map(str, tile))}-{precision or dtype}-{layout}"
                    yield pytest.param(Config(name, *tile), dtype, precision, layout, id=label)


KINDS = pytest.mark.parametrize(
    "kind",
    [
        {"kernel": kernel, "splits": splits, "swap": swap}
        for kernel in NARROW_KERNELS
        for splits in (1, 3)
        for swap in (False, True)
    ],
    ids=lambda kind: "-".join(map(str, kind.values())),
)


@pytest.mark.parametrize(("config", "dtype", "precision", "layout"), list(every_tile()))
def test_every_tile(config, dtype, precision, layout, launches):
    # On the GPU there are enough tiles for every block to take several, round the whole pipeline.
    tiles, steps = (20, 9) if ON_GPU else (1, 1)
    m, n = tiles * config.block_m + 8, tiles * config.block_n + 24
    a, b = operands(m, n, steps * config.block_k * config.unroll + 16, dtype, layout)
    arguments = {"precision": precision, "out_dtype": torch.int32 if dtype == torch.int8 else None}
    problem = problem_of(calls.dense(a, b, **arguments))
    if problem.device.arch != 90 and config not in candidates(problem):
        pytest.skip("not legal on this GPU")
    check(config, a, b, **arguments)
    assert launches[-1] == config.kernel


@pytest.mark.skipif(ON_GPU and not ON_HOPPER, reason="the tiles may not fit another GPU")
@pytest.mark.parametrize("kernel", NARROW_KERNELS)
@pytest.mark.parametrize("width", [128, 256])
@pytest.mark.parametrize("more", [1, 12], ids=["joined to the one before", "on its own"])
def test_no_tile_is_missed_in_a_ragged_last_band(kernel, width, more):
    a, b = operands(128 * (BAND_OF_WIDE_TILES.value + more) + 8, width + 8, 8)
    check(pick(a, b, kernel, block_m=128, block_n=width, peel=False), a, b)


@KINDS
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(kind, layout, launches):
    a, b = operands(24, 72, 712, layout=layout)
    check(pick(a, b, **kind), a, b)
    assert launches == [kind["kernel"], *["split_k_sum"] * (kind["splits"] > 1)]


@KINDS
@pytest.mark.parametrize("out_layout", [{"shift": 1}, {"transposed": True}], ids=str)
def test_awkward_outputs(kind, out_layout):
    a, b = operands(24, 72, 712)
    check(pick(a, b, **kind), a, b, **out_layout)


@KINDS
def test_float32_output(kind):
    a, b = operands(24, 72, 328)
    check(pick(a, b, **kind, out_dtype=torch.float32), a, b, out_dtype=torch.float32)


@KINDS
@pytest.mark.parametrize("shared", [None, 0, 1])
def test_batches(kind, shared):
    pair = list(operands(8, 40, 328, batch=(2,)))
    if shared is not None:
        pair[shared] = pair[shared][:1]
    check(pick(*pair, **kind), *pair)


@KINDS
@pytest.mark.parametrize("bias_shape", [(72,), (24, 1), (24, 72), ()], ids=str)
def test_epilogue(kind, bias_shape):
    a, b = operands(24, 72, 328)
    bias = randn(*bias_shape, dtype=BF16) * 16
    result = run(calls.dense(a, b, bias, 0.3, -1.7), config=pick(a, b, **kind))
    assert_right(result, a, b, bias, alpha=0.3, beta=-1.7)


@pytest.mark.parametrize("bias_shape", [(328,), (136, 328)], ids=str)
@pytest.mark.parametrize("tile", persistent.TILES[2], ids=str)
def test_bias_in_every_persistent_tile(tile, bias_shape):
    call = calls.dense(*operands(136, 328, 72), randn(*bias_shape, dtype=BF16) * 8)
    config = Config("persistent", *tile)
    if config not in candidates(problem_of(call)):
        pytest.skip("too little shared memory is left for the bias")
    assert_right(run(call._replace(config=config)), *call.tensors)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("kernel", "repack"), [("general", False), ("general", True), ("persistent", True)]
)
def test_ragged_edges(kernel, repack, layout, launches):
    a, b = operands(100, 99, 101, layout=layout)
    check(pick(a, b, kernel, repack=repack), a, b)
    assert launches == [*["repack"] * 2 * repack, kernel]


def test_only_the_operand_that_needs_it_is_repacked(launches):
    a, b = operands(40, 99, 64, batch=(3,))
    check(pick(a, b[:1].expand(3, -1, -1), "persistent", repack=True), a, b[:1].expand(3, -1, -1))
    assert launches == ["repack", "persistent"]


@pytest.mark.parametrize("rows", [40, 65, 127, 200])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_last_row_of_tiles_that_moves_up_adds_nothing_twice(rows, in_place):
    a, b = operands(rows, 72, 72)
    out = Guarded(rows, 72, dtype=BF16)
    bias = out.tensor if in_place else randn(72, dtype=BF16)
    before = bias.clone()
    run(calls.dense(a, b, bias), config=pick(a, b, "persistent", block_m=64), out=out.tensor)
    assert_right(out.tensor, a, b, before)
    out.assert_intact()


@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize("width", [120, 136, 168])
@pytest.mark.parametrize("lines", [1, 72])
def test_a_last_column_of_tiles_in_two_parts_adds_nothing_twice(swap, width, lines):
    """The result is narrower than the first part, narrower than both, or wider."""
    m, n = (width, lines) if swap else (lines, width)
    (a, b), out = operands(m, n, 72, layout="NT"), Guarded(m, n, dtype=BF16)
    bias = out.tensor if lines == 1 else randn(*((m, 1) if swap else (n,)), dtype=BF16)
    call, before = calls.dense(a, b, bias), bias.clone()
    config = Config("persistent", 64, 160, 128, 4, 4, swap=swap)
    if not is_legal(problem_of(call), config):
        pytest.skip("not legal on this GPU")
    run(call, config=config, out=out.tensor)
    assert_right(out.tensor, a, b, before)
    out.assert_intact()
    (launch,) = rewrites.program(problem_of(call), config, None)
    integers = [x.value for x in linking.leaves(launch) if isinstance(x, Integer)]
    assert min(integers) >= 0  # The C++ runner takes no others.


def with_bias(m, n):
    (a, b), bias = operands(m, n, 72), randn(m, n, dtype=BF16)
    return calls.dense(a, b, bias), lambda out: assert_right(out, a, b, bias)


def with_residual(m, n):
    (a, b), bias, residual = operands(m, n, 9), randn(n, dtype=BF16), randn(m, n, dtype=BF16)
    call = calls.fused(a, b, bias, "relu", residual=residual)
    return call, lambda out: assert_fused(out, a, b, bias, "relu", residual=residual)


def with_scales(m, n):
    args = quantized(m, n, 144, "lines")
    return calls.scaled(*args, precision="fast"), lambda out: assert_scaled(out, *args)


def a_wave_and_a_bit(tall, width=128):
    sms = devices.describe(torch.device(DEVICE, 0 if ON_GPU else None)).sms
    return (128 * sms + 40, width) if tall else (128, width * sms + 40)


def peeled(call, swap=False):
    configs = candidates(problem_of(call))
    config = next(c for c in configs if c.peel and c.block_n == 128)
    return call._replace(config=replace(config, swap=swap))


@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize("tall", [False, True])
@pytest.mark.parametrize("make", [with_bias, with_residual, with_scales])
def test_the_ragged_wave_is_peeled(make, tall, swap, launches):
    m, n = a_wave_and_a_bit(tall)
    call, verify = make(m, n)
    out = Guarded(m, n, dtype=problem_of(call).out.dtype, fill=False)
    verify(run(peeled(call, swap)._replace(out=out.tensor)))
    out.assert_intact()
    assert sum(name in KERNELS for name in launches) == 2


@pytest.mark.parametrize("tall", [False, True])
def test_a_gated_product_is_peeled_even_past_the_size_of_its_weights(tall, launches):
    m, n = a_wave_and_a_bit(tall, width=64)
    a, b, up = randn(m, 8, dtype=BF16), randn(n, 8, dtype=BF16).T, randn(n, 8, dtype=BF16).T
    result, *saved = run(peeled(calls.fused(a, b, None, "silu", up, saves=True)))
    assert_fused(result, a, b, None, "silu", up)
    assert_right(torch.stack(saved), a, torch.stack([b, up]))
    assert sum(name in KERNELS for name in launches) == 2


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(8, 8, 8), (16, 4096, 4096), (128, 32000, 72), (8, 2**17, 64)])
def test_a_head_start_prefetches_only_the_operands(shape, layout):
    m, n, k = shape
    a = torch.empty((m, k) if layout[0] == "N" else (k, m), dtype=BF16, device=DEVICE)
    b = torch.empty((k, n) if layout[1] == "N" else (n, k), dtype=BF16, device=DEVICE)
    a, b = (x if order == "N" else x.T for x, order in zip((a, b), layout, strict=True))
    prefetches = overlap.prefetches(problem_of(calls.dense(a, b)), head_start=True)
    if n == 2**17:  # One cache line of each column is already too much.
        assert not any(x.runs.value * x.length.value for x in prefetches)
        return
    assert 0 < sum(2 * x.runs.value * x.length.value for x in prefetches) <= overlap.PREFETCH_BYTES
    for x, (_, runs, length, stride) in zip((a, b), prefetches, strict=True):
        assert stride.value == max(x.stride())
        assert length.value <= stride.value
        assert (runs.value - 1) * stride.value + length.value <= x.numel()


@pytest.mark.parametrize("mode", MODES[4] + MODES[8], ids=str)
@pytest.mark.parametrize("repack", [False, True])
def test_wide_dtypes_split_and_repacked(mode, repack):
    dtype, precision = mode
    a, b = operands(7, 67, 301, dtype, shift=1)
    config = pick(a, b, "general", splits=3, swap=True, repack=repack, precision=precision)
    check(config, a, b, precision=precision)


@KINDS
def test_partial_sums_stay_wide_and_repeat(kind):
    a = 256 * ones(16, 8192, dtype=torch.float16)
    b = ones(8192, 24, dtype=torch.float16)
    b[4096:] = -1
    plan = tritongemm.plan(a, b, config=pick(a, b, **kind))
    assert not plan(a, b).any()
    if ON_GPU:
        a.normal_()
        first = plan(a, b)
        assert all(torch.equal(plan(a, b), first) for _ in range(100))


@pytest.mark.parametrize(("kernel", "repack"), [("general", False), ("persistent", True)])
def test_tf32_rounds_to_nearest(kernel, repack):
    values = [
        1 + 2**-11,
        1 + 3 * 2**-11,
        1 + 2**-11 + 2**-20,
        1 + 2**-12,
        -1 - 3 * 2**-12,
        math.inf,
        math.nan,
    ]
    a = torch.tensor(values, device=DEVICE)[:, None]
    a.view(torch.int32)[-1] = 0x7FFFFFFF  # The NaN that a careless rounding carries into -0.
    b = ones(1, 1, dtype=torch.float32)
    config = pick(a, b, kernel, repack=repack, precision="tf32")
    result = tritongemm.plan(a, b, precision="tf32", config=config)(a, b)
    expected = a.new_tensor([1, 1 + 2**-9, 1 + 2**-10, 1, -1 - 2**-10, math.inf, math.nan])[:, None]
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_result_is_rounded_once_to_nearest_even(dtype):
    a, b = (torch.randint(-60, 60, (32, 32), device=DEVICE).to(dtype) for _ in range(2))
    assert torch.equal(tritongemm.matmul(a, b), (a.double() @ b.double()).to(dtype))


def far_apart(shape, strides):
    """Random values spread over more than 2³¹ elements. On the CPU the gaps cost no memory."""
    return torch.empty_strided(shape, strides, dtype=BF16, device=DEVICE).copy_(randn(*shape))


@pytest.mark.parametrize("kernel", NARROW_KERNELS)
@pytest.mark.parametrize("far", ["rows", "depth", "batch"])
@pytest.mark.usefixtures("gigabytes")
def test_offsets_past_32_bits(kernel, far):
    strides = {"rows": (128, 2**25, 1), "depth": (128, 1, 2**25), "batch": (2**30 + 8, 72, 1)}
    a, out = (far_apart((3, 72, 72), strides[far]) for _ in range(2))
    b = randn(3, 72, 72, dtype=BF16)
    tritongemm.plan(a, b, config=pick(a, b, kernel))(a, b, out=out)
    assert_right(out.contiguous(), a.contiguous(), b)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", NARROW_KERNELS)
def test_output_of_more_than_2_to_the_31_elements(kernel):
    a, b = ones(32769, 16), ones(16, 65536)
    result = tritongemm.plan(a, b, config=pick(a, b, kernel))(a, b)
    assert result.min() == result.max() == 16


@pytest.mark.gpu
def test_more_matrices_than_a_grid_has_rows(launches):
    x = ones(65536, 2, 2)
    results = [f(x, x) for f in (tritongemm.matmul, tritongemm.bmm, tritongemm.grouped_mm)]
    with tritongemm.override():
        results += [x @ x, tritongemm.baddbmm(x, x, x) - 1]
    assert all(result.min() == result.max() == 2 for result in results)
    assert len(launches) >= len(results)
