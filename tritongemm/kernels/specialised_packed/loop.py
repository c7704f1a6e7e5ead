"""The kernel, with the loops of its loading warp and of its two warpgroups."""

from typing import Any, NamedTuple

import triton.language as tl

from tritongemm.compat import gluon
from tritongemm.compat.gluon import Shared, hopper
from tritongemm.compat.gluon import language as gl
from tritongemm.kernels.device import codes, overlap, tiles, tma, weights
from tritongemm.kernels.specialised import ending, loops, stages
from tritongemm.kernels.specialised.stages import GROUP_WARPS, mma_layout, operand_layout

GROUP_ROWS = tl.constexpr(64)  # Of the weight, that one warpgroup decodes.
# For each thread. The loading warp needs more than in `specialised`, since a step has more loads.
MULTIPLYING_REGISTERS, LOADING_REGISTERS = tl.constexpr(232), tl.constexpr(40)


class Operands(NamedTuple):
    """`words`, `scales` and `weights` have an entry for each product, and `b` for each span."""

    words: tuple[tma.Tiles, ...]
    scales: tuple[tma.Tiles, ...]
    b: tuple[tma.Tiles, ...]
    weights: tuple[weights.Weight, ...]
    starts: tuple[Any, ...]
    widths: tuple[Any, ...]
    stage_bytes: Any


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


@gluon.jit
def tritongemm_specialised_packed(work: Work, STAGES: tl.constexpr, PDL: tl.constexpr) -> None:
    ring = Ring(
        stages.make_each(work.operands.words, STAGES),
        stages.make_each(work.operands.scales, STAGES),
        stages.make_each(work.operands.b, STAGES),
        stages.make_barriers(STAGES),
        stages.make_barriers(STAGES, 2),
    )
    overlap.await_inputs(PDL)
    gl.warp_specialize(
        [
            (_multiply, (work, ring, tl.constexpr(0))),
            (_multiply, (work, ring, tl.constexpr(1))),
            (_load, (work, ring)),
        ],
        [GROUP_WARPS, 1],
        [MULTIPLYING_REGISTERS, LOADING_REGISTERS],
    )
    overlap.release(PDL)


@gluon.jit
def _load(work: Work, ring: Ring) -> None:
    for number in range(loops.count(work)):
        tile = loops.place(work, number)
        for step in range(tile.steps):
            k = tile.k + step * work.block[2]
            stage = stages.claim(ring, number * tile.steps + step, work.operands)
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
    """Take half the weight's rows of each tile, with one MMA for each span of each product.

    A step's MMAs run while the next step is decoded. The other group's cover the rest.
    """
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
        first, last = done * tile.steps, (done + 1) * tile.steps - 1
        stages.wait(ring, first)
        decoded = _decode(work, ring, first, tile.k, global_scales, GROUP)
        stages.wait(ring, first + 1, first < last)
        for position in range(first, last + 1):
            running = ()  # type: tuple
            for index in gl.static_range(len(accs)):
                x = _as_operand(decoded[index // SPANS], accs[index], work.operands.b[0].base.dtype)
                y = stages.b_at(ring, position, work.operands, index % SPANS)
                running += (hopper.warpgroup_mma(x, y, accs[index], is_async=True),)
            ahead = gl.minimum(position + 1, last)  # The last step decodes itself again.
            k = tile.k + (ahead - first) * work.block[2]
            following = _decode(work, ring, ahead, k, global_scales, GROUP)
            # This wait is a loop, so the assembler leaves the decoding in front of it, and so in
            # front of the wait for the MMAs.
            stages.wait(ring, position + 2, position + 2 <= last)
            results = hopper.warpgroup_mma_wait(0, running + following + decoded)
            accs, decoded = results[: len(accs)], results[len(accs) : len(accs) + PRODUCTS]
            stages.release(ring, position)
        for span in gl.static_range(SPANS):
            products = (accs[span],) if PRODUCTS == 1 else (accs[span], accs[SPANS + span])
            ending.finish(
                products, vectors, work.ending, buffers, tile, done, work.operands.starts[span]
            )
    hopper.tma.store_wait(0)  # The block must not end while TMA still reads its shared memory.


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
    work: Work,
    ring: Ring,
    position: tl.tensor,
    k: tl.tensor,
    global_scales: tl.tuple,
    GROUP: tl.constexpr,
) -> tl.tuple:
    """Return the group's rows of each weight in a stage, with two adjacent values in a word.

    Triton would carry 16-bit values round the loop in a register each.
    """
    stage, decoded = position % ring.filled.shape[0], ()  # type: tl.tensor, tuple
    for index in gl.static_range(len(ring.words)):
        words = stages.as_matrix(work.operands.words[index], ring.words[index].index(stage))
        scales = stages.as_matrix(work.operands.scales[index], ring.scales[index].index(stage))
        values = weights.decode(
            work.operands.weights[index],
            _half(words, GROUP, 0),
            _half(scales, GROUP, 1).T,
            global_scales[index],
            k,
            work.block[2],
        )
        values = gl.set_auto_layout(values, operand_layout(mma_layout(8)))
        pairs = values.reshape(GROUP_ROWS, work.block[2] // 2, 2).split()
        decoded += (
            gl.inline_asm_elementwise("mov.b32 $0, {$1, $2};", "=r,h,h", pairs, gl.int32, True, 1),
        )
    return decoded


@gluon.jit
def _half(block: Shared, GROUP: tl.constexpr, DIM: tl.constexpr) -> tl.tensor:
    """Read a group's half of a block. Each thread gets what the MMA's layout later asks of it."""
    SIZE: tl.constexpr = block.shape[DIM] // 2
    return block.slice(GROUP * SIZE, SIZE, dim=DIM).load(gl.AutoLayout())


@gluon.jit
def _as_operand(pairs: tl.tensor, acc: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Return those words as the left operand of an MMA into `acc`. It takes no instruction."""
    low, high = codes.halves(pairs, DTYPE)
    values = gl.join(low, high).reshape(GROUP_ROWS, 2 * pairs.shape[1])
    return gl.convert_layout(values, operand_layout(acc.type.layout), assert_trivial=True)
