"""From host to host: where the GPU overtakes the CPU, and what streams gain."""

import itertools

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from perf.measuring.rows import BASELINE
from perf.reporting import notation
from perf.reporting.plots import style
from perf.reporting.plots.throughput import by_size
from perf.suites.providers import TRANSFERS

CPU_COLOURS = (style.ORANGE, style.GREEN, style.PURPLE)
PANEL = 3.6  # Inches, for each dtype.
AROUND = 0.6  # Inches, for the title.
GAIN_END = 50  # Points from the bars' right edge to the end of the gains.


def plot(rows: pd.DataFrame, metric: str) -> Figure:
    groups = list(rows.groupby("dtype", sort=False))
    figure = style.new_figure(PANEL * len(groups) + AROUND)
    grid = figure.subplots(len(groups), 2, squeeze=False, width_ratios=[5, 2])
    for (dtype, group), (left, right) in zip(groups, grid, strict=True):
        table = by_size(group, metric)
        _lines(left, table)
        left.set_ylabel(metric)
        left.set_title(f"{dtype}, by size", fontsize=style.FONT + 1, fontweight="bold")
        _bars(right, table.iloc[-1])
        right.set_xlabel(metric)
        right.set_title(f"The GPU at {table.index[-1]}", fontsize=style.FONT + 1, fontweight="bold")
    return figure


def one_stream(name: str) -> str | None:
    """Name the provider that runs the same rung on one stream, if this one uses several."""
    return f"{name.split(',')[0]}, 1 stream" if name.endswith("streams") else None


def _lines(axes: Axes, table: pd.DataFrame) -> None:
    """Draw speed against size. The rungs lie close together, so one line stands for them all."""
    style.tidy(axes)
    x = range(len(table))
    if streamed := [name for name in table if "stream" in name]:
        best = table[streamed].max(axis="columns")
        axes.plot(x, best, "o-", markersize=4, color=style.BLUE, label="streamed_gemm's best")
    axes.plot(x, table[BASELINE], ".--", color=style.DARK, label=BASELINE)
    on_cpu = [name for name in table if TRANSFERS[name].cpu_only]
    for name, colour in zip(on_cpu, itertools.cycle(CPU_COLOURS)):
        axes.plot(x, table[name], ".:", color=colour, label=name)
    axes.set_xticks(x, table.index, rotation=45, ha="right", rotation_mode="anchor")
    axes.set_yscale("log")
    style.log_ticks(axes.yaxis, most=10)
    axes.grid(color=style.FAINT)
    axes.legend(frameon=False, fontsize=style.FONT)


def _bars(axes: Axes, speeds: pd.Series) -> None:
    style.tidy(axes)
    names = [name for name in speeds.index if not TRANSFERS[name].cpu_only]
    gains: dict[float, str] = {}
    for y, name in enumerate(names):
        base = one_stream(name)
        colour = style.GREY if name == BASELINE else style.BLUE if base else style.LIGHT_BLUE
        bar = axes.barh(y, speeds.fillna(0)[name], height=0.7, color=colour)
        label = notation.plain(speeds[name]) or "not timed"
        axes.bar_label(bar, [label], fontsize=style.FONT, padding=3)
        if base and (gain := notation.ratio(speeds[name] / speeds[base])):
            gains[y] = f"{gain}×\n1 stream"
    style.write_column(axes, gains, points=GAIN_END, fontweight="bold")
    style.name_rows(axes, [name.replace(", ", ",\n") for name in names])
    axes.margins(x=0.45)  # For the longest bar's label.
    axes.locator_params(axis="x", nbins=2)
    axes.grid(visible=False)
