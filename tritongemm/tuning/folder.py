"""The one folder that holds all that is kept between processes."""

import functools
import hashlib
import logging
import os
import tempfile
from pathlib import Path

from tritongemm.compat import cuda

log = logging.getLogger("tritongemm")

DRAFT = ".draft-"  # A folder in which a file is written. A killed process leaves it behind.
CHECKSUM_BYTES = 32  # Of SHA-256.

_warned = False
_absolute = functools.cache(Path.absolute)  # A program's `chdir` must not move the folder.


def path() -> Path:
    chosen = os.environ.get("TRITONGEMM_CACHE_DIR")
    if not chosen:
        return cuda.user_cache("tritongemm")
    if os.path.expanduser(chosen).startswith("~"):
        raise NotADirectoryError(f"TRITONGEMM_CACHE_DIR: there is no home folder for {chosen}")
    return _absolute(Path(chosen).expanduser())


def read(name: Path) -> bytes:
    """Of a file in the folder. One that cannot be read is empty."""
    try:
        return (path() / name).read_bytes()
    except OSError:
        return b""


def write(name: Path, content: bytes) -> bool:
    """In one step, so that processes need no lock. A failure costs one warning, and is False."""
    try:
        file = path() / name
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=file.parent, prefix=DRAFT) as staging:
            draft = Path(staging, file.name)
            draft.write_bytes(content)
            draft.replace(file)
    except OSError as error:
        warn_not_saved(name, str(error))
        return False
    return True


def read_intact(name: Path) -> bytes:
    """What `write_intact` wrote. Damaged machine code would crash, so it reads as empty."""
    saved = read(name)
    content, checksum = saved[:-CHECKSUM_BYTES], saved[-CHECKSUM_BYTES:]
    return content if hashlib.sha256(content).digest() == checksum else b""


def write_intact(name: Path, content: bytes) -> None:
    write(name, content + hashlib.sha256(content).digest())


def warn_not_saved(name: Path, cause: str) -> None:
    global _warned
    level, _warned = logging.DEBUG if _warned else logging.WARNING, True
    log.log(level, "cannot save %s (%s); later processes will do this work again", name, cause)
