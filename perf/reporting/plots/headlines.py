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
    "On a GPU, whole models are in wall time. The rest are CUDA graph replays."
)
SECTION_START = -275  # Points from the axes' left edge: room for a section and the longest name.


class Headline(NamedTuple):
    """A line of the picture, and the cases of a suite that go into it."""

    name: str
    suite: str
    dtype: str = "bfloat16"  # A regular expression for the whole of the results' `dtype` column.
    case: str = ".*"  # The same for their `case` column.


# Every model of `compiled` but the one with experts. It runs `moe`, which has a line of its own.
DENSE = "(?!Qwen3).*"
# The lines, by the peer that they are compared with. Those where we are slower are here too, or
# the picture would mislead.
HEADLINES = {
    COMPILED: [
        Headline("Dense training, with our backend", "compiled", "bfloat16 training", DENSE),
        Headline("Training Llama's layers in fp8", "fp8", "bfloat16 layers"),
        Headline("A layer of experts, with backward", "moe", "bfloat16 with backward"),
        Headline("The output head with its loss", "loss"),
        Headline("argmin, logsumexp and top-k", "reductions", "bfloat16 (argmin|logsumexp|top.*)"),
    ],
    EAGER: [
        Headline("generate() under override()", "programs", ".* generate", "steady"),
        Headline("Training steps after accelerate()", "programs", ".* train", "accelerate"),
        Headline("Products in training", "train"),
        Headline("Products in decoding", "decode"),
        Headline("Products in prefill", "prefill"),
        Headline("Unaligned products", "unaligned"),
        Headline("Vectors and tiny matrices", "thin"),
        Headline("float32 products", "fp32", "float32 bf16x6"),
        Headline("int4 weights, up to 16 rows", "weights", "bfloat16 int4, ≤16 rows"),
        Headline("int4 weights, 129 to 2048 rows", "weights", "bfloat16 int4, 129–2048 rows"),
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
    chosen = rows["dtype"].str.fullmatch(headline.dtype) & rows["case"].str.fullmatch(headline.case)
    rows = rows[chosen].set_index(["case", "dtype"])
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
