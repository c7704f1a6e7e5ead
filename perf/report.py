"""Results as tables, in the terminal and in a folder."""

import html
import json
import platform
import statistics
from pathlib import Path

import pandas as pd
import torch
import triton

from perf import plots, timing
from perf.measure import Row
from perf.providers import CPU, NAIVE, OURS, TRANSFERS
from perf.suites import Suite

NOT_A_GPU = "NOT GPU TIMINGS: Triton's interpreter on the CPU"
FORMATS = {
    "µs": "{:.1f}",
    "torch µs": "{:.1f}",
    "ratio": "{:.3f}" if timing.ON_GPU else "{:.2g}",
    "max error": "{:.1e}",
    "rel. error": "{:.1e}",
    "torch rel. error": "{:.1e}",
    "difference": "{:.1e}",
    "× cpu": "{:,.1f}",
    "× naive": "{:.2f}",
}


class Report:
    """Writes each suite as soon as it is measured, so that a later failure loses nothing."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.sections = folder, list[str]()
        device = torch.cuda.get_device_name() if timing.ON_GPU else NOT_A_GPU
        self.machine = f"{device}, torch {torch.__version__}, Triton {triton.__version__}"
        versions = {"torch": torch.__version__, "triton": triton.__version__}
        versions |= {"cuda": torch.version.cuda, "python": platform.python_version()}
        self.details = json.dumps({"device": device, **versions}, indent=2)

    def add(self, name: str, suite: Suite, measured: list[Row]) -> str:
        """Save a suite's CSV and plot, update the page, and return its text."""
        rows = pd.DataFrame(measured)
        if name in ("ladder", "transfers"):
            rows = _with_speed_ups(rows)
            table = rows.drop(columns="rel. error", errors="ignore")
            figure = getattr(plots, name)(rows, suite.metric)
            notes = _transfer_notes(rows) if name == "transfers" else []
        else:
            table, figure = _ours_beside_torch(rows), plots.pair(rows, suite.metric)
            notes = _ratio_notes(table)
        (self.folder / "machine.json").write_text(self.details)
        rows.assign(machine=self.machine).to_csv(self.folder / f"{name}.csv", index=False)
        plots.save(figure, suite.about, self.machine, self.folder / f"{name}.png")

        title, table = f"{name}: {suite.about}", _formatted(table, suite.metric)
        paragraphs = "".join(f"<p>{html.escape(note)}</p>" for note in notes)
        self.sections.append(
            f'<h2>{html.escape(title)}</h2><img src="{name}.png" alt="Plot of {name}">'
            f"{paragraphs}{table.to_html(index=False, border=0)}"
        )
        (self.folder / "index.html").write_text(
            '<!doctype html><meta charset="utf-8"><title>tritongemm sweep</title><style>'
            "body{font:14px sans-serif;margin:2em}img{max-width:100%}"
            "td,th{padding:2px 10px;text-align:right}tr:nth-child(even){background:#f3f3f3}"
            f"</style><h1>{html.escape(self.machine)}</h1>{''.join(self.sections)}",
            encoding="utf-8",
        )
        return "\n".join(["", title, table.to_string(index=False), *notes])


def _ours_beside_torch(rows: pd.DataFrame) -> pd.DataFrame:
    ours, theirs = rows[rows["provider"] == OURS].copy(), rows[rows["provider"] != OURS]
    # Errors differ from torch's only in float32, where the arithmetic may.
    if not any(ours["dtype"].str.startswith("float32")):
        ours = ours.drop(columns="rel. error", errors="ignore")
    for column in {"µs", "peak MB", "rel. error"} & set(ours):
        ours[f"torch {column}"] = theirs[column].to_numpy()
    return ours.drop(columns="provider")


def _with_speed_ups(rows: pd.DataFrame) -> pd.DataFrame:
    for name in {CPU, NAIVE} & set(rows["provider"]):
        reference = rows["µs"].where(rows["provider"] == name)
        rows[f"× {name}"] = reference.groupby([rows["case"], rows["dtype"]]).transform("max")
        rows[f"× {name}"] /= rows["µs"]
    return rows


def _ratio_notes(table: pd.DataFrame) -> list[str]:
    notes, show = [], FORMATS["ratio"].format
    for dtype, timed in table.dropna(subset="ratio").groupby("dtype", sort=False):
        mean, worst = statistics.geometric_mean(timed["ratio"]), timed.loc[timed["ratio"].idxmin()]
        notes.append(
            f"{dtype}: geometric mean {show(mean)} of torch; "
            f"worst {show(worst['ratio'])}, at {worst['case']}."
        )
    return notes


def _transfer_notes(rows: pd.DataFrame) -> list[str]:
    """Where the GPU overtakes each CPU baseline for good, and what streams gain."""
    notes = []
    for dtype, group in rows.groupby("dtype", sort=False):
        cases = group.assign(work=group["M"] * group["N"] * group["K"]).sort_values("work")["case"]
        times = group.pivot(index="case", columns="provider", values="µs").loc[cases.unique()]
        streamed = [name for name in times if "stream" in name]
        for name in [name for name in times if streamed and TRANSFERS[name].cpu_only]:
            behind = times[name] <= times[streamed].min(axis=1)
            ahead = times.index[~behind[::-1].cummax()[::-1]]
            where = f"from {ahead[0]}" if len(ahead) else "at no size measured"
            notes.append(f"{dtype}: streamed_gemm's best is faster than {name} {where}.")
        for name in [name for name in streamed if name.endswith("streams")]:
            gain = times[f"{name.split(',')[0]}, 1 stream"].iloc[-1] / times[name].iloc[-1]
            notes.append(f"{dtype}: {name} is {gain:.2f}× 1 stream at {times.index[-1]}.")
    return notes


def _formatted(table: pd.DataFrame, metric: str) -> pd.DataFrame:
    order = ["case", "dtype", "provider", "µs", "torch µs", metric, "ratio", "× cpu", "× naive"]
    order += ["peak MB", "torch peak MB", "max error", "rel. error", "torch rel. error"]
    order += ["difference", "check", "detail"]
    table = table[[column for column in order if column in table]].copy()
    for column in table.select_dtypes("number"):
        pattern = FORMATS.get(column, "{:,.1f}" if timing.ON_GPU else "{:.3g}")
        table[column] = table[column].map(pattern.format, na_action="ignore")
    return table.astype(object).fillna("")
