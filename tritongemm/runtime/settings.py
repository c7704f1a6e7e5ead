"""The process-wide options, and the environment variables that set their defaults."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

TUNINGS = ("auto", "off")
PRECISIONS = ("ieee", "bf16x6", "fp16x3", "tf32")
_FLAG = {"0": False, "1": True, "false": False, "true": True, "off": False, "on": True}

# NVIDIA's libraries then ignore torch's flag, and so do we.
_TF32_IS_FORBIDDEN = os.environ.get("NVIDIA_TF32_OVERRIDE", "").strip() == "0"


class Settings(NamedTuple):
    tuning: str
    batch_invariant: bool
    strict: bool


def _from_environment(name: str, choices: dict[str, Any], default: Any) -> Any:
    text = os.environ.get(name, "").strip().lower()
    if text and text not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {os.environ[name]!r}")
    return choices.get(text, default)


_defaults = Settings(
    tuning=_from_environment("TRITONGEMM_TUNING", {x: x for x in TUNINGS}, "auto"),
    batch_invariant=_from_environment("TRITONGEMM_BATCH_INVARIANT", _FLAG, False),
    strict=_from_environment("TRITONGEMM_STRICT", _FLAG, False),
)
current = _defaults
listeners: list[Callable[[], None]] = []  # Each is called after `current` has changed.

# The changes in force, oldest first. Threads may end theirs in any order.
_changes: dict[object, dict[str, Any]] = {}
_lock = threading.RLock()


def _update() -> None:
    global current
    merged = {name: value for changes in _changes.values() for name, value in changes.items()}
    current = _defaults._replace(**merged)
    for listener in listeners:
        listener()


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
    if tuning not in (None, *TUNINGS):
        raise ValueError(f"options: tuning must be 'auto' or 'off', not {tuning!r}")
    flags = {"batch_invariant": batch_invariant, "strict": strict}
    for name, flag in flags.items():
        if not isinstance(flag, bool | None):
            raise TypeError(f"options: {name} must be True or False, not {flag!r}")
    given, token = {"tuning": tuning, **flags}, object()
    try:
        with _lock:
            _changes[token] = {name: value for name, value in given.items() if value is not None}
            _update()
        yield
    finally:
        with _lock:
            del _changes[token]
            _update()


def float32_precision() -> str:
    """For a call that names none."""
    allows_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32" and not _TF32_IS_FORBIDDEN
    return "tf32" if allows_tf32 else "bf16x6"
