"""The tables, the notes and the page."""

import math
import re
from dataclasses import replace

import pytest

from perf.measuring.cases import Case
from perf.reporting import columns, notation
from perf.reporting.report import Report
from perf.suites.catalog import SUITES
from tests.perf.results import EXPONENT, assert_explained, timed, with_ratios

pytestmark = pytest.mark.filterwarnings("error:constrained_layout")  # A figure had no room.


def page(folder):
    return (folder / "index.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (1900.4, "1,900"),
        (12.34, "12.3"),
        (1, "1.00"),
        (0.996, "1.00"),
        (0.95, "0.95"),
        (0.0000531, "0.000053"),
        (0, "0"),
        (math.inf, "inf"),
        (math.nan, ""),
    ],
)
def test_ratios(value, text):
    assert notation.ratio(value) == text


def test_ticks_drop_only_the_zeros_after_the_point():
    ticks = [notation.tick(x) for x in (0, 1e-7, 0.1 * 3, 100, 1e6)]
    assert ticks == ["0", "0.0000001", "0.3", "100", "1,000,000"]


def test_every_metric_has_its_column():
    assert {suite.metric for suite in SUITES.values()} <= set(columns.COLUMNS)


def test_tables_and_notes_have_no_exponent(tmp_path):
    text = Report(tmp_path).add("square", SUITES["square"], with_ratios(1900, 0.000053))
    for output in text, page(tmp_path).partition("</style>")[2]:
        assert "1,900" in output
        assert "worst 0.0000530" in output
        assert not EXPONENT.search(output)


def test_each_column_is_explained_once_on_the_page_and_in_the_terminal(tmp_path):
    report, case = Report(tmp_path), Case((8, 8, 8), dtype="float32")
    times = {"torch.mm": 1, "one peer": 2, "another": 3, "tritongemm": 4}
    report.add("fp32", SUITES["fp32"], [x | {"rel. error": 1e-7} for x in timed(case, times)])
    times = {"cpu": 1900, "naive": 2, "torch.mm": 1}
    report.add("ladder", SUITES["ladder"], timed(case, times, suite="ladder"))
    assert_explained(tmp_path)
    shown = {columns.entry(name) for name in re.findall("<th>(.*?)</th>", page(tmp_path))}
    assert {"to …", "peer rel. error", "× cpu", "× naive"} <= shown
    assert sorted(re.findall(r"^(\S.*?)  ", report.glossary(), re.M)) == sorted(shown)


def test_time_and_memory_are_given_against_each_peer(tmp_path):
    case = Case((8, 8, 8), mode="log-probs")
    times = {"eager torch": 8, "torch.compile": 3, "tritongemm": 2, "four products": 1}
    peaks = {"eager torch": 1000, "torch.compile": 400, "tritongemm": 100}
    rows = [x | {"peak MB": peaks.get(x["provider"], math.nan)} for x in timed(case, times)]
    Report(tmp_path).add("reductions", SUITES["reductions"], rows)
    names, cells = (re.findall(f"<{tag}>(.*?)</{tag}>", page(tmp_path)) for tag in ("th", "td"))
    assert {x: cell for x, cell in zip(names, cells, strict=True) if "to " in x} == {
        "to torch.compile": "1.500",
        "to four products": "0.500",
        "MB to eager torch": "0.100",
        "MB to torch.compile": "0.250",
    }
    assert (tmp_path / "overview.png").exists()
    assert_explained(tmp_path)


def test_transfers_notes_say_where_the_gpu_wins_and_what_streams_gain(tmp_path):
    rows = []
    for size, cpu in (32, 1), (64, 9), (128, 9):
        times = {"cpu": cpu, "naive, 1 stream": 3, "naive, 4 streams": 2, "torch.mm": 1}
        rows += timed(Case((size,) * 3, dtype="float32"), times, suite="transfers")
    text = Report(tmp_path).add("transfers", SUITES["transfers"], rows)
    assert "faster than cpu from 64³" in text
    assert "naive, 4 streams is 1.50× 1 stream at 128³" in text


def test_text_stays_text_in_the_page(tmp_path):
    report = Report(tmp_path)
    report.machine = "<i>card</i> $^$"  # Between dollars, matplotlib would read it as a formula.
    rows = [row | {"case": "<i>case</i> $^$", "detail": "<i>detail</i>"} for row in with_ratios(2)]
    report.add("square", replace(SUITES["square"], about="<i>about</i>"), rows)
    assert "<i>" not in page(tmp_path)
    assert all(f"&lt;i&gt;{x}" in page(tmp_path) for x in ("card", "case", "detail", "about"))


def test_the_overview_comes_first_once_a_suite_has_ratios_to_torch(tmp_path):
    report = Report(tmp_path)
    report.add("untuned", SUITES["untuned"], with_ratios(1))
    assert not (tmp_path / "overview.png").exists()
    report.add("square", SUITES["square"], with_ratios(1))
    images = re.findall('<img src="(.*?)"', page(tmp_path))
    assert images == ["overview.png", "untuned.png", "square.png"]
    assert all((tmp_path / image).exists() for image in images)
