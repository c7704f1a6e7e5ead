"""The README's picture: a few chosen lines, against torch.compile and against eager torch."""

from collections.abc import Mapping
from typing import NamedTuple

import pandas as pd
from matplotlib.figure import Figure

from perf.measuring.rows import COMPILED, EAGER, OURS
from perf.reporting.plots import overview
from perf.reporting.plots.overview import Group

TITLE = f"{OURS} against torch.compile and against eager torch"
FOOTNOTE = (
    "In bfloat16 unless a line names another type. fp8 and int4 are against torch's bfloat16.\n"
    "On a GPU, the times are of CUDA graph replays."
)
SECTION_START = -275  # Points from the axes' left edge: room for a section and the longest name.


class Headline(NamedTuple):
    """A line of the picture, and the cases of a suite that go into it."""

    name: str
    suite: str
    dtype: str = "bfloat16"  # A regular expression for the whole of the results' `dtype` column.


# The lines, by the peer that they are compared with. Those where we are slower are here too, or
# the picture would mislead. Whole models are not, since the README's tables have them.
HEADLINES = {
    COMPILED: [
        Headline("Activations, gates and residuals", "fused", "bfloat16 forward"),
        Headline("Epilogues of your own", "epilogues", ".*"),
        Headline("A layer of experts, with backward", "moe", "bfloat16 with backward"),
        Headline("argmin, logsumexp and top-k", "reductions", "bfloat16 (argmin|logsumexp|top.*)"),
    ],
    EAGER: [
        Headline("Products in training", "train"),
        Headline("Products in decoding", "decode"),
        Headline("Products in prefill", "prefill"),
        Headline("Batches of products", "batched"),
        Headline("Unaligned products", "unaligned"),
        Headline("Vectors and tiny matrices", "thin"),
        Headline("x @ x.T", "symmetric"),
        Headline("float32 products", "fp32", "float32 bf16x6"),
        Headline("int4 weights, up to 16 rows", "weights", "bfloat16 int4, ≤16 rows"),
        Headline("int4 weights, 129 to 2048 rows", "weights", "bfloat16 int4, 129–2048 rows"),
        Headline("fp8 activations, 4096 rows", "weights", "bfloat16 fp8 activations, many rows"),
    ],
}
DRAWN = {x.suite for headlines in HEADLINES.values() for x in headlines}


def groups(suites: Mapping[str, pd.DataFrame]) -> list[Group]:
    """Return the picture's lines. A headline with no results gives none."""
    found = [
        _group(headline, against, suites[headline.suite])
        for against, headlines in HEADLINES.items()
        for headline in headlines
        if headline.suite in suites
    ]
    return [group for group in found if group.ratios or group.wrong]


def missing(lines: list[Group]) -> list[Headline]:
    """Return the headlines that are not among these lines."""
    drawn = {group.name for group in lines}
    return [x for headlines in HEADLINES.values() for x in headlines if x.name not in drawn]


def plot(lines: list[Group]) -> Figure:
    return overview.plot(lines, footnote=FOOTNOTE, section_start=SECTION_START)


def _group(headline: Headline, against: str, rows: pd.DataFrame) -> Group:
    rows = rows[rows["dtype"].str.fullmatch(headline.dtype)].set_index(["case", "dtype"])
    ours = rows[rows["provider"] == OURS]
    passed = ours["check"] == "pass"
    ratios = ours["ratio"][passed]
    if against == COMPILED:  # A saved ratio is to the suite's baseline, which may be eager torch.
        ratios = ratios / rows["ratio"][rows["provider"] == COMPILED]
    return Group(
        f"Against {against}",
        headline.name,
        ratios=list(ratios.dropna()),
        wrong=int((~passed).sum()),
    )
