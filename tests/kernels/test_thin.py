"""The kernel for products that are bound by memory, and the rewrites that serve such shapes."""

import pytest
import torch

import tritongemm
from tests import calls
from tests.calls import described, meta, run
from tests.forcing import LAYOUTS, check, operands
from tests.reference import DTYPES, Guarded, assert_right, randn
from tritongemm import rewrites
from tritongemm.kernels import thin
from tritongemm.runtime.launching import linking
from tritongemm.spec.config import Config
from tritongemm.spec.program import Descriptor, Pointer
from tritongemm.tuning.cost import estimates

F32, BF16 = torch.float32, torch.bfloat16
TILES = [Config("thin", *tile) for tile in thin.TILES["any"]]


@pytest.mark.parametrize(("index", "config"), list(enumerate(TILES)), ids=str)
@pytest.mark.parametrize("shift", [0, 1])
def test_every_tile(index, config, shift, launches):
    sides = [config.block_m, config.block_n, config.block_k * config.unroll]
    shortest = sides.index(min(sides))
    sizes = [min(x + 2, 8) if dim == shortest else x + 8 for dim, x in enumerate(sides)]
    a, b = operands(*sizes, DTYPES[(index + shift) % 4], LAYOUTS[index % 4], shift=shift)
    check(config, a, b, shift=shift)
    assert launches == ["thin"]


def stacking(**changes):
    return Config(**vars(max(TILES, key=lambda config: config.block_m)) | changes)


@pytest.mark.parametrize("shape", [(3, 3, 3), (1, 1, 40), (5, 9, 2), (3, 1, 3)], ids=str)
@pytest.mark.parametrize("batch", [(101,), (7, 13)], ids=str)
@pytest.mark.parametrize("swap", [False, True])
def test_many_matrices_share_a_block(shape, batch, swap):
    a, b = operands(*shape, F32, "NT", batch)
    b = b[:, :1] if len(batch) == 2 else b
    config = stacking(swap=swap)
    assert rewrites.tiles(calls.problem_of(calls.dense(a, b)), config) < a[..., 0, 0].numel() / 4
    check(config, a, b)


@pytest.mark.parametrize("bias_shape", [(), (3,), (5, 1), (5, 3), (67, 5, 3)], ids=str)
@pytest.mark.parametrize("splits", [1, 2])
def test_stacked_matrices_have_their_own_addends(bias_shape, splits):
    (a, b), bias = operands(5, 3, 19, F32, batch=(67,)), randn(*bias_shape)
    out = Guarded(67, 5, 3, dtype=F32, fill=False)
    run(calls.dense(a, b, bias, 0.5, 2), config=stacking(splits=splits), out=out.tensor)
    assert_right(out.tensor, a, b, bias, alpha=0.5, beta=2)
    out.assert_intact()


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((1, 2**24), (2**24, 1)),
        ((2**23, 3), (3, 3)),
        ((8192, 8192), (8192, 1)),
        ((2**20, 3, 3), (2**20, 3, 3)),
        ((2**18, 1, 128), (2**18, 128, 1)),
    ],
    ids=str,
)
def test_it_is_the_first_choice(a, b):
    problem = described(90, calls.dense(meta(*a, dtype=F32), meta(*b, dtype=F32)))
    assert estimates.ranked(problem)[0].kernel == "thin"


def test_a_batch_of_vectors_through_one_matrix_is_one_product():
    a, b, bias = randn(40, 24), randn(33, 24, 1), randn(40, 1)
    call = calls.dense(a, b, bias)
    problem = calls.problem_of(call)
    assert (problem.batch, problem.m, problem.n) == (1, 40, 33)
    assert_right(run(call), a, b, bias)


@pytest.mark.parametrize("splits", [1, 2])
def test_a_copy_joins_a_sliced_batch_into_one_product(splits, launches):
    x, weight, bias = (randn(*shape, dtype=BF16) for shape in ((9, 6, 136), (40, 136), (40,)))
    call = calls.dense(x[:, 1:], weight.T, bias)
    config = Config("general", 64, 64, 64, 4, 4, splits=splits, repack=True)
    assert rewrites.inner_problem(calls.problem_of(call), config).m == 45
    assert_right(run(call, config=config), x[:, 1:], weight.T, bias)
    assert launches[:2] == ["repack", "general"]


def workspace_bytes(problem, config):
    places = linking.Places()
    for launch in rewrites.program(problem, config, estimates.for_strip):
        for x in linking.leaves(launch):
            if isinstance(x, Pointer | Descriptor):
                places(x.address)
    return places.workspace_bytes


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((2**24, 3), (3, 3)),
        ((2**22, 3, 3), (2**22, 3, 3)),
        ((2**24, 1, 1), (2**24, 1, 9)),
        ((9, 2**23), (2**23, 9)),
        ((2**20, 17, 17), (2**20, 17, 17)),
    ],
    ids=str,
)
def test_no_choice_takes_more_than_twice_the_operands_and_64_mb(a, b, dtype):
    a, b = meta(*a, dtype=dtype), meta(*b, dtype=dtype)
    problem = described(90, calls.dense(a, b))
    most = max(workspace_bytes(problem, config) for config in estimates.ranked(problem))
    assert most <= 2 * (a.nbytes + b.nbytes) + 64 * 2**20


def test_batch_invariance_rules_it_out():
    with tritongemm.options(batch_invariant=True):
        plan = tritongemm.plan(randn(1, 64), randn(64, 64))
    assert "thin" not in {config.kernel for config in plan.candidates}
