"""A product with an fp8 weight on the fp8 tensor cores: one pass first quantises each row of a.

The pass writes a row in the weight's own order, which leaves the sum as it is. So the weight's
words are a plain fp8 matrix to any kernel, and both scales join the epilogue.
"""

import math
from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritongemm.formulas.expression import Expression, mapped, tensor
from tritongemm.kernels.device import overlap, pointers
from tritongemm.kernels.device.arithmetic import narrow, widen
from tritongemm.spec.layout import ROWS, Layout
from tritongemm.spec.operand import Operand
from tritongemm.spec.problem import Epilogue, Problem
from tritongemm.spec.program import Launch
from tritongemm.spec.sizes import VECTOR_BYTES, round_up
from tritongemm.weights import fp8

LARGEST = tl.constexpr(fp8.LARGEST)
FLOOR = tl.constexpr(2.0**-100)  # Of a row's largest value, so that its inverse is finite.
BLOCK = 2048  # Sixteen values for each thread, which it puts in order by itself.


@triton.jit
def tritongemm_fp8_input(
    source: pointers.View,
    target: pointers.View,
    scales: tl.tensor,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A block for each row. It reads the row twice, the second time from a cache."""
    matrix, row = tl.program_id(0) // source.shape[-2], tl.program_id(0) % source.shape[-2]
    overlap.await_inputs(PDL)
    largest = tl.full((1, BLOCK), FLOOR, tl.float32)
    for column in range(0, source.shape[-1], BLOCK):
        x = pointers.load(pointers.open_tile(source, matrix, row, column, 1, BLOCK), source)
        largest = tl.maximum(largest, tl.abs(widen(x, tl.float32)))
    largest = tl.max(largest)
    tl.store(scales + tl.program_id(0), largest * (1 / LARGEST))
    factor = tl.div_rn(tl.full((), LARGEST, tl.float32), largest)
    overlap.release(PDL)
    for column in range(0, source.shape[-1], BLOCK):
        x = pointers.load(pointers.open_tile(source, matrix, row, column, 1, BLOCK), source)
        x = x.reshape(BLOCK // 16, 2, 8).permute(0, 2, 1).reshape(1, BLOCK)
        x = narrow(widen(x, tl.float32) * factor, tl.float8e4nv)
        pointers.store(target, matrix, row, column, x)


def in_torch(x: Tensor) -> Tensor:
    """The float32 values that the pass leaves of x."""
    wide = x.float()
    largest = wide.abs().amax(-1, keepdim=True).clamp(min=FLOOR.value)
    codes = (wide * torch.div(fp8.LARGEST, largest)).to(fp8.E4M3)
    return codes.float() * (largest * (1 / fp8.LARGEST))


def with_input_quantized(problem: Problem) -> Problem:
    """For a problem that is not yet folded. Its weights have a scale for each row."""
    source = problem.a.layout
    *lines, k = source.shape
    codes = source.workspace("fp8 input", (*lines, round_up(k, VECTOR_BYTES)), fp8.E4M3)
    scales = source.workspace("scales of the input", (*lines, 1), torch.float32)
    matrix, target = (x.unsqueezed(ROWS) if not lines else x for x in (source, codes))
    arguments = {
        "source": pointers.view(matrix),
        "target": pointers.view(target),
        "scales": pointers.pointer(scales),
        "BLOCK": BLOCK,
        "PDL": overlap.is_available(problem.device),
    }
    launch = Launch(tritongemm_fp8_input, arguments, math.prod(lines), warps=4)

    ending, weights = problem.epilogue, problem.operands[1:]
    inputs = dict(zip(ending.formula.inputs, ending.inputs, strict=True)) | {"scale_a": scales}
    inputs |= {
        f"scale_b{position}": _row_scales(x, has_rows=bool(lines))
        for position, x in enumerate(weights)
    }
    ending = Epilogue.of(mapped(ending.formula, _with_scales), inputs, ending.outputs)
    if problem.groups:  # The weights' scales differ between the groups.
        shape = *problem.groups.ends.shape, *problem.out.shape
        ending = ending.map(lambda x: x.expanded(shape))
    room = (problem.max_workspace_bytes or 0) - codes.nbytes - scales.nbytes
    return replace(
        problem.map_b(lambda b: Operand(_as_bytes(b.layout))),
        a=Operand(codes),
        epilogue=ending,
        max_workspace_bytes=max(room, 0),
        features=(*problem.features, "fp8input"),
        before=(launch,),
    )


def _as_bytes(words: Layout) -> Layout:
    """Of a column-major b."""
    *batch, depth, n = words.shape
    *outer, _, stride = (words.dtype.itemsize * x for x in words.strides)
    shape = *batch, words.dtype.itemsize * depth, n
    return replace(words, dtype=fp8.E4M3, shape=shape, strides=(*outer, 1, stride))


def _row_scales(weight: Operand, has_rows: bool) -> Layout:
    """As a row of the result. They alternate with their zeros."""
    assert weight.packing
    words, dtype = weight.packing.scales, weight.packing.scale_dtype
    scales = replace(words, dtype=dtype, strides=tuple(2 * x for x in words.strides))
    *experts, _, n = scales.shape
    return scales if has_rows else scales.viewed((*experts, n), (*scales.strides[:-2], 2))


def _with_scales(x: Expression) -> Expression:
    return x * tensor("scale_a") * tensor(f"scale_b{x.label}") if x.operator == "product" else x
