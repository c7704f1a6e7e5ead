"""What a provider's process is asked to do. Each process holds one program."""

import sys
from typing import NamedTuple

from perf.measuring.device import ON_GPU, peak_megabytes
from perf.measuring.processes import on_one_core
from perf.suites.compiled import agreement, cases
from perf.suites.compiled.program import Program
from perf.suites.programs import serving

WARM_STEPS = 2 if ON_GPU else 0  # To record any CUDA graph, and to replay it.
NOT_OUR_KERNELS = ("torch", "inductor", "fused")  # Who else `stats()` may say has run a product.


class Start(NamedTuple):
    """All that is measured of a program, but for the time of a warm step."""

    first_seconds: float  # The first step's time, with all its compiling and tuning.
    peak_megabytes: float  # The most memory in use during a warm step, with the weights.
    samples: agreement.Samples
    our_problems: int  # How many kinds of problem our kernels have run.


_program: Program


def build(case: str, provider: str) -> None:
    """Build the program that the other functions here run."""
    global _program
    _program = cases.build(case, provider)


def start() -> Start:
    """Time the first step and warm the program up, then find its peak of memory and its outputs."""
    first_seconds = serving.timed(_program.step)[0]
    ours = sys.modules.get("tritongemm")  # Inductor's process has not imported it, and must not.
    if ours:
        ours.wait()
    for _ in range(WARM_STEPS):
        _program.step()
    peak = peak_megabytes(_program.step)
    problems = sum(row.ran_by.lower() not in NOT_OUR_KERNELS for row in ours.stats()) if ours else 0
    return Start(first_seconds, peak, agreement.sample(_program.outputs()), problems)


def time_step() -> float:
    """Return the seconds of a warm step, on the core that all our processes are timed on."""
    with on_one_core():
        seconds, _ = serving.timed(_program.step)
    return seconds
