"""The `fp8` suite, and the command that trains in both precisions."""

import pandas as pd
import pytest

from perf import curves, sweep
from perf.measuring.rows import COMPILED, EAGER, OURS
from perf.suites.compiled import agreement, cases
from tests.perf.results import assert_explained
from tests.reference import ON_GPU
from tritongemm.models.accelerate import fp8_layers
from tritongemm.runtime import cache


@pytest.mark.skipif(ON_GPU, reason="on a GPU the layer is full size: that is a benchmark")
def test_the_sweep(tmp_path, monkeypatch):
    monkeypatch.setattr(cases, "FP8_CASES", {})
    assert sweep.main(["--suite", "fp8", "--out", str(tmp_path)]) == 0
    errors = pd.read_csv(tmp_path / "fp8.csv").set_index("provider")["max error"]
    assert errors[OURS] > 3 * errors[COMPILED]  # So ours did round to fp8.
    assert_explained(tmp_path)


def test_a_step_of_the_layers_alone(monkeypatch, launches):
    pytest.importorskip("transformers")
    monkeypatch.setattr(fp8_layers, "MIN_WORK_FOR_A_CAST", 17)  # Only the MLPs, to be quick.
    case = "Llama-3-8B's layers alone, eager"
    samples = [agreement.sample(cases.build(case, x, small=True).outputs()) for x in (EAGER, OURS)]
    assert agreement.check(*samples, is_fp8=True)["check"] == "pass"
    assert "fp8_codes" in launches


def test_the_curves(tmp_path, monkeypatch, capsys):
    """torch takes each launch's place, since the interpreter would need most of a minute."""
    monkeypatch.setattr(cache, "run", lambda call: call.operation.reference(call))
    text = tmp_path / "text"
    text.write_text("to be or not to be " * 20)
    tiny = "--steps 1 --seeds 1 --width 64 --layers 1 --batch 2 --length 8"
    argv = [*tiny.split(), "--text", str(text), "--out", str(tmp_path)]
    curves.main(argv)
    losses = pd.read_csv(tmp_path / "curves.csv").pivot(
        index="step", columns="precision", values="loss"
    )
    assert 0 < (losses["fp8"] / losses["bf16"] - 1).abs().max() < 0.01
    assert (tmp_path / "curves.png").stat().st_size
    for wrong, message in (argv, "overwritten"), (["--steps", "0"], "not a positive"):
        with pytest.raises(SystemExit):
            curves.main(wrong)
        assert message in capsys.readouterr().err
