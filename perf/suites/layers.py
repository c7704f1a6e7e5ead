"""The `fused`, `quantized`, `widened` and `grouped` suites: our built-in layers beside torch's."""

from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

import tritongemm
from perf.measuring import layers
from perf.measuring.cases import Case, Suite
from perf.measuring.device import DEVICE, ON_GPU
from perf.measuring.inputs import random
from perf.measuring.layers import Function, Workload, compiled, with_backward
from perf.measuring.rows import EAGER, OURS
from perf.measuring.runner import Jobs, Run
from perf.suites import operands


def fused_jobs(suite: Suite, _: Run) -> Jobs:
    return layers.jobs(suite, _fused)


def quantized_jobs(suite: Suite, _: Run) -> Jobs:
    return layers.jobs(suite, _quantized)


def widened_jobs(suite: Suite, _: Run) -> Jobs:
    return layers.jobs(suite, _widened)


def grouped_jobs(suite: Suite, _: Run) -> Jobs:
    return layers.jobs(suite, _grouped)


def _fused(case: Case) -> Workload:
    """Build a linear layer with GELU, SwiGLU or a residual, forward or with backward."""
    m, n, k = case.shape
    gated, peers = case.variant == "SwiGLU", dict[str, Function]()
    eager: Function
    ours: Function
    if gated:
        eager, ours = _swiglu, tritongemm.gated_linear
    elif case.variant == "GELU":
        eager, ours = _gelu, partial(tritongemm.linear, activation="gelu_tanh")
        peers["cuBLASLt"] = lambda x, w, b: torch._addmm_activation(b, x, w.T, use_gelu=True)
    else:
        eager, ours = _residual, lambda x, w, b, r: tritongemm.linear(x, w, b, residual=r)

    def inputs() -> tuple[Tensor, ...]:
        third = random(n, k, scale=k**-0.5) if gated else random(n)
        residual = [random(m, n)] if case.variant == "residual" else []
        return random(m, k), random(n, k, scale=k**-0.5), third, *residual

    if case.mode == "forward":
        providers = {EAGER: eager, **(peers if ON_GPU else {}), **compiled(eager), OURS: ours}
        return Workload(inputs, eager, providers, products=1 + gated, shows_memory=True)
    eager, ours = partial(with_backward, eager), partial(with_backward, ours)
    return Workload(
        inputs=lambda: (random(m, n), *inputs()),
        exact=eager,
        providers={EAGER: eager, OURS: ours},
        products=3 * (1 + gated),
        shows_memory=True,
    )


def _gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(F.linear(x, weight, bias), approximate="tanh")  # The form that cuBLASLt has.


def _swiglu(x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


def _residual(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor) -> Tensor:
    return F.linear(x, weight, bias) + residual


def _quantized(case: Case) -> Workload:
    """Build an int8 product, or an fp8 one with the scales that the case's mode names."""
    m, n, k = case.shape
    if case.dtype == "int8":
        draw = partial(torch.randint, -128, 128, dtype=torch.int8, device=DEVICE)
        ours = partial(tritongemm.matmul, out_dtype=torch.int32)
        providers: dict[str, Function] = {"torch": torch._int_mm, OURS: ours}
        return Workload(lambda: (draw((m, k)), draw((n, k)).T), torch.mm, providers, tolerance=0)

    scaling, fast = (case.mode or "").removesuffix(" fast"), "fast" in (case.mode or "")
    # The scales are stored transposed, which is how cuBLAS wants those of blocks.
    shapes = {"tensor": [(1, 1)] * 2, "rows": [(1, m), (n, 1)]}.get(scaling)
    shapes = shapes or [(k // 128, m), (n // 128, k // 128)]

    def inputs() -> tuple[Tensor, ...]:
        a, b = (random(rows, k).to(torch.float8_e4m3fn) for rows in (m, n))
        return a, b.T, *(torch.rand(shape, device=DEVICE).add(0.5).T for shape in shapes)

    def exact(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
        if scaling == "blocks":
            scale_a = scale_a.repeat_interleave(128, 1)
            scale_b = scale_b.repeat_interleave(128, 0).repeat_interleave(128, 1)
        return (a * scale_a) @ (b * scale_b)

    def dequantized(*args: Tensor) -> Tensor:
        return exact(*(x.float() for x in args)).bfloat16()

    theirs = partial(torch._scaled_mm, out_dtype=torch.bfloat16, use_fast_accum=fast)
    providers = {"torch": theirs if ON_GPU else dequantized}
    providers[OURS] = partial(tritongemm.scaled_mm, fast_accum=fast)
    return Workload(inputs, exact, providers)


def _widened(case: Case) -> Workload:
    def theirs(a: Tensor, b: Tensor) -> Tensor:
        return torch.mm(a, b, torch.float32) if ON_GPU else a.float() @ b.float()

    providers: dict[str, Function] = {"torch": theirs}
    providers[OURS] = partial(tritongemm.mm, out_dtype=torch.float32)
    return Workload(partial(operands.draw, case), torch.mm, providers)


def _grouped(case: Case) -> Workload:
    """Build the experts' forward product or one of its gradients, as the case's layout says."""
    (m, n, k), (experts,) = case.shape, case.batch
    # Uneven groups are log-normal, in multiples of 8 rows, which torch's weight gradient needs.
    weights = torch.randn(experts, generator=torch.Generator().manual_seed(0)).exp()
    weights = weights if "uneven" in case.variant else torch.ones(experts)
    ends = (weights.cumsum(0) / weights.sum() * m / 8).round().int() * 8
    groups, offs = [slice(*x) for x in pairwise([0, *ends.tolist()])], ends.to(DEVICE)

    def inputs() -> tuple[Tensor, ...]:
        if case.layout == "TN":
            return random(m, n).T, random(m, k)
        weight = random(experts, n, k)
        return (random(m, k), weight.mT) if case.layout == "NT" else (random(m, n), weight)

    def loop(a: Tensor, b: Tensor) -> Tensor:
        """Multiply group by group, straight into the result, with offsets that the host knows."""
        out = a.new_empty(*[experts] * (b.dim() == 2), len(a), b.shape[-1])
        for index, group in enumerate(groups):
            if b.dim() == 2:
                torch.mm(a[:, group], b[group], out=out[index])
            else:
                torch.mm(a[group], b[index], out=out[group])
        return out

    theirs, ours = (partial(x.grouped_mm, offs=offs) for x in (F, tritongemm))
    return Workload(inputs, loop, {"F.grouped_mm": theirs, "loop": loop, OURS: ours})
