"""Runs the suite on the GPU where there is one, and in Triton's interpreter otherwise."""

import os

import pytest
import torch
from torch.utils._pytree import tree_leaves

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
# Strict, so that no test passes on torch's kernels. Tests of tuning turn it on themselves.
os.environ["TRITONGEMM_STRICT"] = "1"
os.environ["TRITONGEMM_TUNING"] = "off"

pytest.register_assert_rewrite("tests.reference")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def _isolated(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITONGEMM_CACHE_DIR", str(tmp_path / "store"))
    torch.manual_seed(0)


@pytest.fixture(autouse=not torch.cuda.is_available())
def _misalignment_faults(monkeypatch):
    """As on a GPU, a launch needs the alignment that it was loaded for."""
    from tritongemm.kernels.launch import Launch

    def alignments(args):
        return [x.data_ptr() % 16 == 0 for x in tree_leaves(args) if isinstance(x, torch.Tensor)]

    def load(self, args):
        self.promised = alignments(args)

    def launch(self, stream, args, launch=Launch.__call__):
        pairs = zip(self.promised, alignments(args), strict=True)
        assert all(aligned for promised, aligned in pairs if promised), "misaligned address"
        launch(self, stream, args)

    monkeypatch.setattr(Launch, "load", load)
    monkeypatch.setattr(Launch, "__call__", launch)


@pytest.fixture
def launches(monkeypatch):
    """The names of our kernels, as they are launched."""
    from tritongemm.kernels.launch import Launch

    names, launch = [], Launch.__call__

    def record(self, *args):
        names.append(self.kernel.__name__.removeprefix("tritongemm_"))
        launch(self, *args)

    monkeypatch.setattr(Launch, "__call__", record)
    return names


@pytest.fixture
def cold():
    """As if nothing had been planned yet."""
    from tritongemm import planning

    planning._cache.clear()


@pytest.fixture
def timings(monkeypatch, cold):
    """Turns tuning on, and lists the problems that get timed.

    The interpreter has no clock worth reading, so there every config takes the same time.
    """
    import tritongemm
    from tritongemm.tuning import cost, timing

    timed, measure = [], timing.measure

    def record(problem, programs):
        timed.append(problem)
        return measure(problem, programs)

    monkeypatch.setattr(timing, "measure", record)
    monkeypatch.setattr(cost, "SHORT_LIST", 2)
    if not torch.cuda.is_available():
        monkeypatch.setattr(timing, "is_meaningful", lambda: True)
        monkeypatch.setattr(timing, "_sample", lambda *_: lambda: 1e-6)
    with tritongemm.options(tuning="auto"):
        yield timed
