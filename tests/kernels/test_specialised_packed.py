"""The kernel that decodes beside its MMAs. Without a GPU it is only compiled."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

import tritongemm
from tests import calls
from tests.reference import ON_HOPPER, Guarded, assert_right, randn
from tests.weights.making import BF16, FORMATS, FP16, call_of, weight
from tritongemm.kernels.specialised_packed.kernel import TILES
from tritongemm.tuning.candidates import every_tile

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not ON_HOPPER, reason="needs sm_90")]

# One step of one tile, ragged edges, and so many tiles that every barrier goes through its phases.
SIZES = (33, 24, 64), (333, 200, 448), (1501, 4104, 576)
SINGLE = sorted({tokens for tokens, lines, *_ in TILES[2] if lines < 256})
GATED = [tokens for tokens, lines, *_ in TILES[2] if lines == 256]
NARROW, WIDE = min(SINGLE), max(SINGLE)
MIDDLE = 128  # It has a tile of two warpgroups, and one of three.


def rows(m, k, dtype=BF16):
    return Guarded(m, k, dtype=dtype).tensor


def configs(call, kernel, **kind):
    wanted = {"kernel": kernel, **kind}.items()
    found = [x for x in every_tile(calls.problem_of(call)) if wanted <= vars(x).items()]
    assert found
    return found


def assert_same_bits_as_packed(call, launches, **kind):
    expected = calls.run(call, config=configs(call, "packed", block_m=64)[0])
    for config in configs(call, "specialised_packed", **kind):
        out = Guarded(*expected.shape, dtype=expected.dtype, fill=False)
        assert_close(calls.run(call, config=config, out=out.tensor), expected, rtol=0, atol=0)
        out.assert_intact()
        assert launches[-1] == "specialised_packed"
    return expected


@pytest.mark.parametrize("tokens", SINGLE)
def test_each_tile_on_ragged_sizes(tokens, launches):
    for m, n, k in SIZES:
        x, w, bias = rows(m, k), weight(n, k, group_size=64), randn(n, dtype=BF16)
        call = call_of(tritongemm.linear, x, w, bias)
        result = assert_same_bits_as_packed(call, launches, block_m=tokens)
        assert_right(result, x, w.dequantize().T, bias)


@pytest.mark.parametrize("tokens", GATED)
def test_a_ragged_gated_pair(tokens, launches):
    for m, n, k in SIZES:
        gate, up = (weight(n, k, format="nvfp4") for _ in range(2))
        call = call_of(tritongemm.gated_linear, rows(m, k), gate, up)
        assert_same_bits_as_packed(call, launches, block_m=tokens)


@pytest.mark.parametrize(("tokens", "dtype"), [(NARROW, FP16), (MIDDLE, BF16), (WIDE, BF16)])
@pytest.mark.parametrize(
    "options",
    [*({"format": x} for x in FORMATS), *({"group_size": x} for x in (16, 256))],
    ids=str,
)
def test_each_format_with_a_residual(options, tokens, dtype, launches):
    m, n, k = 333, 200, 768
    x, w = rows(m, k, dtype), weight(n, k, dtype=dtype, **options)
    call = call_of(tritongemm.linear, x, w, residual=rows(m, n, dtype))
    assert_same_bits_as_packed(call, launches, block_m=tokens)


@pytest.mark.parametrize("format", ["int4", "mxfp4"])
def test_ragged_slices_of_k(format, launches):
    x, w = rows(150, 1664), weight(264, 1664, format=format)
    call = call_of(tritongemm.linear, x, w)
    for tokens in NARROW, 160, WIDE:
        config = replace(configs(call, "specialised_packed", block_m=tokens)[0], splits=3)
        assert_right(calls.run(call, config=config), x, w.dequantize().T)
        assert launches[-2:] == ["specialised_packed", "split_k_sum"]


def test_what_it_leaves_to_other_kernels():
    x = rows(300, 384)
    for call in (
        call_of(tritongemm.linear, x, weight(256, 384, group_size=48)),
        call_of(tritongemm.linear, x, weight(256, 384, dtype=torch.float32)),
        call_of(tritongemm.linear, x, weight(250, 384)),
        call_of(tritongemm.matmul, x, weight(384, 256)),
    ):
        assert all(
            config.kernel != "specialised_packed" for config in every_tile(calls.problem_of(call))
        )
