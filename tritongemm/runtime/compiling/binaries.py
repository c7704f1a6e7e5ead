"""The binary that a launch needs: compiled once, kept in the cache folder, and loaded once."""

import concurrent.futures
import hashlib
import json
import os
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

MAX_COMPILED_HERE = 3  # Those of one program. For so few, no worker is started.

_binaries: dict[str, Binary] = {}
_jobs: dict[str, Future[Binary]] = {}
# Never emptied: a CUDA graph may hold any of them.
_functions: dict[tuple[str, int], driver.Function] = {}
_lock = threading.Lock()

os.register_at_fork(after_in_child=_jobs.clear)  # They would end only in the parent.


def specialise(launch: Launch, arch: int) -> Specialisation:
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
                return f"tensordesc<{compiler.type_name(x.dtype)}{list(x.block)}>"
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
    return hashlib.sha256((wanted.key() + compiler.toolchain()).encode()).hexdigest()[:32]


def _file(name: str) -> pathlib.Path:
    return pathlib.Path("binaries", name)


def add(compiled: dict[str, Binary]) -> None:
    """A file is a line of JSON, and then the cubin."""
    for name, binary in compiled.items():
        if name not in _binaries:
            fields = json.dumps(binary._replace(cubin=None))  # type: ignore[arg-type]
            folder.write_code(_file(name), b"%s\n%s" % (fields.encode(), binary.cubin))
            _binaries[name] = binary


def find(name: str) -> Binary | None:
    """If it needs no compiling."""
    if (job := _jobs.get(name)) and job.done():
        _save(name, job)
    if name not in _binaries and (content := folder.read_code(_file(name))):
        fields, _, cubin = content.partition(b"\n")
        binary = Binary(*json.loads(fields))
        maps = tuple(
            TensorMapFormat(kind, swizzle, tuple(box)) for kind, swizzle, box in binary.tensor_maps
        )
        _binaries[name] = binary._replace(cubin=cubin, tensor_maps=maps)
    return _binaries.get(name)


def compile_all(wanted: dict[str, Specialisation]) -> None:
    """By key. Threads compile what the workers are not ready for, or fail at."""
    missing = {name: x for name, x in wanted.items() if not find(name)}
    if not missing:
        return
    if len(missing) > MAX_COMPILED_HERE and workers.start():
        start_compiling(missing)
    else:
        with _lock:
            for name in missing:
                if (job := _jobs.get(name)) and workers.withdraw(job):
                    del _jobs[name]
    jobs = {name: job for name in missing if (job := _jobs.get(name))}
    workers.hurry(list(jobs.values()))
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
    """Returns the jobs for those that are not there yet."""
    with _lock:
        for name, x in wanted.items():
            if name not in _jobs and not find(name):
                job = _jobs[name] = workers.submit(compiler.compile, x)
                job.add_done_callback(partial(_save, name))
        return list(filter(None, map(_jobs.get, wanted)))


def _save(name: str, job: Future[Binary]) -> None:
    """At once, since it may be a later process that needs it. A job that failed stays listed."""
    if not (job.cancelled() or job.exception()):
        add({name: job.result()})
        _jobs.pop(name, None)


def finish_compiling() -> None:
    """Wait for the workers' binaries."""
    jobs = _jobs.copy()
    workers.hurry(list(jobs.values()))
    concurrent.futures.wait(jobs.values())
    for name, job in jobs.items():
        _save(name, job)


def function(name: str, device: Device) -> driver.Function:
    """Of a binary that has been compiled. `device` is current."""
    with _lock:
        if (name, device.index) not in _functions:
            _functions[name, device.index] = driver.load(_binaries[name], device)
        return _functions[name, device.index]
