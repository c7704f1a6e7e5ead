"""Multiplying two tiles, and rounding the result."""

from typing import Any

import torch
import triton
import triton.language as tl

from tritongemm.compat import interpreter
from tritongemm.spec.problem import Problem

INTERPRETING = tl.constexpr(interpreter.INTERPRETING)
WHOLE = tl.constexpr("whole")
_ACCUMULATORS = {torch.int32: tl.int32, torch.float32: tl.float32, torch.float64: tl.float64}


def arguments(problem: Problem) -> dict[str, Any]:
    """Return a kernel's ACCUMULATOR, and the SUMMING that it passes to `multiply`."""
    # Summing each step apart cuts the error of a long float32 sum several times over. The tensor
    # cores keep only about 14 bits of an fp8 sum.
    stepwise = problem.promotes or problem.dtype == torch.float32
    summing = "tf32" if problem.arithmetic == "tf32" else "stepwise" if stepwise else "whole"
    summing = "scaled" if problem.scales_each_step else summing
    return {"ACCUMULATOR": _ACCUMULATORS[problem.accumulator], "SUMMING": summing}


@triton.jit
def narrow(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if INTERPRETING and tl.bfloat16 == DTYPE:  # The interpreter does not round to nearest even.
        bits = x.to(tl.float32).to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        x = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    elif DTYPE.is_fp8():  # The GPU converts to fp8 only from float32 or narrower.
        x = interpreter.cast_to_fp8(x, DTYPE) if INTERPRETING else x.to(tl.float32)
    return x.to(DTYPE)


@triton.jit
def widen(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if INTERPRETING:
        x = _widen(x)
    if x.dtype.is_fp8():  # No instruction converts fp8 straight to float64.
        x = x.to(tl.float32)
    return x.to(DTYPE)


@triton.jit
def round_to_tf32(x: tl.tensor) -> tl.tensor:
    """Round to nearest even, as TMA does. The tensor cores would truncate, doubling the error."""
    bits = x.to(tl.int32, bitcast=True)
    rounded = (bits + 0xFFF + (bits >> 13 & 1)) & -0x2000
    return tl.where(x == x, rounded.to(tl.float32, bitcast=True), float("nan"))


@triton.jit
def _widen(x: tl.tensor) -> tl.tensor:
    """Widen by hand for the interpreter, which multiplies bf16's bits and misreads subnormals."""
    if x.dtype == tl.bfloat16:
        x = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    elif x.dtype.is_fp8():
        bits = x.to(tl.uint8, bitcast=True).to(tl.uint16)
        if x.dtype == tl.float8e5:
            x = (bits << 8).to(tl.float16, bitcast=True)
        else:
            half = (bits >> 7 << 15 | (bits & 127) << 7).to(tl.float16, bitcast=True)
            x = tl.where(bits & 127 == 127, float("nan"), half * 256)
    return x.to(tl.float32) if x.dtype.is_floating() and x.dtype != tl.float64 else x


@triton.jit
def add_at_once(total: tl.tensor, part: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Return total + part * scale, in float32.

    The instruction is marked as having side effects, so it stays before the next MMA, which can
    then reuse the registers of `part`. Otherwise the compiler keeps both products, and spills.
    """
    return tl.inline_asm_elementwise(
        "fma.rn.f32 $0, $1, $2, $3;",
        "=f,f,f,f",
        [part, scale, total],
        tl.float32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def multiply(
    a: tl.tensor,
    b: tl.tensor,
    acc: tl.tensor,
    SUMMING: tl.constexpr = WHOLE,
    scale: tl.tensor = 1.0,
) -> tl.tensor:
    """Return acc + a @ b.

    A "stepwise" or "scaled" sum multiplies the product by `scale`, and adds it to `acc` outside the
    tensor cores.
    """
    PRECISION: tl.constexpr = "tf32" if SUMMING == "tf32" else "ieee"
    if INTERPRETING:
        a, b = _widen(a), _widen(b)
    if INTERPRETING and a.dtype == tl.float32:
        # NumPy's order of summing varies across a tile. In float64 that does not show.
        product = tl.dot(a.to(tl.float64), b.to(tl.float64), out_dtype=tl.float64)
        acc = tl.fma(product.to(tl.float32), scale, acc)
    elif SUMMING == "scaled" and not INTERPRETING:
        acc = add_at_once(acc, tl.dot(a, b).to(tl.float32), scale)
    elif SUMMING == "stepwise" or SUMMING == "scaled":
        # Triton would fold a plain addition back into the dot.
        acc = tl.fma(tl.dot(a, b, input_precision=PRECISION).to(tl.float32), scale, acc)
    else:
        acc = tl.dot(a, b, acc, input_precision=PRECISION, out_dtype=acc.dtype)
    return acc
