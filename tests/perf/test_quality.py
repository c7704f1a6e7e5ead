"""`python -m perf.quality`, on a model too small to mean anything."""

import pytest
import torch

from perf import quality
from tests.reference import DEVICE

pytest.importorskip("transformers")

from tests.checkpoints.models import VOCABULARY, small_model


def test_table(launches):
    model = small_model("llama", hidden_size=64, head_dim=32, intermediate_size=64).to(DEVICE)
    windows = torch.randint(VOCABULARY, (1, 12), device=DEVICE)
    perplexity = model.float()(windows, labels=windows).loss.exp().item()
    table = quality.measure(model, windows)
    assert table.loc["bf16"].tolist() == pytest.approx([16, perplexity, 0, 1], rel=1e-3)
    divergence = table["KL divergence"]
    assert 0 < divergence["int8"] < divergence["fp8"] < divergence["mxfp4"]
    assert divergence["fp8, fp8 activations"] != divergence["fp8"]
    assert 4 < table.loc["mxfp4", "bits"] < table.loc["int8", "bits"] < 9
    assert launches


def test_paths_start_at_the_home_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "text.txt").write_text("Some words.")
    (tmp_path / "empty").mkdir()
    with pytest.raises(SystemExit, match="2"):
        quality.main(["--text=~/text.txt", "--model=~/empty"])
    assert f"cannot load the model {tmp_path}/empty" in capsys.readouterr().err
