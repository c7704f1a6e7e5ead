"""The binary that a launch needs: compiled once, and loaded once on each GPU."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tritongemm.compat import compiler
from tritongemm.compat.compiler import Binary, Path, Specialisation
from tritongemm.runtime import driver
from tritongemm.spec.device import Device
from tritongemm.spec.program import Descriptor, Integer, IsBelow, Launch, Number, Pointer
from tritongemm.spec.sizes import VECTOR_BYTES

_binaries: dict[str, Binary] = {}
# Never emptied: a CUDA graph may hold any of them.
_functions: dict[tuple[str, int], driver.Function] = {}
_lock = threading.Lock()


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


def compile_all(wanted: list[Specialisation]) -> None:
    missing = {key: x for x in wanted if (key := x.key()) not in _binaries}
    # A pool takes no work once the main thread has ended.
    in_parallel = len(missing) > 1 and threading.main_thread().is_alive()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        compiled = (pool.map if in_parallel else map)(compiler.compile, missing.values())
        _binaries.update(zip(missing, compiled, strict=True))


def function(wanted: Specialisation, device: Device) -> driver.Function:
    """It has been compiled, and `device` is current."""
    key = wanted.key()
    with _lock:
        if (key, device.index) not in _functions:
            _functions[key, device.index] = driver.load(_binaries[key], device)
        return _functions[key, device.index]
