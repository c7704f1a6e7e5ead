"""Reads a suite's CSV file back. It may have been edited since, or saved again by a spreadsheet."""

import csv
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd

NAMES = ("case", "dtype", "provider", "machine")  # The columns that no row may leave blank.
NEEDED = (*NAMES, "ratio", "check")
CHECKS = {"pass": "pass", "fail": "FAIL", "": ""}  # Keyed in lower case. Blank is unchecked.
OTHER_SEPARATORS = {";": "semicolons", "\t": "tabs", "|": "bars"}


class BadInput(Exception):
    """The results cannot be used, for a reason that the message gives to the user."""


def read(file: Path) -> pd.DataFrame:
    """Read the NEEDED columns of a file, or raise BadInput with the line that is at fault.

    pandas's own reader would let a row with too many cells through.
    """
    try:
        with file.open(encoding="utf-8-sig", newline="") as text:
            reader = csv.reader(text, skipinitialspace=True, strict=True)
            lines = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except UnicodeError:
        raise BadInput(f"{file} is not in UTF-8; save it as “CSV UTF-8”") from None
    except csv.Error as error:
        raise BadInput(
            f"{file}, line {reader.line_num}: a quote is left open, or no comma follows it; "
            "the columns must be separated by commas"
        ) from error
    lines = [(number, cells) for number, cells in lines if any(cells)]
    if len(lines) < 2:
        raise BadInput(f"{file} is not a result of the sweep: it has no rows")

    (first, names), *body = lines
    header = [name.lower() for name in names]
    with _blaming(file, first):
        _check_header(header)
    rows = []
    for number, cells in body:
        with _blaming(file, number):
            rows.append(_row(header, cells))
    return pd.DataFrame(rows)


@contextmanager
def _blaming(file: Path, line: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise BadInput(f"{file}, line {line}: {error}") from None


def _check_header(header: list[str]) -> None:
    if repeated := [name for name in NEEDED if header.count(name) > 1]:
        raise ValueError(f"it has two columns named {repeated[0]}")
    if missing := [name for name in NEEDED if name not in header]:
        for separator, word in OTHER_SEPARATORS.items():
            if separator in header[0]:
                raise ValueError(f"its columns are separated by {word}; save it with commas")
        raise ValueError(
            f"the first line must name the sweep's columns, and lacks {', '.join(missing)}"
        )


def _row(header: list[str], cells: list[str]) -> dict[str, Any]:
    if len(cells) < len(header) or any(cells[len(header) :]):
        raise ValueError(f"it has {len(cells)} cells, and the first line has {len(header)}")
    named = dict(zip(header, cells, strict=False))
    if blank := [name for name in NAMES if not named[name]]:
        raise ValueError(f"its {blank[0]} is blank")
    if (check := CHECKS.get(named["check"].lower())) is None:
        raise ValueError(f"its check is {named['check']!r}, and must be pass or FAIL")
    row = {name: named[name] for name in NAMES} | {"provider": named["provider"].lower()}
    return row | {"check": check, "ratio": _ratio(named["ratio"])}


def _ratio(text: str) -> float:
    """Read a ratio. A blank one was not measured, and becomes NaN."""
    if not text:
        return math.nan
    ratio = float(pd.to_numeric(text, errors="coerce"))
    if not 0 < ratio < math.inf:
        raise ValueError(f"its ratio is {text!r}, and must be a positive number such as 1.05")
    return ratio
