"""The totals of a long sum in bf16, two to a register, so that they fit beside a large tile.

What bf16 cannot hold stays in the accumulator, so a carry loses only one float32 rounding.
"""

import triton.language as tl

from tritongemm.compat import gluon
from tritongemm.compat.gluon import language as gl
from tritongemm.kernels.device.epilogue import halves

# Each carry rounds once, and leaves up to 2⁻⁸ of the sum where the tensor cores truncate it. Over
# so many carries, that loses less than the terms between two of them do.
MAX_CARRIES = 64


@gluon.jit
def zeros(acc: tl.tensor) -> tl.tensor:
    """Return the totals for an accumulator of zeros."""
    return halves(acc)[0].to(gl.int32, bitcast=True)


@gluon.jit
def carry(totals: tl.tensor, acc: tl.tensor) -> tl.tuple:
    """Return the new totals and accumulator. A total saturates, so an infinity stays behind."""
    sums = acc + widened(totals, acc)
    totals = gl.inline_asm_elementwise(
        "cvt.rn.satfinite.bf16x2.f32 $0, $1, $2;", "=r,f,f", halves(sums), gl.int32, True, 1
    )
    return totals, sums - widened(totals, acc)


@gluon.jit
def widened(totals: tl.tensor, like: tl.tensor) -> tl.tensor:
    """Return the totals in float32, laid out like their accumulator."""
    return side_by_side(totals >> 16 << 16, totals << 16, like).to(gl.float32, bitcast=True)


@gluon.jit
def side_by_side(left: tl.tensor, right: tl.tensor, like: tl.tensor) -> tl.tensor:
    """Undo `halves`."""
    joined = gl.join(left, right).permute(0, 2, 1).reshape(like.shape)
    return gl.convert_layout(joined, like.type.layout, assert_trivial=True)
