"""The implementations of a plain product that the sweep compares."""

import os
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

import cuda_reference
import tritongemm
from cuda_reference.cpu import python_gemm
from cuda_reference.gpu import launch_geometry
from cuda_reference.rungs import RUNGS
from perf.measuring.products import Multiply, Provider
from perf.measuring.rows import BASELINE, OURS

CPU, NAIVE = "cpu", "naive"  # The ladder gives every speed as a multiple of these two.


def _rung(kernel: str, tile: int | None) -> Provider:
    def detail(a: Tensor, b: Tensor) -> str:
        grid, block = launch_geometry(len(a), b.shape[1], a.dtype, kernel=kernel, tile=tile)
        return f"grid {grid[0]}, block {block[0]}×{block[1]}"

    return Provider(
        partial(cuda_reference.gemm, kernel=kernel, tile=tile),
        detail=detail,
        dtypes=RUNGS[kernel].dtypes,
        needs_gpu=True,
        needs_hopper=RUNGS[kernel].hopper,
    )


def _streamed(kernel: str, streams: int) -> Provider:
    multiply = partial(cuda_reference.streamed_gemm, kernel=kernel, streams=streams)
    return Provider(multiply, dtypes=RUNGS[kernel].dtypes, on_host=True, needs_gpu=True)


def _numpy(a: Tensor, b: Tensor) -> Any:
    return np.matmul(a.numpy(), b.numpy())


def _cupy(a: Tensor, b: Tensor) -> Any:
    import cupy

    return cupy.matmul(cupy.from_dlpack(a), cupy.from_dlpack(b))


def _plan_nvmath(a: Tensor, b: Tensor) -> Multiply:
    from nvmath.linalg.advanced import Matmul

    planned = Matmul(a, b)
    planned.plan()

    def multiply(a: Tensor, b: Tensor) -> Tensor:
        planned.reset_operands(a=a, b=b)
        return planned.execute()

    return multiply


def _torch_from_host(a: Tensor, b: Tensor) -> Tensor:
    product = torch.mm(a.cuda(), b.cuda())
    return torch.empty_like(product, device="cpu", pin_memory=True).copy_(product)


_LADDER_DTYPES = RUNGS[NAIVE].dtypes
_THREADS = os.cpu_count() or 1
_HOST = {
    "python": Provider(python_gemm, dtypes=_LADDER_DTYPES, on_host=True),
    CPU: Provider(cuda_reference.cpu_gemm, dtypes=_LADDER_DTYPES, on_host=True),
    "cpu_threads": Provider(
        partial(cuda_reference.cpu_gemm, threads=_THREADS),
        detail=lambda a, b: f"{_THREADS} threads",
        dtypes=_LADDER_DTYPES,
        on_host=True,
    ),
    "numpy": Provider(_numpy, dtypes=_LADDER_DTYPES, on_host=True),
}
RUNG_PROVIDERS = {
    kernel if tile in (None, rung.default_tile) else f"{kernel}_{tile}": _rung(kernel, tile)
    for kernel, rung in RUNGS.items()
    for tile in rung.tiles or [None]
}


def pair(precision: str | None = None, peer: Multiply = torch.mm) -> dict[str, Provider]:
    """Return torch's product and ours, with no wrapper that would add to a call's time."""
    ours = Provider(
        partial(tritongemm.matmul, precision=precision) if precision else tritongemm.matmul,
        detail=lambda a, b: str(tritongemm.plan(a, b, precision=precision).config),
    )
    return {BASELINE: Provider(peer), OURS: ours}


def _plan_with(tuning: str, a: Tensor, b: Tensor) -> Multiply:
    with tritongemm.options(tuning=tuning):
        return tritongemm.plan(a, b)


def _max_autotune(a: Tensor, b: Tensor) -> Multiply:
    """Compile as `mode="max-autotune"` does, but with only Triton templates and no CUDA graphs."""
    torch.compiler.reset()
    options: Any = {"max_autotune": True, "max_autotune_gemm_backends": "TRITON"}
    return torch.compile(lambda a, b: a @ b, dynamic=False, options=options)


UNTUNED = {
    name: Provider(
        planner=partial(_plan_with, tuning),
        detail=lambda a, b, tuning=tuning: str(_plan_with(tuning, a, b).config),  # type: ignore
    )
    for name, tuning in (("tuning on", "auto"), (OURS, "off"))
}
TUNING_OFF = {BASELINE: Provider(torch.matmul), OURS: UNTUNED[OURS]}
# These join torch and us only when --provider names them.
OPTIONAL = {"max-autotune": Provider(planner=_max_autotune, needs_gpu=True)}
_PEER: dict[str, Any] = {"dtypes": _LADDER_DTYPES, "capturable": False, "needs_gpu": True}
LADDER = {
    **_HOST,
    **RUNG_PROVIDERS,
    **pair(),
    "cupy": Provider(_cupy, module="cupy", **_PEER),
    "nvmath": Provider(planner=_plan_nvmath, module="nvmath", **_PEER),
}
# These go from pageable host memory to host memory. Each name starts with that of a provider in
# LADDER, so that --provider narrows both.
TRANSFERS = {
    **{name: _HOST[name] for name in (CPU, "cpu_threads", "numpy")},
    **{
        f"{kernel}, {streams} stream{'s' * (streams > 1)}": _streamed(kernel, streams)
        for kernel in (NAIVE, "shared", "double_buffered")
        for streams in (1, 4)
    },
    BASELINE: Provider(_torch_from_host, on_host=True, needs_gpu=True),
}
