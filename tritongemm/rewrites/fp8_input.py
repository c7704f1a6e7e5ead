"""A product with an fp8 weight on the fp8 tensor cores: one pass first quantises each row of a.

The pass writes a row in the weight's own order, which leaves the sum as it is. So the weight's
words are a plain fp8 matrix to any kernel, and both scales join the epilogue.
"""

from dataclasses import replace

import torch
from torch import Tensor

from tritongemm.formulas.expression import Expression, mapped, tensor
from tritongemm.kernels.fp8 import rounding, rows
from tritongemm.spec.layout import ROWS, Layout
from tritongemm.spec.operand import Operand
from tritongemm.spec.problem import Epilogue, Problem
from tritongemm.spec.sizes import VECTOR_BYTES, round_up
from tritongemm.weights import fp8


def in_torch(x: Tensor) -> Tensor:
    """Return the float32 values that the pass leaves of x."""
    codes, scales = rounding.in_torch(x)
    return codes.float() * scales


def with_input_quantized(problem: Problem) -> Problem:
    """Return a problem, not yet folded, with `a` in fp8. Its weights have a scale for each row."""
    source = problem.a.layout
    *lines, k = source.shape
    codes = source.workspace("fp8 input", (*lines, round_up(k, VECTOR_BYTES)), fp8.E4M3)
    scales = source.workspace("scales of the input", (*lines, 1), torch.float32)
    matrix, target = (x.unsqueezed(ROWS) if not lines else x for x in (source, codes))
    values = rounding.source(rounding.AS_IT_IS, [matrix])
    launch = rows.launch(problem.device, values, target, scales, in_packed_order=True)

    ending, weights = problem.epilogue, problem.operands[1:]
    inputs = dict(zip(ending.formula.inputs, ending.inputs, strict=True)) | {"scale_a": scales}
    inputs |= {
        f"scale_b{position}": _row_scales(x, has_rows=bool(lines))
        for position, x in enumerate(weights)
    }
    ending = Epilogue.of(mapped(ending.formula, _with_scales), inputs, ending.outputs)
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
    """View the words of a column-major b as fp8 values."""
    *batch, depth, n = words.shape
    *outer, _, stride = (words.dtype.itemsize * x for x in words.strides)
    shape = *batch, words.dtype.itemsize * depth, n
    return replace(words, dtype=fp8.E4M3, shape=shape, strides=(*outer, 1, stride))


def _row_scales(weight: Operand, has_rows: bool) -> Layout:
    """View a weight's scales as a row of the result. In memory they alternate with their zeros."""
    assert weight.packing
    words, dtype = weight.packing.scales, weight.packing.scale_dtype
    scales = replace(words, dtype=dtype, strides=tuple(2 * x for x in words.strides))
    *experts, _, n = scales.shape
    return scales if has_rows else scales.viewed((*experts, n), (*scales.strides[:-2], 2))


def _with_scales(x: Expression) -> Expression:
    return x * tensor("scale_a") * tensor(f"scale_b{x.label}") if x.operator == "product" else x
