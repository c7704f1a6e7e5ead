"""The binary that a launch needs: compiled once, kept in the cache folder, and loaded once."""

import concurrent.futures
import hashlib
import json
import pathlib
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

from tritongemm.compat import compiler
from tritongemm.compat.compiler import Binary, Path, Specialisation, TensorMapFormat
from tritongemm.runtime.compiling import workers
from tritongemm.runtime.launching import driver
from tritongemm.spec.device import Device
from tritongemm.spec.program import Descriptor, Integer, IsBelow, Launch, Number, Pointer
from tritongemm.spec.sizes import VECTOR_BYTES
from tritongemm.tuning import folder

MAX_COMPILED_HERE = 3  # A single program needs up to so many binaries: too few for a worker.

_binaries: dict[str, Binary] = {}
# These are never unloaded, since a CUDA graph may hold any of them.
_functions: dict[tuple[str, int], driver.Function] = {}
_loading = threading.Lock()


def specialise(launch: Launch, arch: int) -> Specialisation:
    """Return all that a binary may assume about a launch: types, constants and alignment."""
    constants: dict[Path, Any] = {}
    divisors: dict[Path, int] = {}

    def type_of(x: Any, path: Path) -> Any:
        match x:
            case tuple():
                types = [type_of(item, (*path, index)) for index, item in enumerate(x)]
                return getattr(x, "_make", tuple)(types)
            case Integer():
                divisors[path] = x.multiple_of
                return "i32" if x.value < 2**31 else "i64"
            case Pointer():
                divisors[path] = VECTOR_BYTES if x.aligned else 1
                return f"*{compiler.type_name(x.dtype)}"
            case Descriptor():
                return compiler.descriptor_type(launch.function, x.dtype, x.block)
            case Number():
                return "fp64"
            case IsBelow():
                return "i32"
        constants[path] = x
        return "constexpr"

    names = launch.function.arg_names
    types = tuple(type_of(launch.arguments[name], (index,)) for index, name in enumerate(names))
    divisors = {path: divisor for path, divisor in divisors.items() if divisor > 1}
    return Specialisation(
        launch.function, types, constants, divisors, arch, launch.warps, launch.stages
    )


def key(wanted: Specialisation) -> str:
    """Return the name of a binary, in memory and in the cache folder."""
    return hashlib.sha256((wanted.key() + compiler.toolchain()).encode()).hexdigest()[:32]


def _file(name: str) -> pathlib.Path:
    return pathlib.Path("binaries", name)


def add(compiled: dict[str, Binary]) -> None:
    """Keep binaries, by their keys, and save each as a line of JSON followed by the cubin."""
    for name, binary in compiled.items():
        if name not in _binaries:
            fields = json.dumps(binary._replace(cubin=None))  # type: ignore[arg-type]
            folder.write_code(_file(name), b"%s\n%s" % (fields.encode(), binary.cubin))
            _binaries[name] = binary


def find(name: str) -> Binary | None:
    """Return the binary with this key, if it is in memory or in the cache folder."""
    if name not in _binaries and (content := folder.read_code(_file(name))):
        fields, _, cubin = content.partition(b"\n")
        binary = Binary(*json.loads(fields))
        maps = tuple(
            TensorMapFormat(kind, swizzle, tuple(box)) for kind, swizzle, box in binary.tensor_maps
        )
        _binaries[name] = binary._replace(cubin=cubin, tensor_maps=maps)
    return _binaries.get(name)


def compile_all(wanted: dict[str, Specialisation]) -> None:
    """Wait until all these binaries are compiled.

    Threads of this process compile those that the workers are not ready for, or that they fail at.
    """
    missing = {name: x for name, x in wanted.items() if not find(name)}
    if not missing:
        return
    if len(missing) > MAX_COMPILED_HERE and workers.start():
        start_compiling(missing)
    else:
        for earlier in filter(None, map(workers.find, missing)):
            earlier.cancel()  # A worker that has started on it goes on.
    jobs = {name: job for name in missing if (job := workers.find(name))}
    workers.hurry(jobs.values())
    _compile_here({name: x for name, x in missing.items() if name not in jobs})
    concurrent.futures.wait(jobs.values())
    for job in jobs.values():
        if not job.cancelled() and job.exception():
            workers.warn_once(f"compiling in another process failed ({job.exception()})")
    _compile_here({name: x for name, x in missing.items() if not find(name)})


def _compile_here(wanted: dict[str, Specialisation]) -> None:
    # A pool takes no work once the main thread has ended.
    in_parallel = len(wanted) > 1 and threading.main_thread().is_alive()
    with ThreadPoolExecutor(workers.MAX_JOBS) as pool:
        compiled = (pool.map if in_parallel else map)(compiler.compile, wanted.values())
        add(dict(zip(wanted, compiled, strict=True)))


def start_compiling(wanted: dict[str, Specialisation]) -> list[Future[Binary]]:
    """Return a worker's job for each of these binaries that is not there yet."""
    return [
        workers.submit(compiler.compile, x, key=name, save=partial(_save, name))
        for name, x in wanted.items()
        if not find(name)
    ]


def _save(name: str, binary: Binary) -> None:
    """Keep a worker's binary and forget its job. A failed job stays, so it is not tried again."""
    add({name: binary})
    workers.forget(name)


def function(name: str, device: Device) -> driver.Function:
    """Return a compiled binary's function, loaded on `device`, which must be current."""
    with _loading:
        if (name, device.index) not in _functions:
            _functions[name, device.index] = driver.load(_binaries[name], device)
        return _functions[name, device.index]
