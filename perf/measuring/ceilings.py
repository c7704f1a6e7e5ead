"""The two ceilings of the roofline, measured in the same run as the products under them."""

from functools import partial
from typing import NamedTuple

import torch

from perf.measuring import timing
from perf.measuring.device import DEVICE, ON_GPU


class Ceilings(NamedTuple):
    flops: float  # Operations in a second.
    bandwidth: float  # Bytes read and written in a second.


def measure() -> Ceilings:
    """Time a large `torch.mm` for the arithmetic, and a large `torch.neg` for the bandwidth.

    A plain copy would not do, since in a graph it becomes a slower memcpy node.
    """
    size = 8192 if ON_GPU else 128
    a, b = torch.randn(2, size, size, dtype=torch.bfloat16, device=DEVICE)
    source = a.repeat(4, 1)
    calls = {"mm": partial(torch.mm, a, b), "pass": partial(torch.neg, source, out=source.clone())}
    for call in calls.values():
        call()
    seconds = timing.interleave({name: timing.graph([call]) for name, call in calls.items()})
    return Ceilings(
        flops=2 * size**3 / seconds["mm"], bandwidth=2 * source.nbytes / seconds["pass"]
    )
