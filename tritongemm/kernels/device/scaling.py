"""The scales of an operand that change along K, and so apply to the sum of each step."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tritongemm.kernels.device import pointers
from tritongemm.spec.config import Config
from tritongemm.spec.operand import SCALE_BLOCK, Operand
from tritongemm.spec.problem import Problem

BLOCK = tl.constexpr(SCALE_BLOCK)
ROWS_FOR_A_WARP = 16  # With more, a step's own sum leaves no registers for its scales.


class Scales(NamedTuple):
    """The scales of a, or of bᵀ, as a kernel receives them."""

    scales: Any  # A View, or None.
    lines_per_scale: int | None
    scales_each_line: bool


def arguments(problem: Problem, config: Config) -> dict[str, Any]:
    def scales_of(x: Operand) -> Scales:
        scales, lines = x.scales and pointers.view(x.scales), x.scaling.lines_per_scale
        return Scales(scales, lines, scales_each_line=lines == 1)

    return {
        "a_scales": scales_of(problem.a),
        "b_scales": scales_of(problem.b.transposed()),
        # Naming the stages on the loop pipelines every load in it, and so the scales.
        "STAGES": config.stages if problem.scales_each_step else None,
    }


def fit(problem: Problem, config: Config, mma_width: int) -> bool:
    """Whether a step is one block of K, and each MMA meets one scale or one for each line."""
    if not problem.promotes:
        return True
    if config.block_k != SCALE_BLOCK:
        return False
    if problem.scales_each_step and config.block_m > ROWS_FOR_A_WARP * config.warps:
        return False
    sides = (problem.a.scaling, config.block_m), (problem.b.scaling, mma_width)
    return all(
        x.lines_per_scale in (None, 1) or (x.lines_per_scale or 0) % lines == 0
        for x, lines in sides
    )


@triton.jit
def scale(
    a: Scales, b: Scales, row: tl.tensor, column: tl.tensor, k: tl.tensor, acc: tl.tensor
) -> tl.tensor:
    """Return the factor for the product of the step at `k`, in the tile `acc` at (row, column)."""
    factor = 1.0
    if a.scales is not None:
        factor *= load(a, row, tl.arange(0, acc.shape[0])[:, None], k)
    if b.scales is not None:
        factor *= load(b, column, tl.arange(0, acc.shape[1])[None, :], k)
    return factor


@triton.jit
def load(source: Scales, first: tl.tensor, lines: tl.tensor, k: tl.tensor) -> tl.tensor:
    """Load an operand's scales for the step at `k`.

    Positions are clamped, not masked, since past any edge the product is zero or is not stored.
    """
    line = first + lines if source.scales_each_line else first // source.lines_per_scale
    line = tl.minimum(line, source.scales.shape[0] - 1).to(tl.int64)
    step = tl.minimum(k // BLOCK, source.scales.shape[1] - 1).to(tl.int64)
    start = source.scales.base + line * source.scales.strides[0]
    return tl.load(start + step * source.scales.strides[1])
