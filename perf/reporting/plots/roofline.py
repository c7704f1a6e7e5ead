"""Each product's speed against its arithmetic intensity, under the machine's two ceilings."""

import itertools
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from perf.measuring.rows import BASELINE, OURS
from perf.reporting import notation
from perf.reporting.plots import style
from perf.reporting.plots.labels import SAME_SPOT, Labels

# One for each suite. All are dark enough for text.
COLOURS = [style.BLUE, style.ORANGE, style.GREEN, style.PURPLE, style.RED]
COLOURS += ["teal", "sienna", "black", "deeppink", "olive"]
HEIGHT = 7  # Inches.
MARGINS = {"left": 0.125, "right": 0.97, "bottom": 0.17, "top": 0.89}  # `Labels` needs them fixed.
MAX_LABELS = 45  # More would hide the shape of the cloud.


class Spot(NamedTuple):
    """Cases of one suite that lie together."""

    suite: str
    label: str
    pixel: np.ndarray
    cases: int


def plot(rows: pd.DataFrame, flops: float, bandwidth: float) -> Figure:
    """Draw rows that have a `suite` column, under ceilings in FLOP/s and bytes/s."""
    rows = rows.assign(x=rows["FLOP"] / rows["bytes"], y=rows["FLOP"] / rows["µs"] / 1e6)
    rows["of roof"] = rows["y"] * 1e12 / np.minimum(flops, rows["x"] * bandwidth)
    timed = rows.dropna(subset="y")
    ours, theirs = timed[timed["provider"] == OURS], timed[timed["provider"] == BASELINE]
    colours = dict(zip(ours["suite"].unique(), itertools.cycle(COLOURS)))

    figure = Figure((style.WIDTH, HEIGHT), dpi=style.DPI)
    axes = figure.subplots(gridspec_kw=MARGINS)
    style.tidy(axes)
    axes.set(xscale="log", yscale="log", xlabel="FLOP for each byte moved", ylabel="TFLOP/s")
    roof = _roof(axes, rows["x"], flops, bandwidth)
    axes.scatter(theirs["x"], theirs["y"], s=16, c=style.GREY, marker="x", lw=0.8, label=BASELINE)
    for suite, cases in ours.groupby("suite", sort=False):
        axes.scatter(cases["x"], cases["y"], s=12, c=colours[suite], label=f"{OURS}: {suite}")
    axes.margins(x=0, y=0.16)  # For labels above the roof.
    axes.autoscale_view()
    axes.autoscale(False)
    for axis in axes.xaxis, axes.yaxis:
        style.log_ticks(axis, most=12)
    axes.grid(visible=False)

    obstacles = axes.transData.transform(np.concatenate([roof, timed[["x", "y"]]]))
    dots = axes.transData.transform(ours[["x", "y"]])
    labels, labelled = Labels(axes, dots=dots, obstacles=obstacles), 0
    for spot in _spots(axes, ours):
        if len(labels.boxes) == MAX_LABELS:
            break
        if labels.add(spot.label, point=spot.pixel, colour=colours[spot.suite]):
            labelled += spot.cases
    figure.legend(
        title=f"Labels cover {labelled} of {len(ours)} cases, the furthest under the roof first. "
        "+3 stands for three more cases at that spot.",
        loc="lower center",
        ncols=5,
        frameon=False,
        fontsize=style.FONT - 1,
        title_fontsize=style.FONT - 1,
    )
    return figure


def _roof(axes: Axes, intensities: pd.Series, flops: float, bandwidth: float) -> np.ndarray:
    """Draw the roof, and return points along it so close that no label fits between two."""
    ridge = flops / bandwidth
    # It goes past the cases, which leaves room for their labels.
    x = np.geomspace(min(intensities.min(), ridge) / 2, max(intensities.max(), ridge) * 4, 500)
    y = np.minimum(flops, x * bandwidth) / 1e12
    axes.plot(x, y, color="black", linewidth=1)
    axes.set_title(
        f"The roof: {notation.plain(bandwidth / 1e12)} TB/s (torch.neg) "
        f"and {notation.plain(flops / 1e12)} TFLOP/s (torch.mm)",
        fontsize=style.FONT,
    )
    return np.column_stack([x, y])


def _spots(axes: Axes, ours: pd.DataFrame) -> list[Spot]:
    """Return the spots to label. The suites take turns, each from its furthest under the roof."""
    suites = []
    for suite, cases in ours.sort_values("of roof").groupby("suite", sort=False):
        spots, left = [], cases
        while len(left):
            pixels = axes.transData.transform(left[["x", "y"]])
            near = np.linalg.norm(pixels - pixels[0], axis=1) < SAME_SPOT
            count = int(near.sum())
            label = left["case"].iloc[0] + f" +{count - 1}" * (count > 1)
            spots.append(Spot(suite=str(suite), label=label, pixel=pixels[0], cases=count))
            left = left[~near]
        suites.append(spots)
    return [spot for turn in itertools.zip_longest(*suites) for spot in turn if spot]
