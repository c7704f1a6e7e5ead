"""The tuning store on disk: released formats, kills, and `python -m tritongemm`."""

import dataclasses
import json
import os
import signal

import pytest
import torch
import triton

from tests import calls
from tests.calls import described, meta, plain
from tests.reference import ON_GPU, ROOT, python
from tritongemm import __main__
from tritongemm.rewrites import triangle
from tritongemm.runtime import choosing, loading
from tritongemm.spec.config import Config
from tritongemm.tuning import cost, folder, store, timing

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
def _nothing_tuned_yet():
    store._tuned.clear()
    store.name.cache_clear()
    yield
    store.name.cache_clear()


def test_a_store_of_format_1_opens_whole(monkeypatch):
    monkeypatch.setenv("TRITONGEMM_CACHE_DIR", str(ROOT / "tests/stores/format-1"))
    monkeypatch.setattr(triton, "__version__", "3.6.0")
    assert len(store.files()) == len(FORMAT_1)
    # The GPU that wrote it is not here, so nothing is loaded, and any timing would fail.
    monkeypatch.setattr(loading, "load", lambda _, configs: dict.fromkeys(configs))
    monkeypatch.setattr(timing, "is_meaningful", lambda: True)
    monkeypatch.setattr(timing, "measure", None)
    for case, config in FORMAT_1:
        choice = choosing.choose(case, tuning=True)
        assert (choice.config, choice.reason) == (config, "from the tuning store")


def test_an_old_entry_serves_thin_and_symmetric_problems_unless_it_is_hopeless():
    few_rows, dot = plain(90, 4, 64, 64, F32), plain(90, 1, 1, 2**24, F32)
    gram = triangle.recognised(plain(90, 512, 512, 512, BF16))
    for case, wider, is_served in [
        (few_rows, plain(90, 16, 64, 64, F32), True),
        (gram, plain(90, 512, 512, 512, BF16), True),
        (dot, plain(90, 16, 16, 2**24, F32), False),
    ]:
        config = next(c for c in cost.ranked(wider) if c.kernel == "general")
        assert store.name(case) != store.name(wider)
        store.write(wider, config)
        assert choosing.known(case) is None
        file = folder.path() / store._name(case, store.family(case), store.SMALLEST_BUCKET)
        file.write_text(json.dumps({"format": 1, "config": dataclasses.asdict(config)}))
        assert choosing.known(case) == ((config, True) if is_served else None)


def test_a_kill_in_mid_write_loses_nothing():
    case = plain(90, 64, 64, 64, BF16)
    store.write(case, CONFIG)
    code = """
import os, pathlib, signal
from tests.tuning.test_store import *

def half_written(file, text):
    with file.open("wb") as stream:
        stream.write(text[: len(text) // 2])
    os.kill(os.getpid(), signal.SIGKILL)

pathlib.Path.write_bytes = half_written
store.write(plain(90, 64, 64, 64, BF16), dataclasses.replace(CONFIG, swap=True))
"""
    assert python("-c", code, check=False).returncode == -signal.SIGKILL
    store._tuned.clear()
    assert store.read(case) == CONFIG
    store.write(case, dataclasses.replace(CONFIG, splits=2))
    store._tuned.clear()
    assert store.read(case).splits == 2
    assert store.clear() == 1
    assert not os.listdir(folder.path())


def test_report(capsys):
    store.write(plain(90, 64, 64, 64, BF16), CONFIG)
    __main__.main([])
    printed, (file,) = capsys.readouterr().out, store.files()
    assert f"torch {torch.__version__}, Triton {triton.__version__}" in printed
    assert (torch.cuda.get_device_name() if ON_GPU else "Triton's interpreter") in printed
    assert "Kernels: general" in printed
    assert f"{folder.path()} (1 entries, {file.stat().st_size} bytes)" in printed


def test_report_with_no_gpu_and_no_store():
    done = python("-m", "tritongemm", TRITON_INTERPRET=None, CUDA_VISIBLE_DEVICES="")
    assert "No GPU" in done.stdout
    assert "(0 entries" in done.stdout
    assert not folder.path().exists()


def test_clear_cache_removes_only_our_files(tmp_path, capsys):
    for case, config in FORMAT_1:
        store.write(case, config)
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
