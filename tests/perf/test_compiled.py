"""The `compiled` suite, on its small models."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch._dynamo.testing import CompileCounter

from perf import sweep
from perf.measuring.rows import COMPILED, OURS
from perf.suites.compiled import agreement, cases, comparing
from perf.suites.compiled.running import Start
from tests.perf.results import assert_explained
from tests.reference import ON_GPU, python

INT4 = "Llama-3-8B, 12 layers, int4"


@pytest.mark.parametrize("case", [case for case in cases.CASES if case != INT4])
def test_each_region_is_compiled_once(case):
    pytest.importorskip(cases.CASES[case].needs)
    torch.compiler.reset()
    counter = CompileCounter()
    program = cases.CASES[case].build(lambda graph, inputs, **_: counter(graph, inputs), True)
    program.step()
    first, second = (agreement.sample(program.outputs()) for _ in range(2))
    assert agreement.check(first, second)["check"] == "pass"
    assert counter.frame_count == (2 if cases.CASES[case].task == "training" else 1)


def test_inductors_process_does_not_import_us():
    python("-c", "import sys, perf.suites.compiled.running; assert 'tritongemm' not in sys.modules")


@pytest.mark.parametrize(
    ("loss", "logits", "problems", "check"),
    [
        (1, 1.01, 3, "pass"),
        (1.01, 1, 3, "FAIL"),
        (1, 1.2, 3, "FAIL"),
        (1, np.nan, 3, "FAIL"),
        (1, 1, 0, "FAIL"),
    ],
)
def test_the_verdict(loss, logits, problems, check, monkeypatch):
    monkeypatch.setattr(comparing, "ON_GPU", True)
    starts = {
        COMPILED: Start(1, 1, {"loss": np.ones(1), "logits": np.ones(4)}, 0),
        OURS: Start(1, 1, {"loss": np.full(1, loss), "logits": np.full(4, logits)}, problems),
    }
    _, ours = comparing.rows(INT4, starts, {COMPILED: 3, OURS: 2})
    assert (ours["check"], ours["ratio"]) == (check, 1.5)


@pytest.mark.skipif(ON_GPU, reason="on a GPU the models are full size: that is a benchmark")
def test_the_sweep(tmp_path, monkeypatch):
    """Compiling is turned off, since Inductor takes minutes on a CPU with empty caches."""
    pytest.importorskip("transformers")
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")
    monkeypatch.setattr(comparing, "CASES", {INT4: cases.CASES[INT4]})
    assert sweep.main(["--suite", "compiled", "--out", str(tmp_path)]) == 0
    rows = pd.read_csv(tmp_path / "compiled.csv").set_index("provider")
    assert list(rows.index) == [COMPILED, OURS]
    assert (rows["first call s"] > 0).all()
    assert not rows.loc[OURS, "detail"].startswith("0 problems")
    assert_explained(tmp_path)
