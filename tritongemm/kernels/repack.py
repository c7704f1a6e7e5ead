"""One copy of an operand that is laid out badly, so that a fast kernel can read it.

The copy costs time in proportion to the operand; the product is M or N times more work.
"""

import math
from dataclasses import replace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritongemm.kernels import pointers
from tritongemm.kernels.launch import Launch, Program, Steps, View, view
from tritongemm.kernels.tiles import await_inputs, locate, round_to_tf32
from tritongemm.problem import Device, Operand, Problem, ceil_div, contiguous_strides, round_up

LINE_BYTES = 128  # Rows are padded with zeros to whole cache lines.


@triton.jit
def tritongemm_repack(
    source: tl.tensor,
    packed: tl.tensor,
    source_view: View,
    packed_view: View,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TF32: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    matrix, row, column = locate(tl.program_id(0), packed_view, ROWS, COLUMNS)
    tile = pointers.open_tile(source, source_view, matrix, row, column, ROWS, COLUMNS)
    await_inputs(PDL)
    values = pointers.load(tile, source_view)
    if TF32:
        values = round_to_tf32(values)
    pointers.store(packed, packed_view, matrix, row, column, values)


def distinct(operand: Operand) -> Operand:
    """Without the repeats of a broadcast batch."""
    sizes = zip(operand.shape[:-2], operand.strides, strict=False)
    batch = [size if stride else 1 for size, stride in sizes]
    return replace(operand, shape=(*batch, *operand.shape[-2:]))


def padded(operand: Operand, column_major: bool) -> Operand:
    if column_major:
        return padded(operand.transposed(), False).transposed()
    *batch, rows, columns = operand.shape
    shape = (*batch, rows, round_up(columns, LINE_BYTES // operand.dtype.itemsize))
    *outer, row_stride, _ = contiguous_strides((*distinct(operand).shape[:-1], shape[-1]))
    outer = [new if old else 0 for new, old in zip(outer, operand.strides, strict=False)]
    return Operand(operand.dtype, shape, (*outer, row_stride, 1))


def packed(problem: Problem) -> Problem:
    """The problem after repacking. It is the same problem if nothing needs that."""
    if problem.k == 0:
        return problem
    if problem.precision == "tf32":
        # TF32 tensor cores read only operands that run along K, and they do not round.
        a, b = padded(problem.a, False), padded(problem.b, True)
        return replace(problem, a=a, b=b, rounded=True)
    a, b = (x if x.regular else padded(x, x.column_major) for x in (problem.a, problem.b))
    if b.dtype == torch.float32 and b.column_major:
        b = padded(problem.b, False)  # The FMA loop reads b across N, or conflicts on banks.
    return replace(problem, a=a, b=b)


def copies(problem: Problem) -> list[Operand | None]:
    """What a and b are copied to. None for one that is left where it is."""
    after = packed(problem)
    pairs = (problem.a, after.a), (problem.b, after.b)
    return [new if new != old or after.rounded else None for old, new in pairs]


def copier(kernel: Any, device: Device, source: Operand, target: Operand, **fixed: Any) -> Launch:
    """A launch with a block for each tile of each distinct matrix, along the target's rows."""
    if target.column_major:
        source, target = source.transposed(), target.transposed()
    source, target = distinct(source), distinct(target)
    rows, columns = (64, 64) if source.column_major else (8, 256)
    *_, m, n = target.shape
    return Launch(
        kernel,
        device,
        math.prod(source.shape[:-2]) * ceil_div(m, rows) * ceil_div(n, columns),
        warps=4,
        stages=1,
        source_view=view(source),
        packed_view=view(target),
        ROWS=rows,
        COLUMNS=columns,
        **fixed,
    )


def build(problem: Problem, multiply: Program) -> Program:
    """`multiply` runs `packed(problem)`."""
    sources, tf32 = (problem.a, problem.b), problem.precision == "tf32"
    launches = [
        (index, copier(tritongemm_repack, problem.device, sources[index], x, TF32=tf32), x.span)
        for index, x in enumerate(copies(problem))
        if x
    ]

    def program(a: Tensor, b: Tensor, *rest: Any) -> Steps:
        operands, steps = [a, b], Steps()
        for index, launch, size in launches:
            source, operands[index] = operands[index], a.new_empty(size)
            steps.append((launch, (source, operands[index])))
        return steps + multiply(operands[0], operands[1], *rest)

    return program
