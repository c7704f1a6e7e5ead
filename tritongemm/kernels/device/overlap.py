"""Programmatic dependent launch: a kernel starts while the one before is still ending.

DRAM is idle between two kernels, which matters when each takes a few microseconds. Such a launch
gets a head start: while it waits, it prefetches the start of its operands into L2. That is safe
even if they are still being written, since writes go through L2 too. And it lets the next kernel
start early, to do the same.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tritongemm.compat.interpreter import INTERPRETING
from tritongemm.kernels.device import pointers
from tritongemm.spec.device import Device
from tritongemm.spec.layout import Layout
from tritongemm.spec.problem import Problem
from tritongemm.spec.program import Integer
from tritongemm.spec.sizes import LINE_BYTES

PREFETCH_BYTES = 4 << 20  # About what DRAM delivers between two kernels.
SHORT_BYTES = 1 << 20  # Operands of this size take less time to load than a launch does.
LINE_BITS = tl.constexpr(8 * LINE_BYTES)
THREADS = tl.constexpr(128)  # Each prefetches one line at a time.


class Prefetch(NamedTuple):
    """The start of an operand along K, as runs of adjacent elements."""

    base: Any
    runs: Any
    length: Any
    stride: Any


def is_available(device: Device) -> bool:
    """Whether this GPU has programmatic dependent launch. It is a kernel's PDL argument."""
    return device.arch >= 90 and not INTERPRETING


def is_short(problem: Problem) -> bool:
    return problem.a.layout.nbytes + problem.b.layout.nbytes <= SHORT_BYTES


def _is_possible(problem: Problem) -> bool:
    is_single = problem.batch == 1 and not problem.groups
    return is_single and all(x.layout.regular for x in problem.operands)


def depth(problem: Problem) -> int:
    """Return how much of K a head start prefetches."""
    if not _is_possible(problem):
        return 0
    layouts = [x.layout for x in problem.operands]
    a, *weights = layouts
    lines = PREFETCH_BYTES // LINE_BYTES // (a.shape[-2] + sum(b.shape[-1] for b in weights))
    return min(problem.k, lines * LINE_BYTES // max(x.dtype.itemsize for x in layouts))


def prefetches(problem: Problem, head_start: bool) -> tuple[Prefetch, ...] | None:
    """Return a kernel's `prefetches` argument, or None to compile it with no prefetching.

    Without a head start the ranges are empty, so that a model's sizes share their binaries. But the
    mere code slows the 8-bit and 32-bit loops, which have no registers to spare.
    """
    has_spare_registers = problem.dtype.itemsize in (2, 8)
    if not (_is_possible(problem) and (head_start or has_spare_registers)):
        return None
    steps = Integer(depth(problem) if head_start else 0)

    def start(x: Layout) -> Prefetch:
        """Describe the start of a, or of bᵀ."""
        lines = Integer(x.shape[-2])
        if x.column_major:
            return Prefetch(pointers.pointer(x), steps, lines, Integer(x.strides[-1]))
        return Prefetch(pointers.pointer(x), lines, steps, Integer(x.strides[-2]))

    a, *weights = (x.layout for x in problem.operands)
    return (start(a), *(start(b.transposed()) for b in weights))


@triton.jit
def prefetch(prefetches: tl.tuple, PDL: tl.constexpr) -> None:
    """Prefetch into L2. The blocks share out the cache lines, whichever of them will read each."""
    if PDL and prefetches is not None:
        for index in tl.static_range(len(prefetches)):
            _prefetch(prefetches[index])


@triton.jit
def _prefetch(start: Prefetch) -> None:
    LINE: tl.constexpr = LINE_BITS // start.base.dtype.element_ty.primitive_bitwidth
    across = tl.cdiv(start.length, LINE)
    count = start.runs * across
    for first in range(tl.program_id(0) * THREADS, count, tl.num_programs(0) * THREADS):
        line = tl.minimum(first + tl.arange(0, THREADS), count - 1)
        address = start.base + (line // across).to(tl.int64) * start.stride + line % across * LINE
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1];", "=r,l", [address], tl.int32, is_pure=False, pack=1
        )


@triton.jit
def await_inputs(PDL: tl.constexpr) -> None:
    """Wait for the previous kernel, which may still be running. No load or store may come first."""
    if PDL:
        gdc_wait()


@triton.jit
def release_if_short(prefetches: tl.tuple, PDL: tl.constexpr) -> None:
    """Let the next kernel start, if this launch has a head start."""
    if PDL and prefetches is not None:  # noqa: SIM102 (Only this one is decided when compiling.)
        if tl.minimum(prefetches[0].runs, prefetches[0].length) > 0:
            gdc_launch_dependents()


@triton.jit
def release(PDL: tl.constexpr) -> None:
    """Let the next kernel start. Only a block's first call counts.

    Its blocks then land on whichever SMs fall free, not in order. That costs up to 8% if they
    share many tiles through L2, so without a head start this comes late.
    """
    if PDL:
        gdc_launch_dependents()
