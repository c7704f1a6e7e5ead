"""Replacing the checkpoint in a folder, so that a failure leaves the earlier one whole."""

import contextlib
import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ANY_VARIANT = r"(\.[^.]+)?"  # The part of a file's name that transformers' `variant=` adds.


def check_other_variants(folder: Path, variant: str | None, scheme: Any) -> None:
    """Refuse to change the `quantization_config` that other weights in the folder are read by.

    All the variants of a model share one config.json.
    """
    others = sorted({*_weights(folder, ANY_VARIANT)} - {*_weights(folder, _infix(variant))})
    config = folder / "config.json"
    if not (others and config.is_file()):
        return
    if json.loads(config.read_bytes()).get("quantization_config") != scheme:
        raise ValueError(
            f"save_pretrained: {others[0]} is not quantised as this model is, and could not be "
            "loaded with this model's config.json. Nothing was written; choose another folder"
        )


@contextlib.contextmanager
def replacing(folder: Path, variant: str | None) -> Iterator[Path]:
    """Yield an empty folder. If the block ends well, its files take their places in `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    # It lies inside, since a rename cannot leave its file system.
    scratch = Path(tempfile.mkdtemp(prefix=".saving-", dir=folder))
    new, old = scratch / "new", scratch / "old"
    new.mkdir()
    old.mkdir()
    try:
        yield new
        _exchange(folder, new=new, old=old, variant=variant)
        shutil.rmtree(old)
    finally:
        if not any(old.glob("*")):  # Files that could not be put back must not be deleted.
            shutil.rmtree(scratch)


def _exchange(folder: Path, *, new: Path, old: Path, variant: str | None) -> None:
    """Move the earlier checkpoint to `old` and the `new` one into its place, or else neither.

    Earlier weights go even if no new file has their name, since a loader might prefer them.
    """
    names = {file.name for file in new.iterdir()}
    if not names:  # Another rank is the one that writes.
        return
    weights = _weights(folder, _infix(variant))
    earlier = [x for x in folder.iterdir() if x.name in names or x in weights]
    if directory := next((x for x in earlier if x.is_dir()), None):
        raise IsADirectoryError(f"save_pretrained: {directory} is a folder, where a file must go")
    moves = [(x, old / x.name) for x in earlier] + [(new / x, folder / x) for x in sorted(names)]
    with contextlib.ExitStack() as on_failure:
        for source, target in moves:
            source.rename(target)
            on_failure.callback(target.rename, source)
        on_failure.pop_all()


def _infix(variant: str | None) -> str:
    return re.escape(f".{variant}") if variant else ""


def _weights(folder: Path, infix: str) -> list[Path]:
    """Find the safetensors, and their index, of the variants that match a pattern."""
    pattern = rf"model{infix}(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index{infix}\.json"
    return [x for x in folder.glob("model*") if re.fullmatch(pattern, x.name)]
