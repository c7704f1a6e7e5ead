"""The picture of all the suites, and `python -m perf.overview`."""

import itertools
import re
from pathlib import Path

import pandas as pd
import pytest

from perf import overview as command
from perf.reporting import saved
from perf.reporting.plots import headlines, overview, style
from perf.suites.catalog import SUITES
from tests.perf.results import texts, timed, with_ratios

pytestmark = pytest.mark.filterwarnings("error:constrained_layout")  # A figure had no room.


def grouped(**suites):
    groups = overview.groups({name: pd.DataFrame(rows) for name, rows in suites.items()})
    return {(group.section, group.name): group.ratios for group in groups}


def ours(case, dtype, ratio, check="pass"):
    return {"case": case, "dtype": dtype, "provider": "tritongemm", "ratio": ratio, "check": check}


def save(file, rows, machine="a card"):
    Path(file).parent.mkdir(exist_ok=True)
    pd.DataFrame(rows).assign(machine=machine).to_csv(file, index=False)


def test_what_differs_is_kept_apart():
    fp32 = with_ratios(2, 3, dtype="float32", mode="tf32")
    fp32 += with_ratios(0.5, dtype="float32", mode="ieee")
    models = [ours("decode", "bfloat16", 1.1), ours("decode, int4", "bfloat16", 1.7)]
    assert grouped(fp32=fp32, models=models) == {
        ("models", "bfloat16"): [1.1],
        ("models", "int4 weights"): [1.7],
        ("fp32", "float32 tf32"): [2, 3],
        ("fp32", "float32 ieee"): [0.5],
    }


def test_only_steady_ratios_to_torch_are_shown():
    phases = {"empty caches": 0.1, "unseen lengths": 0.9, "steady": 1.2, "accelerate": 1.5}
    programs = [ours(phase, "bfloat16 qwen train", ratio) for phase, ratio in phases.items()]
    host = with_ratios(2, mode="mm") + with_ratios(1, mode="mm, undone")
    others = dict.fromkeys(["untuned", "ladder"], with_ratios(1))
    assert grouped(programs=programs, host=host, **others) == {
        ("programs", "override(), train"): [1.2],
        ("programs", "accelerate(), train"): [1.5],
        ("host", "mm"): [2],
    }


def test_a_line_gives_its_mean_and_worst_and_owns_up_to_a_wrong_result():
    rows = [*with_ratios(0.5, 2, 27), ours("wrong", "bfloat16", 99, check="FAIL")]
    (axes,) = overview.plot(overview.groups({"square": pd.DataFrame(rows)})).axes
    cases, worst, mean, _ = (list(line.get_xdata()) for line in axes.lines)
    assert (cases, worst, mean) == ([0.5, 2, 27], [0.5], [pytest.approx(3)])
    assert {"3.00", "0.50", "3", "1 WRONG, not shown"} <= set(texts(axes.figure))


@pytest.mark.parametrize("ratio", [1.5, 0.0000053])
def test_the_longest_names_and_figures_fit(ratio):
    times = {"torch": ratio, "tritongemm": 1}
    rows = [row for case in SUITES["weights"].cases() for row in timed(case, times)]
    assert_fits(overview.plot(overview.groups({"weights": pd.DataFrame(rows)})))


def assert_fits(figure):
    figure.draw_without_rendering()
    (axes,) = figure.axes
    boxes = [text.get_window_extent() for text in [*axes.texts, *axes.get_yticklabels()]]
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))
    assert all(figure.bbox.count_contains(box.corners()) == 4 for box in boxes)


def test_every_headline_finds_cases_of_its_suite_and_fits():
    named = {name: [(x.label, x.number_format) for x in SUITES[name].cases()] for name in SUITES}
    peers = "tritongemm", "torch.compile"
    suites = {
        suite: pd.DataFrame(ours(*x, 1.5) | {"provider": peer} for x in cases for peer in peers)
        for suite, cases in named.items()
    }
    lines = headlines.groups(suites)
    assert not headlines.missing(lines)
    assert_fits(headlines.plot(lines))


def test_a_headline_is_against_the_peer_that_it_names(tmp_path, monkeypatch, capsys):
    drawn, plot = [], headlines.plot
    monkeypatch.setattr(headlines, "plot", lambda lines: drawn.extend(lines) or plot(lines))
    peer = {"provider": "torch.compile"}
    rows = [ours("a", "bfloat16", 6), ours("b", "bfloat16", 9, "FAIL"), ours("c", "bfloat16", 7)]
    rows += [ours("b", "bfloat16", 3) | peer, ours("a", "bfloat16", 4) | peer]
    save(tmp_path / "epilogues.csv", rows)
    save(tmp_path / "train.csv", with_ratios(2))
    save(tmp_path / "square.csv", with_ratios(5) * 2)  # It is not drawn, so it may repeat.
    assert command.main([str(tmp_path), "--headlines", "--out", str(tmp_path / "o.png")]) == 0
    assert drawn == [
        overview.Group("Against torch.compile", "Epilogues of your own", ratios=[1.5], wrong=1),
        overview.Group("Against eager torch", "Products in training", ratios=[2], wrong=0),
    ]
    assert (tmp_path / "o.png").read_bytes().startswith(b"\x89PNG")
    printed = capsys.readouterr().out
    assert "no results for it from --suite moe" in printed
    assert "--suite loss" not in printed


def test_the_command_joins_folders_files_and_pieces_of_a_suite(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    figures, plot = [], overview.plot
    monkeypatch.setattr(overview, "plot", lambda x: figures.append(plot(x)) or figures[0])
    save("a/square.csv", with_ratios(2), style.NOT_A_GPU)
    save("b/square.csv", with_ratios(3, dtype=r"$\foo$"), style.NOT_A_GPU)
    save("c/deep.csv", with_ratios(4), style.NOT_A_GPU)
    save("c/thin.csv", with_ratios(5), style.NOT_A_GPU)
    Path("a/notes.csv").write_text("mine")
    assert command.main(["a", "~/b", "c/deep.csv", "--out=~/o.png"]) == 0
    assert Path("o.png").read_bytes().startswith(b"\x89PNG")
    assert {"2.00", "3.00", "4.00", "5.00"} & set(texts(figures[0])) == {"2.00", "3.00", "4.00"}
    assert r"$\foo$" in texts(figures[0])
    assert "NOT GPU TIMINGS" in figures[0].get_suptitle()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("good missing", "missing does not exist"),
        ("good empty", "no CSV file of a suite"),
        ("good other", "different machines: good/square.csv (a card) and other/deep.csv (another)"),
        ("good again", "square is given twice: good/square.csv and again/square.csv"),
        ("good good", "square is given twice"),
        ("good --out mine.png", "would be overwritten"),
        ("good --out mine", "must be a .png"),
        ("good --out mine.png/inside.png", "mine.png: "),
        ("untuned", "no ratios to torch"),
        ("good --headlines", "no ratios to torch for this picture"),
        ("good --out ~nobody-at-all/o.png", "~nobody-at-all names no home folder"),
    ],
)
def test_bad_input_gets_one_line(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save("good/square.csv", with_ratios(2))
    save("again/square.csv", with_ratios(3))
    save("other/deep.csv", with_ratios(2), machine="another")
    save("untuned/untuned.csv", with_ratios(2))
    Path("empty").mkdir()
    Path("mine.png").write_text("mine")
    with pytest.raises(SystemExit, match="2"):
        command.main(arguments.split())
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert Path("mine.png").read_text() == "mine"
    assert not Path("overview.png").exists()


HEADER, ROW = "case,dtype,provider,ratio,check,machine", '64³,NA,tritongemm,1.5,pass,"a, card"'


def test_a_file_that_a_spreadsheet_saved_again_is_read(tmp_path):
    text = f"\r\n{HEADER.title()},\r\n,,,\r\n{ROW.replace(',pass,', ', PASS , ')},\r\n"
    (tmp_path / "square.csv").write_bytes(text.encode("utf-8-sig"))
    (row,) = saved.read(tmp_path / "square.csv").to_dict("records")
    assert row == ours("64³", "NA", 1.5) | {"machine": "a, card"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"{HEADER}\n{ROW}".replace(",", ";"), "line 1: its columns are separated by semicolons"),
        (f"{HEADER}\n{ROW}".encode("cp1252"), "is not in UTF-8"),
        (f"My results\n{HEADER}\n{ROW}", "line 1: the first line must name .* lacks case"),
        (f"{HEADER},ratio\n{ROW},2", "line 1: it has two columns named ratio"),
        (f"{HEADER}\n{ROW.replace('1.5', '1,5')}", "line 2: it has 7 cells"),
        (HEADER + "\n" + ROW.replace("1.5", '"1,5"'), "line 2: its ratio is '1,5'"),
        (f"{HEADER}\n{ROW.replace('1.5', '-2')}", "line 2: its ratio is '-2'"),
        (f"{HEADER}\n{ROW.replace('pass', 'ok')}", "line 2: its check is 'ok'"),
        (f"{HEADER}\n{ROW.replace('NA', ' ')}", "line 2: its dtype is blank"),
        (f"{HEADER}\n{ROW[:-3]}", "line 2: a quote is left open"),
        ("", "it has no rows"),
    ],
)
def test_a_file_that_cannot_be_read_is_named_with_the_cause(text, cause, tmp_path, capsys):
    (tmp_path / "square.csv").write_bytes(text.encode() if isinstance(text, str) else text)
    with pytest.raises(SystemExit, match="2"):
        command.main([str(tmp_path), "--out", str(tmp_path / "o.png")])
    assert re.search(f"square.csv.*{cause}", capsys.readouterr().err)
