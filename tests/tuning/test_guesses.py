"""What is compiled ahead is what later calls turn out to want."""

import pytest
import torch

from tests import calls
from tests.calls import meta
from tests.tuning.test_ranking import KINDS, NOTHING, layer, on_h100
from tritongemm.runtime import loading
from tritongemm.tuning import evidence, guesses, ranking, store
from tritongemm.tuning.cost import estimates


@pytest.fixture(autouse=True)
def _nothing_timed():
    evidence.forget()


def binaries_of(guessed):
    return set().union(*(wanted(*guess) for guess in guessed))


def wanted(problem, configs=None):
    configs = configs or [ranking.best(problem, evidence.of(problem))]
    return {key for config in configs for key in loading.specialisations(problem, config)}


def test_a_buckets_other_lengths():
    asked = binaries_of(guesses.other_sizes(layer(1100), NOTHING))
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
def test_the_other_binaries_of_a_timed_winner(make, timed, unseen):
    problem = make(timed)
    winner = next(x for x in estimates.ranked(problem) if (x.kernel, x.splits) == ("general", 1))
    seconds = {
        x: estimates.gpu_seconds(problem, x) for x in estimates.short_list(problem) if x != winner
    }
    evidence.record(problem, store.Entry(problem.sizes, {winner: 1e-7} | seconds))
    asked = binaries_of(guesses.other_sizes(problem, evidence.of(problem)))
    assert wanted(problem) != wanted(make(unseen)) <= asked


def test_a_models_other_layers_and_its_head():
    asked = binaries_of(guesses.other_layers(layer(37, 2048, 2048)))
    for later in layer(1, 2048, 8192), layer(1, 128256, 2048):
        assert wanted(later, ranking.short_list(later)) <= asked
    assert len(asked) < 50


def test_a_trained_layers_gradients():
    assert guesses.is_layer(layer(700, 4864, 896))
    assert not guesses.is_layer(layer(700, 4864, 896, torch.float32))
    gradients = KINDS["input gradient"](700, 896, 4864), KINDS["weight gradient"](700, 4864, 896)
    plain = set().union(*map(wanted, gradients))
    assert binaries_of(guesses.gradients(layer(700, 4864, 896))) == plain
    added = wanted(on_h100(calls.dense(meta(700, 4864), meta(4864, 896), meta(700, 896))))
    assert binaries_of(guesses.gradients(KINDS["gated"](700, 4864, 896))) == plain | added != plain
