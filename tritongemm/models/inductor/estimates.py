"""How long a launch of ours should take, and how long Inductor's way to the same values."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from tritongemm.compat import inductor, isolation
from tritongemm.dispatch.reducing import forward
from tritongemm.kernels import KERNELS
from tritongemm.models.inductor.cuts import Passes
from tritongemm.models.inductor.launches import Launch
from tritongemm.runtime import cache
from tritongemm.runtime.settings import Settings
from tritongemm.spec.config import Config
from tritongemm.spec.device import Device
from tritongemm.spec.problem import Problem
from tritongemm.tuning import ranking
from tritongemm.tuning.cost import estimates

# A lead is cuBLAS's time over ours, for a plain product. They are the means of the sweep's suites,
# but for the first two, which are their worst cases. docs/performance.md has them all.
SPLIT_FLOAT32_LEAD, UNALIGNED_LEAD, THIN_LEAD, GROUPED_LEAD = 1.4, 2.0, 1.07, 1.1
WITHOUT_TENSOR_CORES_LEAD = 0.85
# For aligned 16-bit operands, from `prefill`: with few waves of tiles, with many, and with many
# that are so short that hiding their stores gains.
FEW_WAVES_LEAD, MANY_WAVES_LEAD, SHORT_TILES_LEAD = 0.94, 0.98, 1.05
MANY_WAVES, WAVE_TILE, SHORT_K = 4, 128 * 128, 1280
# A launch of a pass, with the time that a GPU takes to fill up and to drain.
PASS_SECONDS = 2e-6
# The passes that merge a reduction's partial results, and the host's time to launch them.
MERGING_SECONDS = 10e-6


def problem_of(launch: Launch, settings: Settings) -> Problem:
    """Return the launch's problem, at the sizes of the call that is being compiled."""
    call = launch.fake_call()
    device = call.tensors[0].device
    with isolation.unobserved():
        call = call._replace(tensors=tuple(x if x is None else _on_meta(x) for x in call.tensors))
        call = forward.kernel_call(call) if call.operation.reduces else call
        return cache.problem_of(call, device, settings)


def _on_meta(x: Tensor) -> Tensor:
    def example(sizes: Any) -> Any:
        return tuple(map(inductor.example, sizes))

    memory = torch.empty(0, dtype=x.dtype, device="meta")
    (offset,) = example([x.storage_offset()])
    return memory.set_(memory.untyped_storage(), offset, example(x.shape), example(x.stride()))


@lru_cache(1024)  # A model's layers repeat.
def _first_choice(problem: Problem) -> Config:
    return estimates.ranked(problem)[0]


def seconds(problem: Problem) -> float:
    """Return the time of the cost model's first choice. No timing goes into a compiled graph."""
    merging = MERGING_SECONDS * bool(problem.epilogue.formula.parts)
    return estimates.gpu_seconds(problem, _first_choice(problem)) + merging


def passes_seconds(passes: Passes, device: Device) -> float:
    return passes.nbytes / device.costs.dram_rate + PASS_SECONDS * passes.is_launched


def lead(problem: Problem, has_fixed_rows: bool) -> float:
    """Return cuBLAS's time over ours, for a product with no epilogue."""
    if problem.groups:
        return GROUPED_LEAD
    if seconds(problem) < ranking.MIN_TIMED_SECONDS:  # Either is mostly its launch.
        return 1
    is_short = min(problem.n, problem.k) <= ranking.SHORT_SIDE
    has_few_rows = has_fixed_rows and problem.m <= ranking.FEW_TOKENS
    is_regular = all(x.layout.regular for x in problem.operands)
    if problem.dtype.itemsize == 2:
        if not (is_regular and problem.out.regular):
            return UNALIGNED_LEAD
        if problem.is_thin or has_few_rows:
            return THIN_LEAD
        waves = problem.batch * problem.m * problem.n / WAVE_TILE / problem.device.sms
        if waves < MANY_WAVES or not has_fixed_rows:
            return FEW_WAVES_LEAD
        hides_stores = KERNELS[_first_choice(problem).kernel].hides_stores
        return SHORT_TILES_LEAD if hides_stores and problem.k <= SHORT_K else MANY_WAVES_LEAD
    if problem.is_thin:
        return THIN_LEAD
    if problem.dtype == torch.float64 or problem.arithmetic == "ieee":
        return WITHOUT_TENSOR_CORES_LEAD
    # A short side does not pay for splitting the operands.
    is_split = problem.arithmetic != "tf32" and not (is_short or problem.m <= ranking.FEW_TOKENS)
    return SPLIT_FLOAT32_LEAD if is_split else FEW_WAVES_LEAD
