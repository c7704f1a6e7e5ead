"""The process-wide options, and the environment variables that set their defaults."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

_TUNING = {"auto": "auto", "off": "off"}
_FLAG = {"0": False, "1": True, "false": False, "true": True, "off": False, "on": True}


@dataclass
class Settings:
    tuning: str
    batch_invariant: bool
    strict: bool


def _from_environment(name: str, choices: dict[str, Any], default: str) -> Any:
    text = os.environ.get(name, "").strip().lower() or default
    if text not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {os.environ[name]!r}")
    return choices[text]


current = Settings(
    tuning=_from_environment("TRITONGEMM_TUNING", _TUNING, "auto"),
    batch_invariant=_from_environment("TRITONGEMM_BATCH_INVARIANT", _FLAG, "0"),
    strict=_from_environment("TRITONGEMM_STRICT", _FLAG, "0"),
)


@contextmanager
def options(
    *, tuning: str | None = None, batch_invariant: bool | None = None, strict: bool | None = None
) -> Iterator[None]:
    """Set options for the whole process until the block ends. Those left out keep their values.

    tuning: "auto" times the cost model's short list on a new kind of problem and stores the
        winner. "off" runs the model's first choice, and neither reads nor writes the store.
    batch_invariant: give each row of a result the same bits, whatever the other rows, their
        number and the outcome of tuning.
    strict: raise an error, instead of calling torch, for input that no kernel takes.
    """
    if tuning not in (None, *_TUNING):
        raise ValueError(f"options: tuning must be 'auto' or 'off', not {tuning!r}")
    flags = {"batch_invariant": batch_invariant, "strict": strict}
    for name, flag in flags.items():
        if not isinstance(flag, bool | None):
            raise TypeError(f"options: {name} must be True or False, not {flag!r}")
    given = {"tuning": tuning, **flags}
    changes = {name: value for name, value in given.items() if value is not None}
    before = {name: getattr(current, name) for name in changes}
    vars(current).update(changes)
    try:
        yield
    finally:
        vars(current).update(before)
