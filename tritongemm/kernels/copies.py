"""Copies of operands in the layouts that the fast loops want, and launches that pass over them."""

import math
from dataclasses import replace
from typing import Any

import triton
import triton.language as tl

from tritongemm.kernels.device import overlap, pointers, tiles
from tritongemm.kernels.device.pointers import View
from tritongemm.spec.device import Device
from tritongemm.spec.layout import Layout
from tritongemm.spec.problem import Problem
from tritongemm.spec.program import Launch
from tritongemm.spec.sizes import LINE_BYTES, VECTOR_BYTES, ceil_div, round_up

# A block's tile when it reads along the rows that it writes, and when it reads across them.
STRAIGHT_TILE, TRANSPOSING_TILE = (8, 256), (64, 64)
NARROW = 16  # Rows as short as this would leave most of a straight tile empty.
VALUES_FOR_FOUR_WARPS = 4096  # More would take over 32 registers of each thread.


@triton.jit
def locate(target: View, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """Return the matrix, first row and first column of this block's tile."""
    return tiles.locate(tl.program_id(0), target.shape[-2], target.shape[-1], ROWS, COLUMNS)


@triton.jit
def read(
    source: View, target: View, ROWS: tl.constexpr, COLUMNS: tl.constexpr, PDL: tl.constexpr
) -> tl.tuple:
    """Wait for the previous launch, and return this block's place and the source's tile there."""
    matrix, row, column = locate(target, ROWS, COLUMNS)
    tile = pointers.open_tile(source, matrix, row, column, ROWS, COLUMNS)
    overlap.await_inputs(PDL)
    return matrix, row, column, pointers.load(tile, source)


def wanted_orders(problem: Problem) -> tuple[bool, bool]:
    """Whether the fast loops want a, and b, to be column-major."""
    a, b = problem.a.layout.column_major, problem.b.layout.column_major
    size = problem.dtype.itemsize
    if size == 1 or problem.arithmetic == "tf32":  # These tensor cores read only along K.
        return False, True
    if size == 4:  # The FMA loop must read b along N, or it has bank conflicts.
        return a, False
    if problem.groups:  # A group may start anywhere, and TMA can do so only on the outer dimension.
        a, b = {"m": (False, b), "n": (a, True), "k": (True, False)}[problem.groups.along]
    return a, b or problem.second_b is not None  # `paired` sets weights side by side along N.


def are_alike(x: Layout, y: Layout) -> bool:
    return replace(x, address=y.address) == y


def badly_laid_out(problem: Problem) -> tuple[bool, bool]:
    """Whether a, and b with any second b, must be copied before a fast loop can read it."""
    a_order, b_order = wanted_orders(problem)
    a, b, second = problem.a.layout, problem.b.layout, problem.second_b
    is_unlike = second is not None and not are_alike(b, second.layout)
    return (
        not a.regular or a.column_major != a_order,
        not b.regular or b.column_major != b_order or is_unlike or bool(problem.b.packing),
    )


def padded(layout: Layout, column_major: bool, purpose: str) -> Layout:
    """Return a workspace for a copy, whose rows in memory are padded to whole cache lines.

    The padding is zeros. Rows that would grow by more than half are padded only to whole vectors.

    Rows that would grow by more than half are filled only to whole vectors.
    """
    if column_major:
        return padded(layout.transposed(), column_major=False, purpose=purpose).transposed()
    rows, columns = layout.shape[-2:]
    width = round_up(columns, LINE_BYTES // layout.dtype.itemsize)
    if 2 * width > 3 * columns:
        width = round_up(columns, VECTOR_BYTES // layout.dtype.itemsize)
    return layout.workspace_for_copy(purpose, rows=rows, columns=width)


def tile_to_read(source: Layout) -> tuple[int, int]:
    return TRANSPOSING_TILE if source.column_major else STRAIGHT_TILE


def bytes_worth(source: Layout, target: Layout, tile: tuple[int, int] | None = None) -> int:
    """Return a pass's cost: the bytes it moves, plus 1 for each place in its tiles, used or not."""
    if target.column_major and not tile:
        source, target = source.transposed(), target.transposed()
    rows, columns = tile or tile_to_read(source)
    *batch, m, n = source.distinct().shape
    places = math.prod(batch) * round_up(m, rows) * round_up(n, columns)
    return source.nbytes + target.nbytes + places


def launch(
    function: Any,
    device: Device,
    source: Layout,
    target: Layout,
    tile: tuple[int, int] | None = None,
    **arguments: Any,
) -> Launch:
    """Return the launch of a pass, with a block for each tile of each distinct matrix.

    Unless a tile is given, the blocks go along the target's rows in memory.
    """
    if target.column_major and not tile:
        source, target = source.transposed(), target.transposed()
    source, target = source.distinct(), target.distinct()
    rows, columns = tile or tile_to_read(source)
    *_, m, n = target.shape
    arguments |= {
        "source": pointers.view(source),
        "target": pointers.view(target),
        "ROWS": rows,
        "COLUMNS": columns,
        "PDL": overlap.is_available(device),
    }
    blocks = math.prod(source.shape[:-2]) * ceil_div(m, rows) * ceil_div(n, columns)
    warps = 8 if rows * columns > VALUES_FOR_FOUR_WARPS else 4
    return Launch(function, arguments, blocks, warps)
