"""Builds the C++ runner in `cpp/`. It needs a C++ compiler, but no CUDA toolkit."""

import functools
import hashlib
import importlib.machinery
import importlib.util
import os
import platform
import shutil
import subprocess
import sysconfig
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from types import ModuleType

import torch
from filelock import FileLock

from tritongemm.tuning import folder

NAME = "tritongemm_runner"
SOURCES = Path(__file__).with_name("cpp")


@functools.cache
def file() -> Path:
    """Name the runner's file in the cache folder, by a digest of all that it is built from."""
    sources = [path.read_bytes() for path in sorted(SOURCES.iterdir())]
    versions = torch.__version__, torch.version.git_version, sysconfig.get_config_var("SOABI")
    recipe = repr((sources, versions, os.confstr("CS_GNU_LIBC_VERSION"), platform.machine()))
    return Path("runners", hashlib.sha256(recipe.encode()).hexdigest()[:16])


def _compiler() -> str:
    return os.environ.get("CXX", "c++")


def why_impossible() -> str | None:
    if shutil.which(_compiler()):
        return None
    return f"there is no C++ compiler named {_compiler()}; install g++, or set CXX"


def build() -> bytes:
    """Return the library, and build it if need be. That takes many seconds, so a worker does it."""
    with ExitStack() as stack:
        # Of several ranks, one builds. With no folder to share its work through, each does.
        with suppress(OSError):
            lock = (folder.path() / file()).with_suffix(".lock")
            folder.make_private(lock.parent)
            stack.enter_context(FileLock(lock, mode=folder.PRIVATE_FILE))
        if not (library := folder.read_code(file())):
            library = _compile()
            folder.write_code(file(), library)
        return library


def _compile() -> bytes:
    """Run the compiler itself. Under ninja it would leave the workers' group, and outlive it."""
    from torch.utils import cpp_extension

    headers = *cpp_extension.include_paths(), sysconfig.get_path("include", "posix_prefix")
    with tempfile.TemporaryDirectory(prefix=f"{NAME}-") as scratch:
        library = Path(scratch, f"{NAME}.so")
        command = [
            _compiler(),
            *("-O2", "-std=c++20", "-fvisibility=hidden", "-fPIC", "-shared"),
            f"-DTORCH_EXTENSION_NAME={NAME}",
            *(f"-isystem{place}" for place in headers),
            str(SOURCES / "module.cpp"),
            *(f"-L{place}" for place in cpp_extension.library_paths()),
            *("-lc10", "-ltorch", "-ltorch_cpu", "-ltorch_python"),
            f"-o{library}",
        ]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise RuntimeError(f"{_compiler()} failed: {done.stderr}")
        return library.read_bytes()


def load(library: bytes) -> ModuleType:
    """Import the library from memory, so the cache folder need not be writable or executable."""
    descriptor = os.memfd_create(NAME)  # It stays open: the loader knows a library by its path.
    with open(descriptor, "wb", closefd=False) as memory:
        memory.write(library)
    loader = importlib.machinery.ExtensionFileLoader(NAME, f"/proc/self/fd/{descriptor}")
    spec = importlib.util.spec_from_loader(NAME, loader)
    assert spec
    module = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module
