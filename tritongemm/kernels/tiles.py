"""What every kernel does alike: waiting its turn, ordering tiles, multiplying them."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tritongemm.compat import compiler
from tritongemm.kernels.launch import View

INTERPRETING = tl.constexpr(compiler.INTERPRETING)
GROUP = tl.constexpr(8)


@triton.jit
def await_inputs(PDL: tl.constexpr) -> None:
    """Must come before any access to memory: the previous kernel may still be running."""
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def locate(tile: tl.tensor, view: View, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tuple:
    """The matrix of the batch, first row and first column of a tile.

    Tiles run down GROUP rows before moving right. Those in flight then cover a squarish patch,
    which shares its panels of A and B in L2.
    """
    rows = tl.cdiv(view.shape[-2], BLOCK_M)
    columns = tl.cdiv(view.shape[-1], BLOCK_N)
    within = tile % (rows * columns)
    top = within // (GROUP * columns) * GROUP
    height = tl.minimum(rows - top, GROUP)
    offset = within - top * columns
    return tile // (rows * columns), (top + offset % height) * BLOCK_M, offset // height * BLOCK_N


@triton.jit
def batch_offset(view: View, matrix: tl.tensor) -> tl.tensor:
    """Elements from the start of an operand to one matrix of its batch."""
    offset = tl.zeros((), tl.int64)
    for dim in tl.static_range(len(view.shape) - 3, -1, -1):
        offset += (matrix % view.shape[dim]).to(tl.int64) * view.strides[dim]
        matrix //= view.shape[dim]
    return offset


@triton.jit
def narrow(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if INTERPRETING and tl.bfloat16 == DTYPE:  # Its own cast does not round to nearest even.
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        x = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return x.to(DTYPE)


@triton.jit
def round_to_tf32(x: tl.tensor) -> tl.tensor:
    """The tensor cores would truncate, which more than doubles the error."""
    rounded = (x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
    return tl.where(x == x, rounded.to(tl.float32, bitcast=True), float("nan"))


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor, acc: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """acc + a @ b."""
    if a.dtype == tl.float32 and PRECISION == "ieee":
        # Summing each step apart cuts the error of one long sum several times over. Triton would
        # fold a plain addition back into the dot.
        acc = tl.fma(tl.dot(a, b, input_precision="ieee"), 1.0, acc)
    else:
        if INTERPRETING:  # Its bf16 dot multiplies the bit patterns.
            a, b = a.to(acc.dtype), b.to(acc.dtype)
        acc = tl.dot(a, b, acc, input_precision=PRECISION, out_dtype=acc.dtype)
    return acc
