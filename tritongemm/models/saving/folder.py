"""Replacing the checkpoint in a folder, so that a failure leaves the earlier one whole."""

import contextlib
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path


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
    """Earlier weights go even if no new file has their name, since a loader might prefer them."""
    names = {file.name for file in new.iterdir()}
    if not names:  # Another rank is the one that writes.
        return
    infix = re.escape(f".{variant}") if variant else ""
    weights = rf"model{infix}(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index{infix}\.json"
    earlier = [x for x in folder.iterdir() if x.name in names or re.fullmatch(weights, x.name)]
    if directory := next((x for x in earlier if x.is_dir()), None):
        raise IsADirectoryError(f"save_pretrained: {directory} is a folder, where a file must go")
    moves = [(x, old / x.name) for x in earlier] + [(new / x, folder / x) for x in sorted(names)]
    with contextlib.ExitStack() as on_failure:
        for source, target in moves:
            source.rename(target)
            on_failure.callback(target.rename, source)
        on_failure.pop_all()
