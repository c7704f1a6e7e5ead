"""Every column of the results: what it means, and how it is printed."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import pandas as pd

from perf.reporting import notation
from perf.suites.providers import CPU, NAIVE


class Column(NamedTuple):
    meaning: str
    format: Callable[[Any], str] = str


ratio = partial(notation.ratio, decimals=3)
_amount = partial(notation.plain, digits=4)
_seconds, _megabytes, _error = "{:,.3f}".format, "{:,.1f}".format, "{:.1e}".format

TO_PEER = "to …"  # Stands for a column for each further peer, such as "to torch.compile".
MEMORY_TO_PEER = "MB to …"  # Stands for a column for each peer whose memory was measured.
# The tables show their columns in this order.
COLUMNS = {
    "case": Column(
        "What was run. M×N×K is an M×K matrix times a K×N one, 512³ is 512×512×512, and "
        "“8 of” is a batch or a number of experts. NT, TN and TT say which operand is "
        "column-major (T). Otherwise both are row-major."
    ),
    "dtype": Column(
        "The inputs' type, then whatever else sets a group of cases apart: a precision, a "
        "weight's format, a way of calling or a program."
    ),
    "provider": Column("Whose code ran."),
    "µs": Column("Microseconds for one call or step: the median of its samples.", _amount),
    "peer µs": Column("The baseline's microseconds.", _amount),
    "s": Column("Seconds of wall time for all the requests of the case.", _amount),
    "peer s": Column("The baseline's seconds for the same requests.", _amount),
    "TFLOP/s": Column("Trillions of operations a second. One product is 2·M·N·K.", _amount),
    "GFLOP/s": Column("Billions of operations a second. One product is 2·M·N·K.", _amount),
    "GB/s": Column("Gigabytes a second, with each input and the result counted once.", _amount),
    "calls/ms": Column("Calls in a millisecond, with the host's time included.", _amount),
    "steps/s": Column(
        "Steps in a second: of training, prefill or decoding, or whole forwards or generations.",
        _amount,
    ),
    "requests/s": Column("Calls of generate(), or training steps, in a second.", _amount),
    "ratio": Column("The baseline's time over this row's. Above 1, this row is faster.", ratio),
    "first call s": Column("Seconds that the first step took, with empty caches.", _amount),
    "peer first call s": Column("The baseline's seconds for its first step.", _amount),
    "lost s": Column("Seconds more than torch took, in all. Below 0, time was saved.", _seconds),
    "most lost s": Column("The most seconds that one request took longer than torch's.", _seconds),
    f"× {CPU}": Column("Times as fast as the C++ loop on one thread.", notation.ratio),
    f"× {NAIVE}": Column("Times as fast as the first rung.", notation.ratio),
    TO_PEER: Column("The named peer's time over ours. Above 1, we are faster.", ratio),
    "control": Column(
        "The time of the same direct call in the process that times torch, over its time in the "
        "one that overrides. Near 1, neither process had an advantage.",
        ratio,
    ),
    "peak MB": Column(
        "The most GPU memory in use, in megabytes: everything for a model or a program, and "
        "otherwise what the call adds.",
        _megabytes,
    ),
    "peer peak MB": Column("The baseline's peak of memory, counted in the same way.", _megabytes),
    "saved MB": Column("What the forward pass keeps for backward, besides its inputs.", _megabytes),
    MEMORY_TO_PEER: Column(
        "Our peak of memory over the named peer's. Below 1, we use less.", ratio
    ),
    "max error": Column(
        "The largest difference from the result in float64. For a layer or a reduction it is over "
        "the largest element, and an index counts as the exact value that it points to. For a loss "
        "it is the largest relative error of the loss and its gradients.",
        _error,
    ),
    "rel. error": Column("The norm of the difference from float64, over the result's.", _error),
    "peer rel. error": Column("The baseline's relative error on the same inputs.", _error),
    "difference": Column("How far the model's output is from torch's, over its norm.", _error),
    "check": Column("pass if the result is within its error bound. A FAIL fails the run."),
    "detail": Column(
        "The kernel and config that ran, a rung's grid and block, the seconds lost on each "
        "request, the output that differs most, or why there is no time."
    ),
}
CSV_ONLY = {
    "M": Column("The rows of the result."),
    "N": Column("The columns of the result."),
    "K": Column("The length of each sum."),
    "FLOP": Column("The operations of one call."),
    "bytes": Column("The size of the inputs and the result."),
    "machine": Column("The card, and the versions of torch and Triton."),
}


def entry(column: str) -> str:
    """Return the name under which a column is explained."""
    patterns = (x for x in (TO_PEER, MEMORY_TO_PEER) if column.startswith(x.removesuffix("…")))
    return next(patterns, column)


def meanings(columns: Iterable[str]) -> dict[str, str]:
    """Return the meanings of these columns, once each and in the tables' order."""
    wanted = {entry(column) for column in columns}
    return {name: x.meaning for name, x in (COLUMNS | CSV_ONLY).items() if name in wanted}


def formatted(table: pd.DataFrame) -> pd.DataFrame:
    """Return the columns that are shown, in order and as text. What was not measured is blank."""
    texts = {
        column: ["" if pd.isna(value) else known.format(value) for value in table[column]]
        for name, known in COLUMNS.items()
        for column in table.columns
        if entry(column) == name
    }
    return pd.DataFrame(texts)
