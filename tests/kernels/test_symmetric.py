"""x @ x.T: one triangle is computed, and the result is exactly symmetric."""

from dataclasses import replace

import pytest
import torch

import tritongemm
from tests import calls
from tests.calls import problem_of, run
from tests.forcing import check, operands, pick
from tests.reference import ON_GPU, assert_right, randn
from tritongemm import rewrites
from tritongemm.kernels import KERNELS
from tritongemm.spec.config import Config
from tritongemm.tuning import candidates, sample
from tritongemm.tuning.cost import estimates

F32, BF16 = torch.float32, torch.bfloat16
MIRRORING = [
    (Config("general", 64, 32, 128, 4, 4), BF16, None),
    (Config("general", 32, 32, 32, 3, 4), torch.float64, None),
    (Config("persistent", 64, 128, 64, 4, 4), BF16, None),
    (Config("persistent", 128, 256, 64, 4, 8), torch.float16, None),
    (Config("persistent", 64, 64, 64, 6, 4, repack=True), F32, "tf32"),
    (Config("split_float32", 128, 64, 32, 3, 4), F32, "bf16x6"),
    (Config("split_float32", 64, 64, 64, 3, 4), F32, "fp16x3"),
    (Config("split_in_loop", 64, 32, 32, 4, 4), F32, "bf16x6"),
]


@pytest.fixture(autouse=True)
def _always_a_triangle(monkeypatch, cold):
    """Even where it saves no wave, so that small sizes test it."""
    for kernel in KERNELS.values():
        monkeypatch.setattr(kernel, "sums_symmetrically", False)


def mirroring(call, config):
    problem = problem_of(call)
    if not candidates.is_legal(problem, config):
        pytest.skip("not legal on this GPU")
    assert rewrites.inner_problem(problem, config).triangular
    return call._replace(config=config)


@pytest.mark.parametrize(("config", "dtype", "precision"), MIRRORING, ids=str)
@pytest.mark.parametrize("squares", [1, 2, 3, *[18, 19] * ON_GPU])
def test_every_kernel(config, dtype, precision, squares):
    layout = "TN" if squares % 2 or config.repack else "NN"
    x, _ = operands(squares * config.square_side - 24, 8, 72, dtype, layout)
    mirroring(calls.dense(x, x.T, precision=precision), config)
    check(config, x, x.T, precision=precision)
    result = tritongemm.plan(x, x.T, precision=precision, config=config)(x, x.T)
    assert torch.equal(result, result.T) or (dtype == torch.float64 and not ON_GPU)


@pytest.mark.parametrize("squares", [4, 5, 10])
def test_each_pair_of_squares_is_computed_once(squares):
    x, config = randn(16 * squares, 8, dtype=BF16), Config("general", 16, 16, 16, 2, 1)
    assert rewrites.tiles(problem_of(calls.dense(x, x.T)), config) == squares * (squares + 1) // 2
    check(config, x, x.T)


@pytest.mark.parametrize(("config", "dtype", "precision"), MIRRORING[::2] + MIRRORING[5:6], ids=str)
def test_an_addend_that_is_not_symmetric_is_added_once_in_place(config, dtype, precision):
    x, total = randn(40, 200, dtype=dtype).T, randn(200, 200, dtype=dtype)
    before = total.clone()
    run(mirroring(calls.dense(x, x.T, total, 0.5, 2, precision=precision), config), out=total)
    assert_right(total, x, x.T, before, alpha=0.5, beta=2, precision=precision)


@pytest.mark.parametrize(("config", "dtype", "precision"), MIRRORING[::2], ids=str)
def test_a_batch_with_k_split_and_a_bias(config, dtype, precision):
    x, bias = randn(2, 136, 264, dtype=dtype), randn(136, dtype=dtype)
    call = mirroring(calls.dense(x, x.mT, bias, precision=precision), replace(config, splits=2))
    assert_right(run(call), x, x.mT, bias, precision=precision)


def test_one_copy_serves_both_sides(launches):
    x = randn(100, 99, dtype=BF16)
    check(pick(x, x.T, "persistent", repack=True), x, x.T)
    check(pick(x.float(), x.T.float(), "split_float32"), (y := x.float()), y.T)
    assert launches == ["repack", "persistent", "float32_pieces", "split_float32"]


def test_only_a_transpose_of_the_same_memory_counts():
    x, y = randn(48, 48), randn(48, 48)
    for a, b, is_symmetric in [
        (x, x.T, True),
        (x, y.T, False),
        (x.T, x, True),
        (x, x, False),
        (x[:24], x[24:].T, False),
        (x[:24], x[:32].T, False),
    ]:
        assert problem_of(calls.dense(a, b)).is_symmetric == is_symmetric
        assert_right(tritongemm.matmul(a, b), a, b)
    assert problem_of(calls.fused(x, x.T, None, "relu")).is_symmetric


def test_under_override_with_gradients(launches):
    x = randn(72, 40, grad=True)
    with tritongemm.override():
        gram = x @ x.T
        (grad,) = torch.autograd.grad(gram.sum(), x)
    assert torch.equal(gram, gram.T)
    torch.testing.assert_close(grad, 2 * x.sum(0).expand_as(x))
    assert launches


def test_it_is_tuned_as_a_triangle(timings):
    x = randn(136, 64, dtype=BF16)
    assert_right(tritongemm.matmul(x, x.T), x, x.T)
    assert [problem.is_symmetric for problem in timings] == [True]


def test_a_large_one_has_a_symmetric_sample_and_does_half_the_work():
    x = calls.meta(16384, 8192)
    problem = rewrites.triangle.recognised(calls.described(90, calls.dense(x, x.T)))
    config = estimates.ranked(problem)[0]
    assert sample.of(problem).is_symmetric
    assert rewrites.tiles(problem, config) < 0.52 * config.most_tiles(problem)
