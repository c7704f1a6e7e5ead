"""The device that the benchmarks run on, and its use of memory.

This module does not import tritongemm, so a process that times torch without us can use it.
"""

import math
from collections.abc import Callable

import torch

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"


def synchronize() -> None:
    if ON_GPU:
        torch.cuda.synchronize()


def peak_megabytes(call: Callable[[], object]) -> float:
    """Make a call, and return the most GPU memory that was in use during it, or NaN on the CPU."""
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    call()
    return torch.cuda.max_memory_allocated() / 1e6 if ON_GPU else math.nan


def added_megabytes(call: Callable[[], object]) -> float:
    """Return a call's peak of memory without what was in use anyway, such as its inputs.

    Autograd's thread may free a call's gradients late, so the lower of two readings is taken.
    """
    before, peak, after = map(peak_megabytes, (lambda: None, call, lambda: None))
    return peak - min(before, after)
