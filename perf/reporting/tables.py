"""Turns a suite's rows into its table, and into the notes that sum it up."""

import statistics

import pandas as pd

from perf.measuring.rows import OURS
from perf.reporting import columns, notation
from perf.reporting.plots.style import LEVEL
from perf.reporting.plots.transfers import one_stream
from perf.suites.providers import CPU, NAIVE, TRANSFERS


def ours_beside_peers(rows: pd.DataFrame) -> pd.DataFrame:
    """Return our rows, with the baseline's figures and our ratios to the other peers."""
    tables = rows.set_index(["case", "dtype"]).groupby("provider", sort=False)
    peers = {name: table.drop(columns="provider") for name, table in tables}
    ours = peers.pop(OURS)
    (_, baseline), *others = peers.items()
    # Errors differ from torch's only in float32, where the arithmetic may.
    if not any(rows["dtype"].str.startswith(("float32", "complex"))):
        ours = ours.drop(columns="rel. error", errors="ignore")
    for column in {"µs", "s", "first call s", "peak MB", "rel. error"} & set(ours):
        ours[f"peer {column}"] = baseline[column]
    for name, table in others:
        time = "µs" if "µs" in ours else "s"
        ours[f"to {name}"] = table[time] / ours[time]
    for name, table in peers.items():
        if "peak MB" in table and table["peak MB"].notna().any():
            ours[f"MB to {name}"] = ours["peak MB"] / table["peak MB"]
    return ours.reset_index()


def with_speed_ups(rows: pd.DataFrame) -> pd.DataFrame:
    """Add each row's speed over the C++ loop's and over the first rung's."""
    for name in {CPU, NAIVE} & set(rows["provider"]):
        reference = rows["µs"].where(rows["provider"] == name)
        rows[f"× {name}"] = reference.groupby([rows["case"], rows["dtype"]]).transform("max")
        rows[f"× {name}"] /= rows["µs"]
    return rows


def ratio_notes(table: pd.DataFrame, baseline: str) -> list[str]:
    """Give the mean and the worst ratio of each dtype, against each peer."""
    notes = []
    peers = {"ratio": baseline} | {x: x.removeprefix("to ") for x in table if x.startswith("to ")}
    for column, peer in peers.items():
        for dtype, timed in table.dropna(subset=column).groupby("dtype", sort=False):
            mean, worst = (
                statistics.geometric_mean(timed[column]),
                timed.loc[timed[column].idxmin()],
            )
            notes.append(
                f"{dtype}: geometric mean {columns.ratio(mean)} of {peer}; "
                f"worst {columns.ratio(worst[column])}, at {worst['case']}; "
                f"{(timed[column] < LEVEL).sum()} of {len(timed)} under {LEVEL}."
            )
    return notes


def transfer_notes(rows: pd.DataFrame) -> list[str]:
    """Say where the GPU overtakes each CPU baseline for good, and what streams gain."""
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
        largest = times.iloc[-1].dropna()
        for name in largest.index:
            if (base := one_stream(name)) in largest:
                gain = notation.ratio(largest[base] / largest[name])
                notes.append(f"{dtype}: {name} is {gain}× 1 stream at {largest.name}.")
    return notes
