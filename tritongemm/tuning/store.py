"""Timings on disk, in one small JSON file for each bucket. docs/tuning.md has the format.

Damage to one file costs no other.
"""

import bisect
import contextlib
import dataclasses
import json
import math
import re
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import triton

from tritongemm.spec.config import Config
from tritongemm.spec.layout import Layout
from tritongemm.spec.problem import Problem, Sizes
from tritongemm.spec.sizes import dtype_name, next_power_of_2
from tritongemm.tuning import folder

FORMAT = 2
MAX_SECONDS = 1e6  # A longer time can only be damage.
SMALLEST_BUCKET = 16  # The narrowest MMA. Only a thin problem tells smaller sizes apart.
SMALLEST_QUANTIZED_BUCKET = 8  # Tiles of so few rows would decode the weight twice for sixteen.
ENTRY = re.compile(r"\w+_[\w.]+_\d+in\d+d_\d+x\d+x\d+\.json")  # The name of a file of ours.


class Entry(NamedTuple):
    """The timings of one size of a bucket. It has none if the bucket is left to the cost model."""

    sizes: Sizes
    seconds: dict[Config, float]  # The winner comes first.
    is_disturbed: bool = False  # The GPU was busy or throttled, so it is to be timed again.


def bucket(size: int, smallest: int = SMALLEST_BUCKET) -> int:
    """Round up to a power of two, or past 512 to a half octave, where partial waves matter."""
    power = next_power_of_2(max(size, smallest))
    return power * 3 // 4 if 512 < size <= power * 3 // 4 else power


def bucket_edges(size: int) -> tuple[int, int]:
    """Return the smallest and the largest size that are rounded up as this one is."""
    largest = bucket(size)
    return bisect.bisect_left(range(largest), largest, lo=1, key=bucket), largest


def _layout(x: Layout) -> str:
    order = "col" if x.column_major else "row" if x.strides[-1] == 1 else "strided"
    return order if x.regular else f"{order}.ragged"


def family(problem: Problem) -> str:
    """Return the part of a problem's file name that does not depend on its sizes."""
    a, b, out = problem.a, problem.b, problem.epilogue.stored[0]
    inputs = zip(problem.epilogue.formula.inputs, problem.epilogue.inputs, strict=True)
    full = [label for label, layout in inputs if layout.is_full]
    numbers = b.scaling.name or a.scaling.name or problem.arithmetic
    if x := b.packing:
        numbers = f"{x.format}.{x.group_size or 'row'}.{dtype_name(x.scale_dtype)}"
    fields = [
        dtype_name(a.layout.dtype),
        dtype_name(out.dtype),
        numbers + ".invariant" * problem.invariant,
        *map(_layout, (a.layout, b.layout, out)),
        ".".join("full" * (word in full) + word for word in problem.features) or "plain",
    ]
    return "_".join(fields)


@lru_cache(64)
def name(problem: Problem) -> Path:
    """Return the path of a problem's entry in the cache folder. A bucket's problems share it."""
    kind = family(problem) + ".symmetric" * problem.is_symmetric
    gpu, version = problem.device.file_name, f"triton-{triton.__version__}"
    return Path("tuning", gpu, version, f"{kind}_{_buckets(problem, problem.sizes)}.json")


def largest_sizes(problem: Problem) -> Sizes:
    """Return the largest M, N and K in a problem's bucket."""
    return _rounded_up(problem, problem.sizes)


def _rounded_up(problem: Problem, sizes: Sizes) -> Sizes:
    smallest = SMALLEST_QUANTIZED_BUCKET if problem.b.packing else SMALLEST_BUCKET
    smallest = 1 if problem.is_thin else smallest
    return Sizes(sizes.batch, *(bucket(size, smallest) for size in (sizes.m, sizes.n, sizes.k)))


def _buckets(problem: Problem, sizes: Sizes) -> str:
    batch, m, n, k = _rounded_up(problem, sizes)
    return f"{next_power_of_2(math.prod(batch))}in{len(batch)}d_{m}x{n}x{k}"


def read(problem: Problem) -> Entry | Config | None:
    """Return the entry of a problem's bucket, or just the winner if the file is of format 1.

    Its configs may no longer be legal. A missing or damaged file gives None, and tuning again
    repairs it.
    """
    fields = _fields(name(problem))
    try:
        if fields["format"] == 1:
            return _config(fields["config"])
        entry = _entry(fields)
        is_its_own = _buckets(problem, entry.sizes) == _buckets(problem, problem.sizes)
        return entry if fields["format"] == FORMAT and is_its_own else None
    except (KeyError, TypeError, ValueError):
        return None


def _entry(fields: dict[str, Any]) -> Entry:
    batch, *sides = (fields["sizes"][x] for x in Sizes._fields)
    seconds = {_config(x["config"]): x["seconds"] for x in fields["timings"]}
    are_counts = all(type(size) is int and size >= 0 for size in (*batch, *sides))
    if not (are_counts and all(0 < x < MAX_SECONDS for x in seconds.values())):
        raise ValueError("a size or a time is out of range")
    return Entry(Sizes(tuple(batch), *sides), seconds, bool(fields["disturbed"]))


def _config(fields: dict[str, Any]) -> Config:
    config = Config(**fields)
    if any(type(getattr(config, x.name)) is not x.type for x in dataclasses.fields(Config)):
        raise TypeError("a field of a config has the wrong type")
    return config


def write(problem: Problem, entry: Entry) -> None:
    """Save a bucket's entry, unless its file is of a newer format."""
    file = name(problem)
    version = _fields(file).get("format")
    if isinstance(version, int) and version > FORMAT:
        folder.warn_not_saved(file, "a newer tritongemm wrote it")
        return
    timings = [{"config": dataclasses.asdict(c), "seconds": x} for c, x in entry.seconds.items()]
    fields = {"sizes": entry.sizes._asdict(), "disturbed": entry.is_disturbed, "timings": timings}
    folder.write(file, json.dumps({"format": FORMAT, **fields}).encode())


def _folders() -> list[Path]:
    """Return the folder of each GPU and Triton version. Links are skipped: they could lead out."""
    found = folder.path().glob("tuning/*/triton-*/")
    return sorted(x for x in found if not (x.is_symlink() or x.parent.is_symlink()))


def files() -> list[Path]:
    return [file for x in _folders() for file in sorted(x.iterdir()) if ENTRY.fullmatch(file.name)]


def clear() -> int:
    """Remove the entries, with any drafts and emptied folders, and return the number of entries."""
    entries, folders = files(), _folders()
    drafts = [
        draft for x in folders for draft in x.glob(f"{folder.DRAFT}*/") if not draft.is_symlink()
    ]
    for file in entries + [x for d in drafts for x in d.iterdir() if ENTRY.fullmatch(x.name)]:
        file.unlink(missing_ok=True)
    for empty in drafts + [y for x in folders for y in (x, x.parent, x.parent.parent)]:
        with contextlib.suppress(OSError):  # It has someone else's files.
            empty.rmdir()
    return len(entries)


def _fields(file: Path) -> dict[str, Any]:
    try:
        entry = json.loads(folder.read(file))
    except (RecursionError, ValueError):
        return {}
    return entry if isinstance(entry, dict) else {}
