"""Times the programs that give the right result."""

import logging
import random
import statistics
from collections.abc import Callable

import torch

from tritongemm.compat import cuda
from tritongemm.compat.interpreter import INTERPRETING
from tritongemm.spec.config import Config
from tritongemm.spec.problem import Problem
from tritongemm.spec.sizes import ceil_div
from tritongemm.tuning import cost, sample
from tritongemm.tuning.scratch import Runnable, Scratch
from tritongemm.tuning.verification import Check

log = logging.getLogger("tritongemm")

ROUNDS = 5  # Their median outlasts two that something else disturbed.
READING_SECONDS = 400e-6  # Long against the microsecond that an event is good to.
MAX_CALLS = 16  # In one reading.
HOST_SECONDS = 50e-6  # More than it takes to queue one call.


def is_meaningful() -> bool:
    return not INTERPRETING


def is_possible() -> bool:
    return INTERPRETING or not torch.cuda.is_current_stream_capturing()


def measure(problem: Problem, programs: dict[Config, Runnable]) -> dict[Config, float]:
    """Seconds for one call of each right program, for a problem that `sample.of` made."""
    estimate = min((cost.gpu_seconds(problem, config) for config in programs), default=1)
    calls = max(2, min(MAX_CALLS, int(READING_SECONDS / estimate)))
    # Enough sets of inputs that they come from DRAM.
    size = max(sample.input_bytes(problem), 1)
    sets = min(calls, ceil_div(2 * problem.device.l2_bytes, size), sample.MAX_INPUT_BYTES // size)
    scratch = Scratch(problem, max(sets, 1))

    check = Check(scratch)
    readings: dict[Config, list[Callable[[], float]]] = {}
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
    return {c: statistics.median(read() for read in reads) for c, reads in readings.items()}


def _reading(scratch: Scratch, program: Runnable, calls: int) -> Callable[[], float]:
    """Not a CUDA graph: capturing one could break whatever the user's other threads are doing."""

    def run() -> None:
        for call in range(calls):
            program(scratch.sets[call % len(scratch.sets)], scratch.numbers)

    # Reading this evicts the operands from L2.
    torch.empty(scratch.problem.device.l2_bytes, dtype=torch.uint8, device=scratch.device).max()
    read = cuda.time_behind_stall(run, calls * HOST_SECONDS)
    return lambda: read() / calls
