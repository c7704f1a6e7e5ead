"""Builds the C++ runner in `cpp/`. It needs a C++ compiler, but no CUDA toolkit."""

import functools
import hashlib
import importlib.machinery
import importlib.util
import os
import platform
import shutil
import sysconfig
import tempfile
from pathlib import Path
from types import ModuleType

import torch

from tritongemm.tuning import folder

NAME = "tritongemm_runner"
SOURCES = Path(__file__).with_name("cpp")


@functools.cache
def file() -> Path:
    """In the cache folder."""
    sources = [path.read_bytes() for path in sorted(SOURCES.iterdir())]
    versions = torch.__version__, torch.version.git_version, sysconfig.get_config_var("SOABI")
    recipe = repr((sources, versions, os.confstr("CS_GNU_LIBC_VERSION"), platform.machine()))
    return Path("runners", hashlib.sha256(recipe.encode()).hexdigest()[:16])


def why_impossible() -> str | None:
    compiler = os.environ.get("CXX", "c++")
    if shutil.which(compiler):
        return None
    return f"there is no C++ compiler named {compiler}; install g++, or set CXX"


def build() -> bytes:
    """The library. This is for a worker process: it takes many seconds, and changes PATH."""
    import ninja
    from filelock import FileLock
    from torch.utils.cpp_extension import load_inline

    os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), ninja.BIN_DIR])
    # Of several ranks, one builds. The system releases this lock when its holder dies.
    with FileLock(Path(tempfile.gettempdir(), f"{NAME}-{os.getuid()}-{file().name}.lock")):
        if library := folder.read_intact(file()):
            return library
        with tempfile.TemporaryDirectory(prefix=f"{NAME}-") as scratch:
            load_inline(
                NAME,
                cpp_sources=['#include "module.cpp"'],
                extra_cflags=["-O2", "-std=c++20", "-fvisibility=hidden"],
                extra_include_paths=[str(SOURCES)],
                build_directory=scratch,
                no_implicit_headers=True,
            )
            library = Path(scratch, f"{NAME}.so").read_bytes()
        folder.write_intact(file(), library)
        return library


def load(library: bytes) -> ModuleType:
    """From memory, so the cache folder need be neither writable nor executable."""
    descriptor = os.memfd_create(NAME)  # It stays open: the loader knows a library by its path.
    with open(descriptor, "wb", closefd=False) as memory:
        memory.write(library)
    loader = importlib.machinery.ExtensionFileLoader(NAME, f"/proc/self/fd/{descriptor}")
    spec = importlib.util.spec_from_loader(NAME, loader)
    assert spec
    module = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module
