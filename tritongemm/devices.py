"""Describes the machine that the kernels will run on."""

import functools
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from tritongemm.compat import compiler, runtime
from tritongemm.problem import Device

# An sm_90 makes every kernel legal. With so few SMs, small problems take several waves.
INTERPRETER = Device("Triton's interpreter", 90, sms=8, shared_bytes=232448, l2_bytes=1 << 20)


@functools.cache
def describe(device: torch.device) -> Device:
    if compiler.INTERPRETING:
        return INTERPRETER
    gpu = torch.cuda.get_device_properties(device)
    arch, sms = 10 * gpu.major + gpu.minor, gpu.multi_processor_count
    shared_bytes = runtime.shared_bytes(gpu)
    return Device(gpu.name, arch, sms, shared_bytes, gpu.L2_cache_size, device.index)


def selected(device: Device) -> AbstractContextManager[Any]:
    """Make `device` the current GPU."""
    return nullcontext() if compiler.INTERPRETING else torch.cuda.device(device.index)


def stream(device: Device) -> int:
    """The stream to launch on. The device must be selected."""
    return 0 if compiler.INTERPRETING else runtime.current_stream(device.index) or 0


@runtime.run_while_tracing
def why_unsupported(device: torch.device) -> str | None:
    if device.type == "meta" or (compiler.INTERPRETING and device.type in ("cpu", "cuda")):
        return None
    if device.type != "cuda" or torch.version.hip:
        return f"tensors on {device}, which is not an NVIDIA GPU"
    gpu = describe(device)
    return f"{gpu.name}, an sm_{gpu.arch} (sm_80 is the oldest)" if gpu.arch < 80 else None


@runtime.run_while_tracing
def why_no_fp8(device: torch.device) -> str | None:
    if device.type != "cuda" or torch.version.hip or (gpu := describe(device)).arch >= 89:
        return None
    return f"{gpu.name}, an sm_{gpu.arch}, has no fp8 tensor cores (sm_89 is the oldest with them)"
