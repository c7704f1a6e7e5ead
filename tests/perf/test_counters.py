"""`python -m perf.counters`, without the profiler."""

import sys

import pytest
import torch

from cuda_reference import HOPPER_KERNELS
from perf import counters
from tests.reference import ON_GPU, ON_HOPPER, assert_right, randn


def report(*kernels):
    """As ncu prints it: log lines, a header, the units, and a row for each kernel."""
    metrics = [counter.metric for counter in counters.COUNTERS.values()]
    rows = [["Kernel Name", *metrics], [""] * (1 + len(metrics))]
    rows += [[name, *["2,000,000"] * len(metrics)] for name in kernels]
    return "\n".join(["==PROF== Connected", *(",".join(f'"{x}"' for x in row) for row in rows)])


def test_the_table_has_its_own_units():
    table = counters.tabulate(report("first", "second"), names=["ours", "cuBLAS"])
    assert list(table) == ["ours", "cuBLAS"]
    assert table.loc["time (ms)", "ours"] == 2
    assert table.loc["L2 read by the SMs (MB)", "cuBLAS"] == 64


def test_a_provider_with_two_kernels_is_not_mistaken_for_two():
    with pytest.raises(SystemExit, match="These ran:\nsplit\nsum"):
        counters.tabulate(report("split", "sum"), names=["cuBLAS"])
    with pytest.raises(SystemExit, match="profiled no kernel:\n==WARNING=="):
        counters.tabulate("==WARNING== No kernels were profiled.", names=["cuBLAS"])


@pytest.mark.parametrize(
    ("capability", "more"), [((9, 0), [*HOPPER_KERNELS, "Triton"]), ((10, 0), [])]
)
def test_float16_has_the_rungs_that_the_gpu_runs(capability, more, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    assert list(counters.providers("float16")) == ["tensor_core", *more, "cuBLAS"]


@pytest.mark.skipif(ON_GPU and not ON_HOPPER, reason="needs a Hopper GPU")
def test_the_triton_column_is_one_launch(launches):
    a, b = randn(2, 72, 72, dtype=torch.float16)
    assert_right(counters.in_triton(a, b), a, b)
    assert launches == ["persistent"]


def test_a_size_that_would_be_padded_is_refused(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["counters", "--dtype", "FP16", "--size", "12"])
    with pytest.raises(SystemExit, match="2"):
        counters.main()
    assert "multiple of 8, not 12" in capsys.readouterr().err
