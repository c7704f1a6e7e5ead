"""The warp-specialised kernel. Gluon has no interpreter, so without a GPU it is only compiled."""

import math
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

import tritongemm
from tests import calls
from tests.forcing import LAYOUTS, operands
from tests.formulas.functions import swiglu_derivative
from tests.kernels.compile_for import reducing, written
from tests.ops.test_epilogue import every_axis
from tests.ops.test_reductions import integers
from tests.ops.test_scaled import quantized
from tests.reference import DEVICE, ON_GPU, Guarded, assert_right, assert_scaled, randn
from tests.weights.making import call_of
from tritongemm.tuning.candidates import candidates, every_tile
from tritongemm.tuning.cost import estimates

IS_HOPPER = ON_GPU and torch.cuda.get_device_capability() == (9, 0)
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not IS_HOPPER, reason="needs sm_90")]

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
# With several tiles for each warpgroup, every barrier goes through both of its phases.
SIZES = {
    "one tile of one step": (24, 48, 32),
    "ragged": (200, 272, 400),
    "ragged, in several waves": (3336, 4112, 400),
}
EACH_SIZE = pytest.mark.parametrize("sizes", SIZES.values(), ids=SIZES)


def on_each_tile(call, launches, **kind):
    """Yield the call's results on each of the kernel's configs that has these fields."""
    wanted = {"kernel": "specialised", **kind}.items()
    configs = [c for c in every_tile(calls.problem_of(call)) if wanted <= vars(c).items()]
    assert configs
    for config in configs:
        results = calls.run(call, config=config)
        assert launches[-1] == "specialised"
        yield results


def assert_same_bits_as_another_kernel(call, launches, **kind):
    ranked = estimates.ranked(calls.problem_of(call))
    other = next(c for c in ranked if c.kernel == "persistent" and c.splits == 1)
    expected = calls.run(call, config=other)
    for results in on_each_tile(call, launches, **kind):
        assert_close(results, expected, rtol=0, atol=0)
    return expected


@EACH_SIZE
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("width", [128, 224], ids=["taking turns", "sharing tiles"])
def test_a_residual(sizes, layout, width, launches):
    (a, b), (m, n, _) = operands(*sizes, layout=layout), sizes
    residual = Guarded(m, n, dtype=BF16, transposed=layout == "TT").tensor
    call = calls.fused(a, b, randn(n, dtype=BF16), residual=residual)
    assert_same_bits_as_another_kernel(call, launches, block_n=width, swap=layout == "NN")


@pytest.mark.parametrize("layout", LAYOUTS[:3])
@pytest.mark.parametrize("width", [96, 128, 224, 256, 272, 288, 320, 352])
def test_each_width_with_its_last_tiles_moved_back(width, layout, launches):
    """Only a layer's forward, which is NT, has a bias and is tried swapped too."""
    kind = {"block_n": width} | ({} if layout == "NT" else {"swap": False})
    for m, n, k in *SIZES.values(), (701 if layout != "TN" else 704, 360, 72):
        bias = randn(n, dtype=BF16) if layout == "NT" else None
        call = calls.fused(*operands(m, n, k, layout=layout), bias)
        expected = assert_same_bits_as_another_kernel(call, launches, **kind)
        out = Guarded(m, n, dtype=BF16, fill=False)
        for result in on_each_tile(call._replace(out=out.tensor), launches, **kind):
            assert result.equal(expected)
            out.assert_intact()
            result.fill_(math.nan)


@EACH_SIZE
@pytest.mark.parametrize("saves", [False, True])
def test_a_gated_pair_in_either_order(sizes, saves, launches):
    (a, gate), (_, up) = (operands(*sizes, layout="NT") for _ in range(2))
    for first, second in (gate, up), (up, gate):
        call = calls.fused(a, first, None, "silu", second, saves=saves)
        assert_same_bits_as_another_kernel(call, launches)


@EACH_SIZE
def test_two_whole_inputs_and_outputs_of_a_batch(sizes, launches):
    (a, b), (m, n, _) = operands(*sizes, batch=(2,)), sizes
    inputs = Guarded(2, m, n, dtype=BF16).tensor, Guarded(m, n, dtype=BF16).tensor
    assert_same_bits_as_another_kernel(written(swiglu_derivative, a, b, *inputs), launches)


@EACH_SIZE
def test_inputs_along_every_axis(sizes, launches):
    (a, b), (m, n, _) = operands(*sizes, F16), sizes
    inputs = randn(), randn(m, 1), randn(1, n, dtype=F16), randn(m, n, dtype=F16)
    call = written(lambda *args: every_axis(*args)[0].half(), a, b, *inputs, 3)
    assert_same_bits_as_another_kernel(call, launches)


@EACH_SIZE
def test_reductions(sizes, launches):
    """The sums of small integers are exact in any order."""
    m, n, k = sizes
    args = integers(m, k, dtype=BF16), integers(n, k, dtype=BF16).T, integers(n)
    call, *_ = reducing(lambda p, row: ((p + row).argmin(1), p.sum(0), p.amax(1)), *args)
    assert_same_bits_as_another_kernel(call, launches)
    call, *_ = reducing(lambda p, row: (p + row).sum(1), *args)  # Its last rows move back.
    assert_same_bits_as_another_kernel(call, launches, swap=False)


def test_an_addend_that_is_the_output(launches):
    a, b = operands(2056, 2312, 200)
    total = randn(2056, 2312, dtype=BF16)
    expected = tritongemm.addmm(total, a, b)
    for width in 128, 288:
        addend = total.clone()
        call = calls.dense(a, b, addend)._replace(out=addend)
        assert next(on_each_tile(call, launches, block_n=width)).equal(expected)


@EACH_SIZE
@pytest.mark.parametrize("scaling", ["tensor", "lines", "blocks"])
def test_summing_each_step(sizes, scaling, launches):
    args = quantized(*sizes, scaling)
    result = assert_same_bits_as_another_kernel(calls.scaled(*args, out_dtype=BF16), launches)
    assert_scaled(result, *args)


@pytest.mark.parametrize("sizes", [(24, 48, 1032), (2056, 4112, 2600)], ids=["ragged", "waves"])
@pytest.mark.parametrize("layout", LAYOUTS[:3])
def test_long_sums(sizes, layout, launches):
    a, b = operands(*sizes, F16, layout)
    for result in on_each_tile(calls.dense(a, b, out_dtype=F32), launches):
        assert_right(result, a, b)


@pytest.mark.parametrize("are_equal", [False, True])
def test_the_longest_sum_of_positive_terms_stays_within_1e_5(are_equal, launches):
    a, b = torch.rand(2, 128, 2**16, device=DEVICE).half()
    a, b = (a.fill_(0.1), b.fill_(0.7)) if are_equal else (a, b)
    a[0, 0], b[:, 0] = math.inf, 1
    exact = a.double() @ b.double().T
    for result in on_each_tile(calls.dense(a, b.T, out_dtype=F32), launches):
        assert_close(result.double(), exact, rtol=1e-5, atol=0)


def has_it(call):
    return any(c.kernel == "specialised" for c in candidates(calls.problem_of(call)))


@pytest.fixture
def another_process():
    """It keeps the GPU busy, so that our kernels are interrupted."""
    code = "import torch; x = torch.ones(8192, 8192, device='cuda'); print((x @ x).sum().item())"
    command = sys.executable, "-uc", f"{code}\nwhile True: (x @ x).sum().item()"
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        yield
        process.kill()


def test_the_bits_repeat_while_the_gpu_is_shared(another_process):
    x, weight = randn(8192, 256, dtype=BF16), randn(16384, 256, dtype=BF16)
    plain, quantised = calls.dense(x, weight.T), tritongemm.quantize(weight, "int4")
    for call, kernel, warps in (
        (plain, "specialised", 4),
        (plain, "specialised", 8),
        (call_of(tritongemm.linear, x, quantised), "specialised_packed", 8),
    ):
        configs = every_tile(calls.problem_of(call))
        call = call._replace(
            config=next(x for x in configs if (x.kernel, x.warps) == (kernel, warps))
        )
        first = calls.run(call)
        assert not sum((calls.run(call) != first).any() for _ in range(300))


@pytest.mark.parametrize("shift", [0, 1])
def test_a_symmetric_long_sum_is_left_to_other_kernels(shift):
    x, y = operands(256, 256, 2048, shift=shift)
    assert has_it(calls.dense(x, y, out_dtype=F32))
    assert not has_it(calls.dense(x, x.T, out_dtype=F32))


def test_batch_invariance_leaves_out_only_the_long_sums():
    a, b = operands(256, 256, 2048)
    with tritongemm.options(batch_invariant=True):
        assert has_it(calls.fused(a, b, activation="gelu"))
        assert not has_it(calls.dense(a, b, out_dtype=F32))
