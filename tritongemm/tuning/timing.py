"""Checks and times programs on scratch operands, never on the user's tensors."""

import logging
import random
import statistics
from collections.abc import Callable

import torch
from torch import Tensor

from tritongemm.compat import compiler, runtime
from tritongemm.kernels import launch
from tritongemm.problem import Config, Operand, Problem, ceil_div
from tritongemm.tuning import cost

log = logging.getLogger("tritongemm")

ROUNDS = 5
SAMPLE_SECONDS = 400e-6
MAX_CALLS = 16  # In one sample.
HOST_SECONDS = 100e-6  # More than it takes to queue one call.


def is_meaningful() -> bool:
    return not compiler.INTERPRETING


def is_possible() -> bool:
    return compiler.INTERPRETING or not torch.cuda.is_current_stream_capturing()


class Scratch:
    """Random operands laid out as the problem's, in enough sets that they come from DRAM."""

    def __init__(self, problem: Problem, calls: int) -> None:
        self.problem = problem
        self.device = torch.device("cpu" if compiler.INTERPRETING else problem.device.index)
        self.generator = torch.Generator(self.device).manual_seed(0)
        set_bytes = max(1, sum(x.span * x.dtype.itemsize for x in (problem.a, problem.b)))
        sets = min(calls, ceil_div(2 * problem.device.l2_bytes, set_bytes))
        scale = max(problem.k, 1) ** -0.25  # Products then have a variance of 1.
        self.inputs = [
            (self._random(problem.a, scale), self._random(problem.b, scale)) for _ in range(sets)
        ]
        self.bias = self._random(problem.epilogue.bias, 1) if problem.epilogue.bias else None
        self.out = problem.out.empty(self.device)

    def _random(self, operand: Operand, scale: float) -> Tensor:
        x = operand.empty(self.device)
        x.as_strided((operand.span,), (1,)).normal_(0, scale, generator=self.generator)
        return x

    def run(self, program: launch.Program, calls: int) -> None:
        stream = 0 if compiler.INTERPRETING else runtime.current_stream(self.device.index)
        for call in range(calls):
            a, b = self.inputs[call % len(self.inputs)]
            launch.run(program, stream or 0, (a, b, self.out, self.bias, 1.0, 1.0))

    def is_right(self, program: launch.Program) -> bool:
        """Whether every element is written, and a grid of them agrees with float64.

        This catches wrong indexing and miscompilation, not rounding. It uses no matrix product of
        torch's, which under `override()` would be ours.
        """
        self.out.fill_(torch.nan)
        self.run(program, 1)
        last = (-1,) * (self.out.dim() - 2)
        rows, columns = (_spread(size) for size in (self.problem.m, self.problem.n))
        a, b = (x[last] for x in self.inputs[0])
        a, b = a[rows].cpu().double(), b[:, columns].cpu().double()
        expected = (a[:, :, None] * b).sum(1)
        if self.bias is not None:
            expected += self.bias[last][rows, columns].cpu()
        actual = self.out[last][rows, columns].cpu().double()
        return torch.allclose(actual, expected, 0.02, 0.02) and not self.out.max().cpu().isnan()


def _spread(size: int) -> slice:
    """Up to seven evenly spaced indices that end with the last."""
    step = ceil_div(size, 7)
    return slice((size - 1) % step, size, step)


def measure(problem: Problem, programs: dict[Config, launch.Program]) -> dict[Config, float]:
    """Seconds for one call of each program that gives the right result."""
    estimate = min((cost.seconds(problem, config) for config in programs), default=1)
    calls = max(2, min(MAX_CALLS, int(SAMPLE_SECONDS / estimate)))
    scratch = Scratch(problem, calls)
    samples: dict[Config, list[Callable[[], float]]] = {}
    for config, program in programs.items():
        if scratch.is_right(program):
            samples[config] = []
        else:
            log.warning("%s: [%s] gave a wrong result, and will not be used", problem, config)

    # The card slows as it heats, which would favour whoever always went first.
    shuffler = random.Random(0)
    for _ in range(ROUNDS):
        for config in shuffler.sample(list(samples), len(samples)):
            samples[config].append(_sample(scratch, programs[config], calls))
    return {c: statistics.median(read() for read in reads) for c, reads in samples.items()}


def _sample(scratch: Scratch, program: launch.Program, calls: int) -> Callable[[], float]:
    """Queue a timing, and return the function that waits for it.

    A stall lets the host get ahead, so the calls run back to back as they would in a CUDA graph.
    Capturing a real one could break whatever the user's other threads are doing.
    """
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    flush = torch.empty(scratch.problem.device.l2_bytes, dtype=torch.uint8, device=scratch.device)
    flush.view(scratch.out.dtype).max()  # Reading it evicts the operands from L2.
    runtime.stall(calls * HOST_SECONDS)
    start.record()
    scratch.run(program, calls)
    end.record()

    def read() -> float:
        end.synchronize()
        return start.elapsed_time(end) / 1000 / calls

    return read
