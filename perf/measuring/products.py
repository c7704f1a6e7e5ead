"""Checks and times the providers of one plain product, on the GPU or on the CPU."""

import importlib.util
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cuda_reference.rungs import HOPPER
from perf.measuring import checking, timing
from perf.measuring.cases import Case, Suite
from perf.measuring.device import DEVICE, ON_GPU
from perf.measuring.rows import BASELINE, Row, with_times

Multiply = Callable[[Tensor, Tensor], Any]

HOST_LIMIT_SECONDS = 1.5  # A CPU loop that would take longer for one call is not run.


@dataclass(frozen=True)
class Provider:
    """One implementation of a product, with what it needs in order to run."""

    multiply: Multiply | None = None
    # In place of `multiply`, a function that prepares one for operands like those it is given.
    planner: Callable[[Tensor, Tensor], Multiply] | None = None
    detail: Callable[[Tensor, Tensor], str] = lambda a, b: ""  # Says which kernel runs.
    dtypes: tuple[torch.dtype, ...] | None = None  # None means that it takes any.
    on_host: bool = False  # It takes and returns CPU tensors.
    capturable: bool = True  # It can run in a CUDA graph.
    needs_gpu: bool = False
    needs_hopper: bool = False
    module: str | None = None  # An optional package that it imports.

    @property
    def cpu_only(self) -> bool:
        return self.on_host and not self.needs_gpu

    def prepare(self, a: Tensor, b: Tensor) -> Multiply:
        """Return the function to time on operands like these."""
        multiply = self.planner(a, b) if self.planner else self.multiply
        assert multiply
        return multiply

    def why_skipped(self) -> str | None:
        """Say why it cannot run on this machine, or return None if it can."""
        if self.module and not importlib.util.find_spec(self.module):
            return f"{self.module} is not installed (the 'peers' extra has it)"
        if self.needs_gpu and not ON_GPU:
            return "needs a GPU"
        if self.needs_hopper and torch.cuda.get_device_capability() != HOPPER:
            return "needs a Hopper GPU (sm_90)"
        return None


def compare(
    suite: Suite, case: Case, providers: Mapping[str, Provider], sets: list[tuple[Tensor, ...]]
) -> list[Row]:
    """Return a row for each provider that takes the case's dtype. `sets` holds pairs of operands.

    A provider that is wrong, or far too slow, gets a row with no time.
    """
    flags = torch.backends.cuda.matmul
    before = flags.fp32_precision
    flags.fp32_precision = "tf32" if case.mode == "tf32" else "ieee"
    try:
        return _compare(suite, case, providers, sets)
    finally:
        flags.fp32_precision = before


def _compare(
    suite: Suite, case: Case, providers: Mapping[str, Provider], sets: list[tuple[Tensor, ...]]
) -> list[Row]:
    dtype, (a, b) = getattr(torch, case.dtype), sets[0]
    providers = {name: p for name, p in providers.items() if not p.dtypes or dtype in p.dtypes}
    exact, bound = checking.reference(a, b, tf32=case.mode == "tf32")
    on_host = [(a.cpu(), b.cpu())] if any(p.on_host for p in providers.values()) else []

    checks: dict[str, Row] = {}
    timers, seconds = {}, {}
    for name, provider in providers.items():
        inputs: list[Any] = on_host if provider.on_host else sets
        multiply = provider.prepare(*inputs[0])
        if provider.cpu_only and _too_slow(multiply, *inputs[0]):
            checks[name] = {"detail": f"over {HOST_LIMIT_SECONDS} s"}
            continue
        result = torch.from_dlpack(multiply(*inputs[0])).to(DEVICE)
        # Where cuBLAS splits K, torch lets it round each slice's sum to 16 bits.
        is_rough = name == BASELINE and dtype.itemsize == 2
        slack = torch.finfo(dtype).eps * exact.abs().max() if is_rough else 0
        checks[name] = checking.check(result, exact, bound + slack)
        checks[name]["detail"] = provider.detail(*inputs[0])
        if checks[name]["check"] == "FAIL":
            continue
        calls = [partial(multiply, *pair) for pair in inputs]
        if provider.cpu_only:
            seconds[name] = timing.on_cpu(calls)
        elif provider.on_host:
            timers[name] = timing.wall(calls)
        else:
            timers[name] = (timing.graph if provider.capturable else timing.queued)(calls)

    seconds |= timing.interleave(timers)
    (m, n, k), count = case.shape, math.prod(case.batch)
    moved = a.nbytes + b.nbytes + count * m * n * dtype.itemsize
    flops = (8 if dtype.is_complex else 2) * count * m * n * k
    return with_times(suite, case, checks, seconds, flops, moved)


def _too_slow(multiply: Multiply, a: Tensor, b: Tensor) -> bool:
    """Estimate whether a call would pass the limit, by timing ever more of a's rows.

    The whole call cannot simply be tried, since a running C loop cannot be interrupted.
    """
    multiply(a[:1, :1], b[:1, :1])  # The first call compiles the loop.
    rows = 1
    while True:
        start = time.perf_counter()
        multiply(a[:rows], b)
        taken = time.perf_counter() - start
        if rows >= len(a) or taken > HOST_LIMIT_SECONDS / 8:
            return taken * max(1, len(a) / rows) > HOST_LIMIT_SECONDS
        rows *= 4
