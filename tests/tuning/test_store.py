"""The tuning store on disk: released formats, kills, and `python -m tritongemm`."""

import dataclasses
import json
import logging
import os
import shutil
import signal

import pytest
import torch
import triton

from tests import calls
from tests.calls import described, meta, plain
from tests.reference import ON_GPU, ROOT, python
from tritongemm import __main__
from tritongemm.runtime import choosing, loading
from tritongemm.runtime.compiling import workers
from tritongemm.spec.config import Config
from tritongemm.tuning import candidates, folder, store, timing
from tritongemm.tuning.cost import estimates, hopper

BF16, F32 = torch.bfloat16, torch.float32
CONFIG = Config("general", 64, 64, 64, 4, 4)
X, WEIGHTS = meta(4096, 512), meta(8, 768, 512).mT

# What tests/stores/format-1 holds. Neither this list nor that folder may ever change.
FORMAT_1 = [
    (plain(90, 16, 4096, 4096, BF16), Config("general", 64, 16, 128, 6, 4, splits=2, swap=True)),
    (
        described(90, calls.dense(meta(4095, 4099), meta(4097, 4099).T, meta(4097))),
        Config("persistent", 128, 256, 64, 3, 8, repack=True, peel=True),
    ),
    (plain(90, 2048, 2048, 2048, F32, "bf16x6"), Config("split_float32", 128, 64, 32, 3, 4)),
    (
        described(90, calls.fused(X, WEIGHTS[0], None, "silu", WEIGHTS[1])),
        Config("persistent", 128, 256, 64, 4, 8),
    ),
    (
        described(90, calls.grouped(X, WEIGHTS, meta(8, dtype=torch.int32))),
        Config("persistent", 128, 128, 64, 5, 4),
    ),
]


@pytest.fixture(autouse=True)
def _nothing_tuned_yet(cold):
    store.name.cache_clear()
    yield
    store.name.cache_clear()


@pytest.fixture
def untimed(monkeypatch):
    """The GPU that wrote a store is not here, so nothing is loaded. Lists what would be timed."""
    timed = []

    def measure(problem, programs):
        timed.append(list(programs))
        return timing.Measurement({x: estimates.gpu_seconds(problem, x) for x in programs})

    monkeypatch.setattr(loading, "load", lambda _, configs: dict.fromkeys(configs))
    monkeypatch.setattr(loading, "is_compiled", lambda *_: True)
    monkeypatch.setattr(timing, "is_meaningful", lambda: True)
    monkeypatch.setattr(timing, "measure", measure)
    monkeypatch.setattr(triton, "__version__", "3.6.0")
    return timed


def write(case, config=CONFIG):
    store.write(case, store.Entry(case.sizes, {config: 1e-6}))


def test_a_store_of_format_1_opens_whole_and_its_winners_compete_again(untimed, caplog):
    shutil.copytree(ROOT / "tests/stores/format-1", folder.path())
    assert [store.read(case) for case, _ in FORMAT_1] == [config for _, config in FORMAT_1]
    assert len(store.files()) == len(FORMAT_1)
    for case, config in FORMAT_1:
        choice = choosing.choose(case, tuning=True)
        assert (config in untimed[-1]) == candidates.is_choosable(case, config)
        assert next(iter(store.read(case).seconds)) == choice.config
    assert not [x for x in caplog.records if x.levelno >= logging.WARNING]


def test_a_winner_of_format_1_settles_only_near_ties(untimed):
    h100 = dataclasses.replace(calls.gpu(90), sms=132, tile_costs=tuple(hopper.TILES.items()))
    won, other = (dataclasses.replace(plain(90, x, x, x), device=h100) for x in (1280, 1536))
    winner = Config("persistent", 128, 128, 64, 5, 4)
    text = json.dumps({"format": 1, "revision": 2, "config": dataclasses.asdict(winner)}).encode()
    folder.write(store.name(won), text)
    assert choosing.choose(other, tuning=True).config == estimates.ranked(other)[0] != winner
    assert choosing.choose(won, tuning=True).config == winner
    assert folder.read(store.name(won)) == text
    assert not untimed


def test_a_kill_in_mid_write_loses_nothing():
    workers.finish()  # An earlier test's workers would save to this test's folder.
    case = plain(90, 64, 64, 64, BF16)
    write(case)
    code = """
import os, pathlib, signal
from tests.tuning.test_store import *

def half_written(file, text):
    with file.open("wb") as stream:
        stream.write(text[: len(text) // 2])
    os.kill(os.getpid(), signal.SIGKILL)

pathlib.Path.write_bytes = half_written
write(plain(90, 64, 64, 64, BF16), dataclasses.replace(CONFIG, swap=True))
"""
    assert python("-c", code, check=False).returncode == -signal.SIGKILL
    assert list(store.read(case).seconds) == [CONFIG]
    write(case, split := dataclasses.replace(CONFIG, splits=2))
    assert list(store.read(case).seconds) == [split]
    assert store.clear() == 1
    assert not os.listdir(folder.path())


def test_report(capsys):
    write(plain(90, 64, 64, 64, BF16))
    __main__.main([])
    printed, (file,) = capsys.readouterr().out, store.files()
    assert f"torch {torch.__version__}, Triton {triton.__version__}" in printed
    assert (torch.cuda.get_device_name() if ON_GPU else "Triton's interpreter") in printed
    assert "Kernels: general" in printed
    assert f"{folder.path()} (1 entries, {file.stat().st_size} bytes)" in printed


def test_report_with_no_gpu_and_no_store(tmp_path):
    unused = tmp_path / "unused"  # An earlier test's workers may still save to this test's folder.
    variables = {"CUDA_VISIBLE_DEVICES": "", "TRITONGEMM_CACHE_DIR": str(unused)}
    done = python("-m", "tritongemm", TRITON_INTERPRET=None, **variables)
    assert "No GPU" in done.stdout
    assert "(0 entries" in done.stdout
    assert not unused.exists()


def test_clear_cache_removes_only_our_files(tmp_path, capsys):
    for case, config in FORMAT_1:
        write(case, config)
    ours = store.files()[0]
    theirs = [
        folder.path() / "notes.txt",
        ours.with_name("notes.json"),
        tmp_path / "a" / ours.name,
    ]
    theirs += [ours.parent / ".hidden" / "draft.json", folder.path() / "tuning" / "x" / ours.name]
    for file in theirs:
        file.parent.mkdir(exist_ok=True)
        file.write_text("mine")
    (ours.parents[1] / "triton-link").symlink_to(tmp_path / "a")
    __main__.main(["--clear-cache"])
    assert f"Removed {len(FORMAT_1)} entries" in capsys.readouterr().out
    assert not ours.exists()
    assert [file.read_text() for file in theirs] == ["mine"] * len(theirs)
