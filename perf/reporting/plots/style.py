"""What the figures share: their width, colours, axes and title."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator

from perf.reporting import notation

# Names come from files that people edit. None is to be read as a formula, by matplotlib or by TeX.
matplotlib.rcParams.update({"text.parse_math": False, "text.usetex": False})

NOT_A_GPU = "NOT GPU TIMINGS: Triton's interpreter on the CPU"

BLUE, LIGHT_BLUE, ORANGE, RED = "#1565c0", "#90b8e8", "#d96c00", "#c62828"
GREEN, PURPLE = "#2e7d32", "#8e44ad"
DARK, GREY, FAINT = "#444444", "#9aa0a6", "#e6e6e6"
WIDTH = 8.5  # Inches. A README is about 850 pixels wide, which makes FONT 12 pixels high.
FONT = 8.5  # Points.
DPI = 150  # Sharp on a dense screen too.
LEVEL = 0.95  # A ratio under this is a loss, and not noise.
TINY = 0.01  # Ratios under this, as the interpreter's are, take twice the room to write.


def new_figure(height: float) -> Figure:
    return Figure((WIDTH, height), dpi=DPI, layout="constrained")


def tidy(axes: Axes) -> None:
    """Remove the frame, and put a faint grid behind the data."""
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=FONT)
    axes.set_axisbelow(True)
    axes.grid(axis="x", color=FAINT)
    for axis in axes.xaxis, axes.yaxis:
        axis.label.set_fontsize(FONT)
    axes.xaxis.set_major_formatter(notation.tick)


def log_ticks(axis: Axis, most: int) -> None:
    """Set the finest round ticks of which no more than `most` fall within the axis's limits."""
    low, high = axis.get_view_interval()
    for steps in (1, 1.1, 1.2, 1.5, 2, 3, 5, 7, 8, 9), (1, 1.5, 2, 3, 5, 7), (1, 2, 5), (1,):
        every = LogLocator(subs=steps, numticks=1000).tick_values(low, high)  # Skips no decade.
        ticks = [x for x in every if low <= x <= high]
        closest = min(b / a for a, b in zip(steps, (*steps[1:], 10), strict=True))
        if math.log(high / low, closest) <= most:
            break
    stride = math.ceil(len(ticks) / most) or 1  # In decades, where even those are too many.
    axis.set_ticks([x for x in ticks if round(math.log10(x)) % stride == 0])
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(notation.tick)


def ratio_axis(axes: Axes, low: float, high: float) -> None:
    """Make the x axis logarithmic, so that twice and half as fast are equally far from 1."""
    axes.set(xscale="log", xlim=(low, high))
    log_ticks(axes.xaxis, most=4 if low < TINY else 10)
    axes.axvline(1, color="black", linewidth=0.8)


def ratio_colour(ratio: float) -> str:
    return ORANGE if round(ratio, 2) < LEVEL else BLUE  # Rounded, to agree with its label.


def name_rows(axes: Axes, names: list[str]) -> None:
    """Name the rows of a plot, from y = 0 at the top downwards."""
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)


def write_column(
    axes: Axes, texts: Mapping[Any, str], points: float, edge: int = 1, **style: Any
) -> None:
    """Write each text at its y, `points` to the right of the axes' left (0) or right (1) edge."""
    for y, text in texts.items():
        axes.annotate(
            text,
            xy=(edge, y),
            xycoords=axes.get_yaxis_transform(),
            xytext=(points, 0),
            textcoords="offset points",
            annotation_clip=False,
            **{"ha": "right", "va": "center", "fontsize": FONT, **style},
        )


def save(figure: Figure, title: str, machine: str, file: Path) -> None:
    colour = RED if NOT_A_GPU in machine else "black"
    figure.suptitle(f"{title}\n{machine}", fontsize=FONT + 1.5, color=colour)
    figure.savefig(file, dpi=DPI)
