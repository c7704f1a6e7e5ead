"""Runs the suite on the GPU where there is one, and in Triton's interpreter otherwise."""

import gc
import os
from collections import Counter, defaultdict

import pytest
import torch
from filelock import FileLock

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
# Strict, so that no test passes on torch's kernels. Tests of tuning turn it on themselves.
os.environ["TRITONGEMM_STRICT"] = "1"
os.environ["TRITONGEMM_TUNING"] = "off"

pytest.register_assert_rewrite(
    "tests.reference", "tests.kernels.properties", "tests.ops.loss_reference"
)

# Up to 16 workers share a GPU. At this much each, most of it stays free for the largest tests.
MAX_CACHED_BYTES = 2**30


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


def pytest_terminal_summary(terminalreporter):
    """What the property tests ran. Each test's report has its counts, from whichever process."""
    groups = defaultdict(Counter)
    for report in terminalreporter.getreports("passed"):
        for group, counts in dict(report.user_properties).get("tally", {}).items():
            groups[group].update(counts)
    if not groups:
        return
    terminalreporter.section(f"{groups['operators'].total():,} property cases passed")
    for group, counts in groups.items():
        listed = ", ".join(f"{name} {count:,}" for name, count in sorted(counts.items()) if count)
        terminalreporter.line(f"{group}: {listed}")
    missed = [name for counts in groups.values() for name, count in counts.items() if not count]
    terminalreporter.line(f"never drawn: {', '.join(missed) or 'nothing'}")


@pytest.fixture(autouse=True)
def _isolated(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITONGEMM_CACHE_DIR", str(tmp_path / "store"))
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _gives_memory_back():
    """torch keeps what a test has freed, and no other worker could use it."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > MAX_CACHED_BYTES:
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture
def gigabytes(tmp_path_factory):
    """Tests that take so much of the GPU's memory run one at a time, whichever worker has them."""
    if not torch.cuda.is_available():
        yield
        return
    with FileLock(tmp_path_factory.getbasetemp().parent / "gigabytes.lock"):
        yield
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def _python_runner(monkeypatch):
    """The C++ runner would hide launches, so it is off until `cpp_runner.turn_on`."""
    from tritongemm.runtime.launching import native

    monkeypatch.setattr(native, "_failure", "the tests turn it off")
    monkeypatch.setattr(native, "remember", lambda *_: None)


@pytest.fixture(scope="session")
def runner_library(request):
    """The C++ runner. It is built once, and kept in pytest's cache."""
    from tests.reference import python
    from tritongemm.runtime.launching import building

    place = request.config.cache.mkdir("tritongemm")
    code = "from tritongemm.runtime.launching import building; building.build()"
    python("-c", code, TRITONGEMM_CACHE_DIR=str(place))
    return place / building.file()


@pytest.fixture
def launches(monkeypatch):
    """The names of our kernels, as they are launched."""
    from tests.spying import record_launches

    return record_launches(monkeypatch.setattr)


@pytest.fixture
def cold(monkeypatch):
    """As if nothing had been planned yet."""
    from tritongemm.runtime import ahead, cache
    from tritongemm.tuning import evidence

    cache.clear()
    evidence.forget()
    for name in "compile_for_bucket", "compile_for_family", "compile_for_gradients":
        monkeypatch.setattr(ahead, name, lambda *_: None)


@pytest.fixture
def timings(monkeypatch, cold):
    """Turns tuning on, and lists the problems that get timed.

    The interpreter has no clock worth reading, so there every config takes the same time.
    """
    import tritongemm
    from tritongemm.tuning import ranking, timing
    from tritongemm.tuning.cost import estimates

    timed, measure = [], timing.measure

    def record(problem, programs):
        timed.append(problem)
        return measure(problem, programs)

    monkeypatch.setattr(timing, "measure", record)
    monkeypatch.setattr(estimates, "SHORT_LIST", 2)
    monkeypatch.setattr(ranking, "MIN_TIMED_SECONDS", 0)
    monkeypatch.setattr(timing, "MAX_OUTLIERS", 1)  # Other tests share the GPU.
    if not torch.cuda.is_available():
        monkeypatch.setattr(timing, "is_meaningful", lambda: True)
        monkeypatch.setattr(timing, "_reading", lambda *_: lambda: timing.Reading(1e-6, 2e9))
    with tritongemm.options(tuning="auto"):
        yield timed
