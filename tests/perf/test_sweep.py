"""`python -m perf.sweep`, on small shapes."""

import json
import pkgutil
from dataclasses import replace

import pandas as pd
import pytest
import torch
import torch.nn.functional as F

import tritongemm
from perf import sweep
from perf.measuring import checking, products, timing
from perf.suites import host, operands, providers
from perf.suites.catalog import SUITES
from tests.perf.results import assert_explained
from tests.reference import ON_GPU, python


def test_writes_tables_plots_and_a_page(tmp_path):
    arguments = "--suite", "square", "train", "--shape", "64x32X48", "--dtype", "BF16"
    done = python("-m", "perf.sweep", *arguments, "--out", tmp_path, TRITON_INTERPRET=None)
    page = (tmp_path / "index.html").read_text(encoding="utf-8")
    for text in done.stdout, page, (tmp_path / "train.csv").read_text(encoding="utf-8"):
        assert ("NOT GPU TIMINGS" in text) != ON_GPU
        assert "32×48×64 TN" in text
    rows = pd.read_csv(tmp_path / "square.csv").set_index("provider")
    assert list(rows["check"]) == ["pass", "pass"]
    ours = rows.loc["tritongemm"]
    assert ours["ratio"] == pytest.approx(rows.loc["torch.mm", "µs"] / ours["µs"])
    assert ours["TFLOP/s"] == pytest.approx(2 * 64 * 32 * 48 / ours["µs"] / 1e6)
    assert "stages" in ours["detail"]
    assert done.stdout.count("The baseline's time over this row's") == 1
    assert_explained(tmp_path)
    for name in "square", "roofline", "overview":
        assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")
    assert json.loads((tmp_path / "machine.json").read_text())["torch"] == torch.__version__


@pytest.mark.parametrize("spoil", [lambda x: x * 1.02, lambda x: x * torch.nan])
def test_a_wrong_result_fails_the_run(spoil, tmp_path, monkeypatch, capsys):
    wrong = products.Provider(lambda a, b: spoil(a @ b))
    pair = providers.pair() | {"tritongemm": wrong}
    monkeypatch.setattr(providers, "pair", lambda *_: pair)
    assert sweep.main(["--shape", "16,16,16", "--out", str(tmp_path)]) == 1
    assert "WRONG RESULT from tritongemm at 16³" in capsys.readouterr().out


def test_ladder_leaves_slow_baselines_blank(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(products, "HOST_LIMIT_SECONDS", 0)
    monkeypatch.setattr(products.importlib.util, "find_spec", lambda name: None)
    chosen = ["--provider", "python", "naive", "cupy", "--dtype", "fp32"]
    assert sweep.main([*chosen, "--shape", "32x32x32", "--out", str(tmp_path)]) == 0
    times = pd.read_csv(tmp_path / "ladder.csv").set_index("provider")["µs"]
    assert list(times.index) == ["python", *["naive"] * ON_GPU, "torch.mm"]
    assert pd.isna(times["python"])
    assert times["torch.mm"] > 0
    assert "Skipped cupy: cupy is not installed" in capsys.readouterr().out
    assert_explained(tmp_path)


@pytest.mark.skipif(ON_GPU, reason="on a GPU the models are full size: that is a benchmark")
def test_models(tmp_path, launches):
    pytest.importorskip("transformers")
    assert sweep.main(["--suite", "models", "--out", str(tmp_path)]) == 0
    assert list(pd.read_csv(tmp_path / "models.csv")["check"].dropna()) == ["pass"] * 6
    assert "packed" in launches
    assert_explained(tmp_path)


@pytest.mark.skipif(ON_GPU, reason="on a GPU the models are full size: that is a benchmark")
def test_programs(tmp_path):
    pytest.importorskip("transformers")
    chosen = ["--suite", "programs", "--model", "qwen", "--task", "generate"]
    assert sweep.main([*chosen, "--out", str(tmp_path)]) == 0
    rows = pd.read_csv(tmp_path / "programs.csv").set_index(["provider", "case"])
    ours, theirs = rows.loc["tritongemm"], rows.loc["torch"]
    assert list(ours["check"]) == ["pass"] * 5
    assert list(ours["lost s"]) == pytest.approx(list(ours["s"] - theirs["s"]))
    assert ours.loc["steady", "ratio"] < 1  # The interpreter did the work.
    assert_explained(tmp_path)


def test_accelerated_programs(tmp_path):
    pytest.importorskip("transformers")
    if ON_GPU:
        pytest.skip("at full size its peers take minutes to compile")
    chosen = ["--suite", "programs", "--model", "llama-8b", "--task", "accelerate-train"]
    assert sweep.main([*chosen, "--out", str(tmp_path)]) == 0
    ours = pd.read_csv(tmp_path / "programs.csv").set_index(["provider", "case"]).loc["tritongemm"]
    assert list(ours["check"]) == ["pass"] * 3
    assert ours.loc["accelerate", "ratio"] < 1  # The interpreter did the work.
    assert_explained(tmp_path)


@pytest.mark.parametrize(
    "name",
    [
        "fused",
        "epilogues",
        "quantized",
        "weights",
        "widened",
        "grouped",
        "moe",
        "loss",
        "reductions",
        "prefill",
        "untuned",
        "thin",
        "random",
        "symmetric",
        "complex",
    ],
)
def test_the_other_suites(name, tmp_path, monkeypatch, launches):
    monkeypatch.setitem(SUITES, name, replace(SUITES[name], shapes=SUITES[name].small, typed=[]))
    monkeypatch.setattr(timing, "TOTAL_SECONDS", 0)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    assert sweep.main(["--suite", name, "--out", str(tmp_path)]) == 0
    rows = pd.read_csv(tmp_path / f"{name}.csv")
    assert (rows[rows["provider"] == "tritongemm"]["ratio"] > 0).sum() == len(SUITES[name].cases())
    assert launches
    assert_explained(tmp_path)


@pytest.mark.parametrize("case", SUITES["fp32"].typed, ids=lambda case: case.variant)
def test_hard_data_is_hard_and_is_checked(case):
    a, b = operands.draw(replace(case, shape=(512, 8, 4096)))
    assert ((a != 0) & (a.abs() < 2**-110) | a.isinf()).any()
    exact, bound = checking.reference(a, b, tf32=False)
    assert checking.check(exact.float(), exact, bound)["check"] == "pass"
    assert checking.check(-exact.float(), exact, bound)["check"] == "FAIL"


def test_an_epilogue_that_loses_the_product_fails_the_run(tmp_path, monkeypatch, capsys):
    def epilogue(function):
        return lambda a, b, *args: function(torch.zeros_like(a @ b), *args)

    suite = replace(SUITES["epilogues"], shapes=SUITES["epilogues"].small)
    monkeypatch.setitem(SUITES, "epilogues", suite)
    monkeypatch.setattr(timing, "TOTAL_SECONDS", 0)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(tritongemm, "epilogue", epilogue)
    assert sweep.main(["--suite", "epilogues", "--out", str(tmp_path)]) == 1
    assert capsys.readouterr().out.count("WRONG RESULT from tritongemm") == len(suite.cases())


def test_host_overrides_only_in_another_process(tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "TOTAL_SECONDS", 0)
    monkeypatch.setattr(tritongemm, "override", lambda: pytest.fail("overrode beside torch"))
    assert sweep.main(["--suite", "host", "--shape", "16x32x48", "--out", str(tmp_path)]) == 0
    rows = pd.read_csv(tmp_path / "host.csv").set_index(["provider", "dtype"])
    ours, theirs = rows.loc["tritongemm"], rows.loc["torch"]
    ways = [name + way for name in ("mm", "linear") for way in ("", ", override()", ", undone")]
    assert list(ours.index) == [f"bfloat16 {way}" for way in [*ways, "linear with backward"]]
    assert list(ours["ratio"]) == pytest.approx(list(theirs["µs"] / ours["µs"]))
    assert (ours["control"] > 0).sum() == 4
    assert_explained(tmp_path)
    if not ON_GPU:  # The interpreter is far slower than torch, which shows who did the work.
        assert ours.loc["bfloat16 mm, override()", "µs"] > ours.loc["bfloat16 mm, undone", "µs"]


def test_a_wrong_gradient_fails_host(tmp_path, monkeypatch, capsys):
    right = host.OPERATIONS["linear with backward"]

    def wrong(*inputs):
        result, input_grad, weight_grad = right.theirs(*inputs)
        return result, input_grad, weight_grad * torch.nan

    monkeypatch.setattr(timing, "TOTAL_SECONDS", 0)
    monkeypatch.setattr(host, "OPERATIONS", {"linear with backward": right._replace(ours=wrong)})
    assert sweep.main(["--suite", "host", "--shape", "16x16x16", "--out", str(tmp_path)]) == 1
    assert "WRONG RESULT from tritongemm at 16³, bfloat16 linear with" in capsys.readouterr().out


def test_a_wrong_layer_fails_the_run(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(
        SUITES, "grouped", replace(SUITES["grouped"], shapes=SUITES["grouped"].small)
    )
    monkeypatch.setattr(timing, "TOTAL_SECONDS", 0)
    monkeypatch.setattr(
        tritongemm, "grouped_mm", lambda a, b, offs: F.grouped_mm(a, b, offs=offs) * 1.03
    )
    assert sweep.main(["--suite", "grouped", "--out", str(tmp_path)]) == 1
    assert "WRONG RESULT from tritongemm at 3 of" in capsys.readouterr().out


def test_a_shape_that_does_not_fit_is_reported_and_the_rest_are_kept(tmp_path, monkeypatch, capsys):
    def draw(case, real=operands.draw):
        if case.shape[0] == 24:
            raise torch.OutOfMemoryError
        return real(case)

    monkeypatch.setattr(operands, "draw", draw)
    assert sweep.main(["--shape", "16x16x16", "24x16x16", "32x16x16", "--out", str(tmp_path)]) == 0
    assert "24×16×16 bfloat16: does not fit in memory" in capsys.readouterr().out
    assert set(pd.read_csv(tmp_path / "custom.csv")["M"]) == {16, 32}


def test_a_shape_runs_in_each_layout_that_is_asked_for(tmp_path, monkeypatch):
    strides = set()

    def draw(case, real=operands.draw):
        a, b = real(case)
        strides.add((a.stride(), b.stride()))
        return a, b

    monkeypatch.setattr(operands, "draw", draw)
    monkeypatch.setattr(timing, "TOTAL_SECONDS", 0)
    chosen = ["--shape", "16x32x48", "--layout", "nt", "TN", "NT"]
    assert sweep.main([*chosen, "--out", str(tmp_path)]) == 0
    assert strides == {((48, 1), (1, 48)), ((1, 16), (32, 1))}
    rows = pd.read_csv(tmp_path / "custom.csv").query("provider == 'tritongemm'")
    assert list(rows["case"]) == ["16×32×48 NT", "16×32×48 TN"]


@pytest.mark.parametrize("text", ["1x2x3", "1X2X3", "1×2×3", "1,2,3", " (1, 2, 3) ", "1 x 2 x 3"])
def test_shape_spellings(text):
    assert sweep.shape(text) == (1, 2, 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--suite cube", "square"),
        ("--dtype int8", "bfloat16"),
        ("--shape 4x4", "1024x512x2048"),
        ("--shape 0x4x4", "positive"),
        ("--shape 1,024x512x64", "three"),
        ("--provider cublas", "naive"),
        ("--suite square --provider naive", "only to --suite ladder"),
        ("--suite ladder --dtype bf16", "float32 and float16"),
        ("--suite models --shape 4x4x4", "shapes of its own"),
        ("--suite loss --dtype fp16", "only --dtype bfloat16"),
        ("--layout NT", "needs --shape"),
        ("--suite train --shape 4x4x4 --layout NT", "layouts of its own"),
        ("--shape 4x4x4 --layout linear", "NT"),
        ("--model llama", "only to --suite programs"),
        ("--suite programs --task fly", "generate"),
        ("--out {folder}", "would be overwritten"),
        ("--out {folder}/square.csv", "cannot make the folder"),
        ("--out ~nouser/x", "~nouser names no home folder"),
    ],
)
def test_bad_arguments_get_one_line(arguments, message, tmp_path, capsys):
    (tmp_path / "square.csv").write_text("mine")
    with pytest.raises(SystemExit, match="2"):
        sweep.main([word.format(folder=tmp_path) for word in arguments.split()])
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert (tmp_path / "square.csv").read_text() == "mine"


@pytest.mark.parametrize("file", ["overview.png", "ladder-sizes.png"])
def test_no_picture_is_overwritten(file, tmp_path, capsys):
    (tmp_path / file).write_text("mine")
    with pytest.raises(SystemExit, match="2"):
        sweep.main(["--suite", "ladder", "--out", str(tmp_path)])
    assert f"{file} exists" in capsys.readouterr().err


def test_the_suites_are_listed_before_triton_is_imported():
    python("-c", "import sys, perf.sweep; assert 'triton' not in sys.modules")


def test_every_function_that_a_suite_names_exists():
    names = {name for suite in SUITES.values() for name in (suite.jobs, suite.first_call) if name}
    assert all(callable(pkgutil.resolve_name(name)) for name in names)


def test_list(capsys):
    assert sweep.main(["--list"]) == 0
    printed = capsys.readouterr().out
    assert all(name in printed for name in [*SUITES, *providers.LADDER])
