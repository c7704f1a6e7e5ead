"""The cost model's constants for a GPU, once `python -m perf.fit` has measured it."""

import json
import math
from dataclasses import replace
from pathlib import Path

from tritongemm.kernels import KERNELS
from tritongemm.spec.device import Costs, Device, KernelCosts
from tritongemm.tuning import folder, loop_time


def constants(device: Device) -> dict[str, float]:
    """All of them, by name. A kernel's own are named `kernel.constant`."""
    named = device.costs._asdict()
    for kernel in KERNELS:
        own = loop_time.kernel_costs(device, kernel)._asdict()
        named |= {f"{kernel}.{name}": value for name, value in own.items()}
    return named


def with_constants(device: Device, changes: dict[str, float]) -> Device:
    named = constants(device) | changes
    kernel_costs = tuple(
        (kernel, KernelCosts._make(named[f"{kernel}.{name}"] for name in KernelCosts._fields))
        for kernel in KERNELS
    )
    costs = Costs._make(named[name] for name in Costs._fields)
    return replace(device, costs=costs, kernel_costs=kernel_costs)


def file(device: Device) -> Path:
    return Path("costs", f"{device.file_name}.json")


def save(device: Device) -> bool:
    content = {"format": 1, "constants": constants(device)}
    return folder.write(file(device), json.dumps(content, indent=1).encode())


def loaded(device: Device) -> Device:
    """With the saved constants. A damaged file, or value, leaves the built-in ones."""
    try:
        saved = json.loads(folder.read(file(device)))["constants"]
        return with_constants(device, {k: x for k, x in saved.items() if 0 < x < math.inf})
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        return device
