"""The ring of stages in shared memory, which the loading warp fills and the warpgroups empty.

A `position` counts the steps of all the block's tiles. An mbarrier's phase flips at each use, so
the position also tells which phase to wait for.
"""

from typing import Any, NamedTuple

import triton.language as tl

from tritongemm.compat import gluon
from tritongemm.compat.gluon import Shared, mbarrier
from tritongemm.compat.gluon import language as gl
from tritongemm.kernels.device import tma
from tritongemm.kernels.device.tiles import Tile

GROUP_WARPS = tl.constexpr(4)
MMA_DEPTH_BITS = 256  # What one MMA instruction takes of each line of its operands.


class Operands(NamedTuple):
    """The operands' tiles. Gluon has only powers of two, so a width is cut into such **spans**."""

    a: tma.Tiles
    b: tuple[tma.Tiles, ...]  # For each span, from left to right.
    starts: tuple[Any, ...]  # The column of the tile at which each span starts.
    widths: tuple[Any, ...]
    stage_bytes: Any


class Ring(NamedTuple):
    """The stages and their barriers. `turns` has an entry for each warpgroup instead."""

    a: Shared
    b: tuple[Shared, ...]  # For each span.
    filled: Shared
    emptied: Shared
    turns: Shared


@gluon.constexpr_function
def mma_layout(width: int, operand_bits: int = 16) -> Any:
    """Return how a warpgroup's threads hold the result of MMAs of this width."""
    instruction = [16, width, MMA_DEPTH_BITS // operand_bits]  # For one warp.
    return gl.NVMMADistributedLayout([3, 0], [GROUP_WARPS.value, 1], instruction)


@gluon.constexpr_function
def operand_layout(result_layout: Any) -> Any:
    """Return how the threads hold an MMA's left operand: two 16-bit values in each register."""
    return gl.DotOperandLayout(0, result_layout, 2)


@gluon.jit
def make_barriers(
    COUNT: tl.constexpr, ARRIVALS: tl.constexpr = 1, IS_USED: tl.constexpr = True
) -> Shared:
    """Make COUNT barriers, each of which opens after ARRIVALS arrivals.

    Unused ones only hold a place in a tuple, and must not be initialised. Triton gives their memory
    to a buffer, and the GPU would write their state over that buffer's values whenever it switches
    to another process.
    """
    made = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT if IS_USED else 0):
        mbarrier.init(made.index(index), count=ARRIVALS)
    return made


@gluon.jit
def make_buffers(x: tma.Tiles, COUNT: tl.constexpr) -> Shared:
    """Allocate shared memory for COUNT blocks of a tensor."""
    BLOCK: tl.constexpr = x.base.block_shape
    SHAPE: tl.constexpr = [COUNT, BLOCK[0], BLOCK[1], BLOCK[2]]
    return gl.allocate_shared_memory(x.base.dtype, SHAPE, x.base.layout)


@gluon.jit
def make_each(several: tl.tuple, COUNT: tl.constexpr) -> tl.tuple:
    made = ()  # type: tuple
    for index in gl.static_range(len(several)):
        made += (make_buffers(several[index], COUNT),)
    return made


@gluon.jit
def make_ring(operands: Operands, STAGES: tl.constexpr, READERS: tl.constexpr) -> Ring:
    a, b = make_buffers(operands.a, STAGES), make_each(operands.b, STAGES)
    filled, emptied = make_barriers(STAGES), make_barriers(STAGES, READERS)
    return Ring(a, b, filled, emptied, turns=make_barriers(2, IS_USED=READERS == 1))


@gluon.jit
def as_matrix(x: tma.Tiles, buffer: Shared) -> Shared:
    """View one block by its rows and columns, whichever way TMA has laid it out."""
    gl.static_assert(x.column_major is not None, "Triton has lost a constant")
    matrix = buffer.reshape([buffer.shape[0] * buffer.shape[1], buffer.shape[2]])
    if x.column_major:
        return matrix.permute((1, 0))
    else:
        return matrix


@gluon.jit
def claim(ring: Ring, position: tl.tensor, operands: Operands) -> tl.tensor:
    """Wait until a position's stage is empty, and return it. All its loads must then follow."""
    STAGES: tl.constexpr = ring.filled.shape[0]
    stage = position % STAGES
    # A new barrier counts as having passed the odd phase, so the first lap does not wait.
    mbarrier.wait(ring.emptied.index(stage), (position // STAGES + 1) & 1)
    mbarrier.expect(ring.filled.index(stage), operands.stage_bytes)
    return stage


@gluon.jit
def fill_a(ring: Ring, stage: tl.tensor, operands: Operands, tile: Tile, k: tl.tensor) -> None:
    place = tma.coordinates(operands.a, tile.source, tile.row, k)
    gluon.start_load(operands.a.base, place, ring.filled.index(stage), ring.a.index(stage))


@gluon.jit
def fill_b(ring: Ring, stage: tl.tensor, operands: Operands, tile: Tile, k: tl.tensor) -> None:
    filled = ring.filled.index(stage)
    for span in gl.static_range(len(operands.b)):
        column = tile.column + operands.starts[span]
        place = tma.coordinates(operands.b[span], tile.source, k, column)
        gluon.start_load(operands.b[span].base, place, filled, ring.b[span].index(stage))


@gluon.jit
def wait(ring: Ring, position: tl.tensor, is_due: tl.tensor = True) -> None:
    STAGES: tl.constexpr = ring.filled.shape[0]
    mbarrier.wait(ring.filled.index(position % STAGES), position // STAGES & 1, pred=is_due)


@gluon.jit
def a_at(ring: Ring, position: tl.tensor, operands: Operands) -> Shared:
    return as_matrix(operands.a, ring.a.index(position % ring.filled.shape[0]))


@gluon.jit
def b_at(ring: Ring, position: tl.tensor, operands: Operands, SPAN: tl.constexpr = 0) -> Shared:
    return as_matrix(operands.b[SPAN], ring.b[SPAN].index(position % ring.filled.shape[0]))


@gluon.jit
def release(ring: Ring, position: tl.tensor, is_due: tl.tensor = True) -> None:
    """Hand a stage back. One thread tells the loader, once all four warps have finished with it."""
    gluon.barrier()
    mbarrier.arrive(ring.emptied.index(position % ring.filled.shape[0]), pred=is_due)
    gluon.barrier()  # Gluon would otherwise add this barrier itself, just before the next MMA.
