"""The tuning store on disk: released formats, kills, and `python -m tritongemm`."""

import dataclasses
import os
import signal

import pytest
import torch
import triton

from tests.compile_for import meta, problem
from tests.reference import ON_GPU, ROOT, python
from tritongemm import __main__, kernels
from tritongemm.problem import Config
from tritongemm.tuning import store

BF16, F32 = torch.bfloat16, torch.float32
CONFIG = Config("general", 64, 64, 64, 4, 4)

# What tests/stores/format-1 holds. Neither this list nor that folder may ever change.
FORMAT_1 = [
    (problem(90, 16, 4096, 4096, BF16), Config("general", 64, 16, 128, 6, 4, splits=2, swap=True)),
    (
        problem(90, 4095, 4097, 4099, BF16, bias=meta(4097)),
        Config("persistent", 128, 256, 64, 3, 8, repack=True, peel=True),
    ),
    (problem(90, 2048, 2048, 2048, F32, "bf16x6"), Config("split_float32", 128, 64, 32, 3, 4)),
    (
        problem(90, 4096, 768, 512, BF16, "ieee", "silu", up=meta(768, 512).T),
        Config("persistent", 128, 256, 64, 4, 8),
    ),
    (
        problem(90, 4096, 768, 512, BF16, ragged="m", offsets=meta(8, dtype=torch.int32)),
        Config("persistent", 128, 128, 64, 5, 4),
    ),
]


@pytest.fixture(autouse=True)
def _nothing_tuned_yet():
    store._tuned.clear()


def test_a_store_of_format_1_opens_whole(monkeypatch):
    monkeypatch.setenv("TRITONGEMM_CACHE_DIR", str(ROOT / "tests/stores/format-1"))
    monkeypatch.setattr(triton, "__version__", "3.6.0")
    assert len(store.files()) == len(FORMAT_1)
    for case, config in FORMAT_1:
        assert store.read(case) == config
        assert kernels.is_legal(case, config)


def test_a_kill_in_mid_write_loses_nothing():
    case = problem(90, 64, 64, 64, BF16)
    store.write(case, CONFIG)
    code = """
import os, pathlib, signal
from tests.test_store import *

def half_written(file, text):
    with file.open("w") as stream:
        stream.write(text[: len(text) // 2])
    os.kill(os.getpid(), signal.SIGKILL)

pathlib.Path.write_text = half_written
store.write(problem(90, 64, 64, 64, BF16), dataclasses.replace(CONFIG, swap=True))
"""
    assert python("-c", code, check=False).returncode == -signal.SIGKILL
    store._tuned.clear()
    assert store.read(case) == CONFIG
    store.write(case, dataclasses.replace(CONFIG, splits=2))
    store._tuned.clear()
    assert store.read(case).splits == 2
    assert store.clear() == 1
    assert not os.listdir(store.folder())


def test_report(capsys):
    store.write(problem(90, 64, 64, 64, BF16), CONFIG)
    __main__.main([])
    printed, (file,) = capsys.readouterr().out, store.files()
    assert f"torch {torch.__version__}, Triton {triton.__version__}" in printed
    assert (torch.cuda.get_device_name() if ON_GPU else "Triton's interpreter") in printed
    assert "Kernels: general" in printed
    assert f"{store.folder()} (1 entries, {file.stat().st_size} bytes)" in printed


def test_report_with_no_gpu_and_no_store():
    done = python("-m", "tritongemm", TRITON_INTERPRET=None, CUDA_VISIBLE_DEVICES="")
    assert "No GPU" in done.stdout
    assert "(0 entries" in done.stdout
    assert not store.folder().exists()


def test_clear_cache_removes_only_our_files(tmp_path, capsys):
    for case, config in FORMAT_1:
        store.write(case, config)
    ours = store.files()[0]
    theirs = [
        store.folder() / "notes.txt",
        ours.with_name("notes.json"),
        tmp_path / "a" / ours.name,
    ]
    theirs += [ours.parent / ".hidden" / "draft.json", store.folder() / "tuning" / "x" / ours.name]
    for file in theirs:
        file.parent.mkdir(exist_ok=True)
        file.write_text("mine")
    (ours.parents[1] / "triton-link").symlink_to(tmp_path / "a")
    __main__.main(["--clear-cache"])
    assert f"Removed {len(FORMAT_1)} entries" in capsys.readouterr().out
    assert not ours.exists()
    assert [file.read_text() for file in theirs] == ["mine"] * len(theirs)
