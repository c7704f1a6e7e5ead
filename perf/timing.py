"""Clocks, and a fair order to read them in. A timer returns the seconds that one call took."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tritongemm.compat import cuda

Timer = Callable[[], float]
Call = Callable[[], Any]

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
SAMPLE_SECONDS = 2e-3
WARM_SECONDS = 0.1
TOTAL_SECONDS = 0.6  # For one case, unless three rounds take longer.


def wall(calls: Sequence[Call]) -> Timer:
    """What a caller waits for: host time included."""
    cycle, count = itertools.cycle(calls), 1

    def timer() -> float:
        _synchronize()
        start = time.perf_counter()
        for call in itertools.islice(cycle, count):
            call()
        _synchronize()
        return (time.perf_counter() - start) / count

    count = max(1, int(4 * SAMPLE_SECONDS / timer()))
    return timer


def on_cpu(calls: Sequence[Call]) -> float:
    """The CPU is not interleaved: the threads of one library spin on, in the way of the next."""
    time.sleep(0.15)
    timer = wall(calls)
    first = timer()
    return first if first > 0.25 else statistics.median([first, timer(), timer()])


def graph(calls: Sequence[Call]) -> Timer:
    """GPU time, from replays of a CUDA graph that makes each of the calls at least once."""
    if not ON_GPU:
        return wall(calls)
    calls = list(calls) * max(1, round(SAMPLE_SECONDS / queued(calls[:4])() / len(calls)))
    captured = torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        for call in calls:
            call()
    return lambda: cuda.time_behind_stall(captured.replay, 100e-6)() / len(calls)


def queued(calls: Sequence[Call]) -> Timer:
    """GPU time of calls that cannot be captured: they queue up behind a stall."""
    cycle, count = itertools.cycle(calls), min(len(calls), 32)

    def run() -> None:
        for call in itertools.islice(cycle, count):
            call()

    return lambda: cuda.time_behind_stall(run, count * 300e-6)() / count


def _synchronize() -> None:
    if ON_GPU:
        torch.cuda.synchronize()


def peak_megabytes(call: Call) -> float:
    """The most GPU memory in use during a call, with what was in use before it."""
    if not ON_GPU:
        return math.nan
    torch.cuda.reset_peak_memory_stats()
    call()
    return torch.cuda.max_memory_allocated() / 1e6


def interleave(timers: Mapping[str, Timer], seconds: float | None = None) -> dict[str, float]:
    """Medians, in rotating order: the card slows as it heats, which favours whoever is first."""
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
        if turn >= 3 and time.perf_counter() > deadline:
            break
    return {name: statistics.median(values) for name, values in samples.items()}
