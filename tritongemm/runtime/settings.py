"""The process-wide options, and the environment variables that set their defaults."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

TUNINGS = ("auto", "off", "background")
PRECISIONS = ("ieee", "bf16x6", "fp16x3", "tf32")
# The end of the error for precision="fp8" anywhere else. It is never on unless a layer asks for it.
ONLY_LAYERS_TAKE_FP8 = "; only linear, gated_linear, nn.Linear and accelerate() take that"
_FLAG = {"0": False, "1": True, "false": False, "true": True, "off": False, "on": True}

# With this variable at 0, NVIDIA's libraries ignore torch's TF32 flag, and so do we.
_TF32_IS_FORBIDDEN = os.environ.get("NVIDIA_TF32_OVERRIDE", "").strip() == "0"


class Settings(NamedTuple):
    tuning: str
    batch_invariant: bool
    strict: bool
    precision: str | None


def _from_environment(name: str, choices: dict[str, Any], default: Any) -> Any:
    text = os.environ.get(name, "").strip().lower()
    if text and text not in choices:
        cause = f"{name} must be one of {', '.join(choices)}, not {os.environ[name]!r}"
        raise ValueError(cause + ONLY_LAYERS_TAKE_FP8 * (text == "fp8"))
    return choices.get(text, default)


_defaults = Settings(
    tuning=_from_environment("TRITONGEMM_TUNING", {x: x for x in TUNINGS}, "auto"),
    batch_invariant=_from_environment("TRITONGEMM_BATCH_INVARIANT", _FLAG, False),
    strict=_from_environment("TRITONGEMM_STRICT", _FLAG, False),
    precision=_from_environment("TRITONGEMM_PRECISION", {x: x for x in PRECISIONS}, None),
)
current = _defaults
listeners: list[Callable[[], None]] = []  # Each is called after `current` has changed.

# The changes in force, oldest first. Threads may end theirs in any order.
_changes: dict[object, dict[str, Any]] = {}
lock = threading.RLock()  # It also guards whatever the listeners change.


def announce() -> None:
    """Work out `current` from the changes in force, and call the listeners."""
    global current
    with lock:
        merged = {
            name: value for changes in [*_changes.values()] for name, value in changes.items()
        }
        current = _defaults._replace(**merged)
        for listener in listeners:
            listener()


@contextmanager
def options(
    *,
    tuning: str | None = None,
    batch_invariant: bool | None = None,
    strict: bool | None = None,
    precision: str | None = None,
) -> Iterator[None]:
    """Set options for the whole process until the block ends. Those left out keep their values.

    tuning: "auto" times a few configs for a new kind of problem, where the cost model is rough,
        and stores the timings. "off" runs the model's first choice, and neither reads nor writes
        the store. With "background" no call waits: torch stands in until a kernel is ready, and
        only `wait()` times anything.
    batch_invariant: give each row of a result the same bits, whatever the other rows, their
        number and the outcome of tuning.
    strict: raise an error, instead of calling torch, for input that no kernel takes.
    precision: for the float32 products that name none, in place of torch's TF32 flag.
    """
    for name, value, choices in ("tuning", tuning, TUNINGS), ("precision", precision, PRECISIONS):
        if value not in (None, *choices):
            cause = f"options: {name} must be one of {choices}, not {value!r}"
            raise ValueError(cause + ONLY_LAYERS_TAKE_FP8 * (value == "fp8"))
    flags = {"batch_invariant": batch_invariant, "strict": strict}
    for name, flag in flags.items():
        if not isinstance(flag, bool | None):
            raise TypeError(f"options: {name} must be True or False, not {flag!r}")
    given, token = {"tuning": tuning, "precision": precision, **flags}, object()
    try:
        with lock:
            _changes[token] = {name: value for name, value in given.items() if value is not None}
            announce()
        yield
    finally:
        with lock:
            del _changes[token]
            announce()


class Mode(NamedTuple):
    """What the choice of a program depends on besides the call."""

    settings: Settings
    allows_tf32: bool  # torch's flag. It is read only for float32 operands.
    is_deterministic: bool

    @property
    def float32_precision(self) -> str:
        """The precision of a float32 call that names none itself."""
        by_flag = "tf32" if self.allows_tf32 and not _TF32_IS_FORBIDDEN else "bf16x6"
        return self.settings.precision or by_flag

    @property
    def tunes(self) -> bool:
        """Whether timing may choose a config.

        In deterministic mode it may not, since it could pick a split of K, which changes the bits.
        """
        return self.settings.tuning != "off" and not self.is_deterministic

    @property
    def waits(self) -> bool:
        """Whether a call waits for its kernel to be compiled, and does not let torch stand in.

        `strict`, batch invariance and deterministic mode promise what a stand-in would not keep.
        """
        needs_ours = self.settings.strict or self.settings.batch_invariant or self.is_deterministic
        return self.settings.tuning != "background" or needs_ours


def allows_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"
