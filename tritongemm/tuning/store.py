"""The winners of tuning, on disk: one small JSON file each. docs/tuning.md has the format.

A file is replaced in one step, so processes need no lock, and damage to one costs no other.
"""

import contextlib
import dataclasses
import json
import logging
import os
import re
import tempfile
from pathlib import Path

import triton

from tritongemm.compat import runtime
from tritongemm.problem import Config, Operand, Problem, dtype_name

log = logging.getLogger("tritongemm")

FORMAT = 1
ENTRY = re.compile(r"\w+_[\w.]+_\d+in\d+d_\d+x\d+x\d+\.json")  # The name of a file of ours.
DRAFT = ".draft-"  # A folder in which an entry is written. A killed process leaves it behind.

# What this process tuned, in case the folder cannot be written.
_tuned: dict[Path, Config] = {}


def folder() -> Path:
    chosen = os.environ.get("TRITONGEMM_CACHE_DIR")
    return Path(chosen).expanduser() if chosen else runtime.user_cache("tritongemm")


def bucket(size: int) -> int:
    """Round up to a power of two, or past 512 to a half octave, where ragged waves matter."""
    power = triton.next_power_of_2(max(size, 16))
    return power * 3 // 4 if 512 < size <= power * 3 // 4 else power


def _layout(operand: Operand) -> str:
    order = "col" if operand.column_major else "row" if operand.strides[-1] == 1 else "strided"
    return order if operand.regular else f"{order}.ragged"


def path(problem: Problem) -> Path:
    a, b, out = problem.a, problem.b, problem.out
    extras = [
        "full" * (name in ("bias", "residual") and x.is_full) + name.replace("_", "")
        for name, x in problem.extras._asdict().items()
        if x
    ]
    features = [*extras, problem.ragged, problem.epilogue.activation]
    batch = triton.next_power_of_2(problem.batch)
    fields = [
        dtype_name(a.dtype),
        dtype_name(out.dtype),
        problem.precision + ".invariant" * problem.invariant,
        *map(_layout, (a, b, out)),
        ".".join(filter(None, features)) or "plain",
        f"{batch}in{len(out.shape) - 2}d",
        "x".join(str(bucket(size)) for size in (problem.m, problem.n, problem.k)),
    ]
    gpu = re.sub(r"\W+", "-", f"{problem.device.name} {problem.device.sms}sm")
    return folder() / "tuning" / gpu / f"triton-{triton.__version__}" / f"{'_'.join(fields)}.json"


def read(problem: Problem) -> Config | None:
    """The stored winner. The caller must check that it is still legal."""
    file = path(problem)
    if file in _tuned:
        return _tuned[file]
    entry = _entry(file)
    try:
        return Config(**entry["config"]) if entry.get("format") == FORMAT else None
    except (KeyError, TypeError):
        return None


def write(problem: Problem, config: Config) -> None:
    file = path(problem)
    _tuned[file] = config
    version = _entry(file).get("format")
    if isinstance(version, int) and version > FORMAT:
        _warn_once(file, "a newer tritongemm wrote it")
        return
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=file.parent, prefix=DRAFT) as staging:
            draft = Path(staging, file.name)
            draft.write_text(json.dumps({"format": FORMAT, "config": dataclasses.asdict(config)}))
            draft.replace(file)
    except OSError as error:
        _warn_once(file, str(error))


def _folders() -> list[Path]:
    """One for each GPU and Triton version. A link could lead out of the store."""
    found = folder().glob("tuning/*/triton-*/")
    return sorted(x for x in found if not (x.is_symlink() or x.parent.is_symlink()))


def files() -> list[Path]:
    return [file for x in _folders() for file in sorted(x.iterdir()) if ENTRY.fullmatch(file.name)]


def clear() -> int:
    """Remove the entries, any drafts, and the folders that this leaves empty. Returns how many."""
    entries, folders = files(), _folders()
    drafts = [draft for x in folders for draft in x.glob(f"{DRAFT}*/") if not draft.is_symlink()]
    for file in entries + [x for d in drafts for x in d.iterdir() if ENTRY.fullmatch(x.name)]:
        file.unlink(missing_ok=True)
    for empty in drafts + [y for x in folders for y in (x, x.parent, x.parent.parent)]:
        with contextlib.suppress(OSError):  # It has someone else's files.
            empty.rmdir()
    _tuned.clear()
    return len(entries)


def _entry(file: Path) -> dict:
    """A missing or damaged file is an empty entry: tuning again repairs it."""
    try:
        entry = json.loads(file.read_bytes(), parse_float=str)  # No field is a float.
    except (OSError, ValueError):
        return {}
    return entry if isinstance(entry, dict) else {}


_warned = False


def _warn_once(file: Path, cause: str) -> None:
    global _warned
    level, _warned = logging.DEBUG if _warned else logging.WARNING, True
    log.log(level, "cannot save %s (%s); later processes will tune again", file, cause)
