"""Clocks, and a fair order to read them in. A timer returns the seconds that one call took."""

import itertools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from perf.measuring.device import ON_GPU, synchronize
from tritongemm.compat import cuda

Timer = Callable[[], float]
Call = Callable[[], Any]

SAMPLE_SECONDS = 2e-3  # A sample repeats its calls for this long, which dwarfs the clock's error.
WARM_SECONDS = 0.1  # Samples are discarded for this long, while the card's clock settles.
TOTAL_SECONDS = 0.6  # One case is sampled for this long, unless MIN_ROUNDS take longer.
MIN_ROUNDS = 3  # The fewest samples whose median ignores an outlier.


def wall(calls: Sequence[Call]) -> Timer:
    """Make a timer of what a caller waits for, with the host's time included."""
    cycle, count = itertools.cycle(calls), 1

    def timer() -> float:
        synchronize()
        start = time.perf_counter()
        for call in itertools.islice(cycle, count):
            call()
        synchronize()
        return (time.perf_counter() - start) / count

    count = max(1, int(4 * SAMPLE_SECONDS / timer()))
    return timer


def on_cpu(calls: Sequence[Call]) -> float:
    """Return the seconds of a call that runs on the CPU.

    Such calls cannot take turns, since the threads of one library spin on for a while, in the way
    of the next. The pause lets them stop, and a slow call is timed only once.
    """
    time.sleep(0.15)
    timer = wall(calls)
    first = timer()
    return first if first > 0.25 else statistics.median([first, timer(), timer()])


def graph(calls: Sequence[Call]) -> Timer:
    """Make a timer of the GPU's time, which replays a CUDA graph that has each of the calls."""
    if not ON_GPU:
        return wall(calls)
    calls = list(calls) * max(1, round(SAMPLE_SECONDS / queued(calls[:4])() / len(calls)))
    captured = torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        for call in calls:
            call()
    return lambda: cuda.time_behind_stall(captured.replay, 100e-6)() / len(calls)


def queued(calls: Sequence[Call]) -> Timer:
    """Make a timer of the GPU's time for calls that cannot be captured in a graph.

    The GPU is kept busy while the host queues them, so it never waits for the host.
    """
    cycle, count = itertools.cycle(calls), min(len(calls), 32)

    def run() -> None:
        for call in itertools.islice(cycle, count):
            call()

    return lambda: cuda.time_behind_stall(run, count * 300e-6)() / count


def interleave(timers: Mapping[str, Timer], seconds: float | None = None) -> dict[str, float]:
    """Read the timers in turns for about `seconds`, and return the median of each.

    The order rotates, since the card slows as it heats, which favours whoever is first.
    """
    samples: dict[str, list[float]] = {name: [] for name in timers}
    names, start = list(timers), time.perf_counter()
    while time.perf_counter() - start < WARM_SECONDS * ON_GPU:
        for timer in timers.values():
            timer()
    deadline = time.perf_counter() + (seconds or TOTAL_SECONDS) * ON_GPU
    for turn in itertools.count(1):
        for name in names:
            samples[name].append(timers[name]())
        names = names[1:] + names[:1]
        if turn >= MIN_ROUNDS and time.perf_counter() > deadline:
            break
    return {name: statistics.median(values) for name, values in samples.items()}
