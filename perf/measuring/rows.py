"""A measurement is a row for each provider. `reporting/columns.py` explains the keys of a row."""

import math
from collections.abc import Mapping
from typing import Any

from perf.measuring.cases import Case, Suite

Row = dict[str, Any]

OURS = "tritongemm"
BASELINE = "torch.mm"  # The peer of the plain products.
EAGER, COMPILED = "eager torch", "torch.compile"  # The peers of a product with further steps.


def verdict(passed: object) -> Row:
    """Return the part of a row that says whether its result was right."""
    return {"check": "pass" if passed else "FAIL"}


def with_times(
    suite: Suite,
    case: Case,
    checks: Mapping[str, Row],
    seconds: Mapping[str, float],
    flops: float,
    moved: float = math.nan,
) -> list[Row]:
    """Complete each provider's row with the case's name, its time, its speed and its ratio.

    The ratios are to `torch.mm` where that ran, and otherwise to the first provider. `flops` and
    `moved` count the operations and the bytes of one call. A provider with no time gets NaN.
    """
    work = {"TFLOP/s": flops / 1e12, "GFLOP/s": flops / 1e9, "GB/s": moved / 1e9}
    work |= {"calls/ms": 1e-3, "steps/s": 1}
    baseline = seconds.get(BASELINE if BASELINE in checks else next(iter(checks)), math.nan)
    sizes = dict(zip("MNK", case.shape, strict=True)) | {"FLOP": flops, "bytes": moved}
    rows = []
    for name, check in checks.items():
        taken = seconds.get(name, math.nan)
        names = {"case": case.label, "dtype": case.number_format, "provider": name}
        speed = {"µs": taken * 1e6, suite.metric: work[suite.metric] / taken}
        rows.append(names | check | sizes | speed | {"ratio": baseline / taken})
    return rows
