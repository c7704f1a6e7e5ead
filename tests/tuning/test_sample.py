"""What is timed in place of a large problem is small, and runs the same configs."""

import pytest
import torch

from tests import calls
from tests.calls import described, meta
from tritongemm.tuning import sample
from tritongemm.tuning.candidates import is_legal
from tritongemm.tuning.cost import estimates

ENDS = meta(8, dtype=torch.int32)
BYTES = meta(16385, 16384, dtype=torch.int8)
SCALES = meta(16385, 128, dtype=torch.float32), meta(128, 129, dtype=torch.float32)
CALLS = {
    "a view": calls.dense(meta(64, 8192, 4096)[:, -1], meta(4096, 4096).T),
    "a stepped view": calls.dense(meta(8192, 65536)[::2, 1::64], meta(1024, 4099)),
    "long": calls.dense(meta(32, 2**24), meta(2**24, 32)),
    "tall": calls.dense(meta(2**24, 72), meta(72, 8), meta(2**24, 8)),
    "large": calls.fused(
        meta(16384, 16384), meta(16384, 16384).T, None, "silu", meta(16384, 16384).T
    ),
    "batched": calls.dense(meta(64, 1, 512, 512), meta(2048, 512, 512)),
    "experts": calls.grouped(meta(16384, 4096), meta(8, 14336, 4096).mT, ENDS),
    "long groups": calls.grouped(meta(2**24, 8).T, meta(2**24, 8), ENDS),
    "blocks": calls.scaled(BYTES, BYTES.T, *SCALES),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_small_and_alike(call):
    problem = described(90, call)
    timed = sample.of(problem)
    assert sample.input_bytes(timed) <= sample.MAX_INPUT_BYTES
    assert timed.k * min(timed.m * timed.n, 64) <= sample.MAX_K * 64
    layouts = ([*sample.inputs(x), *x.epilogue.outputs] for x in (problem, timed))
    for x, y in zip(*layouts, strict=True):
        assert y.nbytes <= x.nbytes
        if len(x.shape) > 2:
            assert (x.regular, x.column_major, x.is_full) == (y.regular, y.column_major, y.is_full)
    assert all(is_legal(timed, config) for config in estimates.short_list(problem))


def test_a_small_problem_is_timed_as_it_is():
    problem = calls.plain(90, 16, 14336, 4096)
    assert sample.of(problem).operands == problem.operands


def test_k_stays_whole_where_the_epilogue_reads_more_than_the_loop():
    x, weight = meta(16384, 2048), meta(16384, 2048).T
    plain, with_residual = (
        sample.of(described(90, calls.fused(x, weight, None, "silu", residual=residual)))
        for residual in (None, meta(16384, 16384))
    )
    assert (plain.k, with_residual.k) == (1024, 2048)
