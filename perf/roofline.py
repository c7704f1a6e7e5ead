"""The 16-bit products of a run, against two ceilings that are measured in that run."""

from functools import partial

import pandas as pd
import torch
from matplotlib.figure import Figure

from perf import timing
from perf.plots import BLUE, GREY
from perf.providers import BASELINE, OURS


def ceilings() -> tuple[float, float]:
    """FLOP/s of a large `torch.mm`, and bytes/s, read and written, of a large elementwise pass.

    That is `torch.neg`: in a graph, a copy becomes a slower memcpy node.
    """
    size = 8192 if timing.ON_GPU else 128
    a, b = torch.randn(2, size, size, dtype=torch.bfloat16, device=timing.DEVICE)
    source = a.repeat(4, 1)
    calls = {"mm": partial(torch.mm, a, b), "pass": partial(torch.neg, source, out=source.clone())}
    for call in calls.values():
        call()
    seconds = timing.interleave({name: timing.graph([call]) for name, call in calls.items()})
    return 2 * size**3 / seconds["mm"], 2 * source.nbytes / seconds["pass"]


def plot(rows: pd.DataFrame, flops: float, bandwidth: float) -> Figure:
    figure = Figure((9, 5.5), layout="constrained")
    axes, intensity = figure.subplots(), rows["FLOP"] / rows["bytes"]
    corners = [min(intensity.min(), flops / bandwidth) / 2, flops / bandwidth]
    corners.append(max(intensity.max(), flops / bandwidth) * 2)
    roof = f"{bandwidth / 1e12:.3g} TB/s (torch.neg) and {flops / 1e12:.3g} TFLOP/s (torch.mm)"
    axes.plot(corners, [min(flops, x * bandwidth) / 1e12 for x in corners], "k", label=roof)
    for name, colour, marker in (BASELINE, GREY, "x"), (OURS, BLUE, "."):
        mine = rows["provider"] == name
        rate = (rows["FLOP"] / rows["µs"] / 1e6)[mine]
        axes.scatter(intensity[mine], rate, c=colour, marker=marker, label=name)
    axes.set(xscale="log", yscale="log", xlabel="FLOP for each byte moved", ylabel="TFLOP/s")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    return figure
