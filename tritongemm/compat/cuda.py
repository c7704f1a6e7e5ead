"""The parts of torch's CUDA runtime that have no public or no cheap form."""

import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import _C, Tensor
from torch._appdirs import user_cache_dir

_thread = threading.local()


def user_cache(name: str) -> Path:
    return Path(user_cache_dir(name))


def current_stream(index: int) -> int | None:
    """Return the stream to launch on, or None if GPU `index` is not the current one."""
    if _C._cuda_getDevice() != index:
        return None
    if not hasattr(_thread, "has_context"):
        # The driver needs a context, and a thread gets one from its first call to the CUDA
        # runtime. This call is harmless, even during a capture.
        torch.cuda.is_current_stream_capturing()
        _thread.has_context = True
    return _C._cuda_getCurrentRawStream(index)


def allocator(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Callable[[], Tensor]:
    """Return a function that does `torch.empty`, to be called while `device` is current.

    On a GPU it skips the dispatcher, which saves 2 µs.
    """
    if device.type != "cuda":
        return partial(torch.empty, shape, dtype=dtype, device=device)
    strides = torch.empty(shape, device="meta").stride()
    guards: Any = _C._dynamo.guards
    return partial(guards._empty_strided_cuda, shape, strides, dtype)


def spin(cycles: int) -> None:
    """Keep the current stream busy for so many cycles of the GPU's clock."""
    torch.cuda._sleep(cycles)


def time_behind_stall(run: Callable[[], Any], stall: float) -> Callable[[], float]:
    """Queue a timing of `run`, and return the function that waits for its seconds.

    The stream is first kept busy for about `stall` seconds, so the GPU never waits for the host.
    """
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    spin(int(stall * 2e9))  # The clock is about 2 GHz.
    start.record()
    run()
    end.record()

    def read() -> float:
        end.synchronize()
        return start.elapsed_time(end) / 1000

    return read
