"""The rungs and the CPU baselines against float64. ``pytest -k naive`` selects one rung."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from cuda_reference import HOPPER_KERNELS, KERNELS, cpu_gemm, gemm, streamed_gemm
from cuda_reference.checks import check_gpu, check_kernel
from cuda_reference.cpu import python_gemm
from cuda_reference.gpu import launch_geometry
from cuda_reference.rungs import RUNGS
from tests.reference import ON_HOPPER

NAN = float("nan")
DTYPES = [torch.float32, torch.float16]

# M×N×K: below one tile, ragged with and without whole vectors, whole tiles, thin, and deep.
SHAPES = [
    (1, 1, 1),
    (3, 5, 7),
    (100, 99, 101),
    (130, 264, 136),
    (256, 128, 128),
    (1, 300, 65),
    (300, 1, 17),
    (33, 40, 2051),
]


def runnable(name):
    return pytest.mark.skipif(RUNGS[name].hopper and not ON_HOPPER, reason="needs a Hopper GPU")


each_variant = pytest.mark.parametrize(
    ("run", "dtype"),
    [
        pytest.param(
            partial(gemm, kernel=name, tile=tile),
            dtype,
            id=f"{name}{tile or ''}-{str(dtype)[6:]}",
            marks=runnable(name),
        )
        for name, rung in RUNGS.items()
        for tile in rung.tiles or [None]
        for dtype in rung.dtypes
    ],
)
each_kernel = pytest.mark.parametrize("kernel", [pytest.param(x, marks=runnable(x)) for x in RUNGS])


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def operands(m, n, k, dtype, device="cuda"):
    return (torch.randn(*shape, dtype=dtype, device=device) for shape in [(m, k), (k, n), (m, n)])


def poisoned(run, a, b, **options):
    """Run after freeing NaNs of the output's size, which the allocator is likely to hand out."""
    a.new_full((a.shape[0], b.shape[1]), NAN)
    return run(a, b, **options)


def assert_right(out, a, b, alpha=1.0, beta=0.0, c=None):
    """Hold every element to the bound for float32 sums that are rounded once to the dtype."""
    exact = alpha * (a.double() @ b.double())
    magnitude = abs(alpha) * (a.double().abs() @ b.double().abs())
    if beta != 0:
        exact += beta * c.double()
        magnitude += abs(beta) * c.double().abs()
    assert (out.shape, out.dtype, out.device) == (exact.shape, a.dtype, a.device)
    assert out.is_contiguous()

    info = torch.finfo(out.dtype)
    summing = (a.shape[1] + 2) * 2**-24 * magnitude
    rounding = info.eps / 2 * (exact.abs() + summing).clamp(min=info.smallest_normal)
    within = (out.double() - exact).abs() <= summing + rounding  # False for a NaN.
    assert within.all(), f"wrong at {(~within).nonzero()[:5].tolist()}"


def assert_as_accurate_as_torch(out, a, b):
    exact = a.double() @ b.double()
    one_rounding = torch.finfo(out.dtype).eps / 2 * exact.norm()
    assert (out - exact).norm() <= max(2 * (a @ b - exact).norm(), one_rounding)


def inside_nans(x, offset):
    """Return a contiguous copy of ``x`` that starts ``offset`` elements into a buffer of NaNs."""
    buffer = x.new_full((2 * offset + x.numel(),), NAN)
    return buffer[offset : offset + x.numel()].view(x.shape).copy_(x)


LAYOUTS = {
    "transposed": lambda x: x.T.contiguous().T,
    "stepped": lambda x: x.repeat_interleave(2, 0).repeat_interleave(3, 1)[::2, ::3],
    "expanded": lambda x: x[:1].expand_as(x),
    "sliced": lambda x: torch.nn.functional.pad(x, (0, 1), value=NAN)[:, :-1],
    "negated": lambda x: x._neg_view(),
    "misaligned": partial(inside_nans, offset=1),
    "between NaNs": partial(inside_nans, offset=4096),
}


@pytest.mark.gpu
@each_variant
class TestRung:
    def test_shapes(self, run, dtype):
        for shape in SHAPES:
            a, b, _ = operands(*shape, dtype)
            assert_right(poisoned(run, a, b), a, b)

    def test_accuracy(self, run, dtype):
        # With fewer outputs cuBLAS splits K, and its float32 error is that of a shorter sum.
        a, b, _ = operands(2040, 2056, 520, dtype)
        out = poisoned(run, a, b)
        assert_right(out, a, b)
        assert_as_accurate_as_torch(out, a, b)

    @pytest.mark.parametrize("shape", [(100, 99, 101), (70, 72, 40)], ids=str)
    def test_layouts(self, run, dtype, shape):
        for layout in LAYOUTS.values():
            a, b, c = map(layout, operands(*shape, dtype))
            assert_right(poisoned(run, a, b, beta=1.0, c=c), a, b, beta=1.0, c=c)

    @pytest.mark.parametrize("shape", [(100, 99, 101), (130, 264, 136)], ids=str)
    def test_alpha_and_beta(self, run, dtype, shape):
        a, b, c = operands(*shape, dtype)
        before = c.clone()
        assert_right(run(a, b, alpha=-0.75, beta=2.5, c=c), a, b, -0.75, 2.5, before)
        assert torch.equal(c, before)
        assert_right(run(a, b, alpha=2, beta=0, c=c.fill_(NAN)), a, b, alpha=2)

    def test_one_tensor_as_every_operand(self, run, dtype):
        x, _, _ = operands(136, 136, 136, dtype)
        assert_right(run(x, x, beta=1.0, c=x), x, x, beta=1.0, c=x)

    def test_empty(self, run, dtype):
        for shape in [(0, 4, 8), (4, 0, 8), (4, 4, 0), (0, 0, 0)]:
            a, b, c = operands(*shape, dtype)
            assert torch.equal(poisoned(run, a, b), torch.zeros_like(c))
            assert torch.equal(poisoned(run, a, b, beta=2.0, c=c), 2 * c)

    def test_infinity_and_nan_stay_in_their_row_and_column(self, run, dtype):
        a, b, _ = (x.abs() + 1 for x in operands(40, 43, 21, dtype))
        expected = run(a, b)
        a[5, 0] = expected[5] = float("inf")
        b[20, 7] = expected[:, 7] = NAN
        torch.testing.assert_close(run(a, b), expected, rtol=0, atol=0, equal_nan=True)

    def test_partial_sums_are_float32(self, run, dtype):
        a = torch.full((16, 8192), 256, dtype=dtype, device="cuda")
        b = a.new_ones(8192, 1)
        b[4096:] = -1
        assert torch.equal(run(a, b), a.new_zeros(16, 1))

    def test_more_tiles_than_a_grid_has_rows(self, run, dtype):
        a, b, _ = operands(65536 * 128 + 1, 2, 3, dtype)
        assert_right(poisoned(run, a, b), a, b)

    def test_side_stream(self, run, dtype):
        a, b, _ = operands(130, 72, 40, dtype)
        late = torch.full_like(a, NAN)
        run(a, b)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            run(a, b)  # Fills this stream's memory pool: allocating later could synchronize.
            torch.cuda._sleep(20_000_000)  # A kernel on any other stream would see the NaNs.
            out = run(late.copy_(a), b)
        torch.cuda.synchronize()
        assert_right(out, a, b)

    def test_graph_replays_with_new_data(self, run, dtype):
        a, b, _ = operands(100, 99, 101, dtype)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = run(a, b)
        a.normal_()
        out.fill_(NAN)
        graph.replay()
        assert_right(out, a, b)

    def test_new_threads(self, run, dtype):
        problems = [tuple(operands(50 + i, 72, 40, dtype))[:2] for i in range(4)]
        with ThreadPoolExecutor(4) as pool:
            outs = list(pool.map(lambda problem: run(*problem), problems))
        for out, (a, b) in zip(outs, problems, strict=True):
            assert_right(out, a, b)


@pytest.mark.gpu
@each_kernel
@pytest.mark.parametrize(
    "shape",
    [(32896, 65536, 16), (2**20 + 128, 8, 2048), (8, 2**20 + 2048, 2048)],
    ids=["out", "a", "b"],
)
@pytest.mark.usefixtures("gigabytes")
def test_more_than_2_to_the_31_elements(kernel, shape):
    if torch.cuda.get_device_properties().total_memory < 12 * 2**30:
        pytest.skip("needs 12 GiB of GPU memory")
    a, b, c = operands(*shape, torch.float16)
    out = gemm(a, b, kernel=kernel, beta=1.0, c=c)
    for ends in (slice(None, 200), slice(-200, None)):
        assert_right(out[ends, ends].contiguous(), a[ends], b[:, ends], beta=1.0, c=c[ends, ends])


@pytest.mark.gpu
@pytest.mark.skipif(not ON_HOPPER, reason="needs a Hopper GPU")
@pytest.mark.parametrize("kernel", HOPPER_KERNELS)
@pytest.mark.parametrize("k", [8, 72, 136, 200, 456])  # One to four steps, and eight.
def test_ragged_tiles_one_after_another(kernel, k):
    """Several tiles for each SM, an odd number of rows of them, and a last band that is lower."""
    a, b, c = operands(34 * 128 + 5, 12 * 256 + 8, k, torch.float16)
    first = poisoned(partial(gemm, kernel=kernel), a, b)
    assert_right(first, a, b)
    assert_right(gemm(a, b, kernel=kernel, alpha=0.5, beta=2.0, c=c), a, b, 0.5, 2.0, c)
    for _ in range(20):  # A race would not show every time.
        assert torch.equal(gemm(a, b, kernel=kernel), first)


@pytest.mark.parametrize("kernel", HOPPER_KERNELS)
@pytest.mark.parametrize(("major", "minor"), [(8, 9), (10, 0), (12, 0)])
def test_hopper_rungs_refuse_other_gpus(kernel, major, minor, monkeypatch):
    gpu = SimpleNamespace(name="Other GPU", major=major, minor=minor)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    x = torch.ones(2, 2, dtype=torch.float16)
    with pytest.raises(RuntimeError, match=f"needs a Hopper .* Other GPU is sm_{major}{minor}"):
        streamed_gemm(x, x, kernel=kernel)
    check_gpu("gemm", KERNELS[-1])


@pytest.mark.parametrize("kernel", HOPPER_KERNELS)
def test_hopper_rungs_refuse_what_tma_cannot_take(kernel):
    x = torch.ones(1, 1, dtype=torch.float16)
    with pytest.raises(RuntimeError, match=r"takes torch\.float16, not torch\.float32"):
        streamed_gemm(x.float(), x.float(), kernel=kernel)
    with pytest.raises(RuntimeError, match="sizes up to 2147483647, but K is 2147483648"):
        streamed_gemm(x.expand(1, 2**31), x.expand(2**31, 1), kernel=kernel)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@each_kernel
def test_device_that_is_not_current(kernel):
    a, b, _ = operands(100, 99, 101, torch.float16, "cuda:1")
    assert_right(gemm(a, b, kernel=kernel), a, b)
    assert torch.cuda.current_device() == 0


@pytest.mark.gpu
def test_launch_geometry():
    assert launch_geometry(33, 100, torch.float32, tile=16) == ((3 * 7, 1, 1), (16, 16, 1))
    assert launch_geometry(33, 100, torch.float32) == ((2 * 4, 1, 1), (32, 32, 1))


@pytest.mark.gpu
@each_kernel
@pytest.mark.parametrize("streams", [1, 4, 7])
def test_streamed(kernel, streams):
    for shape in [(301, 99, 101), (3, 16, 8), (0, 4, 8), (4, 0, 8), (4, 4, 0)]:
        a, b, _ = operands(*shape, RUNGS[kernel].dtypes[0], "cpu")
        assert_right(streamed_gemm(a, b, kernel=kernel, streams=streams), a, b)


@pytest.mark.gpu
def test_streamed_layouts():
    for layout in [*LAYOUTS.values(), torch.Tensor.pin_memory]:
        a, b, _ = map(layout, operands(70, 72, 40, torch.float32, "cpu"))
        assert_right(streamed_gemm(a, b), a, b)


@pytest.mark.gpu
def test_streamed_waits_for_its_uploads_and_downloads():
    a, b, _ = operands(64, 4096, 4096, torch.float32, "cpu")
    for _ in range(2):  # The first call allocates, which synchronizes.
        out = streamed_gemm(a, b.neg_()).clone()
        assert_right(out.cuda(), a.cuda(), b.cuda())


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"kernel": "fast"}, ValueError, "unknown kernel 'fast'"),
        ({"tile": 8}, ValueError, "tile=16 or 32, not 8"),
        ({"beta": 0.5}, ValueError, "beta is 0.5, but there is no c"),
        ({"alpha": 1j}, TypeError, "must be real numbers, not 1j"),
        ({"c": torch.ones(4, 2)}, RuntimeError, "a is on cuda:0, c is on cpu"),
    ],
)
def test_bad_options(options, error, message):
    a, b, _ = operands(4, 2, 8, torch.float32)
    with pytest.raises(error, match=message):
        gemm(a, b, **options)


@pytest.mark.gpu
def test_c_of_the_wrong_shape():
    a, b, c = operands(4, 2, 8, torch.float32)
    with pytest.raises(RuntimeError, match=r"c has shape \(2, 4\), but the product has \(4, 2\)"):
        gemm(a, b, beta=1.0, c=c.T)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "baseline",
    [cpu_gemm, partial(cpu_gemm, threads=3), partial(cpu_gemm, threads=2**40), python_gemm],
    ids=["one thread", "three threads", "too many threads", "python"],
)
def test_cpu_baselines(baseline, dtype):
    for shape in [(1, 1, 1), (31, 17, 65), (0, 4, 8), (4, 0, 8), (4, 4, 0)]:
        a, b, _ = operands(*shape, dtype, "cpu")
        assert_right(poisoned(baseline, a, b), a, b)
    for layout in LAYOUTS.values():
        a, b, _ = map(layout, operands(9, 7, 11, dtype, "cpu"))
        assert_right(poisoned(baseline, a, b), a, b)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("fault", [NAN, 0.05])
def test_the_bound_catches_one_wrong_element(dtype, fault):
    a, b, _ = operands(20, 30, 40, dtype, "cpu")
    out = (a.double() @ b.double()).to(dtype)
    out[3, 4] += fault
    with pytest.raises(AssertionError, match=r"wrong at \[\[3, 4\]\]"):
        assert_right(out, a, b)


@pytest.mark.parametrize("function", [gemm, streamed_gemm, cpu_gemm, python_gemm])
@pytest.mark.parametrize(
    ("b", "error", "message"),
    [
        ([[1.0]], TypeError, "b must be a tensor, not list"),
        (torch.ones(8), RuntimeError, r"b must be 2-D, but its shape is \(8,\)"),
        (torch.ones(9, 2), RuntimeError, r"\(4, 8\) by \(9, 2\): the inner sizes 8 and 9 differ"),
        (torch.ones(8, 2).half(), RuntimeError, "a is torch.float32, b is torch.float16"),
        (torch.ones(8, 2, device="meta"), RuntimeError, "a is on cpu, b is on meta"),
        (torch.ones(8, 2).to_sparse(), RuntimeError, "b must be dense"),
        (torch.ones(8, 2, requires_grad=True), RuntimeError, "b requires grad"),
    ],
)
def test_bad_operands(function, b, error, message):
    with pytest.raises(error, match=f"^{function.__name__}: .*{message}"):
        function(torch.ones(4, 8), b)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: gemm(x, x), RuntimeError, "takes cuda tensors, but these are on cpu"),
        (lambda x: gemm(x.double(), x.double()), RuntimeError, "not torch.float64"),
        (lambda x: cpu_gemm(x.to("meta"), x.to("meta")), RuntimeError, "takes cpu tensors"),
        (lambda x: cpu_gemm(x, x, threads=0), ValueError, "threads must be a positive .* not 0"),
        (lambda x: streamed_gemm(x, x, streams=1.5), ValueError, "streams must be .* not 1.5"),
        (lambda x: streamed_gemm(x, x, kernel="fast"), ValueError, "'fast'; choose from naive, "),
        (lambda x: streamed_gemm(x, x, kernel="tensor_core"), RuntimeError, "not torch.float32"),
        (lambda x: check_kernel("gemm", "shared", 8, x.dtype), ValueError, "16 or 32, not 8"),
        (lambda x: check_kernel("gemm", "naive", 16, x.dtype), ValueError, "tile=None, not 16"),
    ],
)
def test_bad_calls(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(2, 2))


def test_streamed_without_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(RuntimeError, match="needs a CUDA GPU"):
        streamed_gemm(torch.ones(2, 2), torch.ones(2, 2))


def test_parameters_are_accepted_under_no_grad():
    x = torch.ones(2, 2, requires_grad=True)
    with torch.no_grad():
        assert_right(cpu_gemm(x, x), x, x)
