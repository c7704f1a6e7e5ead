"""Checks and times a layer: a product with an epilogue, scales or groups, or with its gradients."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from perf.measuring import checking, runner, timing
from perf.measuring.cases import Case, Suite
from perf.measuring.device import ON_GPU, added_megabytes
from perf.measuring.inputs import input_sets
from perf.measuring.rows import COMPILED, Row, with_times

Function = Callable[..., Any]

TOLERANCE = 2**-6  # Of the largest element. Eager torch rounds to bf16 several times.


class Workload(NamedTuple):
    """The functions that compute one layer, and the inputs that they all take."""

    inputs: Callable[[], tuple[Tensor, ...]]  # Draws one set.
    exact: Function  # Gives the right results when it is called on the inputs in float64.
    providers: dict[str, Function]  # The first is the baseline.
    products: float = 1  # How many products of M×N×K one call computes.
    tolerance: float = TOLERANCE
    shows_memory: bool = False


def compiled(eager: Function) -> dict[str, Function]:
    """Return `torch.compile` of a function as a provider, or no provider if there is no GPU."""
    if not ON_GPU:
        return {}
    torch.compiler.reset()  # Or the shapes of earlier cases would use up its limit of recompiles.
    return {COMPILED: torch.compile(eager, dynamic=False)}


def with_backward(
    function: Function, grad: Tensor | tuple[Tensor, ...] | None, *inputs: Tensor
) -> tuple[Tensor, ...]:
    """Return a function's results, and then the gradient of each floating-point input.

    `grad` has the gradients of the results, and is None for a loss.
    """
    args = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    results = checking.several(function(*args))
    gradients = torch.autograd.grad(results, [x for x in args if x.requires_grad], grad)
    return *(x.detach() for x in results), *gradients


def jobs(suite: Suite, workload: Callable[[Case], Workload]) -> runner.Jobs:
    """Return a job for each case, which measures the workload that is built for it."""
    return runner.for_each_case(suite, lambda case: compare(suite, case, workload(case)))


def compare(suite: Suite, case: Case, workload: Workload) -> list[Row]:
    """Return a row for each provider. One that is wrong gets no time."""
    sets = input_sets(workload.inputs)
    rights = checking.several(workload.exact(*(x.double() for x in sets[0])))
    checks, timers = {}, {}
    for name, function in workload.providers.items():
        error = checking.element_error(checking.several(function(*sets[0])), rights)
        checks[name] = checking.within(error, workload.tolerance)
        if checks[name]["check"] == "pass":
            timers[name] = timing.graph([partial(function, *tensors) for tensors in sets])
    del rights
    if workload.shows_memory:
        for name in timers:
            checks[name]["peak MB"] = added_megabytes(partial(workload.providers[name], *sets[0]))
    flops = 2 * workload.products * math.prod(case.shape)
    return with_times(suite, case, checks, timing.interleave(timers), flops)
