"""A quantised weight as the kernels read it.

A saved weight is not in this order. But a program that was exported and then decomposed is, so a
new order needs a new field of `Scheme`.

A thread of an MMA holds two adjacent values out of every eight. So sixteen bytes are eight 16-bit
lanes, and field j of lane i is the value 8j + i. One 32-bit word then has only one thread's values,
and one shift brings two adjacent ones to the bottom of its two halves.

The same vector of eight rows, a band, lies together. That is what a warp reads at once, so it meets
no conflict in the banks of shared memory.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tritongemm.spec.layout import Layout
from tritongemm.spec.operand import Operand, Packing
from tritongemm.spec.sizes import VECTOR_BYTES, ceil_div, round_up
from tritongemm.weights.format import join_nibbles, split_nibbles
from tritongemm.weights.formats import FORMATS
from tritongemm.weights.plain import PlainWeight

LANES = VECTOR_BYTES // 2
WORD_BYTES = 4
WORDS = VECTOR_BYTES // WORD_BYTES  # In a vector.
BAND = 8
VALUES_AT_ONCE = 2**23  # Dequantising this many takes about 100 MB.


class Scheme(NamedTuple):
    """What gives a packed weight's tensors their meaning."""

    format: str
    group_size: int
    scale_dtype: torch.dtype
    columns: int  # K, without the padding to whole vectors.
    band: int = BAND  # Or 1, which dense kernels can read too.
    table: tuple[float, ...] | None = None  # In place of the format's own values.


class Packed(NamedTuple):
    """The two tensors of a packed weight. Experts add a dimension in front of each shape."""

    words: Tensor  # int32 (bands, words).
    # (words, N). A word is a scale, four one-byte scales, or a scale and its zero: Triton pipelines
    # no narrower load. Any global scale fills one more row.
    scales: Tensor


def pack(weight: PlainWeight, band: int = BAND) -> tuple[Packed, Scheme]:
    """Lay a weight out for the kernels. Any order of its columns is left to the caller."""
    format, scales = FORMATS[weight.format], weight.scales
    table = None if weight.table is None else tuple(weight.table.tolist())
    table = None if table == format.values else table
    columns = weight.codes.shape[-1]
    scheme = Scheme(format.name, weight.group_size, scales.dtype, columns, band, table)
    if format.has_zeros:
        zeros = torch.zeros_like(scales) if weight.zeros is None else weight.zeros.to(scales.dtype)
        scales = torch.stack([scales, zeros], dim=-1).flatten(-2)
    word = torch.int64 if format.has_zeros and scales.itemsize == 4 else torch.int32
    scales = _dense(scales).view(torch.uint8)
    scales = F.pad(scales, (0, -scales.shape[-1] % WORD_BYTES)).view(word)
    if format.has_global_scale:
        scales = F.pad(scales, (0, 1))
        factor = 1 if weight.global_scale is None else weight.global_scale[..., None]
        scales.view(torch.float32)[..., -1] = factor
    return Packed(_words(weight.codes, format.bits, band), _dense(scales.mT)), scheme


def unpack(packed: Packed, scheme: Scheme) -> PlainWeight:
    format, words = FORMATS[scheme.format], _dense(packed.scales.mT)
    n, groups = words.shape[-2], ceil_div(scheme.columns, scheme.group_size)
    scales, zeros = words.view(scheme.scale_dtype), None
    if format.has_zeros:
        scales, zeros = scales[..., 0::2], scales[..., 1::2].to(torch.int16)
    return PlainWeight(
        format.name,
        _codes(packed.words, format.bits, scheme.band)[..., :n, : scheme.columns],
        scales[..., :groups],
        scheme.group_size,
        zeros,
        table=words.new_tensor(scheme.table, dtype=torch.float32) if scheme.table else None,
        global_scale=words.view(torch.float32)[..., 0, -1] if format.has_global_scale else None,
    )


def dequantize(packed: Packed, scheme: Scheme, dtype: torch.dtype) -> Tensor:
    """Decode some rows at a time, since the steps take several times the result's memory."""
    *experts, _, n = packed.scales.shape
    dense = packed.words.new_empty(*experts, n, scheme.columns, dtype=dtype)
    step = round_up(ceil_div(VALUES_AT_ONCE, math.prod(experts) * scheme.columns), scheme.band)
    for start in range(0, n, step):
        strip = rows(packed, scheme, start, start + step)
        dense[..., start : start + step, :] = unpack(strip, scheme).dequantize(dtype)
    return dense


def rows(packed: Packed, scheme: Scheme, start: int, stop: int) -> Packed:
    """Return a view of some rows of each matrix. `start` must be the first of a band."""
    words = packed.words[..., start // scheme.band : ceil_div(stop, scheme.band), :]
    return Packed(words, packed.scales[..., start:stop])


def first(packed: Packed, scheme: Scheme, count: int) -> Packed:
    """Return a view of a stack's first experts, or of a matrix's first rows."""
    if packed.words.dim() == 3:
        return Packed(packed.words[:count], packed.scales[:count])
    return rows(packed, scheme, 0, count)


def to_lines(packed: Packed, scheme: Scheme, length: int) -> Packed:
    """Give both tensors one line for each expert, or each row of a matrix, so that shards can join.

    Lines of zeros are added up to `length`. A stack that needs none is returned as it is.
    """
    words, scales = packed
    if words.dim() == 2:
        vectors = words.unflatten(1, (words.shape[1] // (scheme.band * WORDS), scheme.band, WORDS))
        words, scales = vectors.transpose(1, 2).flatten(2).flatten(0, 1), scales.T
    padding = length - len(scales)
    return Packed(*(_padded(x[: len(scales)], padding).contiguous() for x in (words, scales)))


def from_lines(lines: Packed, scheme: Scheme) -> Packed:
    """Undo `to_lines`. A matrix gets memory of its own, and a stack stays where it is."""
    words, scales = lines
    if words.dim() == 3:
        return lines
    vectors = _padded(words, -len(words) % scheme.band).unflatten(1, (-1, WORDS))
    bands = vectors.unflatten(0, (-1, scheme.band)).transpose(1, 2)
    bands, scales = (x.clone(memory_format=torch.contiguous_format) for x in (bands, scales.T))
    return Packed(bands.flatten(1), scales)


def _padded(x: Tensor, lines: int) -> Tensor:
    return torch.cat([x, x.new_zeros(lines, *x.shape[1:])]) if lines else x


def operand(scheme: Scheme, words: Layout, scales: Layout, dtype: torch.dtype) -> Operand:
    """Return the N×K weight as an operand, for a kernel that decodes it to `dtype`."""
    format = FORMATS[scheme.format]
    is_whole_row = scheme.group_size == scheme.columns and not format.has_fixed_groups
    packing = Packing(
        format=format.name,
        bits=format.bits,
        decode=format.decode,
        instructions=format.instructions,
        decodes_to=dtype,
        group_size=None if is_whole_row else scheme.group_size,
        scale_dtype=scheme.scale_dtype,
        has_global_scale=format.has_global_scale,
        table=scheme.table or format.values if format.has_table else None,
        band=scheme.band,
        scales=scales,
    )
    return Operand(words, packing=packing)


def _dense(x: Tensor) -> Tensor:
    """Make x contiguous, with the usual stride even for a dimension of size 1."""
    return x.flatten().contiguous().view(x.shape)


def _words(codes: Tensor, bits: int, band: int) -> Tensor:
    (n, k), fields = codes.shape[-2:], 16 // bits
    codes = F.pad(codes, (0, -k % (fields * LANES), 0, -n % band))
    lanes = codes.unflatten(-1, (-1, fields, LANES)).mT
    if bits == 4:
        lanes = join_nibbles(lanes)
    bands = lanes.flatten(-2).unflatten(-3, (-1, band)).transpose(-3, -2)
    return _dense(bands.flatten(-3)).view(torch.int32)


def _codes(words: Tensor, bits: int, band: int) -> Tensor:
    bands = words.view(torch.uint8).unflatten(-1, (-1, band, VECTOR_BYTES))
    lanes = bands.transpose(-3, -2).flatten(-4, -3).unflatten(-1, (LANES, 2))
    if bits == 4:
        lanes = split_nibbles(lanes)
    return lanes.mT.flatten(-3)
