"""What a block of the thin kernel does, counted for the cost model."""

import math

from tritongemm.kernels.kernel import Work
from tritongemm.spec.config import Config
from tritongemm.spec.layout import Layout
from tritongemm.spec.problem import Problem
from tritongemm.spec.sizes import LINE_BYTES, VECTOR_BYTES

SECTOR_BYTES = 32  # The least that L2 moves.
L1_BYTES = 32 << 10  # An operand this small stays in L1, beside the one that streams through.
INSTRUCTIONS_TO_START = 100  # A thread takes these to find its tile. Most are divisions.
INSTRUCTIONS_FOR_AN_ACCESS = 6  # These compute its address, its mask and any cast.


def count(problem: Problem, config: Config, is_stacked: bool) -> Work:
    rows, columns, lanes = config.block_m, config.block_n, config.block_k
    threads, steps, unroll = config.threads, config.steps(problem), config.unroll
    a, b, out = problem.a.layout, problem.b.layout.transposed(), problem.out
    matrices = rows / problem.m if is_stacked else 1

    def loaded(depth: int, unit: int, cached_bytes: int = 0) -> float:
        sides = [(x, lines) for x, lines in ((a, rows), (b, columns)) if x.nbytes > cached_bytes]
        return sum(_touched(x, lines, depth, matrices, unit) for x, lines in sides)

    def stored(unit: int) -> float:
        return _touched(out, rows, columns, matrices, unit)

    # Where matrices are stacked, each row loads its own b.
    loads = _accesses(a, rows, lanes, threads)
    loads += _accesses(b, columns, lanes, threads / rows if is_stacked else threads)
    values = max(rows * columns * lanes // threads, 1)
    multiplying = steps * unroll * (values + INSTRUCTIONS_FOR_AN_ACCESS * loads)

    # The lanes that lie in different threads are summed by a shuffle and an add for each halving.
    across = min(lanes, threads)
    summing = values + 2 * math.log2(across) * max(rows * columns * across / threads, 1)
    storing = INSTRUCTIONS_FOR_AN_ACCESS * _accesses(out, rows, columns, threads)
    starting = INSTRUCTIONS_TO_START * (1 + is_stacked * rows / threads)
    lines = max(loaded(lanes, LINE_BYTES), loads * config.warps)
    sectors = steps * loaded(lanes * unroll, SECTOR_BYTES, L1_BYTES) + stored(SECTOR_BYTES)
    return Work(
        instructions=config.warps * (starting + multiplying + summing + storing),
        cache_lines=steps * unroll * lines + stored(LINE_BYTES),
        l2_bytes=SECTOR_BYTES * sectors,
        values=values,
    )


def _accesses(x: Layout, rows: int, columns: int, threads: float) -> float:
    """Return each thread's accesses to load or store a tile. It takes at least the shorter side."""
    run = rows if x.column_major else columns
    width = min(run, VECTOR_BYTES // x.dtype.itemsize) if x.regular else 1
    return max(rows * columns / threads / width, min(rows, columns) / width, 1)


def _touched(x: Layout, rows: int, columns: int, matrices: float, unit: int) -> float:
    """Count the `unit`-byte runs of memory that a tile touches, across `matrices` matrices."""
    sizes = matrices, min(rows, x.shape[-2]), min(columns, x.shape[-1])
    runs, run_bytes = 1.0, float(x.dtype.itemsize)
    for stride, size in sorted(zip(x.strides[-3:], sizes, strict=True)):
        if stride * x.dtype.itemsize <= max(run_bytes, unit):
            run_bytes += (size - 1) * stride * x.dtype.itemsize
        else:
            runs *= size
    return runs * math.ceil(run_bytes / unit)
