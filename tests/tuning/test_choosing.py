"""The cost model, the tuner and the store."""

import dataclasses
import itertools
import json
import logging
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

import tritongemm
from tests import calls
from tests.calls import described, meta, plain, problem_of
from tests.reference import ON_GPU, assert_right, ones, python, randn
from tritongemm import matmul
from tritongemm.kernels import KERNELS
from tritongemm.runtime import cache, loading
from tritongemm.tuning import evidence, folder, ranking, store, timing
from tritongemm.tuning.cost import estimates

BF16 = torch.bfloat16


@pytest.fixture
def operands():
    return randn(32, 64, dtype=BF16), randn(64, 32, dtype=BF16)


@pytest.fixture(autouse=True)
def _no_warning_yet(monkeypatch):
    monkeypatch.setattr(folder, "_warned", False)


def restart():
    """Forget what a new process would not know."""
    cache._cache.clear()
    evidence.forget()


def entries():
    return store.files()


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def test_model_knows_the_broad_strokes():
    def first(*shape):
        return estimates.ranked(plain(90, *shape, BF16))[0]

    large = first(8192, 8192, 8192)
    assert large.kernel in ("persistent", "specialised")
    assert (large.splits, large.block_m * large.block_n) == (1, 2**15)
    assert first(64, 64, 65536).splits >= 16
    assert first(4095, 4097, 4099).repack


def test_many_small_matrices_get_a_small_tile():
    first = estimates.ranked(described(90, calls.dense(*[meta(4096, 32, 32)] * 2)))[0]
    assert (first.block_m, first.block_n) == (32, 32)


def test_winner_is_stored_and_reused(timings, operands, caplog):
    with caplog.at_level(logging.INFO, "tritongemm"):
        assert_right(matmul(*operands), *operands)
    winner = tritongemm.plan(*operands).config
    assert f"tuned 32×32×64 NN bfloat16: {winner}" in caplog.text
    restart()
    plan = tritongemm.plan(*operands)
    assert (plan.config, len(timings)) == (winner, 1)
    assert "from the tuning store" in repr(plan)


def test_fastest_wins(timings, operands, monkeypatch):
    def measure(_, programs):
        return timing.Measurement({config: 1 / (i + 1) for i, config in enumerate(programs)})

    monkeypatch.setattr(timing, "measure", measure)
    plan = tritongemm.plan(*operands)
    assert plan.config == estimates.short_list(plan._executable.problem)[-1]


def test_autotune_times_every_candidate(timings):
    a, b = randn(8, 8, dtype=torch.float64), randn(8, 8, dtype=torch.float64)
    plan = tritongemm.plan(a, b)
    assert plan.autotune() == plan.config == next(iter(store.read(timings[0]).seconds))
    assert f"the fastest of {len(plan.candidates)} timed" in repr(plan)
    assert_right(plan(a, b), a, b)


@pytest.mark.parametrize("fault", ["writes nothing", "doubles the result"])
def test_a_wrong_candidate_never_wins(fault, timings, operands, monkeypatch, caplog):
    problem = problem_of(calls.dense(*operands))
    broken, load = estimates.short_list(problem)[0], loading.load

    def sabotaged(problem, configs):
        programs = load(problem, configs)
        if right := programs.get(broken):
            programs[broken] = lambda tensors, numbers: (
                fault == "writes nothing" or right([tensors[0] * 2, *tensors[1:]], numbers)
            )
        return programs

    monkeypatch.setattr(loading, "load", sabotaged)
    assert tritongemm.plan(*operands).config != broken
    assert "gave a wrong result" in caplog.text


def test_tuning_leaves_the_users_tensors_alone(timings):
    c = ones(16, 16)
    tritongemm.addmm(c, ones(16, 16), ones(16, 16), out=c)
    assert timings
    assert (c == 17).all()


def test_nothing_is_timed_when_off_or_deterministic(timings, operands):
    with tritongemm.options(tuning="off"):
        matmul(*operands)
    torch.use_deterministic_algorithms(True)
    try:
        result, plan = matmul(*operands), tritongemm.plan(*operands)
        assert plan.autotune() == plan.candidates[0]
    finally:
        torch.use_deterministic_algorithms(False)
    assert_right(result, *operands)
    assert not timings
    assert not entries()


def test_a_product_too_short_to_time_settles_its_bucket(timings, monkeypatch):
    a, b = randn(64, 64, dtype=BF16), randn(64, 32, dtype=BF16)
    monkeypatch.setattr(ranking, "MIN_TIMED_SECONDS", 1)
    tritongemm.plan(a[:33], b)
    monkeypatch.setattr(ranking, "MIN_TIMED_SECONDS", 0)  # So that the next is not too short.
    restart()
    assert repr(tritongemm.plan(a, b)).endswith("the cost model's first choice)")
    assert not timings


@pytest.mark.parametrize(
    ("size", "edges"),
    [(0, (1, 16)), (16, (1, 16)), (17, (17, 32)), (700, (513, 768)), (769, (769, 1024))],
)
def test_edges_of_a_bucket(size, edges):
    assert store.bucket_edges(size) == edges


def test_a_slower_kernel_takes_one_place_from_the_near_ties_of_a_faster_one(monkeypatch):
    monkeypatch.setattr(estimates, "expected", lambda _, x: 1.2 if x.kernel == "general" else 1)
    kernels = [config.kernel for config in estimates.short_list(plain(90, 1024, 1024, 64))]
    assert (kernels.count("general"), len(kernels)) == (1, estimates.SHORT_LIST)


def test_no_memory_to_tune_in(timings, operands, monkeypatch):
    def full(*args):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(timing, "Scratch", full)
    assert_right(matmul(*operands), *operands)
    assert not entries()


def test_rows_from_1_to_2048_fall_in_about_a_dozen_buckets():
    assert len({store.name(plain(90, m, 1024, 1024, BF16)) for m in range(1, 2049)}) <= 12


@pytest.mark.gpu
def test_rows_from_1_to_2048_take_about_a_dozen_tunings(timings):
    a, b = randn(2048, 1024, dtype=BF16), randn(1024, 1024, dtype=BF16)
    for rows in range(1, 2049, 7):
        matmul(a[:rows], b)
    assert len(timings) <= 14


def entry(seconds=1e-6, sizes=None, **changes):
    config = dataclasses.asdict(KERNELS["general"].configs(plain(90, 8, 8, 8, BF16))[-1])
    sizes = {"batch": [1], "m": 32, "n": 32, "k": 64} | (sizes or {})
    timings = [{"config": config | changes, "seconds": seconds}]
    return json.dumps({"format": 2, "sizes": sizes, "disturbed": False, "timings": timings})


def test_the_entry_that_the_next_test_damages_is_used(timings, operands):
    folder.write(store.name(problem_of(calls.dense(*operands))), entry(swap=True).encode())
    assert tritongemm.plan(*operands).config.swap
    assert not timings


@pytest.mark.parametrize(
    "text",
    [
        "",
        entry()[:30],
        "[1]",
        '{"format": 1}',
        '{"format": 2, "sizes": [], "timings": 3}',
        "\udcff",
        entry(block_m=48),
        entry(warps=2.0),
        entry(new=1),
        entry(swap=[]),
        entry(kernel={}),
        entry(splits=0),
        entry(seconds=0),
        entry(seconds=float("nan")),
        entry(seconds="1"),
        entry(sizes={"m": 10**30}),
        entry(sizes={"batch": [1, 1]}),
        entry(sizes={"k": 64.0}),
        "[" * 100_000,
    ],
    ids=itertools.count(),
)
def test_damaged_entry_is_tuned_again(text, timings, operands, caplog):
    matmul(*operands)
    (file,) = entries()
    file.write_text(text, errors="surrogateescape")
    for _ in range(2):
        restart()
        assert_right(matmul(*operands), *operands)
    assert len(timings) == 2
    assert not warnings(caplog)


def test_a_new_length_is_not_timed_and_keeps_its_config_whatever_others_store(timings, operands):
    a, b = operands
    matmul(a, b)
    first = tritongemm.plan(a[:20], b).config
    entries()[0].write_text(entry(seconds=1e-9, swap=True, splits=2))
    cache.clear()
    assert tritongemm.plan(a[:20], b).config == first
    assert len(timings) == 1


def reading(seconds, clock_rate=2e9):
    return timing.Reading(seconds, clock_rate)


@pytest.mark.parametrize(
    ("readings", "is_disturbed"),
    [
        ([reading(1)] * 9 + [reading(5)], False),  # One hiccup.
        ([reading(1, 1.6e9)] * 10, False),  # At its power limit.
        ([reading(1)] * 4 + [reading(5)] * 6, True),  # Another process takes turns.
        ([reading(1, 0.8e9)] * 10, True),  # Throttled.
    ],
)
def test_what_counts_as_disturbed(readings, is_disturbed):
    assert timing.summarise({"config": readings}, 2e9) == ({"config": 1}, is_disturbed)


def test_a_disturbed_timing_serves_its_own_process_and_the_next_times_again(
    timings, operands, monkeypatch
):
    measure = timing.measure

    def upside_down(problem, programs):
        seconds = dict(zip(measure(problem, programs).seconds, (9e-3, 8e-3), strict=True))
        return timing.Measurement(seconds, is_disturbed=True)

    with monkeypatch.context() as disturbance:
        disturbance.setattr(timing, "measure", upside_down)
        bad = tritongemm.plan(*operands)
    assert "busy or throttled" in repr(bad)
    cache.clear()
    assert (tritongemm.plan(*operands).config, len(timings)) == (bad.config, 1)
    for _ in range(2):
        restart()
        matmul(*operands)
    assert len(timings) == 2
    assert max(store.read(problem_of(calls.dense(*operands))).seconds.values()) < 8e-3


def test_newer_format_is_kept(timings, operands, caplog):
    matmul(*operands)
    (file,) = entries()
    file.write_text('{"format": 3}')
    for _ in range(2):
        restart()
        assert_right(matmul(*operands), *operands)
    assert file.read_text() == '{"format": 3}'
    (warning,) = warnings(caplog)
    assert "a newer tritongemm" in warning


def test_folder_that_cannot_be_written(timings, operands, caplog):
    folder.path().write_text("a file in the way")  # Permissions would not stop root.
    a, b = operands
    for rows in 32, 31, 8:
        assert_right(matmul(a[:rows], b), a[:rows], b)
    assert len(timings) == 2
    assert len(warnings(caplog)) == 1


def test_folder_of_no_user(timings, operands, caplog, monkeypatch):
    monkeypatch.setenv("TRITONGEMM_CACHE_DIR", "~nouser/x")
    assert_right(matmul(*operands), *operands)
    (warning,) = warnings(caplog)
    assert "no home folder for ~nouser/x" in warning
    done = python("-m", "tritongemm", check=False)
    assert done.stderr.splitlines()[-1].endswith("no home folder for ~nouser/x")
    assert "Traceback" not in done.stderr


def _write_many(worker):
    config = KERNELS["general"].configs(plain(90, 8, 8, 8, BF16))[0]
    for _ in range(20):
        for m in 16, 2 ** (worker + 5):
            case = plain(90, m, 64, 64, BF16)
            store.write(case, written := store.Entry(case.sizes, {config: 1e-6}))
            assert store.read(case) == written


def test_eight_processes_share_one_folder():
    context = multiprocessing.get_context("spawn" if ON_GPU else "fork")
    with ProcessPoolExecutor(8, context) as pool:
        list(pool.map(_write_many, range(8)))
    assert len(entries()) == 9


def test_every_kind_of_product_is_tuned_under_its_own_entry(timings, caplog):
    x, w = randn(48, 256, dtype=BF16), randn(2, 32, 256, dtype=BF16)
    ends, one = torch.tensor([7, 30], device=x.device), randn()
    small = x.to(torch.float8_e4m3fn)
    tritongemm.linear(x, w[0], w[0, :, 0], activation="gelu", residual=x[:, :32])
    tritongemm.gated_linear(x.clone().requires_grad_(), *w)
    tritongemm.scaled_mm(small, small.T, one, one)
    tritongemm.scaled_mm(small, small.T, randn(48, 2), randn(2, 1))
    matmul(small.view(torch.int8), small.view(torch.int8).T, out_dtype=torch.int32)
    for a, b in (x, w.mT), (w, x.T), (x.T, x):
        tritongemm.grouped_mm(a, b, offs=ends)
    assert len(entries()) == len(timings) == 8
    assert not warnings(caplog)
