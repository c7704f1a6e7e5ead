"""A warpgroup's epilogue, whose whole inputs and outputs move by TMA through buffers of its own.

It goes along the tile a piece at a time. The vectors, and the first pieces of the whole inputs,
arrive during the main loop. Gluon adds the barriers between a buffer's writing and its reading.
"""

from typing import Any, NamedTuple

import triton.language as tl

from tritongemm.compat import gluon
from tritongemm.compat.gluon import Shared, hopper, mbarrier
from tritongemm.compat.gluon import language as gl
from tritongemm.kernels.device import pointers, tma
from tritongemm.kernels.device.arithmetic import narrow
from tritongemm.kernels.device.epilogue import Epilogue, piece_of, store_partial
from tritongemm.kernels.device.tiles import Tile
from tritongemm.kernels.specialised import stages
from tritongemm.kernels.specialised.stages import GROUP_WARPS, mma_layout
from tritongemm.spec.sizes import WARP_THREADS

# A row of values with one for each thread, which takes few registers while the main loop runs.
SPREAD = tl.constexpr(gl.BlockedLayout([1, 1], [1, WARP_THREADS], [1, GROUP_WARPS.value], [1, 0]))
# In the layout of a wider MMA, Triton would repeat the store of a partial result for each column.
NARROWEST = tl.constexpr(mma_layout(8))


class Ending(NamedTuple):
    epilogue: Epilogue
    # The `tma.Tiles` of each input, or () for a vector. With a constant in that place, Triton 3.6
    # would forget the constants in the tuples that follow it.
    wholes: tuple[Any, ...]
    piece_rows: Any
    piece_width: Any
    piece_bytes: Any  # The bytes in one piece of all the whole inputs together.
    pieces: Any  # The number of pieces across a tile.
    pieces_ahead: Any  # How many pieces of each whole input the buffers hold.
    pieces_behind: Any  # How many pieces of each whole output may be on their way out.
    whole_outputs: Any  # How many there are.


class Buffers(NamedTuple):
    """A warpgroup's buffers. In `inputs` and `outputs`, a vector's entry is a placeholder."""

    inputs: tuple[Shared, ...]
    outputs: tuple[Shared, ...]
    arrived: Shared  # A barrier for each piece that is ahead.


@gluon.jit
def open_buffers(ending: Ending) -> Buffers:
    arrived = stages.make_barriers(ending.pieces_ahead, IS_USED=ending.piece_bytes > 0)
    inputs, outputs = (), ()  # type: tuple, tuple
    for index in gl.static_range(len(ending.epilogue.inputs)):
        if ending.epilogue.inputs[index].is_full:
            inputs += (stages.make_buffers(ending.wholes[index], ending.pieces_ahead),)
        else:
            inputs += (arrived,)
    for index in gl.static_range(len(ending.epilogue.outputs)):
        if ending.epilogue.sharing[index].is_partial:
            outputs += (arrived,)
        else:
            outputs += (stages.make_buffers(ending.epilogue.outputs[index], ending.pieces_behind),)
    return Buffers(inputs, outputs, arrived)


@gluon.jit
def start(ending: Ending, buffers: Buffers, tile: Tile, tiles_done: tl.tensor) -> tl.tuple:
    """Start loading a tile's inputs, and return each piece's vectors."""
    for piece in gl.static_range(ending.pieces_ahead):
        _fetch(ending, buffers, tile, tiles_done, piece)
    vectors = ()  # type: tuple
    for piece in gl.static_range(ending.pieces):
        vectors += (_load_vectors(ending, tile, tile.column + piece * ending.piece_width),)
    return vectors


@gluon.jit
def _number(tiles_done: tl.tensor, PIECES: tl.constexpr, PIECE: tl.constexpr) -> tl.tensor:
    """Number a piece among all the warpgroup's, which gives its buffers and its barrier's phase."""
    gl.assume(tiles_done >= 0)
    return tiles_done * PIECES + PIECE


@gluon.jit
def _fetch(
    ending: Ending, buffers: Buffers, tile: Tile, tiles_done: tl.tensor, PIECE: tl.constexpr
) -> None:
    if ending.piece_bytes > 0 and ending.pieces > PIECE:
        slot = _number(tiles_done, ending.pieces, PIECE) % ending.pieces_ahead
        arrived, column = buffers.arrived.index(slot), tile.column + PIECE * ending.piece_width
        gluon.barrier()  # Every warp has passed this barrier's last phase.
        mbarrier.expect(arrived, ending.piece_bytes)
        for index in gl.static_range(len(ending.epilogue.inputs)):
            if ending.epilogue.inputs[index].is_full:
                place = tma.coordinates(ending.wholes[index], tile.matrix, tile.row, column)
                buffer = buffers.inputs[index].index(slot)
                gluon.start_load(ending.wholes[index].base, place, arrived, buffer)


@gluon.jit
def _load_vectors(ending: Ending, tile: Tile, column: tl.tensor) -> tl.tuple:
    ROWS: tl.constexpr = ending.piece_rows
    vectors = ()  # type: tuple
    for index in gl.static_range(len(ending.epilogue.inputs)):
        if ending.epilogue.inputs[index].is_full:
            vectors += (column,)  # A placeholder, which keeps the inputs' positions.
        else:
            values = pointers.load_broadcast(
                ending.epilogue.inputs[index],
                tile.matrix,
                tile.row,
                column,
                ROWS,
                ending.piece_width,
            )
            vectors += (gl.set_auto_layout(values, SPREAD if values.shape[1] > 1 else NARROWEST),)
    return vectors


@gluon.jit
def finish(
    products: tl.tuple,
    vectors: tl.tuple,
    ending: Ending,
    buffers: Buffers,
    tile: Tile,
    tiles_done: tl.tensor,
    FIRST_COLUMN: tl.constexpr = 0,
) -> None:
    """Store the results of products that cover the tile's columns from FIRST_COLUMN on."""
    FIRST: tl.constexpr = FIRST_COLUMN // ending.piece_width
    PIECES: tl.constexpr = products[0].shape[1] // ending.piece_width
    AHEAD: tl.constexpr = ending.pieces_ahead
    LAYOUT: tl.constexpr = mma_layout(ending.piece_width)
    for piece in gl.static_range(FIRST, FIRST + PIECES):
        number = _number(tiles_done, ending.pieces, piece)
        if ending.piece_bytes > 0:
            mbarrier.wait(buffers.arrived.index(number % AHEAD), number // AHEAD & 1)
        inputs, parts = (), ()  # type: tuple, tuple
        for index in gl.static_range(len(ending.epilogue.inputs)):
            if ending.epilogue.inputs[index].is_full:
                buffer = buffers.inputs[index].index(number % AHEAD)
                inputs += (stages.as_matrix(ending.wholes[index], buffer).load(LAYOUT),)
            else:
                inputs += (gl.convert_layout(vectors[piece][index], LAYOUT),)
        _fetch(ending, buffers, tile, tiles_done, piece + AHEAD)
        for index in gl.static_range(len(products)):
            part = piece_of(products[index], piece - FIRST, PIECES)
            parts += (gl.convert_layout(part, LAYOUT, assert_trivial=True),)
        column = tile.column + piece * ending.piece_width
        outputs = _evaluate(ending.epilogue, parts, inputs, tile, column)
        if ending.whole_outputs > 0:  # Wait until the oldest piece in flight has left its buffers.
            hopper.tma.store_wait((ending.pieces_behind - 1) * ending.whole_outputs)
        slot = number % ending.pieces_behind
        _store(ending.epilogue, outputs, parts[0], buffers, slot, tile, column)


@gluon.jit
def _evaluate(
    epilogue: Epilogue, products: tl.tuple, inputs: tl.tuple, tile: Tile, column: tl.tensor
) -> tl.tuple:
    inside = epilogue.sizes[0] - tile.row, epilogue.sizes[1] - column
    early = epilogue.formula.early(products, inputs, epilogue.numbers, ())
    return epilogue.formula.late(early, inputs, epilogue.numbers, inside)


@gluon.jit
def _store(
    epilogue: Epilogue,
    outputs: tl.tuple,
    like: tl.tensor,
    buffers: Buffers,
    slot: tl.tensor,
    tile: Tile,
    column: tl.tensor,
) -> None:
    for index in gl.static_range(len(outputs)):
        if epilogue.sharing[index].is_partial:
            values = gl.convert_layout(outputs[index], NARROWEST)
            store_partial(epilogue.outputs[index], epilogue.sharing[index], tile, column, values)
        else:
            values = narrow(outputs[index], epilogue.outputs[index].base.dtype)
            buffer = stages.as_matrix(epilogue.outputs[index], buffers.outputs[index].index(slot))
            buffer.store(gl.broadcast(values, like)[0])
    for index in gl.static_range(len(outputs)):
        if not epilogue.sharing[index].is_partial:
            hopper.fence_async_shared()
            place = tma.coordinates(epilogue.outputs[index], tile.matrix, tile.row, column)
            buffer = buffers.outputs[index].index(slot)
            gluon.start_store(epilogue.outputs[index].base, place, buffer)
