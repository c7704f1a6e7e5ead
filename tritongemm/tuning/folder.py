"""The cache folder, which holds all that is kept between processes.

Some of its files are machine code. Those are read only if no other user could have written them.
"""

import functools
import hashlib
import logging
import os
import re
import stat
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

from tritongemm.compat import cuda

log = logging.getLogger("tritongemm")

DRAFT = ".draft-"  # A folder in which a file is written. A killed process leaves it behind.
CODE_FILE = re.compile(r"[0-9a-f]{16,32}")  # Code is named by a digest of its recipe.
CHECKSUM_BYTES = 32  # The length of a SHA-256 digest.
PRIVATE_FOLDER, PRIVATE_FILE = 0o700, 0o600  # The modes of what we make, whatever the umask.

_warned = False
_absolute = functools.cache(Path.absolute)  # A program's `chdir` must not move the folder.


def path() -> Path:
    """Return the cache folder, which need not exist yet."""
    chosen = os.environ.get("TRITONGEMM_CACHE_DIR")
    if not chosen:
        return cuda.user_cache("tritongemm")
    if os.path.expanduser(chosen).startswith("~"):
        raise NotADirectoryError(f"TRITONGEMM_CACHE_DIR: there is no home folder for {chosen}")
    return _absolute(Path(chosen).expanduser())


def make_private(place: Path) -> None:
    """Make a folder and any missing parents for this user alone. Existing ones keep their modes."""
    if not place.parent.exists():
        make_private(place.parent)
    place.mkdir(PRIVATE_FOLDER, exist_ok=True)


def others_can_write(status: os.stat_result) -> bool:
    """Whether a user besides this one and root could change a file or a folder."""
    is_trusted = status.st_uid in (0, os.geteuid())
    return not is_trusted or bool(status.st_mode & (stat.S_IWGRP | stat.S_IWOTH))


def read(name: Path) -> bytes:
    """Return the content of a file in the folder. One that cannot be read is empty."""
    try:
        return (path() / name).read_bytes()
    except OSError:
        return b""


def write(name: Path, content: bytes) -> bool:
    """Write in one step, so that processes need no lock. A failure warns once, and gives False."""
    try:
        file = path() / name
        make_private(file.parent)
        # When the program ends, Python removes the folder, though another thread may be writing.
        with tempfile.TemporaryDirectory(
            dir=file.parent, prefix=DRAFT, ignore_cleanup_errors=True
        ) as staging:
            draft = Path(staging, file.name)
            draft.touch(PRIVATE_FILE)
            draft.write_bytes(content)
            draft.replace(file)
    except OSError as error:
        warn_not_saved(name, str(error))
        return False
    return True


def read_code(name: Path) -> bytes:
    """Return what `write_code` wrote, or nothing if it is damaged or others can write it."""
    try:
        saved = _read_private(path() / name)
    except PermissionError as error:
        _warn_once(f"cannot use {error.filename} ({error.strerror}); its code is compiled again")
        return b""
    except OSError:
        return b""
    content, checksum = saved[:-CHECKSUM_BYTES], saved[-CHECKSUM_BYTES:]
    return content if hashlib.sha256(content).digest() == checksum else b""


def _read_private(file: Path) -> bytes:
    """Read a file that only we can write, checking open descriptors so nothing can be swapped in.

    Whatever another user put in a folder further up would belong to that user, and so fail them.
    A cache folder that is open to everyone is refused all the same.
    """
    mode = path().stat().st_mode
    if mode & stat.S_IWOTH and not mode & stat.S_ISVTX:
        raise PermissionError(None, "other users can write to it", str(path()))
    with ExitStack() as stack:

        def opened(place: Path, parent: int | None) -> int:
            name = place if parent is None else place.name
            descriptor = os.open(name, os.O_RDONLY | os.O_NONBLOCK, dir_fd=parent)
            stack.callback(os.close, descriptor)
            if others_can_write(os.fstat(descriptor)):
                raise PermissionError(None, "other users can write to it", str(place))
            return descriptor

        with open(opened(file, opened(file.parent, None)), "rb", closefd=False) as stream:
            return stream.read()


def write_code(name: Path, content: bytes) -> None:
    """Write machine code with a checksum after it, since damaged code would crash."""
    with suppress(OSError):  # Then the writing fails too, and says why.
        _close_to_others((path() / name).parent)
    write(name, content + hashlib.sha256(content).digest())


def _close_to_others(place: Path) -> None:
    """Close a folder of ours that was left open, and delete its code, which cannot be trusted."""
    status = place.lstat()
    if stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and others_can_write(status):
        place.chmod(PRIVATE_FOLDER)
        for file in place.iterdir():
            if CODE_FILE.fullmatch(file.name):
                file.unlink(missing_ok=True)


def warn_not_saved(name: Path, cause: str) -> None:
    _warn_once(f"cannot save {name} ({cause}); later processes will do this work again")


def _warn_once(message: str) -> None:
    global _warned
    level, _warned = logging.DEBUG if _warned else logging.WARNING, True
    log.log(level, "%s", message)
