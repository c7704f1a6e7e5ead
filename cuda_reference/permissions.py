"""Tells whether other users could have put code in a file, and makes folders where they cannot."""

import os
import stat
from pathlib import Path

WRITABLE_BY_OTHERS = stat.S_IWGRP | stat.S_IWOTH
# Others may read, so that an image which root has built serves the user who runs it.
FOLDER_MODE = 0o755


def is_trusted(file: Path) -> bool:
    """Return whether the file exists, and no other user can change or replace it."""
    try:
        _check_folder(file.parent)
        _check(file)
    except OSError:
        return False
    return True


def make_folder(folder: Path) -> None:
    """Make the folder and any missing above it. Raise an ``OSError`` if others can write there."""
    for path in *reversed(folder.parents), folder:
        if not path.exists():
            path.mkdir(FOLDER_MODE, exist_ok=True)  # A umask can only take permissions away.
        _check(path, may_be_shared=path != folder)


def _check_folder(folder: Path) -> None:
    for above in reversed(folder.parents):
        _check(above, may_be_shared=True)
    _check(folder)


def _check(path: Path, may_be_shared: bool = False) -> None:
    """Raise ``PermissionError`` if another user can write to the path. A link counts as writable.

    In a shared folder with the sticky bit, such as /tmp, others cannot replace what is ours.
    """
    status = path.lstat()
    # These users can already change the code that we run. In a container, / may not be root's.
    owners = {os.geteuid(), 0, os.stat("/").st_uid, os.stat(__file__).st_uid}
    if status.st_uid not in owners:
        raise PermissionError(f"{path} belongs to another user; set TORCH_EXTENSIONS_DIR")
    is_sticky = may_be_shared and status.st_mode & stat.S_ISVTX
    if status.st_mode & WRITABLE_BY_OTHERS and not is_sticky:
        raise PermissionError(f"other users can write to {path}; `chmod go-w` stops that")
