"""The `host` suite: eager calls back to back, in wall time.

They are timed direct, through `override()`, and after the override is undone.

The first `override()` stays in torch's dispatcher for good, so torch cannot be timed fairly in a
process that has made one. The sweep's process therefore times torch and our direct calls, and a
second process does the overriding. The host's speed drifts, so the two take turns, a few
milliseconds at a time, on one core.

The second process also times the direct call. `control` is that call's time in the first process
over its time in the second: it is 1 if neither process has an advantage.
"""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import tritongemm
from perf.measuring import checking, timing
from perf.measuring.cases import Case, Suite
from perf.measuring.device import DEVICE
from perf.measuring.inputs import input_sets
from perf.measuring.layers import Function
from perf.measuring.processes import new_process, on_one_core
from perf.measuring.rows import OURS, Row, with_times
from perf.measuring.runner import Jobs, Run, for_each_case
from perf.suites import operands, products, providers

TORCH, OVERRIDE, UNDONE, CONTROL = "torch", "override()", "undone", "control"

Factors = list[tuple[Tensor, Tensor]]


class Operation(NamedTuple):
    """A call that the suite times, in torch's form and in ours."""

    theirs: Function
    ours: Function
    inputs: Callable[[Case], tuple[Tensor, ...]]  # Draws one set.
    factors: Callable[..., Factors]  # Takes the inputs, and gives the factors of each result.
    overridden: bool = True  # It is also timed in the second process.


def _layer(case: Case) -> tuple[Tensor, ...]:
    m, n, k = case.shape
    return _random(case, m, k), _random(case, n, k)


def _trained_layer(case: Case) -> tuple[Tensor, ...]:
    m, n, _ = case.shape
    return *(x.requires_grad_() for x in _layer(case)), _random(case, m, n)


def _random(case: Case, *shape: int) -> Tensor:
    return torch.randn(shape, dtype=getattr(torch, case.dtype), device=DEVICE)


def _with_backward(linear: Function, x: Tensor, weight: Tensor, grad: Tensor) -> tuple[Tensor, ...]:
    result = linear(x, weight)
    return result, *torch.autograd.grad(result, (x, weight), grad)


OPERATIONS = {
    "mm": Operation(torch.mm, tritongemm.matmul, operands.draw, lambda a, b: [(a, b)]),
    "linear": Operation(F.linear, tritongemm.linear, _layer, lambda x, w: [(x, w.T)]),
    "linear with backward": Operation(
        partial(_with_backward, F.linear),
        partial(_with_backward, tritongemm.linear),
        _trained_layer,
        lambda x, w, grad: [(x, w.T), (grad, w), (grad.T, x)],
        overridden=False,
    ),
}


def jobs(suite: Suite, run: Run) -> Jobs:
    second = run.resources.enter_context(new_process())
    peers = list(products.optional_peers(run))
    return for_each_case(suite, lambda case: compare(suite, case, peers, second))


def compare(suite: Suite, case: Case, peers: list[str], second: Executor) -> list[Row]:
    """Return the rows of every operation. The optional `peers` apply to `mm` alone."""
    return [
        row
        for name in OPERATIONS
        for row in _compare(suite, replace(case, mode=name), peers if name == "mm" else [], second)
    ]


def _compare(suite: Suite, case: Case, peers: list[str], second: Executor) -> list[Row]:
    operation, direct = OPERATIONS[str(case.mode)], [TORCH, *peers, OURS]
    checks = _prepare(case, direct)
    timers: dict[str, timing.Timer] = {way: partial(_sample, way) for way in direct}
    if operation.overridden:
        ways = [OVERRIDE, UNDONE, CONTROL]
        checks |= second.submit(_prepare, case, ways).result()
        timers |= {way: partial(_sample_in, second, way) for way in ways}
    seconds = timing.interleave({x: timers[x] for x in timers if checks[x]["check"] == "pass"})
    _timers.clear()

    def rows(case: Case, ways: dict[str, str]) -> list[Row]:
        """Return a row for each provider in `ways`, from the way of calling that it maps to."""
        table = {x: checks[way] for x, way in ways.items()}
        times = {x: seconds.get(way, math.nan) for x, way in ways.items()}
        flops = 2 * math.prod(case.shape) * (1 if operation.overridden else 3)
        return with_times(suite, case, table, times, flops)

    result = rows(case, {way: way for way in direct})
    for way in (OVERRIDE, UNDONE) if operation.overridden else ():
        theirs, ours = rows(replace(case, mode=f"{case.mode}, {way}"), {TORCH: TORCH, OURS: way})
        ours["control"] = seconds.get(OURS, math.nan) / seconds.get(CONTROL, math.nan)
        result += [theirs, ours]
    return result


def _sample_in(process: Executor, way: str) -> float:
    return process.submit(_sample, way).result()


# The functions below run both in the sweep's process and in the second one.

_timers: dict[str, timing.Timer] = {}  # The timer of each way of calling, for the current case.


def _prepare(case: Case, ways: list[str]) -> dict[str, Row]:
    """Check each way of calling, and make its timer."""
    _timers.clear()
    operation = OPERATIONS[str(case.mode)]
    sets = input_sets(partial(operation.inputs, case))
    checks = {}
    for way in ways:
        function = operation.ours if way in (OURS, CONTROL) else operation.theirs
        if way in providers.OPTIONAL:
            function = providers.OPTIONAL[way].prepare(*sets[0])
        calls = [partial(function, *inputs) for inputs in sets]
        with _setting(way):
            calls[0]()
            tritongemm.wait()  # The C++ runner is built in the background, and we time it.
            factors = operation.factors(*sets[0])
            results = checking.several(calls[0]())
        checks[way] = _check(results, factors)
        if way == OURS:
            checks[way]["detail"] = str(tritongemm.plan(*(x.detach() for x in factors[0])).config)
        with _setting(way):
            timing.wall(calls)()  # A timer sizes its samples by one call, which must be warm.
            _timers[way] = timing.wall(calls)
    return checks


@torch.no_grad()
def _check(results: tuple[Tensor, ...], factors: Factors) -> Row:
    """Check every result of a call, and return the worst one's row."""
    checks = [
        checking.check(result, *checking.reference(a, b, tf32=False))
        for result, (a, b) in zip(results, factors, strict=True)
    ]
    return max(checks, key=lambda check: (check["check"] == "FAIL", check["max error"]))


def _sample(way: str) -> float:
    with _setting(way), on_one_core():
        _timers[way]()  # This sample pays for waking the process, and for the card's switch to it.
        return _timers[way]()


@contextmanager
def _setting(way: str) -> Iterator[None]:
    context = tritongemm.override if way == OVERRIDE else nullcontext
    with tritongemm.options(strict=True), context():
        yield
