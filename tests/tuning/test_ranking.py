"""Each size gets its own config, quickly, and whichever size came first."""

import random
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

import tritongemm
from tests import calls
from tests.calls import described, meta
from tests.weights.making import call_of
from tritongemm import rewrites
from tritongemm.compat import dispatcher
from tritongemm.compat.compiler import HAS_GLUON
from tritongemm.kernels import KERNELS
from tritongemm.spec.config import Config
from tritongemm.spec.device import Costs
from tritongemm.tuning import candidates, evidence, ranking, store
from tritongemm.tuning.cost import estimates, fitted, hopper, screening
from tritongemm.tuning.evidence import Evidence

H100 = replace(calls.gpu(90), sms=132, tile_costs=tuple(hopper.TILES.items()))
NOTHING = Evidence({})


def on_h100(call):
    return replace(described(90, call), device=H100)


def layer(m, n=4096, k=4096, dtype=torch.bfloat16):
    return on_h100(calls.dense(meta(m, k, dtype=dtype), meta(n, k, dtype=dtype).T))


def quantized(m, n, k, **options):
    def is_plain(tensors):  # Meta tensors are not.
        return not any(isinstance(x, tritongemm.QuantizedWeight) for x in tensors)

    weight = tritongemm.quantize(meta(n, k), **options)
    with patch.object(dispatcher, "is_plain", is_plain):
        return on_h100(call_of(tritongemm.linear, meta(m, k), weight))


KINDS = {
    "forward": layer,
    "input gradient": lambda m, n, k: on_h100(calls.dense(meta(m, k), meta(k, n))),
    "weight gradient": lambda m, n, k: on_h100(calls.dense(meta(m, n).T, meta(m, k))),
    "unaligned": lambda m, n, k: layer(m, n + 1, k + 3),
    "float32": lambda m, n, k: layer(m, n, k, torch.float32),
    "gated": lambda m, n, k: on_h100(
        calls.fused(meta(m, k), meta(n, k).T, None, "silu", up=meta(n, k).T)
    ),
    "experts": lambda m, n, k: on_h100(
        calls.grouped(meta(m, k), meta(8, n, k).mT, meta(8, dtype=torch.int32))
    ),
    "int4": lambda m, n, k: quantized(m, n, k, format="int4"),
    "fp8 activations": lambda m, n, k: quantized(m, n, k, format="fp8", activations="fp8"),
}


@pytest.fixture(autouse=True)
def _nothing_known(cold):
    screening.clear()


def best(problem, known=NOTHING):
    return next(ranking.best_first(problem, known))


def waves(problem, config):
    return rewrites.tiles(problem, config) / problem.device.sms


@pytest.mark.parametrize("kind", KINDS)
def test_the_screen_finds_the_models_choice_without_listing_the_candidates(kind):
    draw = random.Random(kind)
    for _ in range(12):
        m, n, k = round(2 ** draw.uniform(4, 12)), *draw.sample([896, 2048, 3584, 14336], 2)
        problem = KINDS[kind](m, n, k)
        with patch.object(candidates, "candidates", None):
            found = best(problem)
        exact = estimates.ranked(problem)[0]
        seconds = [ranking.expected(problem, x, NOTHING) for x in (found, exact)]
        assert seconds[0] <= 1.05 * seconds[1], f"{problem}: [{found}] for [{exact}]"


def test_sizes_of_one_bucket_get_tiles_that_fill_their_waves_in_any_order():
    problems = [layer(m) for m in range(1030, 1537, 46)]
    assert len({store.name(x) for x in problems}) == 1
    upward = [best(x) for x in problems]
    screening.clear()
    assert [best(x) for x in reversed(problems)] == upward[::-1]
    assert len(set(upward)) > 1
    for problem, config in zip(problems, upward, strict=True):
        assert config.peel or -waves(problem, config) % 1 < 0.35


@pytest.mark.skipif(not HAS_GLUON, reason="the tile that is 224 wide needs Gluon")
def test_a_huge_product_gets_a_small_tile_only_in_one_wave():
    assert best(layer(8192, 4096, 128256)).block_n == 256
    assert best(layer(4096, 896, 151936)).block_n == 224


def test_a_timed_winner_is_kept_at_its_size_and_dropped_where_it_starts_another_wave():
    timed, other = layer(1280, 1280, 1280), layer(1536, 1536, 1536)
    winner = Config("persistent", 128, 128, 64, 5, 4)
    seconds = {x: estimates.gpu_seconds(timed, x) for x in [winner, *estimates.short_list(timed)]}
    seconds[winner] = 0.95 * min(seconds.values())
    evidence.record(timed, store.Entry(timed.sizes, seconds))
    evidence.forget()
    assert best(timed, evidence.of(timed)) == winner
    assert waves(timed, winner) < 1 < waves(other, winner)
    assert best(other, evidence.of(other)) != winner


def test_what_the_model_underrates_wins_at_nearby_sizes_too():
    timed, nearby = layer(32), layer(24)
    *others, underrated = estimates.short_list(timed)
    seconds = {x: estimates.gpu_seconds(timed, x) for x in others}
    seconds = {underrated: 0.6 * min(seconds.values())} | seconds
    evidence.record(timed, store.Entry(timed.sizes, seconds))
    assert best(nearby, evidence.of(nearby)) == underrated != best(nearby)


def test_a_disturbed_timing_neither_replaces_a_good_one_nor_outlasts_its_process():
    problem = layer(700)
    good, *_, slow = estimates.ranked(problem)
    disturbed = store.Entry(problem.sizes, {slow: 1e-6}, is_disturbed=True)
    evidence.record(problem, disturbed)
    assert best(problem, evidence.of(problem)) == slow
    evidence.forget()
    assert best(problem, evidence.of(problem)) == good
    evidence.record(problem, clean := store.Entry(problem.sizes, {good: 1e-4}))
    evidence.record(problem, disturbed)
    assert store.read(problem) == clean


def test_a_ragged_slice_of_an_aligned_matrix_makes_the_same_screen_as_a_ragged_matrix():
    whole = layer(200, 256, 4001)
    sliced = on_h100(calls.dense(meta(200, 4104)[:, :4001], meta(256, 4104)[:, :4001].T))
    assert screening.of(sliced).configs == screening.of(whole).configs


@pytest.mark.parametrize("arch", calls.SHARED_KB)
def test_every_gpu_gets_finalists(arch):
    problem = calls.plain(arch, 300, 1024, 1024)
    assert any(candidates.is_choosable(problem, x) for x in screening.finalists(problem))


def test_only_large_plain_products_on_a_measured_gpu_go_untimed():
    assert ranking.is_well_modelled(layer(129))
    assert ranking.is_well_modelled(KINDS["weight gradient"](74, 896, 4864))
    others = [KINDS[x](700, 4096, 4096) for x in ("unaligned", "float32", "gated", "int4")]
    others += [layer(128), layer(512, 512, 512), calls.plain(80, 700, 4096, 4096)]
    assert not any(map(ranking.is_well_modelled, others))


def test_the_measured_tiles_are_the_kernels_own():
    measured = {x for x in hopper.TILES if HAS_GLUON or not x.startswith("specialised")}
    listed = candidates.every_tile(layer(4096))
    listed += KERNELS["specialised_packed"].listed(2) if HAS_GLUON else []
    assert measured <= {x.tile_name for x in listed}
    assert measured <= set(fitted.TILE_NAMES)


def test_faster_memory_shortens_only_what_it_bounds():
    h200 = replace(H100, costs=Costs().for_memory(4.8e12))
    few, many = (
        estimates.gpu_seconds(replace(x, device=h200), best(x)) / estimates.gpu_seconds(x, best(x))
        for x in (layer(16, 14336), layer(4096))
    )
    assert few < 0.85 < 0.99 < many


def test_only_configs_that_cut_k_alike_have_the_same_bits():
    problem, tile = layer(64, k=4160), Config("persistent", 64, 128, 64, 4, 4)
    deeper = Config("persistent", 64, 64, 128, 6, 4, swap=True)

    def are_alike(splits, other_splits):
        pair = replace(tile, splits=splits), replace(deeper, splits=other_splits)
        return ranking.have_same_bits(problem, *pair)

    assert [are_alike(1, 1), are_alike(3, 3), are_alike(2, 2), are_alike(1, 3)] == [1, 1, 0, 0]
    wide = layer(64, dtype=torch.float32)
    assert not ranking.have_same_bits(wide, *estimates.ranked(wide)[:2])


def test_screens_stay_bounded(monkeypatch):
    monkeypatch.setattr(screening, "MAX_SCREENS", 2)
    for m in 200, 400, 800, 1600:
        best(layer(m))
        assert 0 < len(screening._screens) <= 2


@pytest.mark.skipif(not HAS_GLUON, reason="the slow kernel is written in Gluon")
def test_few_tokens_do_not_wait_for_a_slow_kernel_that_is_not_expected_to_win():
    head = layer(1, 128256, 2048)
    assert any(map(ranking.compiles_slowly, estimates.short_list(head)))
    assert not any(map(ranking.compiles_slowly, ranking.short_list(head)))
    assert any(map(ranking.compiles_slowly, ranking.short_list(KINDS["gated"](8192, 4864, 896))))
