"""The kernel, with the loops of its loading warp and of its warpgroups."""

from typing import Any, NamedTuple

import triton.language as tl

from tritongemm.compat import gluon
from tritongemm.compat.gluon import Shared, hopper
from tritongemm.compat.gluon import language as gl
from tritongemm.kernels.device import codes, overlap, tiles, tma, weights
from tritongemm.kernels.specialised import ending, loops, stages
from tritongemm.kernels.specialised.stages import GROUP_WARPS, mma_layout, operand_layout

GROUP_ROWS = tl.constexpr(64)  # Of the weight, that one warpgroup decodes.
STAGES_IN_A_STEP = tl.constexpr(2)  # One is decoded while the MMAs of the other run.
# For each thread. The loading warp needs more than in `specialised`, since a stage has more loads.
# What it leaves is shared by the two or three warpgroups that multiply.
LOADING_REGISTERS = tl.constexpr(32)
REGISTERS_OF_TWO, REGISTERS_OF_THREE = tl.constexpr(232), tl.constexpr(160)


class Operands(NamedTuple):
    """`words`, `scales` and `weights` have an entry for each product, and `b` for each span."""

    words: tuple[tma.Tiles, ...]
    scales: tuple[tma.Tiles, ...]
    b: tuple[tma.Tiles, ...]
    weights: tuple[weights.Weight, ...]
    starts: tuple[Any, ...]
    widths: tuple[Any, ...]
    stage_bytes: Any
    depth: Any  # Of a stage, along K.


class Work(NamedTuple):
    """What every warp is told. The fields mean what those of `loops.Work` do."""

    operands: Operands
    ending: ending.Ending
    schedule: tiles.Schedule
    block: tuple[Any, Any, Any]
    row_end: Any
    column_end: Any


class Ring(NamedTuple):
    """It has the stages of the weights' words and scales, where `stages.Ring` has those of a."""

    words: tuple[Shared, ...]
    scales: tuple[Shared, ...]
    b: tuple[Shared, ...]
    filled: Shared
    emptied: Shared


class Run(NamedTuple):
    """One tile's way along K."""

    first: tl.tensor  # These two are positions in the ring.
    last: tl.tensor
    k: tl.tensor  # Where its first stage starts.
    global_scales: tuple[tl.tensor, ...]  # For each product.


@gluon.jit
def tritongemm_specialised_packed(work: Work, STAGES: tl.constexpr, PDL: tl.constexpr) -> None:
    GROUPS: tl.constexpr = work.block[0] // GROUP_ROWS
    ring = Ring(
        stages.make_each(work.operands.words, STAGES),
        stages.make_each(work.operands.scales, STAGES),
        stages.make_each(work.operands.b, STAGES),
        stages.make_barriers(STAGES),
        stages.make_barriers(STAGES, GROUPS),
    )
    overlap.await_inputs(PDL)
    if GROUPS == 2:
        gl.warp_specialize(
            [
                (_multiply, (work, ring, tl.constexpr(0))),
                (_multiply, (work, ring, tl.constexpr(1))),
                (_load, (work, ring)),
            ],
            [GROUP_WARPS, 1],
            [REGISTERS_OF_TWO, LOADING_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (_multiply, (work, ring, tl.constexpr(0))),
                (_multiply, (work, ring, tl.constexpr(1))),
                (_multiply, (work, ring, tl.constexpr(2))),
                (_load, (work, ring)),
            ],
            [GROUP_WARPS, GROUP_WARPS, 1],
            [REGISTERS_OF_THREE, REGISTERS_OF_THREE, LOADING_REGISTERS],
        )
    overlap.release(PDL)


@gluon.jit
def _load(work: Work, ring: Ring) -> None:
    for number in range(loops.count(work)):
        tile = loops.place(work, number)
        length = STAGES_IN_A_STEP * tile.steps
        for offset in range(length):
            k = tile.k + offset * work.operands.depth
            stage = stages.claim(ring, number * length + offset, work.operands)
            for index in gl.static_range(len(ring.words)):
                _fill_weight(work.operands, ring, stage, tile, k, index)
            stages.fill_b(ring, stage, work.operands, tile, k)


@gluon.jit
def _fill_weight(
    operands: Operands,
    ring: Ring,
    stage: tl.tensor,
    tile: tiles.Tile,
    k: tl.tensor,
    INDEX: tl.constexpr,
) -> None:
    BAND: tl.constexpr = operands.weights[INDEX].band
    SPAN: tl.constexpr = operands.weights[INDEX].word_span
    word = k // (32 // operands.weights[INDEX].bits) * BAND
    of_words = tma.coordinates(operands.words[INDEX], tile.source, tile.row // BAND, word)
    index = 0 * k if SPAN is None else k // SPAN
    of_scales = tma.coordinates(operands.scales[INDEX], tile.source, index, tile.row)
    filled = ring.filled.index(stage)
    gluon.start_load(operands.words[INDEX].base, of_words, filled, ring.words[INDEX].index(stage))
    gluon.start_load(
        operands.scales[INDEX].base, of_scales, filled, ring.scales[INDEX].index(stage)
    )


@gluon.jit
def _multiply(work: Work, ring: Ring, GROUP: tl.constexpr) -> None:
    """Take this group's rows of the weight in each tile, with a sum for each span and product."""
    SPANS: tl.constexpr = len(work.operands.b)
    PRODUCTS: tl.constexpr = len(work.operands.words)
    buffers = ending.open_buffers(work.ending)
    for done in range(loops.count(work)):
        tile = loops.place(work, done, GROUP * GROUP_ROWS)
        vectors = ending.start(work.ending, buffers, tile, done)
        accs, global_scales = (), ()  # type: tuple, tuple
        for index in gl.static_range(PRODUCTS):
            global_scales += (_global_scale(work.operands.weights[index], tile),)
            for span in gl.static_range(SPANS):
                accs += (_zeros(work.operands.widths[span]),)
        length = STAGES_IN_A_STEP * tile.steps
        run = Run(done * length, (done + 1) * length - 1, tile.k, global_scales)
        accs = _sum_along_k(work.operands, ring, run, accs, GROUP)
        for span in gl.static_range(SPANS):
            products = (accs[span],) if PRODUCTS == 1 else (accs[span], accs[SPANS + span])
            ending.finish(
                products, vectors, work.ending, buffers, tile, done, work.operands.starts[span]
            )
    hopper.tma.store_wait(0)  # The block must not end while TMA still reads its shared memory.


@gluon.jit
def _sum_along_k(
    operands: Operands, ring: Ring, run: Run, accs: tl.tuple, GROUP: tl.constexpr
) -> tl.tuple:
    """Decode each stage while the MMAs of the one before it run.

    A step has two stages, so that two sets of registers take turns and no value has to be moved.
    All its MMAs end within the step, or else the assembler would run them one at a time. Each wait
    for a stage is a loop, which keeps the assembler from moving the decoding behind what follows.
    """
    stages.wait(ring, run.first)
    even = _decode(operands, ring, run, run.first, GROUP)
    stages.wait(ring, run.first + 1)
    for position in range(run.first, run.last, STAGES_IN_A_STEP):
        has_more = position + 2 < run.last
        running = _start_mmas(operands, ring, position, even, accs)
        odd = _decode(operands, ring, run, position + 1, GROUP)
        stages.wait(ring, position + 2, has_more)

        running = _start_mmas(operands, ring, position + 1, odd, running)
        hopper.warpgroup_mma_wait(len(accs), even)  # Only the odd stage's MMAs still run.
        stages.release(ring, position)
        # After the last step there is nothing left to decode, so it takes its odd stage again.
        even = _decode(operands, ring, run, gl.minimum(position + 2, run.last), GROUP)
        stages.wait(ring, position + 3, has_more)

        results = hopper.warpgroup_mma_wait(0, running + even)
        accs, even = results[: len(accs)], results[len(accs) :]
        stages.release(ring, position + 1)
    return accs


@gluon.jit
def _start_mmas(
    operands: Operands, ring: Ring, position: tl.tensor, decoded: tl.tuple, accs: tl.tuple
) -> tl.tuple:
    SPANS: tl.constexpr = len(operands.b)
    running = ()  # type: tuple
    for index in gl.static_range(len(accs)):
        y = stages.b_at(ring, position, operands, index % SPANS)
        x = _as_operand(decoded[index // SPANS], operands.widths[index % SPANS], y.dtype)
        running += (hopper.warpgroup_mma(x, y, accs[index], is_async=True),)
    return running


@gluon.jit
def _zeros(WIDTH: tl.constexpr) -> tl.tensor:
    return gl.zeros((GROUP_ROWS, WIDTH), gl.float32, mma_layout(WIDTH))


@gluon.jit
def _global_scale(weight: weights.Weight, tile: tiles.Tile) -> tl.tensor:
    """Every row has a copy of it, in the last row of its scales."""
    bits = 0 * tile.k
    if weight.has_global_scale:
        bits = gl.load(
            weight.scales.base + (weight.scales.shape[-2] - 1) * weight.scales.strides[-2]
        )
    return bits.to(gl.float32, bitcast=True)


@gluon.jit
def _decode(
    operands: Operands, ring: Ring, run: Run, position: tl.tensor, GROUP: tl.constexpr
) -> tl.tuple:
    """Return the group's rows of each weight in a stage, with two adjacent values in a word.

    Triton would carry 16-bit values round the loop in a register each.
    """
    stage, decoded = position % ring.filled.shape[0], ()  # type: tl.tensor, tuple
    k = run.k + (position - run.first) * operands.depth
    for index in gl.static_range(len(ring.words)):
        words = stages.as_matrix(operands.words[index], ring.words[index].index(stage))
        scales = stages.as_matrix(operands.scales[index], ring.scales[index].index(stage))
        values = weights.decode(
            operands.weights[index],
            _share(words, GROUP, GROUP_ROWS // operands.weights[index].band, 0),
            _share(scales, GROUP, GROUP_ROWS, 1).T,
            run.global_scales[index],
            k,
            operands.depth,
        )
        values = gl.set_auto_layout(values, operand_layout(mma_layout(8)))
        pairs = values.reshape(GROUP_ROWS, operands.depth // 2, 2).split()
        decoded += (
            gl.inline_asm_elementwise("mov.b32 $0, {$1, $2};", "=r,h,h", pairs, gl.int32, True, 1),
        )
    return decoded


@gluon.jit
def _share(block: Shared, GROUP: tl.constexpr, SIZE: tl.constexpr, DIM: tl.constexpr) -> tl.tensor:
    """Read a group's part of a block. Each thread gets what the MMA's layout later asks of it."""
    return block.slice(GROUP * SIZE, SIZE, dim=DIM).load(gl.AutoLayout())


@gluon.jit
def _as_operand(pairs: tl.tensor, WIDTH: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Return those words as the left operand of an MMA that is so wide. It takes no instruction."""
    low, high = codes.halves(pairs, DTYPE)
    values = gl.join(low, high).reshape(GROUP_ROWS, 2 * pairs.shape[1])
    return gl.convert_layout(values, operand_layout(mma_layout(WIDTH)), assert_trivial=True)
