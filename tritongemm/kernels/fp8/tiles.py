"""Rounding by columns, and by rows too from the same read.

No block can hold whole rows and whole columns, so this takes three launches. The first finds the
largest magnitudes in each tile's lines, the second merges those into scales, and the third rounds.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tritongemm.kernels.device import overlap, pointers
from tritongemm.kernels.fp8 import rounding
from tritongemm.spec.device import Device
from tritongemm.spec.layout import ROWS, Layout
from tritongemm.spec.program import Integer, Launch, Program
from tritongemm.spec.sizes import ceil_div


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int


# The fastest of ten shapes on an H200, with and without a formula. A narrow tile's maxima take
# fewer shuffles between threads.
MAXIMA_TILE, CODES_TILE = Tile(128, 64, warps=4), Tile(64, 128, warps=4)
MERGED_LINES, MERGED_PARTS = 32, 64  # A block merges so few lines that even 4096 fill the GPU.


class Target(NamedTuple):
    """One copy of one of the source's matrices."""

    matrix: int  # Its position among the formula's outputs.
    is_by_columns: bool
    codes: Layout  # A row for each line that shares a scale, padded with zeros.
    scales: Layout


class Copy(NamedTuple):
    """A target, as the kernels receive it."""

    matrix: Any
    is_by_columns: bool
    codes: pointers.View
    scales: Any
    inverses: Any  # The reciprocals of the scales.
    maxima: Any  # For each tile along the lines, the largest magnitude of each line in it.
    parts: Any  # The number of those tiles.


@triton.jit
def tritongemm_fp8_maxima(
    source: rounding.Source,
    copies: tl.tuple,
    across: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Store the largest magnitude in each line of a tile. A row has `across` tiles.

    The tiles are taken backwards. So the launch starts with what was written last, and ends with
    what the codes' launch starts with. L2 has both.
    """
    tile = tl.num_programs(0) - 1 - tl.program_id(0)
    row, column = tile // across * ROWS, tile % across * COLUMNS
    overlap.await_inputs(PDL)
    values = rounding.load(source, 0, row, column, ROWS, COLUMNS)
    for index in tl.static_range(len(copies)):
        magnitudes = tl.abs(values[copies[index].matrix])
        if copies[index].is_by_columns:
            _store_maxima(copies[index], row // ROWS, column, tl.max(magnitudes, 0))
        else:
            _store_maxima(copies[index], column // COLUMNS, row, tl.max(magnitudes, 1))


@triton.jit
def _store_maxima(copy: Copy, part: tl.tensor, first: tl.tensor, maxima: tl.tensor) -> None:
    lines, count = first + tl.arange(0, maxima.shape[0]), copy.codes.shape[0]
    tl.store(copy.maxima + part.to(tl.int64) * count + lines, maxima, lines < count)


@triton.jit
def tritongemm_fp8_scales(
    copies: tl.tuple, LINES: tl.constexpr, PARTS: tl.constexpr, PDL: tl.constexpr
) -> None:
    """Merge the tiles' maxima into scales. The blocks take the lines of one copy after another."""
    overlap.release(PDL)
    overlap.await_inputs(PDL)
    block = tl.program_id(0)
    for index in tl.static_range(len(copies)):
        blocks = tl.cdiv(copies[index].codes.shape[0], LINES)
        if (block >= 0) & (block < blocks):
            _merge(copies[index], block * LINES + tl.arange(0, LINES), PARTS)
        block -= blocks


@triton.jit
def _merge(copy: Copy, lines: tl.tensor, PARTS: tl.constexpr) -> None:
    count = copy.codes.shape[0]
    largest = tl.zeros((PARTS, lines.shape[0]), tl.float32)
    for first in range(0, copy.parts, PARTS):
        parts = first + tl.arange(0, PARTS)[:, None]
        places = copy.maxima + parts.to(tl.int64) * count + lines[None, :]
        inside = (parts < copy.parts) & (lines[None, :] < count)
        largest = tl.maximum(largest, tl.load(places, inside, 0.0))
    scales = rounding.scale_for(tl.max(largest, 0))
    tl.store(copy.scales + lines, scales, lines < count)
    tl.store(copy.inverses + lines, rounding.inverse(scales), lines < count)


@triton.jit
def tritongemm_fp8_codes(
    source: rounding.Source,
    copies: tl.tuple,
    across: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, column = tl.program_id(0) // across * ROWS, tl.program_id(0) % across * COLUMNS
    overlap.await_inputs(PDL)
    values = rounding.load(source, 0, row, column, ROWS, COLUMNS)
    for index in tl.static_range(len(copies)):
        x = values[copies[index].matrix]
        if copies[index].is_by_columns:
            codes = rounding.codes(x, _inverses(copies[index], column, COLUMNS)[None, :])
            pointers.store(copies[index].codes, 0, column, row, tl.trans(codes))
        else:
            codes = rounding.codes(x, _inverses(copies[index], row, ROWS)[:, None])
            pointers.store(copies[index].codes, 0, row, column, codes)


@triton.jit
def _inverses(copy: Copy, first: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    lines = first + tl.arange(0, COUNT)
    return tl.load(copy.inverses + lines, lines < copy.codes.shape[0], 1.0)


def program(device: Device, source: rounding.Source, targets: Sequence[Target]) -> Program:
    # The tiles cover the copies' padding too, which must be written.
    shapes = [x.codes.shape[::-1] if x.is_by_columns else x.codes.shape for x in targets]
    rows, columns = map(max, zip(*shapes, strict=True))

    def grid(tile: Tile) -> tuple[int, int]:
        return ceil_div(rows, tile.rows), ceil_div(columns, tile.columns)

    def copy(target: Target) -> Copy:
        down, across = grid(MAXIMA_TILE)
        parts, lines = down if target.is_by_columns else across, target.codes.shape[ROWS]
        workspace = partial(target.codes.workspace, dtype=torch.float32)
        return Copy(
            matrix=tl.constexpr(target.matrix),
            is_by_columns=target.is_by_columns,
            codes=pointers.view(target.codes),
            scales=pointers.pointer(target.scales),
            inverses=pointers.pointer(workspace("inverses", (lines,))),
            maxima=pointers.pointer(workspace("maxima", (parts, lines))),
            parts=Integer(parts),
        )

    shared = {"copies": tuple(map(copy, targets)), "PDL": overlap.is_available(device)}

    def by_tile(function: Any, tile: Tile) -> Launch:
        down, across = grid(tile)
        own = {"across": Integer(across), "ROWS": tile.rows, "COLUMNS": tile.columns}
        return Launch(function, {"source": source, **own, **shared}, down * across, tile.warps)

    merging = {"LINES": MERGED_LINES, "PARTS": MERGED_PARTS, **shared}
    merging_blocks = sum(ceil_div(x.codes.shape[ROWS], MERGED_LINES) for x in targets)
    return [
        by_tile(tritongemm_fp8_maxima, MAXIMA_TILE),
        Launch(tritongemm_fp8_scales, merging, merging_blocks, warps=4),
        by_tile(tritongemm_fp8_codes, CODES_TILE),
    ]
