"""The tools that a weight format's `decode(codes, format)` is written with.

A decoder returns (rows, groups, 2n) values. It may use only elementwise operations, views and
constants: `weights.py` says why.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tritongemm.kernels.device.arithmetic import INTERPRETING, narrow, widen


class Codes(NamedTuple):
    """A tile of a weight, as integers. The bits above a code or a scale are its neighbours'."""

    pairs: tl.tensor  # (rows, groups, n). The low bits of each 16-bit half hold adjacent codes.
    scales: tl.tensor  # (rows, groups, 1).
    global_scale: tl.tensor  # (rows, 1, 1) float32, if the format has one.


class Format(NamedTuple):
    """The compile-time constants that a decoder needs."""

    dtype: Any  # The type of the decoded values.
    scale_dtype: Any  # None for a scale of one byte.
    table: Any  # What each code stands for, if `look_up` is used.


@triton.jit
def look_up(codes: Codes, format: Format) -> tl.tensor:
    """Return the float32 value that each code stands for in the format's table.

    Each half of a warp holds the table in its registers, an entry for each thread. A shuffle reads
    only the low bits of its index, so a code needs no mask.
    """
    indices = _interleaved(codes.pairs, codes.pairs >> 16)
    if INTERPRETING:
        values = _entry(indices, format)
    else:
        anything = tl.zeros(codes.scales.shape, tl.int32)
        lane = tl.inline_asm_elementwise(
            "mov.b32 $0, %laneid;", "=r,r", [anything], tl.int32, is_pure=True, pack=1
        )
        values = tl.inline_asm_elementwise(
            "shfl.sync.idx.b32 $0, $1, $2, 31, 0xffffffff;",
            "=f,f,r",
            [_entry(lane, format), indices],
            tl.float32,
            is_pure=True,
            pack=1,
        )
    return values


@triton.jit
def _entry(indices: tl.tensor, format: Format) -> tl.tensor:
    values = tl.zeros(indices.shape, tl.float32)
    for index in tl.static_range(len(format.table)):
        values = tl.where(indices & 15 == index, format.table[index], values)
    return values


@triton.jit
def _interleaved(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return tl.join(first, second).reshape(first.shape[0], first.shape[1], 2 * first.shape[2])


@triton.jit
def halves(pairs: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    """Return the low and the high half of each word as 16-bit floats.

    The interpreter has no bf16 arithmetic, so there they are widened to float32.
    """
    if INTERPRETING:
        low, high = pairs.to(tl.int16), (pairs >> 16).to(tl.int16)
    else:
        # LLVM would see through shifts, and then compute each half alone.
        low, high = tl.inline_asm_elementwise(
            "mov.b32 {$0, $1}, $2;", "=h,=h,r", [pairs], (tl.int16, tl.int16), is_pure=True, pack=1
        )
    low, high = low.to(DTYPE, bitcast=True), high.to(DTYPE, bitcast=True)
    if INTERPRETING:
        low, high = widen(low, tl.float32), widen(high, tl.float32)
    return low, high


@triton.jit
def masked_into(pairs: tl.tensor, MASK: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """Return pairs & MASK | BITS in one instruction. Left to itself, ptxas takes two."""
    if INTERPRETING:
        return pairs & MASK | BITS
    else:
        operands = pairs, tl.full((), MASK, tl.int32), tl.full((), BITS, tl.int32)
        return tl.inline_asm_elementwise(
            "lop3.b32 $0, $1, $2, $3, 0xEA;", "=r,r,r,r", operands, tl.int32, is_pure=True, pack=1
        )


@triton.jit
def as_floats(pairs: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Read the two halves of each word as adjacent 16-bit floats."""
    low, high = halves(pairs, DTYPE)
    return _interleaved(low, high)


@triton.jit
def scale_and_zero(scales: tl.tensor, format: Format) -> tl.tuple:
    """Split words into scales and zero points, which are small integers of `as_floats`'s type."""
    if format.scale_dtype == tl.float32:
        scale = scales.to(tl.int32).to(tl.float32, bitcast=True)
        zero = (scales >> 32).to(tl.int32).to(tl.float32, bitcast=True)
    else:
        scale, zero = halves(scales, format.scale_dtype)
    return scale, zero if INTERPRETING else zero.to(format.dtype)


@triton.jit
def scaled(values: tl.tensor, scale: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Multiply values by their scale, and round once to DTYPE.

    Two 16-bit floats of one type need no widening: their product is that of float32, rounded.
    """
    if values.dtype != scale.dtype:
        if scale.dtype == tl.bfloat16:  # After a cast, LLVM would multiply in fp16, and lose range.
            bits = scale.to(tl.int16, bitcast=True).to(tl.int32) << 16
            scale = bits.to(tl.float32, bitcast=True)
        values, scale = values.to(tl.float32), scale.to(tl.float32)
    return narrow(values * scale, DTYPE)
