"""Describes the machine that the kernels will run on."""

import functools
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
import triton

from tritongemm.compat import compiler, dynamo
from tritongemm.compat.interpreter import INTERPRETING
from tritongemm.spec.device import Costs, Device
from tritongemm.tuning.cost import fitted, hopper

OLDEST_ARCH, OLDEST_FP8_ARCH = 80, 89
# The interpreter poses as an sm_90, which has the most kernels. It has few SMs, so that even small
# problems take several waves.
INTERPRETER = Device("Triton's interpreter", 90, sms=8, shared_bytes=232448, l2_bytes=1 << 20)


@functools.cache
def describe(device: torch.device) -> Device:
    """Return what the kernels and the cost model need to know of a GPU."""
    if INTERPRETING:
        return INTERPRETER
    gpu: Any = torch.cuda.get_device_properties(device)  # The stubs of torch 2.11 lack a field.
    # The clocks are in kHz, and the memory moves its width in bits twice in each cycle.
    bandwidth = 2e3 * gpu.memory_clock_rate * gpu.memory_bus_width / 8
    described = Device(
        name=gpu.name,
        arch=10 * gpu.major + gpu.minor,
        sms=gpu.multi_processor_count,
        shared_bytes=gpu.shared_memory_per_block_optin,
        l2_bytes=gpu.L2_cache_size,
        index=device.index,
        clock_rate=1e3 * gpu.clock_rate,
        costs=Costs().for_memory(bandwidth),
    )
    if hopper.is_described(described):
        described = replace(described, tile_costs=tuple(hopper.TILES.items()))
    return fitted.loaded(described)


def selected(device: Device) -> AbstractContextManager[Any]:
    """Make `device` the current GPU."""
    return nullcontext() if INTERPRETING else torch.cuda.device(device.index)


@dynamo.run_while_tracing
def why_unsupported(device: torch.device) -> str | None:
    """Return why no kernel runs on this device, or None if ours do."""
    if device.type == "meta" or (INTERPRETING and device.type in ("cpu", "cuda")):
        return None
    if device.type != "cuda" or torch.version.hip:
        return f"tensors on {device}, which is not an NVIDIA GPU"
    gpu = describe(device)
    if gpu.arch < OLDEST_ARCH:
        return f"{gpu.name}, an sm_{gpu.arch} (sm_{OLDEST_ARCH} is the oldest)"
    if not compiler.can_compile_for(gpu.arch):
        return f"{gpu.name}, an sm_{gpu.arch}, which Triton {triton.__version__} cannot compile for"
    return None


@dynamo.run_while_tracing
def why_no_fp8(device: torch.device) -> str | None:
    """Return why this GPU cannot multiply in fp8, or None if nothing is known against it."""
    if device.type != "cuda" or torch.version.hip:
        return None
    if (gpu := describe(device)).arch >= OLDEST_FP8_ARCH:
        return None
    oldest = f"sm_{OLDEST_FP8_ARCH} is the oldest with them"
    return f"{gpu.name}, an sm_{gpu.arch}, has no fp8 tensor cores ({oldest})"
