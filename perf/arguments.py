"""The parser and the types of argument that several commands share."""

import argparse
from pathlib import Path
from typing import NoReturn

DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "float64": "fp64"}


class Parser(argparse.ArgumentParser):
    """A parser that reports an error in one line, without the usage."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\n")


def dtype(text: str) -> str:
    """Return torch's name for a dtype that may be written as `bf16` or `torch.bfloat16`."""
    name = text.strip().lower().removeprefix("torch.")
    return next((full for full, short in DTYPES.items() if name == short), name)


def path(text: str) -> Path:
    """Read a path and expand its `~`, which a shell leaves alone in quotes and after `--out=`."""
    try:
        return Path(text).expanduser()
    except RuntimeError:
        raise argparse.ArgumentTypeError(f"{Path(text).parts[0]} names no home folder") from None


def count(text: str) -> int:
    """Read a whole number that is at least 1."""
    if not text.strip().isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)
