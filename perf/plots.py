"""The figures. Throughput reaches them through `triton.testing.perf_report`."""

import math
from pathlib import Path
from typing import Any

import matplotlib
import pandas as pd
import triton.testing
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from perf.providers import BASELINE, LADDER, OURS, RUNG_PROVIDERS

matplotlib.use("Agg")  # perf_report imports pyplot, which must not look for a screen.

BLUE, GREY, ORANGE = "#1565c0", "#9aa0a6", "#e07b00"
MAX_LABELS = 32  # Of cases along an axis. More would overlap, so they are left to the table.


def _by_provider(rows: pd.DataFrame, metric: str) -> pd.DataFrame:
    """One row for each case and one column for each provider.

    perf_report asks for one provider at a time, so it is handed results that were measured
    together, interleaved.
    """
    values = {(row["case"], row["provider"]): row[metric] for row in rows.to_dict("records")}
    names = list(rows["provider"].unique())
    benchmark = triton.testing.Benchmark(
        x_names=["case"],
        x_vals=list(rows["case"].unique()),
        line_arg="provider",
        line_vals=names,
        line_names=names,
        ylabel=metric,
        plot_name="",
        args={},
    )
    report = triton.testing.perf_report(benchmark)(
        lambda case, provider: values.get((case, provider), math.nan)
    )
    return report.run(return_df=True).set_index("case").set_axis(names, axis=1).astype(float)


def _figure(
    rows: pd.DataFrame, heights: list[float], width: float, sharey: Any = False
) -> tuple[Figure, list]:
    """A column of axes for each dtype, as (dtype, its rows, its axes)."""
    groups = list(rows.groupby("dtype", sort=False))
    figure = Figure((max(9, width * len(groups)), 2.1 * sum(heights) + 1), layout="constrained")
    grid = figure.subplots(
        len(heights), len(groups), squeeze=False, height_ratios=heights, sharey=sharey
    )
    for axes in grid.flat:
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_axisbelow(True)
        axes.grid(axis="y", color="#e6e6e6")
    return figure, [(dtype, group, grid[:, i]) for i, (dtype, group) in enumerate(groups)]


def _ticks(axes: Axes, labels: pd.Index) -> None:
    slanted = sum(map(len, labels)) > 60
    style: dict = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"} if slanted else {}
    axes.set_xticks(range(len(labels)), labels, fontsize=9, **style)


def pair(rows: pd.DataFrame, metric: str) -> Figure:
    """Ours beside torch: throughput above, the ratio below."""
    cases = rows["case"].nunique()
    figure, columns = _figure(rows, [1.4, 1], max(6, 0.5 * min(cases, MAX_LABELS)), sharey="row")
    for dtype, group, (top, bottom) in columns:
        table = _by_provider(group, metric)
        positions = pd.RangeIndex(len(table))
        width, greys = 0.8 / table.shape[1], iter((GREY, "#5f6368", "#c9cdd1"))
        for index, name in enumerate(table):
            colour, offset = BLUE if name == OURS else next(greys), (index + 0.5) * width - 0.4
            top.bar(positions + offset, table[name], 0.95 * width, color=colour, label=name)
        top.set(title=dtype, ylabel=metric, xticks=[], xlim=(-0.7, len(table) - 0.3))
        top.margins(y=0.18)
        top.legend(frameon=False, loc="upper left", ncols=4)

        ratios = table[OURS] / table.iloc[:, 0]
        colours = [BLUE if round(ratio, 2) >= 1 else ORANGE for ratio in ratios]
        bars = bottom.bar(positions, ratios - 1, 0.6, bottom=1, color=colours)
        bottom.axhline(1, color="black", linewidth=1)
        bottom.use_sticky_edges = False
        bottom.margins(y=0.2)
        bottom.set(ylabel=f"ratio to {table.columns[0]}", xlim=top.get_xlim())
        if len(table) <= MAX_LABELS:
            bottom.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios], fontsize=8, padding=2)
            _ticks(bottom, table.index)
    return figure


def _lines(axes: Axes, rows: pd.DataFrame, metric: str) -> pd.DataFrame:
    """Throughput against size, the cube root of M·N·K. CPUs are dotted, libraries dashed."""
    cubes = rows[(rows["M"] == rows["N"]) & (rows["N"] == rows["K"])]
    rows = rows if cubes.empty else cubes  # Other shapes would put kinks in the lines.
    table = _by_provider(rows, metric)
    first = rows.drop_duplicates("case")
    sizes = (first["M"] * first["N"] * first["K"]).to_numpy(float) ** (1 / 3)
    order, palette = sizes.argsort(), matplotlib.colormaps["tab20"]
    for name in table:
        base = name.split(",")[0]
        style = ":" if LADDER[base].on_host else "-" if base in RUNG_PROVIDERS else "--"
        colour = {OURS: BLUE, BASELINE: "black"}.get(base) or palette(
            list(LADDER).index(base) * 2 % 19
        )
        marker = "s" if name.endswith("streams") else "."
        values = table[name].iloc[order]
        axes.plot(sizes[order], values, style, marker=marker, ms=5, color=colour, label=name)
    axes.set(yscale="log", ylabel=metric, xlabel="size")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:.0f}")
    return table.iloc[order]


def _legend(figure: Figure) -> None:
    lines = {str(line.get_label()): line for axes in figure.axes for line in axes.lines}
    named = {label: line for label, line in lines.items() if not label.startswith("_")}
    figure.legend(named.values(), named, loc="outside right center", frameon=False, fontsize=9)


def ladder(rows: pd.DataFrame, metric: str) -> Figure:
    """Throughput against size above; the largest size in percent of torch.mm below."""
    figure, columns = _figure(rows, [1.8, 1.5], width=6.5)
    for dtype, group, (top, bottom) in columns:
        largest = _lines(top, group, metric).iloc[-1].dropna()
        top.set_title(dtype)
        percent = 100 * largest / largest.get(BASELINE, math.nan)
        colours = [BLUE if name in RUNG_PROVIDERS else GREY for name in percent.index]
        bars = bottom.barh(percent.index, percent, color=colours)
        bottom.bar_label(bars, fmt="{:.3g}", fontsize=8, padding=2)
        bottom.axvline(100, color=GREY, linewidth=1, zorder=0)
        bottom.set_xlabel(f"percent of torch.mm at {largest.name}")
        bottom.margins(x=0.1)
        bottom.grid(False)
        bottom.invert_yaxis()
    _legend(figure)
    return figure


def transfers(rows: pd.DataFrame, metric: str) -> Figure:
    figure, columns = _figure(rows, [2], width=6.5)
    for dtype, group, (axes,) in columns:
        _lines(axes, group, metric)
        axes.set_title(dtype)
    _legend(figure)
    return figure


def save(figure: Figure, title: str, machine: str, file: Path) -> None:
    figure.suptitle(f"{title}\n{machine}", fontsize=11)
    figure.savefig(file, dpi=110)
