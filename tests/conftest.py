"""Runs the suite on the GPU where there is one, and in Triton's interpreter otherwise."""

import os

import pytest
import torch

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


@pytest.fixture
def launches(monkeypatch):
    """The names of our kernels, as they are launched."""
    from tests.spying import record_launches

    return record_launches(monkeypatch.setattr)


@pytest.fixture
def cold():
    """As if nothing had been planned yet."""
    from tritongemm.runtime import cache
    from tritongemm.tuning import store

    cache.clear()
    store._tuned.clear()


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
        monkeypatch.setattr(timing, "_reading", lambda *_: lambda: 1e-6)
    with tritongemm.options(tuning="auto"):
        yield timed
