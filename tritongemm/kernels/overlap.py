"""Programmatic dependent launch: a kernel starts while the one before is still ending.

DRAM is idle between two kernels, which matters when each takes a few microseconds. Such a launch
gets a head start: while it waits, it prefetches the start of its operands into L2. That is safe
even if they are still being written, since writes go through L2 too. And it lets the next kernel
start early, to do the same.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tritongemm.problem import LINE_BYTES, Config, Operand, Problem

HEAD_BYTES = 4 << 20  # About what DRAM delivers between two kernels.
SMALL_BYTES = 1 << 20
LINE_BITS = tl.constexpr(8 * LINE_BYTES)


class Head(NamedTuple):
    """The start of an operand along K, as runs of adjacent elements."""

    runs: int
    length: int
    stride: int


def heads(problem: Problem, config: Config) -> tuple[Head, ...] | None:
    """Of a, b and any up, or None if the launch gains nothing from a head start."""
    a, b, up = problem.a, problem.b, problem.extras.up
    operands = [a, *(x.transposed() for x in (b, up) if x)]
    if problem.batch > 1 or problem.ragged or not all(x.regular for x in operands):
        return None
    is_short = a.nbytes + b.nbytes <= SMALL_BYTES
    if config.kernel == "persistent":  # With so few rows or columns of tiles, DRAM sets the pace.
        is_short |= min(config.grid(problem)) <= 2
    lines = HEAD_BYTES // LINE_BYTES // sum(x.shape[-2] for x in operands)
    depth = min(problem.k, lines * LINE_BYTES // a.dtype.itemsize)

    def head(x: Operand) -> Head:
        if x.column_major:
            return Head(depth, x.shape[-2], x.strides[-1])
        return Head(x.shape[-2], depth, x.strides[-2])

    return tuple(map(head, operands)) if is_short and depth else None


@triton.jit
def prefetch(operands: tl.tuple, heads: tl.tuple, PDL: tl.constexpr) -> None:
    """The blocks share out the cache lines, whichever of them will read each."""
    if PDL and heads is not None:
        for index in tl.static_range(len(heads)):
            _prefetch(operands[index], heads[index])


@triton.jit
def _prefetch(base: tl.tensor, head: Head) -> None:
    LINE: tl.constexpr = LINE_BITS // base.dtype.element_ty.primitive_bitwidth
    across = tl.cdiv(head.length, LINE)
    count = head.runs * across
    for first in range(tl.program_id(0) * 128, count, tl.num_programs(0) * 128):
        line = tl.minimum(first + tl.arange(0, 128), count - 1)
        address = base + (line // across).to(tl.int64) * head.stride + line % across * LINE
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1];", "=r,l", [address], tl.int32, is_pure=False, pack=1
        )


@triton.jit
def await_inputs(PDL: tl.constexpr) -> None:
    """Must come before any load or store: the previous kernel may still be running."""
    if PDL:
        gdc_wait()


@triton.jit
def release(PDL: tl.constexpr) -> None:
    """Let the next kernel start. Only a block's first call counts.

    Its blocks then land on whichever SMs fall free, not in order. That costs up to 8% if they
    share many tiles through L2, so without a head start this comes late.
    """
    if PDL:
        gdc_launch_dependents()
