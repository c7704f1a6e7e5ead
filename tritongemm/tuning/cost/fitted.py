"""The cost model's constants for a GPU, once `python -m perf.fit` has measured it."""

import json
import math
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from tritongemm.kernels import KERNELS
from tritongemm.spec.device import Costs, Device, KernelCosts, TileCosts
from tritongemm.tuning import folder
from tritongemm.tuning.cost import loop_time

# The tiles of 16-bit operands, which have constants of their own.
TILE_NAMES = [tile.tile_name for kernel in KERNELS.values() for tile in kernel.listed(2)]


def constants(device: Device) -> dict[str, float]:
    """Return a GPU's constants by name, such as `kernel.constant` or `tile.constant`."""
    owners: dict[str, Any] = {name: loop_time.kernel_costs(device, name) for name in KERNELS}
    owners |= {name: device.measured_tiles.get(name, TileCosts()) for name in TILE_NAMES}
    named = device.costs._asdict()
    for owner, own in owners.items():
        named |= {f"{owner}.{name}": value for name, value in own._asdict().items()}
    return named


def with_constants(device: Device, changes: dict[str, float]) -> Device:
    named = constants(device) | changes

    def of(owners: Iterable[str], kind: Any) -> tuple[tuple[str, Any], ...]:
        return tuple((x, kind._make(named[f"{x}.{name}"] for name in kind._fields)) for x in owners)

    return replace(
        device,
        costs=Costs._make(named[name] for name in Costs._fields),
        kernel_costs=of(KERNELS, KernelCosts),
        tile_costs=tuple(x for x in of(TILE_NAMES, TileCosts) if x[1] != TileCosts()),
    )


def file(device: Device) -> Path:
    return Path("costs", f"{device.file_name}.json")


def save(device: Device) -> bool:
    content = {"format": 1, "constants": constants(device)}
    return folder.write(file(device), json.dumps(content, indent=1).encode())


def loaded(device: Device) -> Device:
    """Return the device with its saved constants. A damaged file or value keeps the default."""
    try:
        saved = json.loads(folder.read(file(device)))
        changes = {name: x for name, x in saved["constants"].items() if 0 < x < math.inf}
        # The saved constants were fitted together, so the built-in figures of tiles are dropped.
        return with_constants(replace(device, tile_costs=()), changes)
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        return device
