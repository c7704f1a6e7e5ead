"""The checks of the `reductions` suite, with torch's own functions in place of ours."""

import math
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import tritongemm
from perf.measuring import checking, runner, timing
from perf.suites import reductions
from perf.suites.catalog import SUITES

SMALL = {case.mode: case for case in SUITES["reductions"].small}
RIGHT_LOG_PROBS = reductions._eager_log_probs


@pytest.fixture(autouse=True)
def _quick_and_in_several_chunks(monkeypatch):
    monkeypatch.setattr(timing, "TOTAL_SECONDS", 0)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setitem(sys.modules, "flashlib", None)
    monkeypatch.setattr(checking, "EXACT_ROWS", 7)
    # Fewer than argmin's 48 rows, yet enough that one has its best among the columns that are lost.
    monkeypatch.setattr(checking, "SAMPLED_ROWS", 40)
    monkeypatch.setattr(checking, "EXACT_COLUMNS", 64)


def use_epilogue(monkeypatch, apply):
    """Replace our epilogues by `apply(function, product, *args)`, on a float32 product."""

    def epilogue(function):
        return lambda a, b, *args: apply(function, a.float() @ b.float(), *args)

    monkeypatch.setattr(tritongemm, "epilogue", epilogue)


def use_log_probs(monkeypatch, change):
    def log_probs(*head):
        return change(*RIGHT_LOG_PROBS(*head))

    monkeypatch.setattr(tritongemm, "linear_log_probs", log_probs, raising=False)


def measured(mode, run=None):
    suite = replace(SUITES["reductions"], shapes=[SMALL[mode]])
    (job,) = reductions.jobs(suite, run or runner.Run()).values()
    return {row["provider"]: row for row in job()}


def assert_only_ours_fails(rows):
    assert rows["eager torch"]["check"] == "pass"
    assert rows["tritongemm"]["check"] == "FAIL"
    assert math.isnan(rows["tritongemm"]["µs"])


@pytest.mark.parametrize("mode", SMALL)
def test_right_results_pass_whether_or_not_the_product_is_rounded(mode, monkeypatch):
    use_epilogue(monkeypatch, lambda f, *args: f(*args))
    use_log_probs(monkeypatch, lambda *results: results)
    rows = measured(mode)
    assert rows["eager torch"]["check"] == rows["tritongemm"]["check"] == "pass"
    assert all(row["µs"] > 0 for row in rows.values())
    assert ("four products" in rows) == (mode == "log-probs")


def without_last_columns(function, product, *args):
    return function(torch.cat([product[:, :-8], product[:, -8:] * 0], dim=1), *args)


WRONG_EPILOGUES = {
    "the norms are ignored": ("argmin", lambda f, product, norms: f(product, 0 * norms)),
    "argmin loses columns": ("argmin", without_last_columns),
    "logsumexp loses columns": ("logsumexp", without_last_columns),
    "top-k loses columns": ("top 10", without_last_columns),
    "the indices are off by one": ("top 10", lambda f, x: (f(x).values, f(x.roll(1, 1)).indices)),
    "the values are scaled": ("top 100", lambda f, x: f(1.03 * x)),
    "the rows stand for the columns": ("contrastive", lambda f, *args: (f(*args)[0],) * 2),
    "there is no gradient": ("contrastive", lambda f, x, scale: f(x.detach(), scale)),
}


@pytest.mark.parametrize("mistake", WRONG_EPILOGUES)
def test_a_wrong_reduction_fails(mistake, monkeypatch):
    mode, apply = WRONG_EPILOGUES[mistake]
    use_epilogue(monkeypatch, apply)
    assert_only_ours_fails(measured(mode))


@pytest.mark.parametrize(
    "change",
    [
        lambda log_probs, entropy: (log_probs, entropy + 0.1),
        lambda log_probs, entropy: (log_probs, entropy.detach() + 0 * entropy),
        lambda log_probs, entropy: (log_probs.detach() + 0 * log_probs, entropy),
        lambda log_probs, entropy: (log_probs + torch.nan, entropy),
    ],
)
def test_wrong_log_probs_or_gradients_fail(change, monkeypatch):
    use_log_probs(monkeypatch, change)
    assert_only_ours_fails(measured("log-probs"))


@pytest.mark.parametrize(
    ("indices", "error"),
    [
        ([2, 0], 0),
        ([0, 2], 0.25),
        ([2, 1], 4),
        ([2, 2], math.inf),
        ([2, 3], math.inf),
        ([2, -3], math.inf),
        ([2], math.inf),
    ],
)
def test_indices_are_judged_by_their_scores(indices, error):
    scores = torch.tensor([[5, 1, 5.25]])
    assert checking.ranking_error(torch.tensor([indices]), scores, count=2) == error


def test_flashlibs_distances_are_checked_as_products(monkeypatch):
    def flash_knn(queries, keys, k):
        distances, indices = torch.cdist(queries.float(), keys.float()).topk(k, largest=False)
        return distances.square(), indices.int()

    monkeypatch.setitem(sys.modules, "flashlib", SimpleNamespace(flash_knn=flash_knn))
    workload = reductions._top(SMALL["top 10"], count=10, with_flashlib=True)
    assert workload.error(workload.calls["FlashLib"]()) <= workload.tolerance


def test_a_peer_that_runs_out_of_memory_is_skipped_with_a_note(monkeypatch):
    def too_large(*_):
        raise torch.OutOfMemoryError

    use_epilogue(monkeypatch, lambda f, *args: f(*args))
    monkeypatch.setattr(reductions, "compiled", lambda _: {"torch.compile": too_large})
    run = runner.Run()
    rows = measured("argmin", run)
    assert rows["tritongemm"]["ratio"] > 0
    assert math.isnan(rows["torch.compile"]["µs"])
    assert run.skipped == [
        "FlashLib: flashlib is not installed",
        "torch.compile at 48×80×32 NT, bfloat16 argmin: does not fit in memory",
    ]
