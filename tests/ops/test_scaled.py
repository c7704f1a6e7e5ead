"""`scaled_mm`, and `matmul` on int8."""

import dataclasses
import math

import pytest
import torch

import tritongemm
from tests import calls
from tests.calls import problem_of, run
from tests.forcing import LAYOUTS, check, forced, operands, pick
from tests.reference import DEVICE, ON_GPU, Guarded, assert_scaled, randn
from tritongemm import scaled_mm
from tritongemm.kernels import KERNELS
from tritongemm.runtime import devices
from tritongemm.spec.config import Config
from tritongemm.tuning.candidates import is_legal

E4M3, E5M2, INT8, F32 = torch.float8_e4m3fn, torch.float8_e5m2, torch.int8, torch.float32
SCALINGS = ["tensor", "lines", "mixed", "blocks"]


def scales(scaling, m, n, k):
    depth, width = math.ceil(k / 128), math.ceil(n / 128)
    shapes = {
        "tensor": [(), (1,)],
        "lines": [(m, 1), (1, n)],
        "mixed": [(m, 1), (1, 1)],
        "blocks": [(m, depth), (depth, width)],
    }
    return [torch.rand(shape, device=DEVICE) / 8 + 1 / 64 for shape in shapes[scaling]]


def quantized(m, n, k, scaling, dtype=E4M3, layout="NT", **kwargs):
    return *operands(m, n, k, dtype, layout, **kwargs), *scales(scaling, m, n, k)


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("dtypes", [(E4M3, E4M3), (E5M2, E4M3), (INT8, INT8)], ids=str)
@pytest.mark.parametrize("fast", [False, True])
def test_each_scaling(scaling, dtypes, fast, launches):
    a, b, *rest = quantized(40, 200, 272, scaling, dtypes[1])
    a, bias = a.to(dtypes[0]), randn(200, dtype=torch.bfloat16)
    result = scaled_mm(a, b, *rest, bias=bias, fast_accum=fast)
    assert result.dtype == torch.bfloat16
    assert_scaled(result, a, b, *rest, bias)
    assert launches


TILES = [
    Config(name, *t)
    for name, kernel in KERNELS.items()
    if kernel.multiplies
    for t in kernel.tiles.get(1, [])
]


@pytest.mark.parametrize("config", TILES, ids=str)
@pytest.mark.parametrize("mode", ["accurate", "fast", "blocks"])
def test_every_tile(config, mode, launches):
    tiles = 20 if ON_GPU else 1
    m, n, k = tiles * config.block_m + 8, tiles * config.block_n + 24, 1168 if ON_GPU else 144
    args = quantized(m, n, k, "blocks" if mode == "blocks" else "lines")
    call = calls.scaled(*args, precision="fast" if mode == "fast" else None)
    if not is_legal(problem_of(call), config):
        pytest.skip("not legal in this mode, or on this GPU")
    assert_scaled(run(call._replace(config=config)), *args)
    assert launches == [config.kernel]


@pytest.mark.parametrize("scaling", ["lines", "blocks"])
@pytest.mark.parametrize("kernel", ["general", "persistent"])
@pytest.mark.parametrize(
    "kind", [{"swap": True}, {"splits": 3}, {"splits": 2, "swap": True}], ids=str
)
def test_swapped_and_split(scaling, kernel, kind):
    a, b, scale_a, scale_b = quantized(5, 264, 656, scaling)
    args = a, b, scale_a.T.contiguous().T, scale_b, randn(264)
    assert_scaled(run(forced(calls.scaled(*args), kernel, **kind)), *args)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("kernel", "repack"), [("general", False), ("persistent", True)])
def test_ragged_edges(layout, kernel, repack):
    args, out = (
        quantized(100, 131, 133, "blocks", layout=layout, shift=1),
        Guarded(100, 131, dtype=F32, fill=False),
    )
    run(forced(calls.scaled(*args), kernel, repack=repack)._replace(out=out.tensor))
    assert_scaled(out.tensor, *args)
    out.assert_intact()


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_every_fp8_value(dtype):
    a = torch.arange(256, device=DEVICE).to(torch.uint8).view(dtype)[:, None]
    one = torch.ones(1, 1, device=DEVICE)
    result = scaled_mm(a, one.to(dtype), one, one, out_dtype=F32)
    torch.testing.assert_close(result, a.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("kernel", ["general", "persistent"])
def test_long_sums_keep_their_small_terms(kernel):
    a, b = (torch.full((16, 8192), x, device=DEVICE).to(E4M3) for x in (1 / 32, 3))
    one = torch.ones((), device=DEVICE)
    assert (run(forced(calls.scaled(a, b.T, one, one), kernel)) == 768).all()


@pytest.mark.gpu
@pytest.mark.parametrize("fast", [False, True])
def test_error_is_at_most_twice_torchs(fast):
    a, b = randn(2048, 8192).to(E4M3), randn(2048, 8192).to(E4M3).T
    one, exact = torch.ones((), device=DEVICE), a.double() @ b.double()
    ours = scaled_mm(a, b, one, one, out_dtype=F32, fast_accum=fast)
    theirs = torch._scaled_mm(a, b, one, one, out_dtype=F32, use_fast_accum=fast)
    assert (ours - exact).norm() <= 2 * (theirs - exact).norm()


@pytest.mark.parametrize("scaling", ["tensor", "blocks"])
@pytest.mark.parametrize("shape", [(0, 4, 256), (4, 0, 256), (4, 4, 0)], ids=str)
def test_empty(shape, scaling):
    args, bias = quantized(*shape, scaling), randn(shape[1])
    assert torch.equal(scaled_mm(*args, bias=bias, out_dtype=F32), bias.expand(shape[:2]))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", [{}, {"splits": 3}, {"repack": True}], ids=str)
def test_int8_is_exact(layout, kind):
    a, b = operands(17, 35, 1301, INT8, layout, batch=(2,))
    a[0, 0], b[0, :, 0] = 127, -127  # Their product is odd, and past float32's integers.
    kernel = "persistent" if "repack" in kind else "general"
    check(pick(a, b, kernel, out_dtype=torch.int32, **kind), a, b, out_dtype=torch.int32)


def test_bad_calls(launches):
    a, b, scale_a, scale_b = quantized(4, 8, 256, "lines")
    good = {"a": a, "b": b, "scale_a": scale_a, "scale_b": scale_b}
    for error, message, change in [
        (RuntimeError, r"\(4,\) and \(1, 8\) fit no.*\(4, 2\) and \(2, 1\)", {"scale_a": randn(4)}),
        (RuntimeError, "fit no scaling", {"scale_a": randn(4, 2)}),
        (RuntimeError, "must be torch.float32, not torch.float16", {"scale_b": scale_b.half()}),
        (RuntimeError, "int8 and torch.float8", {"a": a.view(INT8)}),
        (RuntimeError, "are torch.float32 and", {"a": a.float(), "b": b.float()}),
        (RuntimeError, "out_dtype .* not torch.int32", {"out_dtype": torch.int32}),
        (RuntimeError, "both must be 2-D", {"a": a[None]}),
        (RuntimeError, r"cannot add \(4,\)", {"bias": randn(4)}),
        (RuntimeError, "no derivative", {"bias": randn(8, grad=True)}),
        (RuntimeError, "no derivative", {"scale_a": randn(4, 1, grad=True)}),
        (TypeError, "Tensor, not float", {"scale_a": 1.0}),
        (TypeError, "Tensor, not NoneType", {"scale_b": None}),
    ]:
        with pytest.raises(error, match=f"scaled_mm: .*{message}"):
            scaled_mm(**good | change)
    with pytest.raises(RuntimeError, match="no derivative"):
        torch.func.jvp(lambda x: scaled_mm(a, b, x, scale_b), (scale_a,), (scale_a,))
    with pytest.raises(RuntimeError, match="int8 takes no addend"):
        tritongemm.addmm(a[0, :8].view(INT8), a.view(INT8), b.view(INT8), torch.int32)
    assert not launches


def test_a_gpu_without_fp8_is_named(monkeypatch):
    ampere = dataclasses.replace(devices.INTERPRETER, name="A100", arch=80)
    monkeypatch.setattr(devices, "describe", lambda _: ampere)
    with torch._subclasses.FakeTensorMode():
        a, one = torch.empty(16, 16, dtype=E4M3, device="cuda"), torch.empty((), device="cuda")
        with pytest.raises(RuntimeError, match="A100, an sm_80, has no fp8"):
            scaled_mm(a, a, one, one)


def test_autocast_is_ignored():
    args = quantized(16, 32, 64, "lines")
    with torch.autocast(DEVICE, torch.bfloat16):
        result = scaled_mm(*args, out_dtype=F32)
    assert torch.equal(result, scaled_mm(*args, out_dtype=F32))
