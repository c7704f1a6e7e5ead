"""The ladder: a bar for each rung, with what it gained, and a grid of the other sizes."""

import math
from collections.abc import Iterable
from itertools import pairwise

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from perf.measuring.rows import BASELINE
from perf.reporting import notation
from perf.reporting.plots import style
from perf.reporting.plots.throughput import by_size
from perf.suites.providers import LADDER, RUNG_PROVIDERS

RUNGS, TILES, LIBRARIES, CPUS = "Rungs", "Other tiles", "Libraries", "On the CPU"
COLOURS = {RUNGS: style.BLUE, TILES: style.LIGHT_BLUE, LIBRARIES: style.GREY, CPUS: style.GREY}
LINE = 0.22  # Inches.
AROUND = 1.5  # Inches, for the titles, the ticks and the footnote.
GAIN_END, SHARE_END = 32, 80  # Points from the bars' right edge to the end of each column.


def plot(rows: pd.DataFrame, metric: str) -> Figure:
    """Draw a panel of bars for each dtype, at the largest size."""
    tables = {str(x): by_size(group, metric) for x, group in rows.groupby("dtype", sort=False)}
    if metric == "GFLOP/s" and rows[metric].max() >= 1000:
        tables, metric = {dtype: table / 1000 for dtype, table in tables.items()}, "TFLOP/s"
    sections = _sections(rows["provider"])
    lines = [line for heading, names in sections.items() for line in (heading, *names)]

    figure = style.new_figure(LINE * len(lines) + AROUND)
    figure.set_layout_engine("constrained", wspace=0.06)  # Parts a panel's columns from the next.
    panels = figure.subplots(ncols=len(tables), squeeze=False, sharey=True)[0]
    for axes, (dtype, table) in zip(panels, tables.items(), strict=True):
        style.tidy(axes)
        axes.set_title(f"{dtype}, {table.index[-1]}", fontsize=style.FONT + 1, fontweight="bold")
        axes.set_xlabel(metric)
        _bars(axes, table, lines)
        _columns(axes, table.iloc[-1].dropna(), lines)
        style.name_rows(axes, lines)
    for label in panels[0].get_yticklabels():
        label.set_fontweight("bold" if label.get_text() in sections else "normal")
    if RUNGS in sections:
        note = "Gain: a rung's speed over that of the bar above it."
        note += " For another tile, over that of its own rung." * (TILES in sections)
        figure.supxlabel(note, fontsize=style.FONT, color=style.DARK)
    return figure


def gains(speeds: pd.Series) -> dict[str, float]:
    """Return each rung's speed over the one before it, and each other tile's over its rung's."""
    sections = _sections(speeds.index)
    bases = {name: before for before, name in pairwise(sections.get(RUNGS, []))}
    bases |= {name: _rung_of(name) for name in sections.get(TILES, [])}
    return {name: speeds[name] / speeds[base] for name, base in bases.items() if base in speeds}


def _rung_of(name: str) -> str:
    """A rung with a tile other than its default is named `<rung>_<tile>`."""
    rung, _, tile = name.rpartition("_")
    return rung if tile.isdigit() and rung in RUNG_PROVIDERS else name


def _section_of(name: str) -> str:
    if name in RUNG_PROVIDERS:
        return RUNGS if _rung_of(name) == name else TILES
    return CPUS if LADDER[name].cpu_only else LIBRARIES


def _sections(providers: Iterable[str]) -> dict[str, list[str]]:
    """Group these providers by their heading, in the ladder's order."""
    present = set(providers)
    names = [name for name in LADDER if name in present]
    sections = {heading: [x for x in names if _section_of(x) == heading] for heading in COLOURS}
    return {heading: members for heading, members in sections.items() if members}


def _bars(axes: Axes, table: pd.DataFrame, lines: list[str]) -> None:
    largest = table.index[-1]
    for name in table:
        section = _section_of(name)
        # The CPU's loops are too slow for the largest size, so they show the last that they ran.
        case = (table[name].last_valid_index() if section == CPUS else None) or largest
        speed = table[name][case]
        label = notation.plain(speed) + f" at {case}" * (case != largest)
        width = 0 if math.isnan(speed) else speed
        bar = axes.barh(lines.index(name), width, height=0.7, color=COLOURS[section])
        axes.bar_label(bar, [label or "not timed"], fontsize=style.FONT, padding=3)
    axes.margins(x=0.22)  # For the longest bar's label.
    axes.locator_params(axis="x", nbins=4)
    axes.grid(visible=False)


def _columns(axes: Axes, speeds: pd.Series, lines: list[str]) -> None:
    """Write the gains and the ratios to torch beside the bars, with headings on the first line."""
    gained = {lines.index(name): f"{notation.ratio(x)}×" for name, x in gains(speeds).items()}
    if gained:
        style.write_column(axes, {0: "gain", **gained}, points=GAIN_END, fontweight="bold")
    if BASELINE in speeds:
        shares = speeds / speeds[BASELINE]
        texts = {lines.index(str(name)): notation.ratio(x) for name, x in shares.items()}
        style.write_column(axes, {0: "to torch", **texts}, points=SHARE_END, color=style.DARK)


def plot_sizes(rows: pd.DataFrame, metric: str) -> Figure:
    """Draw every size as a grid of ratios to torch.mm, with a panel for each dtype."""
    grids = {}
    for dtype, group in rows.groupby("dtype", sort=False):
        table = by_size(group, metric)
        names = [name for members in _sections(table.columns).values() for name in members]
        grids[str(dtype)] = table[names].div(table[BASELINE], axis="index").T
    heights = [len(grid) for grid in grids.values()]
    figure = style.new_figure(LINE * sum(heights) + AROUND * (1 + len(grids)) / 2)
    panels = figure.subplots(len(grids), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (dtype, grid) in zip(panels, grids.items(), strict=True):
        # White at 1% of torch.mm. The dark end of the colours lies past any ratio, for black text.
        axes.imshow(grid, cmap="Blues", norm=LogNorm(vmin=0.01, vmax=50), aspect="auto")
        for y, ratios in enumerate(grid.to_numpy()):
            for x, ratio in enumerate(ratios):
                text = notation.ratio(ratio)
                axes.text(x, y, text, ha="center", va="center", fontsize=style.FONT - 1)
        axes.set_title(dtype, fontsize=style.FONT + 1, fontweight="bold")
        axes.set_xticks(range(grid.shape[1]), [x.replace("×", "×\n", 1) for x in grid.columns])
        axes.set_yticks(range(len(grid)), grid.index)
        axes.tick_params(length=0, labelsize=style.FONT)
        axes.spines[:].set_visible(False)
    return figure
