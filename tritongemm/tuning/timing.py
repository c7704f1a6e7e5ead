"""Times the programs that give the right result."""

import logging
import random
import statistics
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from tritongemm.compat import cuda
from tritongemm.compat.interpreter import INTERPRETING
from tritongemm.spec.config import Config
from tritongemm.spec.problem import Problem
from tritongemm.spec.program import Runnable
from tritongemm.spec.sizes import ceil_div
from tritongemm.tuning import sample
from tritongemm.tuning.cost import estimates
from tritongemm.tuning.scratch import Scratch
from tritongemm.tuning.verification import Check

log = logging.getLogger("tritongemm")

ROUNDS = 5  # So many readings of a program show which of them something else disturbed.
READING_SECONDS = 400e-6  # A reading is long against the microsecond that an event is good to.
MAX_CALLS = 16  # The most calls in one reading.
HOST_SECONDS = 50e-6  # More than it takes to queue one call.
SHORT_STALL_SECONDS = 30e-6  # More than it takes to queue an event and a kernel.
# Readings of one program agree within a few percent, unless another process took a turn in one.
OUTLIER = 1.2  # A reading that takes so many times the fastest is an outlier.
MAX_OUTLIERS = 0.15  # The share of readings that the host's own hiccups may spoil.
THROTTLED = 0.7  # The power limit alone does not slow a GPU to this share of its highest clock.


class Reading(NamedTuple):
    seconds: float  # The time of one call.
    clock_rate: float  # The rate that the GPU seemed to have, while it waited just before.


class Measurement(NamedTuple):
    seconds: dict[Config, float]  # The time of one call, for each program that was right.
    is_disturbed: bool = False  # Another process was using the GPU, or it was throttled.


def is_meaningful() -> bool:
    """Whether a timing says anything about a GPU, which one in the interpreter does not."""
    return not INTERPRETING


def is_possible() -> bool:
    """Whether anything can be timed now. Nothing can during a CUDA graph's capture."""
    return INTERPRETING or not torch.cuda.is_current_stream_capturing()


def measure(problem: Problem, programs: dict[Config, Runnable]) -> Measurement:
    """Check and time programs on scratch tensors, for a problem that `sample.of` made."""
    estimate = min((estimates.gpu_seconds(problem, config) for config in programs), default=1)
    calls = max(2, min(MAX_CALLS, int(READING_SECONDS / estimate)))
    # The calls take turns on enough sets of inputs that each reads from DRAM, and not from L2.
    size = max(sample.input_bytes(problem), 1)
    sets = min(calls, ceil_div(2 * problem.device.l2_bytes, size), sample.MAX_INPUT_BYTES // size)
    scratch = Scratch(problem, max(sets, 1))

    check = Check(scratch)
    readings: dict[Config, list[Callable[[], Reading]]] = {}
    for config, program in programs.items():
        if check.passes(program):
            readings[config] = []
        else:
            log.warning("%s: [%s] gave a wrong result, and will not be used", problem, config)

    scratch.fill(exactly_summable=False)
    # The card slows as it heats, which would favour whoever always went first.
    shuffler = random.Random(0)
    for _ in range(ROUNDS):
        for config in shuffler.sample(list(readings), len(readings)):
            readings[config].append(_reading(scratch, programs[config], calls))
    taken = {config: [read() for read in reads] for config, reads in readings.items()}
    return summarise(taken, problem.device.clock_rate)


def summarise(readings: dict[Config, list[Reading]], highest_clock_rate: float) -> Measurement:
    """Take the median of each program's readings without the outliers, and note a disturbance.

    Another process's turn on the GPU makes a reading long, or the clock before it seem slow.
    """
    seconds, spoilt = {}, []
    for config, each in readings.items():
        limit = OUTLIER * min(x.seconds for x in each)
        seconds[config] = statistics.median(x.seconds for x in each if x.seconds <= limit)
        spoilt += [x.seconds > limit or x.clock_rate < THROTTLED * highest_clock_rate for x in each]
    return Measurement(seconds, is_disturbed=sum(spoilt) > MAX_OUTLIERS * len(spoilt))


def _reading(scratch: Scratch, program: Runnable, calls: int) -> Callable[[], Reading]:
    """Queue one reading. It uses no CUDA graph, whose capture could break the user's threads."""

    def run() -> None:
        for call in range(calls):
            program(scratch.sets[call % len(scratch.sets)], scratch.numbers)

    # Reading this evicts the operands from L2.
    torch.empty(scratch.problem.device.l2_bytes, dtype=torch.uint8, device=scratch.device).max()
    # The GPU is kept waiting while the host queues the calls. That wait is timed too.
    cycles = int((calls + 1) * HOST_SECONDS * scratch.problem.device.clock_rate)
    read_wait = cuda.time_behind_stall(partial(cuda.spin, cycles), SHORT_STALL_SECONDS)
    read = cuda.time_behind_stall(run, 0)
    return lambda: Reading(read() / calls, cycles / read_wait())
