"""Rows such as the sweep measures, with times that the test chooses."""

import math
import re

import pandas as pd
from matplotlib.text import Text

from perf.measuring.cases import Case
from perf.measuring.rows import with_times
from perf.reporting import columns
from perf.suites.catalog import SUITES

EXPONENT = re.compile(r"\de[+-]?\d|\^")  # As in 1.9e+03, or in matplotlib's 10^{3}.


def timed(case, seconds, suite="square"):
    """A row for each provider in `seconds`."""
    named = {"case": case.label, "dtype": case.number_format, "check": "pass"}
    rows = {name: named | {"provider": name} for name in seconds}
    m, n, k = case.shape
    count = math.prod(case.batch)
    flops, moved = 2 * count * m * n * k, 2 * count * (m * k + k * n + m * n)
    return with_times(SUITES[suite], case, rows, seconds, flops, moved)


def with_ratios(*ratios, **case):
    """A case for each ratio, from 64³ on."""
    return [
        row
        for index, ratio in enumerate(ratios)
        for row in timed(Case((64 + index,) * 3, **case), {"torch.mm": ratio, "tritongemm": 1})
    ]


def texts(figure):
    """All that is written on it, with the ticks."""
    figure.draw_without_rendering()
    return [x.get_text() for x in figure.findobj(Text) if x.get_visible() and x.get_text()]


def assert_explained(folder):
    """The page explains each column of its tables and of the CSV files once, and no other."""
    page = (folder / "index.html").read_text(encoding="utf-8")
    saved = [column for file in folder.glob("*.csv") for column in pd.read_csv(file)]
    wanted = {columns.entry(column) for column in [*saved, *re.findall("<th>(.*?)</th>", page)]}
    explained = re.findall("<dt>(.*?)</dt>", page)
    assert len(explained) == len(set(explained))
    assert wanted == set(explained)
