"""The C++ runner, from Python's side. Python runs a call once, and C++ then repeats it.

No call waits for the runner to be built. Until then, and without a compiler, Python runs them all.
"""

import ctypes
import functools
import itertools
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any

import torch

from tritongemm.compat.interpreter import INTERPRETING
from tritongemm.runtime import settings
from tritongemm.runtime.call import Call
from tritongemm.runtime.compiling import workers
from tritongemm.runtime.executable import Executable
from tritongemm.runtime.launching import building, driver
from tritongemm.tuning import folder

# A script that makes fewer calls would end before the build did.
CALLS_BEFORE_BUILDING = 100
MAX_OPERATIONS = 4096  # This bounds the memory of a program that makes new epilogues for ever.


def _miss(call: Call) -> None:
    """Stand in for the runner until it is loaded. It too returns None for a call that it misses."""


module: Any = None
run_public: Callable[[Call], Any] = _miss
run_below_autograd: Callable[[Call], Any] = _miss
listeners: list[Callable[[], None]] = []  # Each is called once `module` is there.

_numbers: dict[Hashable, int] = {}  # C++ knows each operation and each set of options by a number.
_failure: str | None = "kernels run in Triton's interpreter" if INTERPRETING else None
_calls = itertools.count()


def number(value: Any) -> int:
    """Return the number by which C++ knows an operation or a set of options."""
    with settings.lock:
        return _numbers.setdefault(value, len(_numbers))


def why_not_in_use() -> str | None:
    """Return why calls cannot use the C++ runner, or None if it is loaded or ready to load."""
    if module:
        return None
    if _failure or folder.read_code(building.file()):
        return _failure
    return building.why_impossible() or "the C++ runner has not been built yet"


def start(*, build: bool) -> Future[bytes] | None:
    """Load the runner if it is built, and with `build` have a worker build it if it is not.

    Return the worker's job for as long as that is going on.
    """
    global _failure
    with settings.lock:
        if module or _failure:
            return None
        job = workers.find(building.build)
        try:
            if job is None and (library := folder.read_code(building.file())):
                _connect(building.load(library))
            elif job is None and build and not (_failure := building.why_impossible()):
                job = workers.submit(building.build)
            elif job and job.done():
                _connect(building.load(job.result()))
        except (ImportError, OSError, workers.WorkerError) as error:
            _failure = f"the C++ runner could not be built or loaded: {error}"
            workers.warn_once(_failure)
        return None if module or _failure else job


def expect_a_model() -> None:
    """Start any build now, while the program is still setting up. A model makes enough calls.

    That also starts the workers, so they are ready for the first kernels. A process that has not
    touched a GPU may be a data loader's, and starts nothing.
    """
    if not (module or _failure) and torch.cuda.is_initialized():
        _build_if_missing()


@functools.cache
def _build_if_missing() -> None:
    if not folder.read_code(building.file()):
        start(build=True)


def _connect(loaded: Any, on_cpu: bool = False) -> None:
    """Give a newly loaded runner the driver's functions, and start sending calls to it."""
    global module, run_public, run_below_autograd
    names = "cuLaunchKernelEx", "cuTensorMapEncodeTiled", "cuCtxGetCurrent", "cuGetErrorString"
    functions = [getattr(driver.library(), name) for name in names]
    loaded.connect(_numbers, *(ctypes.cast(x, ctypes.c_void_p).value for x in functions), on_cpu)
    module = loaded
    settings.announce()
    for listener in listeners:
        listener()
    run_public, run_below_autograd = loaded.run_public, loaded.run_below_autograd


def note_settings() -> None:
    if module:
        module.set_settings(number(settings.current))


def poll() -> None:
    """Count a call that Python has to run, and load or build the runner when the time has come.

    The runner is loaded by a caller's thread, and never by the thread that serves the workers.
    """
    if not (module or _failure):
        calls, job = next(_calls), workers.find(building.build)
        if calls in (0, CALLS_BEFORE_BUILDING) or (job and job.done()):
            start(build=calls > 0)


def remember(call: Call, executable: Executable) -> None:
    """Hand over a call that Python has just run, or that torch keeps for good."""
    program, mode = executable.program, executable.mode
    if not (module and (program or executable.is_torchs)) or len(_numbers) >= MAX_OPERATIONS:
        return
    number((call.operation, call.config) if call.config else call.operation)
    elementwise = [x.address.buffer for x in executable.elementwise]
    module.remember(
        call,
        number(mode.settings),
        mode.allows_tf32,
        mode.is_deterministic,
        program and program.linked,  # type: ignore[attr-defined]
        executable.results,
        [position in elementwise for position in range(len(call.tensors))],
    )


def describe(description: str, operation: Hashable) -> None:
    """Tell the runner which operation the product's operator means by this text."""
    if module and len(_numbers) < MAX_OPERATIONS:
        module.describe(description, number(operation))


def clear() -> None:
    if module:
        module.clear()
