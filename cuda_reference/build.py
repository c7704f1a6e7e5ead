"""Compiles the C++ and CUDA sources on first use, and keeps the libraries on disk.

The libraries have a C interface, because torch's headers alone would take a minute to compile.
They are kept under ``TORCH_EXTENSIONS_DIR``, by default ``~/.cache/torch_extensions``, and named
after a hash of the sources, so an edited rung is rebuilt by the next process that uses it.
A library is code that will run as this user, so it is loaded only from where no other can write.
"""

import hashlib
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from ctypes import CDLL
from functools import cache
from pathlib import Path
from typing import Any

import ninja
import torch
from filelock import FileLock

from cuda_reference import permissions, supervisor

SOURCES = Path(__file__).parent
SUFFIXES = (".cpp", ".cu", ".cuh")


@cache
def cpu_library() -> CDLL:
    """Return ``cpu.cpp``, compiled."""
    return _load(
        "cpu",
        cpp_sources=['#include "cpu.cpp"'],
        extra_cflags=["-O3", "-fopenmp"],
        extra_ldflags=["-fopenmp"],
    )


@cache
def cuda_library(capability: tuple[int, int]) -> CDLL:
    """Return the rungs of ``KERNELS``, compiled for one compute capability. This needs no GPU."""
    return _rungs(SOURCES, arch="{}{}".format(*capability))


@cache
def hopper_library() -> CDLL:
    """Return the rungs of ``HOPPER_KERNELS``, compiled. This needs no GPU."""
    return _rungs(SOURCES / "hopper", arch="90a")  # The "a" allows what only this GPU has.


def _rungs(folder: Path, arch: str) -> CDLL:
    files = [*sorted(folder.glob("*.cu")), folder / "launch.cuh"]
    return _load(
        f"sm_{arch}",
        cpp_sources=[],
        cuda_sources=[f'#include "{file.relative_to(SOURCES)}"' for file in files],
        extra_cuda_cflags=[
            f"-gencode=arch=compute_{arch},code=sm_{arch}",
            "-U__CUDA_NO_HALF_CONVERSIONS__",  # torch turns float(half) off for its own half type.
        ],
    )


def _load(name: str, **arguments: Any) -> CDLL:
    """Open the library that ``load_inline`` makes of ``arguments``, building it if need be."""
    sources = [path.read_bytes() for path in sorted(SOURCES.rglob("*")) if path.suffix in SUFFIXES]
    recipe = repr((sources, arguments, platform.machine(), torch.version.cuda))
    digest = hashlib.sha256(recipe.encode()).hexdigest()[:16]
    root = os.environ.get("TORCH_EXTENSIONS_DIR") or Path.home() / ".cache" / "torch_extensions"
    # With its links resolved, the path that is checked is the path that is loaded.
    folder = Path(root, "cuda_reference").resolve()
    library = folder / f"{name}-{digest}.so"
    if permissions.is_trusted(library):
        return CDLL(str(library))

    with ExitStack() as stack:
        try:
            permissions.make_folder(folder)
            # The system releases this lock when its holder dies; torch's own would stay for ever.
            stack.enter_context(FileLock(library.with_suffix(".lock"), mode=0o600))
        except OSError as error:
            message = f"cuda_reference: cannot keep libraries in {folder}, so each process builds"
            warnings.warn(f"{message} its own: {error}", stacklevel=1)
            with _built(name, arguments, within=None) as temporary:
                return CDLL(str(temporary))
        if not permissions.is_trusted(library):
            # It gets its name only once it is whole, so a killed build is never picked up.
            with _built(name, arguments, within=folder) as temporary:
                temporary.replace(library)
    return CDLL(str(library))


@contextmanager
def _built(name: str, arguments: dict[str, Any], within: Path | None) -> Iterator[Path]:
    """Build a library in a new folder, which lasts until the block ends or this process dies.

    That folder is made ``within`` another, or else where the system keeps temporary files.
    """
    arguments = arguments | {"name": name, "extra_include_paths": [str(SOURCES)]}
    job = {"arguments": arguments, "within": within and str(within)}
    with subprocess.Popen(
        [sys.executable, "-P", supervisor.__file__, json.dumps(job)],
        env=_environment(needs_cuda="cuda_sources" in arguments),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,  # It must outlive a signal to our whole group, to clean up.
    ) as process:
        assert process.stdout
        output = []
        try:
            for line in process.stdout:
                if line.startswith(supervisor.BUILT):
                    yield Path(json.loads(line.removeprefix(supervisor.BUILT)))
                    return
                output.append(line)
        finally:
            process.terminate()  # Closing its input is not enough, if we have forked meanwhile.
    raise RuntimeError(f"cuda_reference: the {name} build failed:\n{''.join(output)}")


def _environment(needs_cuda: bool) -> dict[str, str]:
    """Return the variables for a build, or raise an error that names the tool that is missing."""
    path = os.pathsep.join([*os.get_exec_path(), ninja.BIN_DIR])
    environment = {**os.environ, "PATH": path}
    _require(os.environ.get("CXX", "c++"), path, "install g++, or set CXX to a C++ compiler")
    _require("ninja", path, "install it with `pip install ninja`")
    if needs_cuda:
        home = _cuda_home()
        # The run path finds the toolkit's runtime if torch has loaded another major version.
        environment |= {"CUDA_HOME": str(home), "LD_RUN_PATH": f"{home}/lib64:{home}/lib"}
    return environment


def _cuda_home() -> Path:
    """Return the toolkit's root. torch guesses it from nvcc's path, wrongly for a wrapper."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    folders = [f"{home}/bin"] if home else [*os.get_exec_path(), "/usr/local/cuda/bin"]
    advice = "install the CUDA toolkit, and put its nvcc on PATH or set CUDA_HOME to its root"
    nvcc = _require("nvcc", os.pathsep.join(folders), advice)
    command = [os.path.realpath(nvcc), "--dryrun", "-E", "-x", "cu", os.devnull]
    steps = subprocess.run(command, capture_output=True, text=True).stderr
    here = re.search(r"_HERE_=(.+)", steps)
    if here is None:
        raise RuntimeError(f"cuda_reference: {nvcc} does not work; {advice}\n{steps}")
    return Path(here[1]).parent


def _require(program: str, path: str, advice: str) -> str:
    found = shutil.which(program, path=path)
    if found is None:
        raise RuntimeError(f"cuda_reference: cannot find {program}: {advice} (searched {path})")
    return found
