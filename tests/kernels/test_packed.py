"""Quantised weights in the kernel that decodes them, and in the pass that does."""

from dataclasses import replace

import pytest
import torch

import tritongemm
from tests.calls import problem_of, run
from tests.forcing import crossed
from tests.reference import (
    DEVICE,
    ON_GPU,
    Guarded,
    assert_fused,
    assert_right,
    randn,
    spread_groups,
)
from tests.weights.making import BF16, FORMATS, FP16, call_of, weight
from tritongemm import QuantizedWeight
from tritongemm.kernels import KERNELS
from tritongemm.rewrites import unpack
from tritongemm.tuning import store
from tritongemm.tuning.candidates import candidates, is_legal
from tritongemm.tuning.cost import estimates
from tritongemm.weights import formats
from tritongemm.weights.plain import PlainWeight

TILES = [tile for tiles in KERNELS["packed"].tiles.values() for tile in tiles]
ROUTES = {
    "in the loop": {"kernel": "packed", "splits": 1},
    "unpacked": {"repack": True, "splits": 1},
}


def by(call, **wanted):
    """The result, with the best config of this kind."""
    configs = estimates.ranked(problem_of(call))
    return run(call, config=next(c for c in configs if wanted.items() <= vars(c).items()))


def with_every_code(name, scale_dtype, rows, columns):
    """And with scales over the whole range that fp16 has, its subnormals included."""
    format = formats.FORMATS[name]
    finite = torch.tensor(format.values).isfinite().nonzero().flatten()
    codes = finite[torch.randperm(rows * columns) % len(finite)].view(rows, columns).byte()
    size = format.group_size or 64
    exponents = torch.empty(rows, columns // size).uniform_(-24, 6)
    scales = exponents.exp2().to(scale_dtype)
    extra = {}
    if name == "mxfp4":
        scales = (exponents + 127).byte()
        scales[0, 0] = 0
    elif name == "nvfp4":
        scales = torch.randint(127, scales.shape).byte().view(scale_dtype)
        extra["global_scale"] = torch.tensor(0.0123)
    elif name in ("int4", "int8"):
        extra["zeros"] = torch.randint(*{"int4": (0, 17), "int8": (-128, 128)}[name], scales.shape)
    return PlainWeight(name, codes, scales, size, **extra)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize(
    ("name", "scale_dtype"),
    [(name, dtype) for name in FORMATS for dtype in formats.FORMATS[name].scale_dtypes],
    ids=str,
)
def test_it_multiplies_the_very_values_of_dequantize(name, scale_dtype, dtype, route, launches):
    plain = with_every_code(name, scale_dtype, rows=24, columns=256)
    w = QuantizedWeight.from_plain(plain, dtype).to(DEVICE)
    identity = torch.eye(256, dtype=dtype, device=DEVICE)
    result = by(call_of(tritongemm.linear, identity, w), **ROUTES[route])
    expected = plain.dequantize(dtype).T
    is_normal = expected.float().abs() >= torch.finfo(torch.float32).smallest_normal
    assert result.cpu()[is_normal].equal(expected[is_normal])
    assert result.cpu()[~is_normal].float().abs().sum() < 1e-30
    assert launches[0] == ("packed" if route == "in the loop" else "unpack")


@pytest.mark.parametrize(("tile", "format"), crossed(TILES, ["int4", "fp8", "nvfp4"]), ids=str)
def test_each_tile_on_a_ragged_shape(tile, format):
    x, w = Guarded(tile[0] + 3, 1120, dtype=BF16), weight(70, 1120, format=format, **_of_32(format))
    call = call_of(tritongemm.linear, x.tensor, w)
    configs = [c for c in candidates(problem_of(call)) if tuple(vars(c).values())[1:6] == tile]
    configs = [c for c in configs if c.kernel == "packed"]
    if ON_GPU and not configs:  # In the interpreter this is the tile's only case, so it must run.
        pytest.skip("it does not fit this format")
    for config in configs[0], replace(configs[0], splits=2):
        out = Guarded(tile[0] + 3, 70, dtype=BF16, fill=False)
        assert_right(run(call, config=config, out=out.tensor), x.tensor, w.dequantize().T)
        out.assert_intact()


def _of_32(format):
    return {} if format == "nvfp4" else {"group_size": 32}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("format", "k", "group_size"),
    [
        ("int4", 1, -1),
        ("int4", 37, -1),
        ("int4", 288, 96),
        ("int4", 1024, 512),
        ("int8", 101, None),
        ("fp8", 48, 16),
        ("mxfp4", 32, None),
        ("mxfp4", 160, None),
        ("nvfp4", 16, None),
        ("nvfp4", 208, None),
        ("nf4", 192, None),
    ],
)
def test_any_k_forwards_and_across_on_ragged_shapes(format, k, group_size, route):
    for n in 1, 45:
        w = weight(n, k, format=format, group_size=group_size)
        x, grad = Guarded(5, k, dtype=BF16).tensor, Guarded(5, n, dtype=BF16).tensor
        result = by(call_of(tritongemm.linear, x, w), **ROUTES[route])
        assert_right(result, x, w.dequantize().T)
        result = by(call_of(tritongemm.matmul, grad, w), **ROUTES[route])
        assert_right(result, grad, w.dequantize())


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("format", FORMATS)
def test_epilogues_on_a_ragged_shape(format, route):
    x, gate, up = randn(19, 256, dtype=BF16), *(weight(72, 256, format=format) for _ in range(2))
    bias, residual = randn(72, dtype=BF16), randn(19, 72, dtype=BF16)
    call = call_of(tritongemm.linear, x, gate, bias, activation="gelu", residual=residual)
    result = by(call, **ROUTES[route])
    assert_fused(result, x, gate.dequantize().T, bias, "gelu", residual=residual)
    result = by(call_of(tritongemm.gated_linear, x, gate, up), **ROUTES[route])
    assert_fused(result, x, gate.dequantize().T, None, "silu", up=up.dequantize().T)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("format", ["int4", "mxfp4", "nvfp4"])
def test_ragged_experts(format, route):
    w, ends = weight(4, 40, 384, format=format), torch.tensor([3, 3, 22, 23], device=DEVICE)
    for x, b in (randn(26, 384, dtype=BF16), w.mT), (randn(26, 40, dtype=BF16), w):
        result = by(call_of(tritongemm.grouped_mm, x, b, offs=ends), **ROUTES[route])
        assert_right(result, *spread_groups(x, b.dequantize(), ends))


@pytest.mark.parametrize(("format", "group_size"), [("int4", 96), ("mxfp4", None), ("int8", None)])
def test_a_large_weight_is_unpacked_in_ragged_strips(
    format, group_size, monkeypatch, launches, cold
):
    monkeypatch.setattr(unpack, "MAX_BYTES", 1)
    gate, up = (weight(301, 864, format=format, group_size=group_size) for _ in range(2))
    x, grad = randn(9, 864, dtype=BF16), randn(9, 301, dtype=BF16)
    result = by(call_of(tritongemm.gated_linear, x, gate, up), **ROUTES["unpacked"])
    assert_fused(result, x, gate.dequantize().T, None, "silu", up=up.dequantize().T)
    assert launches.count("unpack") == 4
    result = by(call_of(tritongemm.matmul, grad, gate), **ROUTES["unpacked"])
    assert_right(result, grad, gate.dequantize())
    assert launches.count("unpack") >= 6


def test_sixteen_rows_do_not_inherit_the_tiles_of_eight():
    w = weight(16, 128)
    problems = {
        m: problem_of(call_of(tritongemm.linear, randn(m, 128, dtype=BF16), w)) for m in (1, 8, 9)
    }
    assert store.name(problems[1]) == store.name(problems[8]) != store.name(problems[9])


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["int4", "int8"])
def test_each_tile_on_a_busy_gpu(format):
    """Only then does an MMA wait for so long that a race on its registers shows."""
    x, w = randn(256, 4096, dtype=BF16), weight(8192, 4096, format=format)
    call, expected = call_of(tritongemm.linear, x, w), x.float() @ w.dequantize().float().T
    for config in KERNELS["packed"].configs(problem_of(call)):
        if is_legal(problem_of(call), split := replace(config, splits=2)):
            assert (run(call, config=split) - expected).norm() < 2**-8 * expected.norm()


@pytest.mark.parametrize("format", FORMATS)
def test_it_is_tuned(format, timings, caplog):
    w, experts = weight(72, 384, format=format), weight(2, 24, 128, format=format)
    x, grad = randn(5, 384, dtype=BF16), randn(5, 72, dtype=BF16)
    assert_right(tritongemm.linear(x, w), x, w.dequantize().T)
    assert_right(tritongemm.matmul(grad, w), grad, w.dequantize())
    tritongemm.grouped_mm(x[:, :128], experts.mT, offs=torch.tensor([2, 5], device=DEVICE))
    assert len(timings) == 3
    assert "wrong" not in caplog.text
