"""`stats()`: who has run each kind of problem, and why."""

from dataclasses import astuple, dataclass, replace

from tritongemm.compat import compile_notes
from tritongemm.spec.problem import Problem
from tritongemm.tuning import store

MAX_ROWS = 4096  # Far more kinds than a program has. It only bounds the memory.
TORCH = "torch"
FUSED, INDUCTOR = "fused", "Inductor"  # What the compile backend did with a product.
FAILED = "the backend failed on it"  # The start of a reason that is a fault of ours.
NOT_YET_TIMED = "not yet timed"  # The end of a reason that a later one replaces.


@dataclass
class Row:
    """One line of `stats()`."""

    problem: str  # The first problem of this kind that was seen.
    ran_by: str  # A config, "torch", or for the compile backend "fused" or "Inductor".
    why: str
    compile_seconds: float = 0.0


class Stats(list[Row]):
    """The rows of `stats()`, oldest first: one for each kind of problem and whoever ran it."""

    def __repr__(self) -> str:
        import pandas

        if not self:
            return "No product has run."
        columns = "problem", "ran by", "why", "compiling, s"
        table = pandas.DataFrame(map(astuple, self), columns=columns)
        total = f"Time spent compiling: {sum(row.compile_seconds for row in self):.2f} s"
        return f"{table.to_string(index=False, float_format='%.2f')}\n{total}"


_rows: dict[tuple[object, str], Row] = {}


def record(problem: Problem, ran_by: str, why: str, compile_seconds: float = 0.0) -> None:
    """Note who runs a problem. Its bucket has one row for torch, and one for each config."""
    label = " ".join([str(problem), *problem.features])
    _add(store.name(problem), Row(label, ran_by, why, compile_seconds))


def record_refusal(message: str) -> None:
    """Note a call that no kernel takes, from a message that starts with the function's name."""
    name, _, why = message.partition(": ")
    _add(message, Row(name, TORCH, why))


def _add(kind: object, row: Row) -> None:
    if known := _rows.get((kind, row.ran_by)):
        known.compile_seconds += row.compile_seconds
        known.why = row.why if known.why.endswith(NOT_YET_TIMED) else known.why
    elif len(_rows) < MAX_ROWS:
        _rows[kind, row.ran_by] = row


def stats() -> Stats:
    """List each kind of problem so far, with who ran it, why, and its time spent compiling.

    It prints as a table. It is a list of rows with the fields `problem`, `ran_by`, `why` and
    `compile_seconds`. The compile backend's rows come first, and say what it fused or left.
    """
    compiled = [Row(problem, ran_by, why) for problem, ran_by, why in compile_notes.read()]
    return Stats([*compiled, *(replace(row) for row in list(_rows.values()))])
