"""Throughput reaches the figures through `triton.testing.perf_report`."""

import math

import matplotlib
import pandas as pd
import triton.testing

matplotlib.use("Agg")  # perf_report imports pyplot, which must not look for a screen.


def by_provider(rows: pd.DataFrame, metric: str) -> pd.DataFrame:
    """Return a table with a row for each case and one column for each provider.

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


def by_size(rows: pd.DataFrame, metric: str) -> pd.DataFrame:
    """Return the table of `by_provider`, sorted from the smallest case to the largest."""
    cases = rows.sort_values("FLOP", kind="stable")["case"].unique()
    return by_provider(rows, metric).loc[cases]
