"""The kernel, the loop of its loading warp, and the loops that its warpgroups can run."""

from typing import Any, NamedTuple

import triton.language as tl

from tritongemm.compat import gluon
from tritongemm.compat.gluon import Running, Shared, hopper, mbarrier
from tritongemm.compat.gluon import language as gl
from tritongemm.kernels.device import overlap, paired, scaling, tiles
from tritongemm.kernels.device.arithmetic import add_at_once
from tritongemm.kernels.device.epilogue import halves
from tritongemm.kernels.specialised import ending, narrow_totals, stages
from tritongemm.kernels.specialised.ending import Buffers
from tritongemm.kernels.specialised.stages import (
    GROUP_WARPS,
    Operands,
    Ring,
    mma_layout,
    operand_layout,
)

# Registers for each thread. They add up to what 128 threads of each of three warpgroups can have.
MULTIPLYING_REGISTERS, LOADING_REGISTERS = tl.constexpr(240), tl.constexpr(24)


class Work(NamedTuple):
    """What every warp is told."""

    operands: Operands
    a_scales: scaling.Scales
    b_scales: scaling.Scales
    ending: ending.Ending
    schedule: tiles.Schedule
    block: tuple[Any, Any, Any]  # A tile's rows, columns and step along K.
    carry: Any  # The steps between two carries of a long sum, or None.
    row_end: Any  # These two are None, or the lines that no tile reaches past.
    column_end: Any
    flipped: Any  # None, or whether the second weight of a gated pair comes first.
    holds_a: Any  # Whether the MMAs of a step share one read of a, through the registers.


@gluon.jit
def tritongemm_specialised(
    work: Work,
    LOOP: tl.constexpr,
    STAGES: tl.constexpr,
    GROUPS_FOR_A_TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    ring = stages.make_ring(work.operands, STAGES, GROUPS_FOR_A_TILE)
    overlap.await_inputs(PDL)
    gl.warp_specialize(
        [
            (_multiply, (work, ring, LOOP, tl.constexpr(0))),
            (_multiply, (work, ring, LOOP, tl.constexpr(1))),
            (_load, (work, ring)),
        ],
        [GROUP_WARPS, 1],  # Warps for the second and third job. The first has the launch's own.
        [MULTIPLYING_REGISTERS, LOADING_REGISTERS],
    )
    overlap.release(PDL)


@gluon.jit
def count(work: Work) -> tl.tensor:
    """Return how many tiles this block has."""
    return gl.cdiv(work.schedule.tiles - gl.program_id(0), gl.num_programs(0))


@gluon.jit
def place(work: Work, number: tl.tensor, first_row: tl.constexpr = 0) -> tiles.Tile:
    """Return the block's tile of this number, from `first_row` on."""
    index = gl.program_id(0) + number * gl.num_programs(0)
    tile = tiles.place(index, (0, 0), work.schedule, work.block)
    row, column = tile.row, tile.column
    if work.row_end is not None:
        row = gl.minimum(row, work.row_end - work.block[0])
    if work.column_end is not None:
        column = gl.minimum(column, work.column_end - work.block[1])
    return tiles.Tile(
        tile.matrix, tile.source, row + first_row, column, tile.k, tile.steps, tile.end
    )


@gluon.jit
def _load(work: Work, ring: Ring) -> None:
    for number in range(count(work)):
        tile = place(work, number)
        for step in range(tile.steps):
            k = tile.k + step * work.block[2]
            stage = stages.claim(ring, number * tile.steps + step, work.operands)
            stages.fill_a(ring, stage, work.operands, tile, k)
            stages.fill_b(ring, stage, work.operands, tile, k)


@gluon.jit
def _multiply(work: Work, ring: Ring, LOOP: tl.constexpr, GROUP: tl.constexpr) -> None:
    LOOP(work, ring, ending.open_buffers(work.ending), GROUP)
    hopper.tma.store_wait(0)  # The block must not end while TMA still reads its shared memory.


@gluon.jit
def _products(acc: tl.tensor, flipped: tl.tensor) -> tl.tuple:
    if flipped is not None:
        return paired.separate(acc, flipped)
    else:
        return (acc,)


@gluon.jit
def _zeros(operands: Operands, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    LAYOUT: tl.constexpr = mma_layout(COLUMNS, operands.a.base.dtype.primitive_bitwidth)
    return gl.zeros((ROWS, COLUMNS), gl.float32, LAYOUT)


@gluon.jit
def _start_steps(
    work: Work, ring: Ring, acc: tl.tensor, start: tl.tensor, stop: tl.tensor, ROW: tl.constexpr
) -> Running:
    """Issue the MMAs of these positions, for the rows from ROW on. The last is left running."""
    running = hopper.warpgroup_mma_init(acc)
    for position in range(start, stop):
        stages.wait(ring, position)
        x = stages.a_at(ring, position, work.operands).slice(ROW, acc.shape[0].value)
        y = stages.b_at(ring, position, work.operands)
        running = hopper.warpgroup_mma(x, y, running, is_async=True)
        hopper.warpgroup_mma_wait(1, (running,))
        stages.release(ring, gl.maximum(position - 1, 0), position > start)
    return running


@gluon.jit
def _end_steps(ring: Ring, running: Running, stop: tl.tensor) -> tl.tensor:
    acc = hopper.warpgroup_mma_wait(0, (running,))
    stages.release(ring, stop - 1)
    return acc


@gluon.jit
def take_turns(work: Work, ring: Ring, buffers: Buffers, GROUP: tl.constexpr) -> None:
    """Take every other tile of the block's, so each epilogue runs during the other group's MMAs."""
    for number in range(GROUP, count(work), 2):
        tile, done = place(work, number), number // 2
        vectors = ending.start(work.ending, buffers, tile, done)
        acc = _zeros(work.operands, work.block[0], work.operands.widths[0])
        start = number * tile.steps
        mbarrier.wait(ring.turns.index(GROUP), (done + 1 - GROUP) & 1)  # Group 0 starts at once.
        running = _start_steps(work, ring, acc, start, start + tile.steps, 0)
        mbarrier.arrive(ring.turns.index(1 - GROUP))
        acc = _end_steps(ring, running, start + tile.steps)
        ending.finish(_products(acc, work.flipped), vectors, work.ending, buffers, tile, done)


@gluon.jit
def share_tiles(work: Work, ring: Ring, buffers: Buffers, GROUP: tl.constexpr) -> None:
    """Take half the rows of each tile, which has one MMA for each span.

    The other group multiplies while this one waits for a stage, and reads its rows of a.
    """
    ROWS: tl.constexpr = work.block[0] // 2
    SPANS: tl.constexpr = len(work.operands.b)
    for done in range(count(work)):
        tile = place(work, done, GROUP * ROWS)
        vectors = ending.start(work.ending, buffers, tile, done)
        accs = ()  # type: tuple
        for span in gl.static_range(SPANS):
            accs += (_zeros(work.operands, ROWS, work.operands.widths[span]),)
        for position in range(done * tile.steps, (done + 1) * tile.steps):
            stages.wait(ring, position)
            x = stages.a_at(ring, position, work.operands).slice(GROUP * ROWS, ROWS)
            if work.holds_a:
                x = x.load(operand_layout(accs[0].type.layout))
            running = ()  # type: tuple
            for span in gl.static_range(SPANS):
                if work.holds_a:
                    x = gl.convert_layout(x, operand_layout(accs[span].type.layout), True)
                y = stages.b_at(ring, position, work.operands, span)
                running += (hopper.warpgroup_mma(x, y, accs[span], is_async=True),)
            accs = _results(running)
            stages.release(ring, position)
        for span in gl.static_range(SPANS):
            products = _products(accs[span], work.flipped)
            ending.finish(
                products, vectors, work.ending, buffers, tile, done, work.operands.starts[span]
            )


@gluon.jit
def _results(running: tl.tuple) -> tl.tuple:
    if len(running) == 1:  # Gluon then returns no tuple.
        return (hopper.warpgroup_mma_wait(0, running),)
    else:
        return hopper.warpgroup_mma_wait(0, running)


@gluon.jit
def carry_long_sums(work: Work, ring: Ring, buffers: Buffers, GROUP: tl.constexpr) -> None:
    """Take half the rows of each tile, and carry its left and its right half in turn.

    Such a carry is over within the other group's MMA, since the two carry at different steps.
    """
    ROWS: tl.constexpr = work.block[0] // 2
    for done in range(count(work)):
        tile = place(work, done, GROUP * ROWS)
        vectors = ending.start(work.ending, buffers, tile, done)
        acc = _zeros(work.operands, ROWS, work.block[1])
        of_left = narrow_totals.zeros(halves(acc)[0])
        of_right = of_left
        first, end = done * tile.steps, (done + 1) * tile.steps
        offset = GROUP * work.carry // 4
        for start in range(first - offset, end, work.carry // 2):
            stop = gl.minimum(start + work.carry // 2, end)
            running = _start_steps(work, ring, acc, gl.maximum(start, first), stop, GROUP * ROWS)
            acc = _end_steps(ring, running, stop)
            left, right = halves(acc)
            if stop < end:
                if (start - first + offset) % work.carry == 0:
                    of_left, left = narrow_totals.carry(of_left, left)
                else:
                    of_right, right = narrow_totals.carry(of_right, right)
            acc = narrow_totals.side_by_side(left, right, acc)
        left, right = halves(acc)
        left += narrow_totals.widened(of_left, left)
        right += narrow_totals.widened(of_right, right)
        acc = narrow_totals.side_by_side(left, right, acc)
        ending.finish((acc,), vectors, work.ending, buffers, tile, done)


@gluon.jit
def sum_each_step(work: Work, ring: Ring, buffers: Buffers, GROUP: tl.constexpr) -> None:
    """Take half the rows of each tile, and add each step's product outside the tensor cores.

    The other group's MMA runs during that addition. A whole step's product would not fit in the
    registers, so the left and the right half go one after the other. All else is done while one of
    the two runs: the last stage is released, and the next step's scales and stage are fetched.
    """
    ROWS: tl.constexpr = work.block[0] // 2
    HALF: tl.constexpr = work.block[1] // 2
    for done in range(count(work)):
        tile = place(work, done, GROUP * ROWS)
        vectors = ending.start(work.ending, buffers, tile, done)
        part = _zeros(work.operands, ROWS, HALF)
        left, right, scales = part, part, _scales(work, tile, 0, part)
        first, end = done * tile.steps, (done + 1) * tile.steps
        stages.wait(ring, first)
        for position in range(first, end):
            rows = stages.a_at(ring, position, work.operands).slice(GROUP * ROWS, ROWS)
            y = stages.b_at(ring, position, work.operands)
            running = _start_product(rows, y.slice(0, HALF, dim=1), part)
            stages.release(ring, gl.maximum(position - 1, 0), position > first)
            of_left, of_right = scales[0] * scales[1], scales[0] * scales[2]
            scales = _scales(work, tile, position + 1 - first, part)
            part = hopper.warpgroup_mma_wait(0, (running,))
            left = add_at_once(left, part, of_left)
            running = _start_product(rows, y.slice(HALF, HALF, dim=1), part)
            stages.wait(ring, position + 1, position + 1 < end)
            part = hopper.warpgroup_mma_wait(0, (running,))
            right = add_at_once(right, part, of_right)
        stages.release(ring, end - 1)
        ending.finish((left,), vectors, work.ending, buffers, tile, done)
        ending.finish((right,), vectors, work.ending, buffers, tile, done, HALF)


@gluon.jit
def _scales(work: Work, tile: tiles.Tile, step: tl.tensor, part: tl.tensor) -> tl.tuple:
    """Return a step's scales for a's rows, and for the left and the right half of b's columns."""
    of_rows, of_left, of_right, k = 1.0, 1.0, 1.0, tile.k + step * work.block[2]
    if work.a_scales.scales is not None:
        rows = gl.arange(0, part.shape[0], gl.SliceLayout(1, part.type.layout))[:, None]
        of_rows = scaling.load(work.a_scales, tile.row, rows, k)
    if work.b_scales.scales is not None:
        of_left = scaling.load(work.b_scales, tile.column, 0, k)
        of_right = scaling.load(work.b_scales, tile.column + part.shape[1], 0, k)
    return of_rows, of_left, of_right


@gluon.jit
def _start_product(x: Shared, y: Shared, registers: tl.tensor) -> Running:
    return hopper.warpgroup_mma(x, y, registers, use_acc=False, is_async=True)
