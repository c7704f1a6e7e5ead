"""Makes the sample that is timed in place of the user's problem: as like it as memory allows."""

import itertools
import math
from dataclasses import replace

from tritongemm.spec.formula import Parts
from tritongemm.spec.layout import ROWS, Address, Layout
from tritongemm.spec.operand import SCALE_BLOCK, Operand, Packing
from tritongemm.spec.problem import Problem, Sizes
from tritongemm.spec.sizes import LINE_BYTES, VECTOR_BYTES, ceil_div

# The most that a sample may read. With a repacked copy of that, tuning stays within 256 MB.
MAX_INPUT_BYTES = 120 << 20
# The check sums K terms on the host, for each element of a grid. A smaller result affords more.
MAX_K, CHECKED_ELEMENTS = 2**17, 64
LONG_K = 1024  # From here on, a tile's time is mostly its loop.
TILE = 256  # Sizes shrink by multiples of this wide tile, so that their last tiles stay alike.
MANY_WAVES = 8  # With so many waves, the waste in the last one no longer ranks the configs.
# With so many groups for each row, the cost model still expects each row in a group of its own.
GROUPS_FOR_A_ROW = 2


def of(problem: Problem) -> Problem:
    """Return a problem's sample, with its sizes halved until it is small enough to time.

    Each of the sample's layouts is a tensor of its own. They are numbered in the order of `inputs`,
    and the outputs come last.
    """
    sizes = problem.sizes
    if problem.grouped == "m":  # Weights that are never read would take the room of those that are.
        sizes = sizes._replace(batch=(min(problem.batch, GROUPS_FOR_A_ROW * max(problem.m, 1)),))
    while True:
        sample = resized(problem, sizes)
        smaller = _halved(sample, sizes)
        if smaller == sizes or (input_bytes(sample) <= MAX_INPUT_BYTES and not _is_too_long(sizes)):
            return sample
        sizes = smaller


def inputs(problem: Problem) -> list[Layout]:
    """Return the layouts of all the tensors that a problem reads."""
    operands = [problem.a] if problem.is_symmetric else problem.operands
    matrices = [y for x in operands for y in x.layouts]
    ends = [problem.groups.ends] if problem.groups else []
    return [*matrices, *ends, *problem.epilogue.inputs]


def input_bytes(problem: Problem) -> int:
    return sum(x.span * x.dtype.itemsize for x in inputs(problem))


def _is_too_long(sizes: Sizes) -> bool:
    return sizes.k * min(sizes.m * sizes.n, CHECKED_ELEMENTS) > MAX_K * CHECKED_ELEMENTS


def _halved(problem: Problem, sizes: Sizes) -> Sizes:
    """Halve one of the sizes that a problem was given: the one that least affects the winner."""

    def half(size: int) -> int:
        return size - size // 2 // TILE * TILE

    batch, m, n, k = sizes
    matrices = 1 if problem.grouped in ("m", "n") else math.prod(batch)
    waves = matrices * ceil_div(m, TILE // 2) * ceil_div(n, TILE) / problem.device.sms
    # If the epilogue reads more than the loop does, a shorter K would leave it waiting for DRAM.
    is_mostly_loop = 2 * sum(x.nbytes for x in problem.epilogue.inputs) <= input_bytes(problem)
    has_spare_k = k > LONG_K and is_mostly_loop
    if _is_too_long(sizes) or (has_spare_k and (waves < MANY_WAVES or max(batch) == 1)):
        return sizes._replace(k=half(k))
    if max(batch) == 1 and problem.is_symmetric:
        return sizes._replace(m=half(m), n=half(n))
    if max(batch) == 1:
        return sizes._replace(m=half(m)) if m > n else sizes._replace(n=half(n))
    largest = batch.index(max(batch))
    sizes = sizes._replace(batch=(*batch[:largest], batch[largest] // 2, *batch[largest + 1 :]))
    if along := problem.grouped:  # Each group keeps its size.
        return sizes._replace(**{along: half(getattr(sizes, along))})  # type: ignore[arg-type]
    return sizes


def resized(problem: Problem, sizes: Sizes) -> Problem:
    """Return a problem of other sizes, whose tensors are laid out in the same way."""
    batch, m, n, k = sizes
    positions, width = itertools.count(), ceil_div(n, problem.columns_for_an_output)
    n = width * problem.columns_for_an_output

    def layout(x: Layout, *shape: int) -> Layout:
        strides = _compact_strides(x, shape)
        return Layout(x.dtype, shape, strides, Address(next(positions)), x.aligned)

    def matrix(x: Layout, *shape: int) -> Layout:
        """Lay out a matrix. One that was irregular stays so, if need be by its alignment."""
        new = layout(x, *shape)
        return replace(new, aligned=False) if new.regular and not x.regular else new

    def operand(x: Operand, lines: int) -> Operand:
        """Resize a, or b transposed, to so many rows."""
        if x.packing:
            return weight(x, x.packing, lines)
        if x.index:  # Each row is gathered as many times as before.
            rows = ceil_div(lines * x.layout.shape[ROWS], max(problem.m, 1))
            return Operand(matrix(x.layout, *batch, rows, k), index=layout(x.index, lines))
        matrices, scales = matrix(x.layout, *batch, lines, k), None
        if x.scales and x.scaling.lines_per_scale:
            blocks = ceil_div(lines, x.scaling.lines_per_scale), ceil_div(k, SCALE_BLOCK)
            scales = layout(x.scales, *blocks)
        return Operand(matrices, x.scaling, scales)

    def weight(x: Operand, packing: Packing, lines: int) -> Operand:
        rows, columns = (k, lines) if x.layout.column_major else (lines, k)
        vectors = ceil_div(columns * packing.bits, 8 * VECTOR_BYTES) * packing.band
        width = vectors * VECTOR_BYTES // x.layout.dtype.itemsize
        words = layout(x.words, *batch, ceil_div(rows, packing.band), width)
        experts = [math.prod(words.distinct().shape[:-2])] * (len(packing.scales.shape) - 2)
        depth = ceil_div(columns, packing.word_span or columns) + packing.has_global_scale
        scales = layout(packing.scales, *experts, depth, rows)
        new = Operand(words, packing=packing._replace(scales=scales))
        return new.transposed() if x.layout.column_major else new

    a = operand(problem.a, m)
    is_symmetric = problem.is_symmetric and m == n
    b = (a if is_symmetric else operand(problem.b.transposed(), n)).transposed()
    second_b = problem.second_b and operand(problem.second_b.transposed(), n).transposed()
    groups = problem.groups and problem.groups._replace(ends=layout(problem.groups.ends, *batch))
    inputs = tuple(layout(x, *batch, m, width) for x in problem.epilogue.inputs)

    def output(stored: Layout, parts: Parts | None) -> Layout:
        shape = [*batch, m, width]
        if parts:
            shape[parts.dim] = ceil_div(shape[parts.dim], parts.width)
        new = matrix(stored, *shape)
        return new.viewed((*batch, m, width), new.strides)

    outputs = tuple(map(output, problem.epilogue.stored, problem.epilogue.formula.output_parts))
    epilogue = replace(problem.epilogue, inputs=inputs, outputs=outputs)
    alone = replace(problem, before=(), after=())
    return replace(alone, a=a, b=b, second_b=second_b, groups=groups, epilogue=epilogue)


def _compact_strides(x: Layout, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return strides for a new shape, in the old order and with gaps no larger than before.

    Rows start at the same places in a cache line as they did, since that affects their speed.
    """
    line = LINE_BYTES // x.dtype.itemsize
    strides, span = list(x.strides), 1
    grows = any(new > old for new, old in zip(shape, x.shape, strict=True))
    for dim in sorted(range(len(shape)), key=lambda dim: x.strides[dim]):
        if strides[dim] > 1:
            least = max(span, 2)  # A stride of 1 would be another kind of layout.
            compact = least + (strides[dim] - least) % line
            strides[dim] = compact if grows else min(strides[dim], compact)
        span += (shape[dim] - 1) * strides[dim]
    return tuple(strides)
