"""With `batch_invariant=True`, a row's bits depend on nothing but the row and the weights."""

import pytest
import torch

import tritongemm
from tests import calls
from tests.calls import run
from tests.reference import assert_right, randn

MODES = pytest.mark.parametrize(
    ("dtype", "precision"),
    [
        (torch.bfloat16, None),
        (torch.float16, None),
        (torch.float32, None),
        (torch.float32, "tf32"),
        (torch.float64, None),
    ],
)


@pytest.fixture(autouse=True)
def _invariant():
    with tritongemm.options(batch_invariant=True):
        yield


@MODES
def test_k_is_never_split(dtype, precision):
    a, b = randn(12, 4096, dtype=dtype), randn(4096, 16, dtype=dtype)
    plan = tritongemm.plan(a, b, precision=precision)
    assert {config.splits for config in plan.candidates} == {1}
    assert_right(plan(a, b), a, b, precision=precision)
    with tritongemm.options(batch_invariant=False):
        assert tritongemm.plan(a, b, precision=precision).config.splits > 1


# The interpreter's dot is NumPy's, whose order of summing follows the tile: only a GPU can tell.
@pytest.mark.gpu
@MODES
def test_any_number_of_rows_at_any_position(dtype, precision):
    x, weight, bias = (randn(*shape, dtype=dtype) for shape in ((8192, 1000), (520, 1000), (520,)))
    expected = tritongemm.linear(x, weight, bias, precision=precision)
    assert_right(expected, x, weight.T, bias, precision=precision)
    for rows in (*range(1, 18), 31, 64, 100, 128, 255, 512, 1000, 2048, 4097, 8191):
        start = (8192 - rows) // 3
        result = tritongemm.linear(x[start : start + rows], weight, bias, precision=precision)
        assert torch.equal(result, expected[start : start + rows])


@pytest.mark.gpu
@MODES
@pytest.mark.parametrize("rows", [5, 200])
def test_any_outcome_of_tuning(dtype, precision, rows):
    a, b, bias = (randn(*shape, dtype=dtype) for shape in ((rows, 1000), (520, 1000), (520,)))
    call = calls.dense(a, b.T, bias, 0.3, 0.7, precision=precision)
    expected = run(call)
    configs = tritongemm.plan(a, b.T, precision=precision).candidates
    results = {c: run(call._replace(config=c)) for c in configs}
    assert len(results) > 1
    assert not [str(c) for c, result in results.items() if not torch.equal(result, expected)]
