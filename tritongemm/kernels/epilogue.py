"""The one epilogue: scale the product, add the bias, round once."""

from typing import Any

import triton
import triton.language as tl

from tritongemm.kernels.launch import View, view
from tritongemm.kernels.tiles import batch_offset, narrow
from tritongemm.problem import Problem


def arguments(problem: Problem) -> dict[str, Any]:
    """The fixed arguments of any kernel that calls `finish`."""
    bias, bias_view = problem.epilogue.bias, None
    if bias:
        # None marks a broadcast dimension, so that a bias of one row is loaded as one row.
        *batch, row, column = bias.strides
        bias_view = View(bias.shape, (*batch, row or None, column or None))
    return {
        "out_view": view(problem.out),
        "bias_view": bias_view,
        "SCALED": problem.epilogue.scaled,
    }


@triton.jit
def finish(
    acc: tl.tensor,
    terms: tl.tuple,
    matrix: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    SCALED: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """`terms` is (alpha, beta, bias, bias_view); the position is that of `acc` in the output."""
    alpha = tl.full((), terms[0], acc.dtype)
    if terms[2] is not None:
        bias = _load_bias(terms[2], terms[3], matrix, row, column, acc.shape[0], acc.shape[1])
        bias = bias.to(acc.dtype)
        if SCALED:
            # Left to itself, the compiler fuses one product or the other, depending on the tile.
            acc = tl.fma(acc, alpha, bias * tl.full((), terms[1], acc.dtype))
        else:
            acc += bias
    elif SCALED:
        acc *= alpha
    return narrow(acc, DTYPE)


@triton.jit
def _load_bias(
    bias: tl.tensor,
    view: View,
    matrix: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    bias += batch_offset(view, matrix) + tl.zeros((1, 1), tl.int64)
    inside = tl.full((1, 1), True, tl.int1)
    if view.strides[-2] is not None:
        rows = row + tl.arange(0, ROWS)[:, None]
        bias = bias + rows.to(tl.int64) * view.strides[-2]
        inside = inside & (rows < view.shape[-2])
    if view.strides[-1] is not None:
        columns = column + tl.arange(0, COLUMNS)[None, :]
        bias = bias + columns.to(tl.int64) * view.strides[-1]
        inside = inside & (columns < view.shape[-1])
    return tl.load(bias, inside)
