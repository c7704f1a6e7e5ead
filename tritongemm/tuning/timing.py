"""Checks and times programs on scratch operands, never on the user's tensors."""

import logging
import random
import statistics
from collections.abc import Callable

import torch
from torch import Tensor

from tritongemm import activations, devices, layout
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
        self.out = problem.out.empty(self.device)
        self.extras = problem.extras.map(lambda x: self._random(x, 1))
        for x in self.extras.scale_a, self.extras.scale_b:
            if x is not None:
                _memory(x).fill_(1)
        if self.extras.offsets is not None:
            offsets, ends = self.extras.offsets, _group_ends(problem)
            _memory(offsets)[:: offsets.stride(0) or 1] = ends if offsets.stride(0) else ends[-1]
        up = problem.extras.up
        self.inputs = [
            (
                self._random(problem.a, scale),
                self._random(problem.b, scale),
                self.extras._replace(up=up and self._random(up, scale)),
            )
            for _ in range(sets)
        ]

    def _random(self, operand: Operand, scale: float) -> Tensor:
        x = operand.empty(self.device)
        if x.itemsize == 1:  # Small integers, which every 8-bit type holds and sums exactly.
            memory = _memory(x)
            values = torch.empty_like(memory, dtype=torch.int8)
            memory.copy_(values.random_(-3, 4, generator=self.generator))
        elif x.is_floating_point():
            _memory(x).normal_(0, scale, generator=self.generator)
        return x

    def run(self, program: launch.Program, calls: int) -> None:
        stream = devices.stream(self.problem.device)
        for call in range(calls):
            a, b, extras = self.inputs[call % len(self.inputs)]
            launch.run(program, stream, (a, b, self.out, extras, 1.0, 1.0))

    def is_right(self, program: launch.Program) -> bool:
        """Whether every element is written, and a grid of them agrees with float64.

        This catches wrong indexing and miscompilation, not rounding. It uses no matrix product of
        torch's, which under `override()` would be ours.
        """
        problem, poison = self.problem, torch.nan if self.out.is_floating_point() else 2**31 - 1
        _memory(self.out).fill_(poison)
        self.run(program, 1)
        ends = [0] if self.extras.offsets is None else [0, *self.extras.offsets.tolist()][:-1]
        start = {problem.ragged: ends[-1]}  # Of the last group.
        rows, columns = _spread(start.get("m", 0), problem.m), _spread(start.get("n", 0), problem.n)
        depth = slice(start.get("k", 0), None)

        def sample(x: Tensor, rows: slice = rows, columns: slice = columns) -> Tensor:
            """From the last matrix."""
            return x[(-1,) * (x.dim() - 2)][rows, columns].cpu().double()

        def product(b: Tensor) -> Tensor:
            return (sample(a, rows, depth)[:, :, None] * sample(b, depth, columns)).sum(1)

        a, b, (bias, residual, up, *_) = self.inputs[0]
        bias_, residual_ = (None if x is None else sample(x) for x in (bias, residual))
        expected = product(b) if bias_ is None else product(b) + bias_
        gated = None if up is None else product(up)
        expected = activations.finish(problem.epilogue.activation, expected, gated, residual_)
        distinct = self.out[0] if problem.ragged in ("m", "n") else self.out
        written = distinct.max().item() < 2**31 - 1  # NaN compares false.
        return written and torch.allclose(sample(self.out), expected, 0.02, 0.02)


def _memory(x: Tensor) -> Tensor:
    """All from a tensor's first element to its last."""
    return x.as_strided((layout.extent(x) // x.itemsize,), (1,))


def _group_ends(problem: Problem) -> Tensor:
    """Uneven groups, which grow from half the mean size to one and a half times it."""
    size = getattr(problem, problem.ragged or "m")
    share = torch.arange(1, problem.batch + 1, dtype=torch.float64, device="cpu") / problem.batch
    return (size * (share + share**2) / 2).long()


def _spread(start: int, stop: int) -> slice:
    """Up to seven evenly spaced indices that end with the last."""
    step = max(ceil_div(stop - start, 7), 1)
    return slice(start + (stop - start - 1) % step, stop, step)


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
    """Not a CUDA graph: capturing one could break whatever the user's other threads are doing."""
    flush = torch.empty(scratch.problem.device.l2_bytes, dtype=torch.uint8, device=scratch.device)
    flush.view(scratch.out.dtype).max()  # Reading it evicts the operands from L2.
    read = runtime.time_behind_stall(lambda: scratch.run(program, calls), calls * HOST_SECONDS)
    return lambda: read() / calls
