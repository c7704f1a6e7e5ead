"""The one epilogue: from the accumulators to the stored outputs, each rounded once."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tritongemm.kernels.device import elementwise, pointers, tma
from tritongemm.kernels.device.arithmetic import narrow
from tritongemm.kernels.device.pointers import View
from tritongemm.kernels.device.tiles import Tile, at_row
from tritongemm.spec.formula import Parts
from tritongemm.spec.layout import COLUMNS, ROWS, Layout
from tritongemm.spec.problem import Problem
from tritongemm.spec.program import Integer, Number


class Sharing(NamedTuple):
    """How many rows and columns share one value of an output.

    The counts are `tl.constexpr`, since plain integers would become tensors.
    """

    rows: Any
    columns: Any
    is_partial: bool


class Epilogue(NamedTuple):
    formula: elementwise.Functions
    inputs: tuple[pointers.Broadcast, ...]
    numbers: tuple[Number, ...]
    outputs: tuple[View | tma.Tiles, ...]
    sharing: tuple[Sharing, ...]  # For each output.
    part_columns: Any  # The width of a part, if the formula reduces along rows, and otherwise 0.
    sizes: tuple[Any, ...]  # M and N where the last part is not full, and otherwise 0.
    clipped: bool  # A tile's rows stop at the end of its group.
    interleaved: bool  # The formula's two products are the tile's even and odd columns.


def argument(problem: Problem, tma_block: tuple[int, int] | None = None) -> Epilogue:
    """Return a kernel's `Epilogue` argument for a problem.

    With `tma_block`, the outputs that TMA can write are stored in blocks of that shape.
    """
    formula, outputs = problem.epilogue.formula, problem.epilogue.stored
    clipped, shared = problem.grouped == "m", problem.columns_for_an_output

    def target(x: Layout, parts: Parts | None) -> View | tma.Tiles:
        # TMA can end a group only along the outer dimension in memory.
        if tma_block and x.regular and not parts and not (clipped and x.column_major):
            return tma.tiles(x, tma_block[0], tma_block[1] // shared, grouped=clipped)
        return pointers.view(x, is_output=True)

    # bf16's rounding is 8 times coarser than the rough activations.
    is_rough = all(x.dtype == torch.bfloat16 for x in outputs)
    shape = problem.out.shape
    ragged = tuple(dim for dim, width in formula.parts.items() if shape[dim] % width)
    is_wide, in_order = (
        problem.accumulator == torch.float64,
        problem.invariant and formula.sums_parts,
    )
    style = elementwise.Style(is_wide, is_rough, ragged, in_order)
    named = zip(formula.inputs, problem.epilogue.inputs, strict=True)
    vectors = tuple(name for name, layout in named if not layout.is_full)
    return Epilogue(
        formula=elementwise.functions(formula, problem.products * shared, vectors, style),
        inputs=tuple(map(pointers.broadcast, problem.epilogue.inputs)),
        numbers=tuple(map(Number, range(formula.numbers))),
        outputs=tuple(map(target, outputs, formula.output_parts)),
        sharing=tuple(map(_sharing, formula.output_parts)),
        part_columns=tl.constexpr(formula.parts.get(COLUMNS, 0)),
        sizes=tuple(Integer(shape[dim]) if dim in ragged else 0 for dim in (ROWS, COLUMNS)),
        clipped=clipped,
        interleaved=problem.interleaved,
    )


def _sharing(parts: Parts | None) -> Sharing:
    widths = dict([parts] if parts else [])
    rows, columns = (tl.constexpr(widths.get(dim, 1)) for dim in (ROWS, COLUMNS))
    return Sharing(rows, columns, is_partial=parts is not None)


def mirrored(problem: Problem, tma_block: tuple[int, int] | None = None) -> Epilogue | None:
    """Return the epilogue that stores each tile's transpose, if the problem is triangular."""
    if not problem.triangular:
        return None
    return argument(replace(problem, epilogue=problem.epilogue.transposed()), tma_block)


@triton.jit
def finish_mirrored(
    acc: tl.tensor, mirror: Epilogue, tile: Tile, m: tl.tensor, WIDTH: tl.constexpr
) -> None:
    """Store a tile's transpose, if the problem is triangular.

    A square on the diagonal is its own mirror image. Its store is sent past the edge rather than
    skipped, since Triton 3.6 cannot flatten a loop whose epilogue has a branch.
    """
    if mirror is not None:
        SIDE: tl.constexpr = acc.shape[0] if acc.shape[0] > acc.shape[1] else acc.shape[1]
        row = tl.where(tile.row // SIDE == tile.column // SIDE, tl.cdiv(m, SIDE) * SIDE, tile.row)
        finish((acc,), mirror, at_row(tile, row), tile.column, WIDTH)


@triton.jit
def finish_symmetrically(acc: tl.tensor, epilogue: Epilogue, mirror: Epilogue, tile: Tile) -> None:
    """Store a tile and any transpose, for a kernel that sums the two in different orders.

    Of a square on the diagonal, the lower half is stored in both places, so that the result is
    symmetric. No tile may be wider than it is tall.
    """
    ROWS: tl.constexpr = acc.shape[0]
    COLUMNS: tl.constexpr = acc.shape[1]
    if mirror is None:
        finish((acc,), epilogue, tile, tile.column, COLUMNS)
    else:
        rows = tile.row + tl.arange(0, ROWS)[:, None]
        columns = tile.column + tl.arange(0, COLUMNS)[None, :]
        below = tl.where(tile.row // ROWS == tile.column // ROWS, rows - columns, 1)
        finish((acc,), epilogue, tile, tile.column, COLUMNS, wanted=below >= 0)
        finish((acc,), mirror, tile, tile.column, COLUMNS, wanted=below > 0)


@triton.jit
def finish(
    products: tl.tuple,
    epilogue: Epilogue,
    tile: Tile,
    column: tl.tensor,
    STORE_N: tl.constexpr,
    wanted: tl.tensor = None,
) -> None:
    """Store the tile that starts at `column`, in pieces of STORE_N columns or of one part.

    `wanted` is a mask for a tile that is stored in one piece, through pointers.
    """
    if epilogue.interleaved:  # An MMA leaves adjacent columns in one thread, so nothing moves.
        pairs = products[0].reshape(products[0].shape[0], products[0].shape[1] // 2, 2).split()
        _finish(pairs, epilogue, tile, column // 2, STORE_N // 2, wanted)
    else:
        _finish(products, epilogue, tile, column, STORE_N, wanted)


@triton.jit
def _finish(
    products: tl.tuple,
    epilogue: Epilogue,
    tile: Tile,
    column: tl.tensor,
    STORE_N: tl.constexpr,
    wanted: tl.tensor,
) -> None:
    ROWS: tl.constexpr = products[0].shape[0]
    COLUMNS: tl.constexpr = products[0].shape[1]
    WIDTH: tl.constexpr = epilogue.part_columns if epilogue.part_columns > 0 else STORE_N
    PIECES: tl.constexpr = COLUMNS // WIDTH
    # Vectors are loaded whole, so that the block waits for memory once. A full tile would not fit
    # in the registers, so it is loaded a piece at a time.
    vectors = ()  # type: tuple
    for index in tl.static_range(len(epilogue.inputs)):
        if epilogue.inputs[index].is_full:
            vectors += (column,)  # A placeholder, which keeps the inputs' positions.
        else:
            vectors += (_load(epilogue.inputs[index], tile, column, ROWS, COLUMNS),)
    products = epilogue.formula.early(products, vectors, epilogue.numbers, ())
    for piece in tl.static_range(PIECES):
        start = column + piece * WIDTH
        parts, inputs = (), ()  # type: tuple, tuple
        for index in tl.static_range(len(products)):
            parts += (piece_of(products[index], piece, PIECES),)
        for index in tl.static_range(len(epilogue.inputs)):
            if epilogue.inputs[index].is_full:
                inputs += (_load(epilogue.inputs[index], tile, start, ROWS, WIDTH),)
            else:
                inputs += (piece_of(vectors[index], piece, PIECES),)
        inside = epilogue.sizes[0] - tile.row, epilogue.sizes[1] - start
        outputs = epilogue.formula.late(parts, inputs, epilogue.numbers, inside)
        for index in tl.static_range(len(outputs)):
            if epilogue.sharing[index].is_partial:
                store_partial(
                    epilogue.outputs[index], epilogue.sharing[index], tile, start, outputs[index]
                )
            else:
                values = tl.broadcast_to(outputs[index], (ROWS, WIDTH))
                _store(epilogue.outputs[index], epilogue.clipped, tile, start, values, wanted)


@triton.jit
def halves(values: tl.tensor) -> tl.tuple:
    """Split a tile into its left and right halves. No value moves between threads."""
    return values.reshape(values.shape[0], 2, values.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def piece_of(values: tl.tensor, PIECE: tl.constexpr, PIECES: tl.constexpr) -> tl.tensor:
    if PIECES == 1 or values.shape[1] == 1:
        return values
    else:
        HALF: tl.constexpr = PIECES // 2
        return piece_of(halves(values)[PIECE // HALF], PIECE - PIECE // HALF * HALF, HALF)


@triton.jit
def _load(
    source: pointers.Broadcast,
    tile: Tile,
    column: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    return pointers.load_broadcast(source, tile.matrix, tile.row, column, ROWS, COLUMNS)


@triton.jit
def _store(
    target: View,
    CLIPPED: tl.constexpr,
    tile: Tile,
    column: tl.tensor,
    values: tl.tensor,
    wanted: tl.tensor,
) -> None:
    if isinstance(target.base, tl.tensor_descriptor):
        values = narrow(values, target.base.dtype)
        tma.store(target, tile.matrix, tile.row, column, tile.end, values)
    else:
        if CLIPPED:
            target = View(target.base, (target.shape[0], tile.end, target.shape[2]), target.strides)
        values = narrow(values, target.base.dtype.element_ty)
        pointers.store(target, tile.matrix, tile.row, column, values, wanted)


@triton.jit
def store_partial(
    target: View, sharing: Sharing, tile: Tile, column: tl.tensor, values: tl.tensor
) -> None:
    """Store the one row or column of values that a piece was reduced to."""
    values = narrow(values, target.base.dtype.element_ty)
    row, column = tile.row // sharing.rows, column // sharing.columns
    pointers.store(target, tile.matrix, row, column, values, wanted=True)
