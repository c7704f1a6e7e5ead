"""All the suites in one picture, as ratios to torch."""

import statistics
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from perf.measuring.rows import OURS
from perf.reporting import notation
from perf.reporting.plots import style
from perf.suites.catalog import SUITES

TITLE = f"{OURS} against torch, without torch.compile"
FOOTNOTE = (
    "In bfloat16 unless a line names another type. Quantised weights are against bfloat16 ones.\n"
    "On a GPU, programs, host and the models' training and prefill are in wall time. "
    "The rest are CUDA graph replays."
)
# `untuned` is measured against ourselves and the next two against torch.compile. The other two are
# about the CUDA C rungs.
LEFT_OUT = ("untuned", "compiled", "fp8", "ladder", "transfers")
# What a whole program gains comes first.
DRAWN = [x for x in dict.fromkeys(["programs", "models", *SUITES, "custom"]) if x not in LEFT_OUT]
# The cases of `programs` that time a warm program, with the call that each of them measures.
STEADY = {"steady": "override()", "accelerate": "accelerate()"}

LINE = 0.15  # Inches: FONT, and a little air.
AROUND = 1.95  # Inches, for the title, the ticks and the legend.
SECTION_START = -185  # Points from the axes' left edge: room for the longest name of a group.
COLUMN = 38  # Points, for each of the figures on the right.
CASE_STYLE: dict = {"marker": "o", "markersize": 3.5, "markeredgewidth": 0, "alpha": 0.35}
MEAN_STYLE: dict = {"marker": "D", "markersize": 5, "markeredgecolor": "white"}
WORST_STYLE: dict = {"marker": "|", "markersize": 8, "markeredgewidth": 1.3, "color": "black"}


class Group(NamedTuple):
    """Cases that are alike enough for a mean."""

    section: str  # The heading that it stands under, such as its suite.
    name: str
    ratios: list[float]
    wrong: int  # Cases that failed their check. They have no ratio here.


def groups(suites: Mapping[str, pd.DataFrame]) -> list[Group]:
    """Sort our ratios to torch into the picture's lines. Suites that have none give no line."""
    found = []
    for suite in [name for name in DRAWN if name in suites]:
        ours = suites[suite][suites[suite]["provider"] == OURS]
        pairs = zip(ours["case"], ours["dtype"], strict=True)
        ours = ours.assign(group=[_group_name(suite, case, dtype) for case, dtype in pairs])
        for name, rows in ours.groupby("group", sort=False):  # It drops those named None.
            passed = rows["check"] == "pass"
            ratios = list(rows["ratio"][passed].dropna())
            found.append(Group(suite, name=str(name), ratios=ratios, wrong=int((~passed).sum())))
    return found


def _group_name(suite: str, case: str, dtype: str) -> str | None:
    """Name a case's line, or return None if it is no steady ratio of ours to torch.

    The `dtype` column also holds the mode, such as a precision or a weight's format.
    """
    if suite == "programs":
        task = dtype.split()[-1]
        return f"{STEADY[case]}, {task}" if case in STEADY else None
    if suite == "models" and case.endswith("int4"):
        return "int4 weights"
    if suite == "host" and dtype.endswith("undone"):  # torch's own kernels run on both sides.
        return None
    return dtype.removeprefix("bfloat16 ")


def plot(
    lines: list[Group], footnote: str = FOOTNOTE, section_start: float = SECTION_START
) -> Figure:
    figure = style.new_figure(LINE * len(lines) + AROUND)
    axes = figure.subplots()
    style.tidy(axes)
    ratios = [ratio for group in lines for ratio in group.ratios]
    column = COLUMN * (1.5 if min(ratios, default=1) < style.TINY else 1)
    for y, group in enumerate(lines):
        _draw(axes, y, group, column)
    _name_sections(axes, lines, section_start)
    style.name_rows(axes, [group.name for group in lines])
    axes.spines["left"].set_visible(False)
    top = axes.get_ylim()[1]
    for place, heading in enumerate(["mean", "worst", "cases"], start=1):
        style.write_column(axes, {top: heading}, place * column, va="bottom", fontweight="bold")

    # At least from half to twice torch's speed, and a little more so that no marker is cut.
    low, high = min([0.5, *ratios]), max([2, *ratios])
    room = (high / low) ** 0.03
    style.ratio_axis(axes, low / room, high * room)
    axes.tick_params(axis="x", labeltop=True)
    axes.set_xlabel(f"torch's time over ours: above 1, {OURS} is faster")
    _legend(figure, footnote)
    return figure


def _draw(axes: Axes, y: int, group: Group, column: float) -> None:
    style.write_column(axes, {y: str(len(group.ratios))}, points=3 * column, color=style.DARK)
    if group.wrong:
        text, where = f"{group.wrong} WRONG, not shown", axes.get_yaxis_transform()
        axes.text(1, y, text, transform=where, ha="right", va="center", color=style.RED, size=7)
    if not group.ratios:
        return
    mean, worst = statistics.geometric_mean(group.ratios), min(group.ratios)
    spread = np.random.default_rng(0).uniform(
        -0.25, 0.25, len(group.ratios)
    )  # Or dots would overlap.
    axes.plot(group.ratios, y + spread, linestyle="", color=style.DARK, **CASE_STYLE)
    axes.plot(worst, y, **WORST_STYLE)
    axes.plot(mean, y, color=style.ratio_colour(mean), zorder=3, **MEAN_STYLE)
    for ratio, end, weight in (mean, column, "bold"), (worst, 2 * column, "normal"):
        text, colour = notation.ratio(ratio), style.ratio_colour(ratio)
        style.write_column(axes, {y: text}, points=end, color=colour, fontweight=weight)


def _name_sections(axes: Axes, lines: list[Group], start: float) -> None:
    """Name each section at its first line, and shade every other section."""
    sections = [group.section for group in lines]
    for index, section in enumerate(dict.fromkeys(sections)):
        first, count = sections.index(section), sections.count(section)
        style.write_column(axes, {first: section}, start, edge=0, ha="left", fontweight="bold")
        if index % 2 == 0:
            # From -2 to 2 widths of the axes, which takes it under the texts on both sides.
            band = axes.axhspan(first - 0.5, first + count - 0.5, xmin=-2, xmax=2)
            band.set(color="#f3f5f7", linewidth=0, zorder=0, clip_on=False, in_layout=False)


def _legend(figure: Figure, footnote: str) -> None:
    marks = {
        "a case": CASE_STYLE | {"color": style.DARK},
        "the worst": WORST_STYLE,
        "geometric mean": MEAN_STYLE | {"color": style.BLUE},
        f"under {style.LEVEL}": MEAN_STYLE | {"color": style.ORANGE},
    }
    figure.legend(
        handles=[Line2D([], [], linestyle="", label=name, **mark) for name, mark in marks.items()],
        title=footnote,
        loc="outside lower center",
        ncols=len(marks),
        frameon=False,
        fontsize=style.FONT,
        title_fontsize=style.FONT,
    )
