"""Draws random inputs, in enough sets that no call finds its own in the cache."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from perf.measuring.device import DEVICE, ON_GPU

L2_FILLS = 3  # By the time that a set is used again, the others have pushed it out of L2.
MAX_INPUT_SETS = 4096  # Tiny inputs would otherwise need a graph of millions of calls.


def random(*shape: int, scale: float = 1) -> Tensor:
    """Draw normal bf16 values whose standard deviation is `scale`."""
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE) * scale


def input_sets(draw: Callable[[], tuple[Tensor, ...]]) -> list[tuple[Tensor, ...]]:
    """Call `draw` until its results would fill the L2 cache several times over."""
    first = draw()
    l2_bytes = torch.cuda.get_device_properties().L2_cache_size if ON_GPU else 1
    count = min(MAX_INPUT_SETS, math.ceil(L2_FILLS * l2_bytes / sum(x.nbytes for x in first)))
    return [first, *(draw() for _ in range(count - 1))]
