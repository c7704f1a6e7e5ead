"""Types of command-line arguments that several commands take."""

import argparse
from pathlib import Path


def path(text: str) -> Path:
    """It expands `~`, which a shell leaves alone in quotes and after `--out=`."""
    try:
        return Path(text).expanduser()
    except RuntimeError:
        raise argparse.ArgumentTypeError(f"{Path(text).parts[0]} names no home folder") from None
