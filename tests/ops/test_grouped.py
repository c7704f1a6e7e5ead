"""`grouped_mm`."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import tritongemm
from tests import calls
from tests.calls import run
from tests.forcing import LAYOUTS, forced
from tests.reference import DEVICE, DTYPES, ON_GPU, Guarded, assert_right, randn, spread_groups
from tritongemm import grouped_mm
from tritongemm.kernels import persistent
from tritongemm.runtime import cache
from tritongemm.spec.config import Config

BF16 = torch.bfloat16
RAGGED = pytest.mark.parametrize("ragged", "mnk")
ENDS = [0, 3, 3, 140, 141, 190]  # Of 200: empty groups, a single row, and rows that none has.


def offsets(ends, dtype=torch.int32):
    return torch.tensor(ends, dtype=dtype, device=DEVICE)


def grouped(ragged, groups, size=200, layout="NN", dtype=BF16, others=(24, 40, 72)):
    m, n, k = (size if name == ragged else x for name, x in zip("mnk", others, strict=True))
    a = Guarded(*[groups] * (ragged == "n"), m, k, dtype=dtype, transposed=layout[0] == "T")
    b = Guarded(*[groups] * (ragged == "m"), k, n, dtype=dtype, transposed=layout[1] == "T")
    return a.tensor, b.tensor


def check(a, b, ends, kernel, **kind):
    dense = spread_groups(a, b, ends)
    out = Guarded(*(dense[0] @ dense[1]).shape, dtype=a.dtype, fill=False)
    call = calls.grouped(a, b, ends)._replace(out=out.tensor)
    run(forced(call, kernel, **kind | {"swap": a.dim() == 3}))
    assert_right(out.tensor, *dense)
    out.assert_intact()


TMA_LAYOUTS = {"m": ["NN", "NT"], "n": ["NT", "TT"], "k": ["TN"]}


@RAGGED
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kernel", ["general", "persistent"])
def test_ragged_groups(ragged, layout, kernel, launches):
    repack = kernel == "persistent" and layout not in TMA_LAYOUTS[ragged]
    check(*grouped(ragged, len(ENDS), layout=layout), offsets(ENDS), kernel, repack=repack)
    assert [name for name in launches if name != "repack"] == [kernel]


@pytest.mark.parametrize("ragged", "mk")
@pytest.mark.parametrize("tile", persistent.TILES[2][:: 1 if ON_GPU else 5], ids=str)
def test_persistent_tiles(ragged, tile):
    size, others = (5000, (1000, 1000, 328)) if ON_GPU else (200, (24, 40, 72))
    a, b = grouped(ragged, len(ENDS), size, TMA_LAYOUTS[ragged][0], others=others)
    check(a, b, offsets(ENDS) * (size // 200), **vars(Config("persistent", *tile)))


@RAGGED
@pytest.mark.parametrize("dtype", DTYPES)
def test_dtypes_with_strided_64_bit_offsets(ragged, dtype, launches):
    a, b = grouped(ragged, 3, 37, dtype=dtype, others=(5, 7, 9))
    ends = offsets([9, 0, 20, 0, 37], torch.int64)[::2]
    assert_right(grouped_mm(a, b, offs=ends), *spread_groups(a, b, ends))
    assert launches


@RAGGED
@pytest.mark.parametrize("kernel", ["general", "persistent"])
@pytest.mark.parametrize("ends", [[150, 20, 90], [-5, 2**31 - 1, 7], [-(2**31), 100, 500]], ids=str)
def test_bad_offsets_stay_in_bounds(ragged, kernel, ends):
    a, b = grouped(ragged, 3, layout=TMA_LAYOUTS[ragged][0])
    if ragged != "k":
        return check(a, b, offsets(ends), kernel)
    out = Guarded(3, 24, 40, dtype=BF16, fill=False)
    call = calls.grouped(a, b, offsets(ends))._replace(out=out.tensor)
    assert run(forced(call, kernel)).isfinite().all()
    out.assert_intact()


@RAGGED
@pytest.mark.parametrize("kernel", ["general", "persistent"])
def test_a_nan_stays_in_its_group(ragged, kernel):
    a, b = grouped(ragged, 2, layout=TMA_LAYOUTS[ragged][0])
    call = forced(calls.grouped(a, b, offsets([50, 150])), kernel, swap=ragged == "n")
    before = run(call)
    for x, dim in {"m": [(a, 0)], "n": [(b, 1)], "k": [(a, 1), (b, 0)]}[ragged]:
        x.movedim(dim, 0)[150:] = torch.nan
    assert torch.equal(run(call), before)


@RAGGED
@pytest.mark.parametrize("layout", ["NN", "TT"])
def test_gradients(ragged, layout):
    pair = [x.requires_grad_() for x in grouped(ragged, 3, 21, layout, torch.float64, (5, 7, 9))]
    ends = offsets([8, 3, 19])  # An end that decreases leaves its group empty.
    results = grouped_mm(*pair, offs=ends), torch.matmul(*spread_groups(*pair, ends))
    assert_close(*(torch.autograd.grad(y.sin().sum(), pair) for y in results))


@pytest.mark.parametrize("ragged", ["m", "n", "k", None])
def test_as_torchs_alone_and_under_override(ragged, launches):
    shapes = {"m": [(48, 16), (2, 16, 8)], "n": [(2, 8, 16), (16, 48)], "k": [(8, 48), (48, 16)]}
    pair = [randn(*x, dtype=BF16, grad=True) for x in shapes.get(ragged, [(2, 8, 8)] * 2)]
    ends = offsets([16, 48]) if ragged else None

    def step(function):
        result = function(*pair, offs=ends)
        return result, torch.autograd.grad(result, pair, result.detach().sign())

    expected = step(F.grouped_mm)
    assert_close(step(grouped_mm), expected)
    launches.clear()
    with tritongemm.override():
        assert_close(step(F.grouped_mm), expected)
    assert len(launches) >= 3


@RAGGED
@pytest.mark.parametrize("others", [(0, 0, 4), (4, 4, 0)], ids=str)
@pytest.mark.parametrize("size", [0, 5])
def test_empty(ragged, others, size):
    (a, b), ends = grouped(ragged, 2, size, others=others), offsets([0, size])
    assert_right(grouped_mm(a, b, offs=ends), *spread_groups(a, b, ends))


def test_many_experts_are_not_too_large():
    a, b = randn(1, 1).expand(262144, 2048), randn(1, 1, 1).expand(384, 2048, 7168)
    call = calls.grouped(a, b, offsets([0] * 384))
    assert cache.find(call).results[0].shape == (262144, 7168)


def test_expanded_offsets_are_tuned(timings):
    (a, b), ends = grouped("m", 2, 32), offsets([16]).expand(2)
    assert_right(grouped_mm(a, b, offs=ends), *spread_groups(a, b, ends))
    assert timings


def test_bad_calls(launches):
    a, b, ends = randn(8, 4), randn(2, 4, 3), offsets([3, 8])
    for error, message, args, offs in [
        (RuntimeError, "offs must be given", (a, b), None),
        (RuntimeError, "and only then", (b.mT, b), ends),
        (RuntimeError, "batch sizes 1 and 2", (b.mT[:1], b), None),
        (RuntimeError, "offs has 1 groups, not 2", (a, b), ends[:1]),
        (RuntimeError, r"1 to 4096 ends, not \(1, 2\)", (a, b), ends[None]),
        (RuntimeError, "int32 or int64, not torch.float32", (a, b), ends.float()),
        (RuntimeError, "2-D or 3-D", (a[0], b), ends),
        (RuntimeError, "inner sizes 8 and 4", (a.T, b), ends),
        (RuntimeError, "same device", (a, b), ends.to("meta")),
        (TypeError, "Tensor, not list", (a, b), [3, 8]),
    ]:
        with pytest.raises(error, match=f"grouped_mm: .*{message}"):
            grouped_mm(*args, offs=offs)
    assert not launches


@pytest.mark.gpu
def test_a_graph_follows_new_offsets():
    (a, b), ends = grouped("m", 3, 1000), offsets([10, 500, 1000])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = grouped_mm(a, b, offs=ends)
    ends.copy_(offsets([700, 700, 900]))
    graph.replay()
    assert_right(result, *spread_groups(a, b, ends))
