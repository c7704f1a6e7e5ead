"""Ours beside its peers: a line for each case, with throughput on the left and the ratio right."""

import itertools

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from perf.measuring.rows import OURS
from perf.reporting import notation
from perf.reporting.plots import style
from perf.reporting.plots.throughput import by_provider

PEER_COLOURS = (style.GREY, style.DARK, "#7fb69a", "#d9c58b")  # No suite has over four peers.
# Heights, in inches.
BAR = 0.085  # Two bars are as high as a line of text.
AROUND_PANEL = 0.68  # Its title, its ticks and its axes' names.
AROUND_FIGURE = 0.95  # The title and the legend.
LABEL_ROOM = 0.25  # Of the span of the ratios, on either side, for the figures beside the bars.


def plot(rows: pd.DataFrame, metric: str) -> Figure:
    """Draw a panel for each dtype. The first provider is the baseline."""
    groups = rows.groupby("dtype", sort=False)
    tables = {str(dtype): by_provider(group, metric) for dtype, group in groups}
    peers = [name for name in rows["provider"].unique() if name != OURS]
    colours = dict(zip(peers, itertools.cycle(PEER_COLOURS))) | {OURS: style.BLUE}
    ratios = {dtype: table[OURS] / table[peers[0]] for dtype, table in tables.items()}
    low, high = _limits(pd.concat(ratios.values()))

    heights = [BAR * table.size for table in tables.values()]
    figure = style.new_figure(sum(heights) + AROUND_PANEL * len(tables) + AROUND_FIGURE)
    figure.set_layout_engine("constrained", hspace=0)  # By default it grows with the figure.
    # A subfigure's legend goes under the figure's title, where the figure's own would cover it.
    body = figure.add_subfigure(figure.add_gridspec()[0])
    grid = body.subplots(len(tables), 2, squeeze=False, height_ratios=heights)
    for (dtype, table), (left, right) in zip(tables.items(), grid, strict=True):
        left.set_title(dtype, loc="left", fontsize=style.FONT, fontweight="bold")
        _throughput(left, table, colours)
        _ratios(right, ratios[dtype])
        style.ratio_axis(right, low, high)
        left.set_xlabel(metric)
        right.set_xlabel(f"ratio to {peers[0]}: above 1 is faster")
    body.legend(
        handles=[Patch(color=colour, label=name) for name, colour in colours.items()],
        loc="outside upper center",
        ncols=len(colours),
        frameon=False,
        fontsize=style.FONT,
    )
    return figure


def _limits(ratios: pd.Series) -> tuple[float, float]:
    """Return the ends of the ratios' axis. It spans 0.9 to 1.1 at least, so noise looks small."""
    values = [0.9, 1.1, *ratios.dropna()]
    room = (max(values) / min(values)) ** LABEL_ROOM
    return min(values) / room ** (2 if min(values) < style.TINY else 1), max(values) * room


def _throughput(axes: Axes, table: pd.DataFrame, colours: dict[str, str]) -> None:
    style.tidy(axes)
    height = 0.8 / table.shape[1]  # The rest of a line parts one case from the next.
    for index, name in enumerate(table):
        y = pd.RangeIndex(len(table)) - 0.4 + index * height
        axes.barh(y, table[name], height=height, align="edge", color=colours[name])
    style.name_rows(axes, list(table.index))
    axes.locator_params(axis="x", nbins=4)


def _ratios(axes: Axes, ratios: pd.Series) -> None:
    style.tidy(axes)
    colours = [style.ratio_colour(ratio) for ratio in ratios]
    bars = axes.barh(range(len(ratios)), ratios.fillna(1) - 1, height=0.6, left=1, color=colours)
    labels = [notation.ratio(ratio) or "not timed" for ratio in ratios]
    axes.bar_label(bars, labels, fontsize=style.FONT, padding=3)
    style.name_rows(axes, [""] * len(ratios))
    axes.spines["left"].set_visible(False)
