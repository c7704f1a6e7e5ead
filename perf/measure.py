"""Checks and times all the providers of one case together."""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from perf import epilogues, layers, operands, timing
from perf.providers import BASELINE, Provider
from perf.suites import Case, Suite
from perf.timing import DEVICE

Row = dict[str, Any]

MAX_INPUT_SETS = 4096
HOST_LIMIT_SECONDS = 1.5  # For one call.
LAYER_TOLERANCE = 2**-6  # Of the largest element. Eager torch rounds to bf16 several times.


def products(suite: Suite, case: Case, providers: dict[str, Provider]) -> list[Row]:
    """A row for each provider that takes the case's dtype. One that is too slow has no time."""
    flags = torch.backends.cuda.matmul
    before = flags.fp32_precision
    flags.fp32_precision = "tf32" if case.mode == "tf32" else "ieee"
    try:
        return _products(suite, case, providers)
    finally:
        flags.fp32_precision = before


def _products(suite: Suite, case: Case, providers: dict[str, Provider]) -> list[Row]:
    dtype = getattr(torch, case.dtype)
    providers = {name: p for name, p in providers.items() if not p.dtypes or dtype in p.dtypes}
    sets = input_sets(partial(operands.draw, case))
    exact, bound = reference(sets[0][0], sets[0][1], tf32=case.mode == "tf32")
    on_host = (
        [tuple(x.cpu() for x in sets[0])] if any(p.on_host for p in providers.values()) else []
    )

    rows: dict[str, Row] = {}
    timers, seconds = {}, {}
    for name, provider in providers.items():
        rows[name] = {"case": case.label, "dtype": case.number_format, "provider": name}
        inputs: list[Any] = on_host if provider.on_host else sets
        multiply = provider.planner(*inputs[0]) if provider.planner else provider.multiply
        assert multiply
        if provider.cpu_only and _too_slow(multiply, *inputs[0]):
            rows[name]["detail"] = f"over {HOST_LIMIT_SECONDS} s"
            continue
        result = torch.from_dlpack(multiply(*inputs[0])).to(DEVICE)
        # Where cuBLAS splits K, torch lets it round each slice's sum to 16 bits.
        is_rough = name == BASELINE and dtype.itemsize == 2
        slack = torch.finfo(dtype).eps * exact.abs().max() if is_rough else 0
        rows[name] |= check(result, exact, bound + slack)
        rows[name]["detail"] = provider.detail(*inputs[0])
        if rows[name]["check"] == "FAIL":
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
    moved = sum(x.nbytes for x in sets[0]) + count * m * n * dtype.itemsize
    flops = (8 if dtype.is_complex else 2) * count * m * n * k
    return with_times(suite, case, rows, seconds, flops, moved)


def layer(suite: Suite, case: Case) -> list[Row]:
    """The same for a fused, quantized or grouped product, whose results may be several tensors."""
    workload = epilogues.workload if case.family == "epilogue" else layers.workload
    inputs, exact, providers, count = workload(case)
    sets = input_sets(inputs)
    rights = several(exact(*(x.double() for x in sets[0])))
    rows, timers = {}, {}
    for name, function in providers.items():
        pairs = zip(several(function(*sets[0])), rights, strict=True)
        error = torch.stack(
            [(x - right).abs().max() / right.abs().max() for x, right in pairs]
        ).max()
        passed = bool(error <= (0 if case.dtype == "int8" else LAYER_TOLERANCE))
        rows[name] = dict[str, Any](case=case.label, dtype=case.number_format, provider=name)
        rows[name] |= {"max error": error.item(), "check": "pass" if passed else "FAIL"}
        if passed:
            timers[name] = timing.graph([partial(function, *tensors) for tensors in sets])
    del rights, pairs
    for name in timers if case.family in ("fused", "epilogue") else ():
        added = timing.peak_megabytes(partial(providers[name], *sets[0]))
        rows[name]["peak MB"] = added - timing.peak_megabytes(lambda: None)
    flops = 2 * count * math.prod(case.shape)
    return with_times(suite, case, rows, timing.interleave(timers), flops, math.nan)


def check(result: Tensor, exact: Tensor, bound: Tensor) -> Row:
    """A product's errors, and whether it is within the bound that `reference` gave."""
    error = (result - exact).abs().masked_fill_(result == exact, 0)  # Two infinities may be equal.
    return {
        "max error": error.max().item(),
        "check": "pass" if ((error <= bound) & error.isfinite()).all() else "FAIL",
        "rel. error": (error.norm() / exact.norm()).item(),
    }


def several(result: Any) -> tuple[Tensor, ...]:
    return result if isinstance(result, tuple) else (result,)


def with_times(
    suite: Suite,
    case: Case,
    rows: dict[str, Row],
    seconds: dict[str, float],
    flops: int,
    moved: float,
) -> list[Row]:
    work = {"TFLOP/s": flops / 1e12, "GFLOP/s": flops / 1e9, "GB/s": moved / 1e9, "calls/ms": 1e-3}
    baseline = seconds.get(BASELINE if BASELINE in rows else next(iter(rows)), math.nan)
    for name, row in rows.items():
        taken = seconds.get(name, math.nan)
        row |= dict(zip("MNK", case.shape, strict=True)) | {"FLOP": flops, "bytes": moved}
        row |= {"µs": taken * 1e6, suite.metric: work[suite.metric] / taken}
        row["ratio"] = baseline / taken
    return list(rows.values())


def input_sets(draw: Callable[[], tuple[Tensor, ...]]) -> list[tuple[Tensor, ...]]:
    """Enough to fill L2 three times over."""
    first = draw()
    l2_bytes = torch.cuda.get_device_properties().L2_cache_size if timing.ON_GPU else 1
    count = min(MAX_INPUT_SETS, math.ceil(3 * l2_bytes / sum(x.nbytes for x in first)))
    return [first, *(draw() for _ in range(count - 1))]


def reference(a: Tensor, b: Tensor, tf32: bool) -> tuple[Tensor, Tensor]:
    """The product in float64, and how far each element may be from it.

    That is one rounding of the result, plus the usual bound on a float32 sum of K products.
    """
    summing = torch.finfo(torch.promote_types(a.dtype, torch.float32)).eps * (a.shape[-1] + 2)
    summing += tf32 * 2**-10  # Both factors of each product are rounded to 11 bits.
    number = torch.finfo(a.dtype)
    a, b = (x.to(torch.promote_types(x.dtype, torch.float64)) for x in (a, b))
    exact = a @ b
    rounding = number.eps / 2 * (exact.abs() + number.smallest_normal)
    return exact, rounding + summing * (a.abs() @ b.abs())


def _too_slow(multiply: Any, a: Tensor, b: Tensor) -> bool:
    """Judged from ever more of a's rows, since a running C loop cannot be interrupted."""
    multiply(a[:1, :1], b[:1, :1])  # Builds it.
    rows = 1
    while True:
        start = time.perf_counter()
        multiply(a[:rows], b)
        taken = time.perf_counter() - start
        if rows >= len(a) or taken > HOST_LIMIT_SECONDS / 8:
            return taken * max(1, len(a) / rows) > HOST_LIMIT_SECONDS
        rows *= 4
