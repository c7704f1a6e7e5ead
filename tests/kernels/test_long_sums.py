"""No accumulator sums so many terms that the tensor cores' truncation shows."""

import math

import pytest
import torch

import tritongemm
from tests import calls
from tests.calls import described, meta, run
from tests.forcing import check, operands
from tests.reference import DEVICE, assert_fused, randn
from tritongemm import rewrites
from tritongemm.kernels.device import long_sums
from tritongemm.spec.config import Config
from tritongemm.tuning.cost import estimates

F16, F32 = torch.float16, torch.float32
CARRYING = [
    Config("general", 64, 32, 64, 4, 4, unroll=2),
    Config("persistent", 64, 32, 128, 4, 4),
    Config("persistent", 64, 192, 64, 6, 4),
    Config("thin", 1, 512, 1, 1, 4, 8),
]


def legal(config, a, b):
    if not calls.cache.candidates.is_legal(calls.problem_of(calls.dense(a, b)), config):
        pytest.skip("not legal on this GPU")
    return config


@pytest.mark.parametrize("config", CARRYING, ids=str)
def test_a_carry_loses_nothing_and_keeps_infinities(config):
    a, b = operands(2, 168, 2104, F16)
    check(legal(config, a, b), a, b, out_dtype=F32)
    a[0, 0], b[0] = math.inf, 1
    result = tritongemm.plan(a, b, out_dtype=F32, config=config)(a, b)
    assert result[0].isposinf().all()
    assert result[1].isfinite().all()


@pytest.mark.parametrize("kernel", ["general", "persistent"])
def test_a_gated_product_carries_both_sums(kernel, monkeypatch, cold):
    monkeypatch.setattr(long_sums, "_longest", lambda _: 256)
    a, b, up = (randn(rows, 600, dtype=F16) / 4 for rows in (16, 24, 24))
    call = calls.fused(a, b.T, None, "silu", up.T)
    configs = [c for c in estimates.ranked(calls.problem_of(call)) if c.kernel == kernel]
    if not configs:
        pytest.skip("needs TMA")
    assert_fused(run(call, config=configs[0]), a, b.T, None, "silu", up.T)


@pytest.mark.parametrize(("out_dtype", "longest"), [(F32, 2**10), (F16, 2**15)])
def test_the_bound_follows_the_result_even_through_a_split(out_dtype, longest):
    problem = described(
        90, calls.dense(meta(64, 2**23).half(), meta(2**23, 64).half(), out_dtype=out_dtype)
    )
    for config in estimates.ranked(problem):
        steps = long_sums.period(rewrites.inner_problem(problem, config), config)
        assert (steps or config.steps(problem)) * config.block_k * config.unroll <= longest


@pytest.mark.gpu
@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.parametrize(
    ("size", "k"), [(1, 2**23), (16, 2**23), (64, 2**17), (2048, 8192), (256, 1024)]
)
@pytest.mark.parametrize("equal", [False, True])
def test_positive_terms_stay_within_1e_5(size, k, invariant, equal):
    a, b = (torch.rand(size, k, device=DEVICE).half() for _ in range(2))
    a, b = (a.fill_(0.1), b.fill_(0.7)) if equal else (a, b)
    with tritongemm.options(batch_invariant=invariant):
        result = tritongemm.matmul(a, b.T, out_dtype=F32)
    exact = a.double() @ b.double().T
    assert ((result - exact) / exact).abs().max() < 1e-5


@pytest.mark.gpu
def test_every_config_carries_at_the_same_terms():
    a, b = randn(40, 3000, dtype=F16), randn(136, 3000, dtype=F16).T
    with tritongemm.options(batch_invariant=True):
        call = calls.dense(a, b, out_dtype=F32)
        first, *others = (
            run(call, config=c) for c in estimates.ranked(calls.problem_of(call))[::3]
        )
    assert others
    assert all(torch.equal(first, other) for other in others)
