"""What is compiled ahead is what later calls turn out to want."""

import pytest
import torch

from tests import calls
from tests.calls import meta
from tests.tuning.test_ranking import KINDS, layer, on_h100
from tritongemm.runtime import ahead, loading
from tritongemm.tuning import evidence, ranking, store
from tritongemm.tuning.cost import estimates


@pytest.fixture
def asked(monkeypatch):
    """The keys of the binaries that the workers are asked for."""
    keys = set()

    def start_compiling(problem, configs):
        keys.update(key for x in configs for key in loading.specialisations(problem, x))
        return []

    evidence.forget()
    ahead.forget()
    monkeypatch.setattr(loading, "start_compiling", start_compiling)
    return keys


def wanted(problem, configs=None):
    configs = configs or [ranking.best(problem, evidence.of(problem))]
    return {key for config in configs for key in loading.specialisations(problem, config)}


def test_a_buckets_other_lengths(asked):
    ahead.compile_for_bucket(layer(1100))
    needs = [wanted(layer(m)) for m in range(1030, 1536, 25)]
    assert len(set().union(*needs)) > 1
    assert sum(x <= asked for x in needs) >= 0.9 * len(needs)
    assert len(asked) <= 12


@pytest.mark.parametrize(
    ("make", "timed", "unseen"),
    [
        (lambda m: layer(m, 4099, 1024), 37, 48),  # Rows in eights, or not.
        (lambda m: on_h100(calls.dense(meta(m, 1024).float(), meta(1024, 16).float())), 130, 256),
    ],
    ids=["in eights", "short enough to prefetch"],
)
def test_the_other_binaries_of_a_timed_winner(make, timed, unseen, asked):
    problem = make(timed)
    winner = next(x for x in estimates.ranked(problem) if (x.kernel, x.splits) == ("general", 1))
    seconds = {
        x: estimates.gpu_seconds(problem, x) for x in estimates.short_list(problem) if x != winner
    }
    evidence.record(problem, store.Entry(problem.sizes, {winner: 1e-7} | seconds))
    ahead.compile_for_bucket(problem)
    assert wanted(problem) != wanted(make(unseen)) <= asked


def test_a_models_other_layers_once_a_second_is_timed(asked):
    first, second = layer(37, 2048, 2048), layer(37, 512, 2048)
    ahead.compile_for_family(first, ranking.short_list(first))
    assert not asked
    ahead.compile_for_family(second, ranking.short_list(second))
    later = layer(1, 2048, 8192)
    assert wanted(later, ranking.short_list(later)) <= asked
    assert len(asked) < 50


def test_a_trained_layers_gradients(asked):
    ahead.compile_for_gradients(layer(700, 4864, 896, torch.float32))
    assert not asked
    ahead.compile_for_gradients(layer(700, 4864, 896))
    gradients = KINDS["input gradient"](700, 896, 4864), KINDS["weight gradient"](700, 4864, 896)
    assert set().union(*map(wanted, gradients)) == asked
