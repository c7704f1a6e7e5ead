"""Loading and decoding a tile of a quantised weight. weights/packing.py has its order in memory.

Every operation between the loads and the result is elementwise, a view or a constant: even
`tl.arange` is not allowed. So if an MMA reads the tile, Triton has each thread load the very words
that it needs, and no decoded value passes through shared memory.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tritongemm.kernels.device import codes, pointers
from tritongemm.spec.operand import Operand

_FLOATS = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}
MIN_SPREAD_ROWS = tl.constexpr(128)  # Triton spreads a load this tall over a block's threads.


class Weight(NamedTuple):
    words: pointers.View
    scales: pointers.View
    decode: Any
    format: codes.Format
    has_global_scale: bool
    word_span: int | None  # Values that share a word of scales. None if a whole row does.
    # These are `tl.constexpr`, or the interpreter would make tensors of them.
    bits: Any
    band: Any
    run: Any  # Values of a tile that share a word of scales, wherever the tile starts.


def argument(operand: Operand, tile_columns: int) -> Weight:
    """Return a weight as a kernel's argument, for tiles that span `tile_columns` of a row."""
    x = operand.packing
    assert x
    return Weight(
        words=pointers.view(operand.words),
        scales=pointers.view(x.scales),
        decode=x.decode,
        format=codes.Format(_FLOATS[x.decodes_to], _FLOATS.get(x.scale_dtype), x.table),
        has_global_scale=x.has_global_scale,
        word_span=x.word_span,
        bits=tl.constexpr(x.bits),
        band=tl.constexpr(x.band),
        run=tl.constexpr(math.gcd(x.word_span or 0, tile_columns)),
    )


@triton.jit
def load(
    weight: Weight,
    matrix: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Load and decode a tile. Past an edge its values are finite, but need not be zeros."""
    words = _load_words(weight, matrix, row, column, ROWS, COLUMNS)
    last = weight.scales.shape[-2] - 1
    if weight.word_span is None:
        index = _fixed_index(0, column, ROWS)
    else:
        index = (column + weight.run * tl.arange(0, COLUMNS // weight.run)) // weight.word_span
        index = tl.minimum(index, last - 1 if weight.has_global_scale else last)
    scales = _load_scales(weight.scales, matrix, row, index, ROWS)
    global_scale = 0
    if weight.has_global_scale:
        bits = _load_scales(weight.scales, matrix, row, _fixed_index(last, column, ROWS), ROWS)
        global_scale = bits.to(tl.float32, bitcast=True).reshape(ROWS, 1, 1)
    return decode(weight, words, scales, global_scale, column, COLUMNS)


@triton.jit
def decode(
    weight: Weight,
    words: tl.tensor,
    scales: tl.tensor,
    global_scale: tl.tensor,
    column: tl.tensor,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Decode a tile, from a row of `words` for each band and a row of `scales` for each row."""
    ROWS: tl.constexpr = scales.shape[0]
    VECTORS: tl.constexpr = COLUMNS * weight.bits // 128
    words = words.reshape(words.shape[0], VECTORS, weight.band, 4).permute(0, 2, 1, 3)
    words = words.reshape(ROWS, VECTORS, 4)
    pairs = _fields(words, weight.bits, 16 // weight.bits).permute(0, 1, 3, 2)
    if weight.format.scale_dtype is None:
        if weight.word_span > COLUMNS:  # The tile has just two of its word's four scales.
            scales = _fields(scales >> column // COLUMNS % 2 * 16, 8, 2)
        else:
            scales = _fields(scales, 8, 4)

    GROUPS: tl.constexpr = scales.numel // ROWS
    pairs = pairs.reshape(ROWS, GROUPS, COLUMNS // GROUPS // 2)
    scales = scales.reshape(ROWS, GROUPS, 1)
    values = weight.decode(codes.Codes(pairs, scales, global_scale), weight.format)
    return values.reshape(ROWS, COLUMNS)


@triton.jit
def _load_words(
    weight: Weight,
    matrix: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Load the words that hold a tile's codes, shaped (bands, words)."""
    VECTORS: tl.constexpr = COLUMNS * weight.bits // 128
    BANDS: tl.constexpr = ROWS // weight.band
    bands = tl.minimum(row // weight.band + tl.arange(0, BANDS), weight.words.shape[-2] - 1)
    start = weight.words.base + pointers.batch_offset(weight.words, matrix)
    start += bands[:, None].to(tl.int64) * weight.words.strides[-2]
    index = column // (128 // weight.bits) * (4 * weight.band)
    index += tl.arange(0, VECTORS * 4 * weight.band)[None, :]
    return tl.load(start + index, index < weight.words.shape[-1], 0)


@triton.jit
def _fixed_index(index: tl.tensor, column: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """Return `index` as a vector, and hide from Triton that it is the same in every step.

    If Triton saw that of a load that it spreads over the threads, it would decode in that load's
    layout.
    """
    if ROWS >= MIN_SPREAD_ROWS:
        index += tl.minimum(column, 0)
    return tl.zeros((1,), tl.int32) + index


@triton.jit
def _load_scales(
    scales: pointers.View, matrix: tl.tensor, row: tl.tensor, index: tl.tensor, ROWS: tl.constexpr
) -> tl.tensor:
    """Load the scales' words at `index` for each of a tile's rows, shaped (rows, indices)."""
    rows = row + tl.arange(0, ROWS)[None, :]
    start = scales.base + pointers.batch_offset(scales, matrix) + rows
    addresses = start + index[:, None].to(tl.int64) * scales.strides[-2]
    return tl.load(addresses, rows < scales.shape[-1], 0).T


@triton.jit
def _fields(words: tl.tensor, BITS: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """Add a last dimension, along which each of COUNT fields in turn is in a word's lowest bits."""
    if COUNT == 2:
        return tl.join(words, words >> BITS)
    else:
        even, odd = tl.join(words, words >> 2 * BITS), tl.join(words >> BITS, words >> 3 * BITS)
        return tl.interleave(even, odd)
