"""Split-K, for problems with too few tiles to fill the GPU.

Another kernel computes each slice of K as a matrix of its own, in the accumulator's type. The
kernel here then sums the slices in a fixed order. With no counters to reset and no block that
waits for another, calls share no state and cannot hang.
"""

from dataclasses import replace
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from tritongemm.kernels import epilogue, pointers
from tritongemm.kernels.launch import Launch, Program, Steps, View
from tritongemm.kernels.tiles import await_inputs, locate
from tritongemm.problem import Config, Epilogue, Operand, Problem, ceil_div, contiguous_strides

SPLITS = (2, 3, 4, 5, 6, 8, 16, 32, 64, 128)
MAX_WORKSPACE_BYTES = 64_000_000


@triton.jit
def tritongemm_split_k_sum(
    partials: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    alpha: tl.float64,
    beta: tl.float64,
    out_view: View,
    bias_view: View,
    splits: tl.tensor,
    SLICES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SCALED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    matrix, row, column = locate(tl.program_id(0), out_view, BLOCK_M, BLOCK_N)
    slices = tl.arange(0, SLICES)[:, None, None]
    rows = row + tl.arange(0, BLOCK_M)[None, :, None]
    columns = column + tl.arange(0, BLOCK_N)[None, None, :]
    # The workspace is small enough for 32-bit offsets.
    offsets = ((matrix * splits + slices) * out_view.shape[-2] + rows) * out_view.shape[-1]
    inside = (slices < splits) & (rows < out_view.shape[-2]) & (columns < out_view.shape[-1])

    await_inputs(PDL)
    acc = tl.sum(tl.load(partials + (offsets + columns), inside, 0.0), axis=0)
    terms = alpha, beta, bias, bias_view
    result = epilogue.finish(acc, terms, matrix, row, column, SCALED, out.dtype.element_ty)
    pointers.store(out, out_view, matrix, row, column, result)


def worthwhile(problem: Problem, config: Config) -> list[int]:
    """The splits that leave no slice empty and at most two tiles for each SM."""
    tiles, steps = config.tiles(problem), config.steps(problem)
    return [
        splits
        for splits in SPLITS
        if tiles * splits <= 2 * problem.device.sms
        and ceil_div(steps, splits) * (splits - 1) < steps
    ]


def is_legal(problem: Problem, splits: int) -> bool:
    return splits in SPLITS and sliced(problem, splits).out.nbytes <= MAX_WORKSPACE_BYTES


def sliced(problem: Problem, splits: int) -> Problem:
    """The problem whose output is the workspace."""
    shape = (problem.batch * splits, problem.m, problem.n)
    partials = Operand(problem.accumulator, shape, contiguous_strides(shape))
    return replace(problem, out=partials, epilogue=Epilogue())


def build(problem: Problem, splits: int, multiply: Program) -> Program:
    """`multiply` runs `sliced(problem, splits)`."""
    # A block reads up to 2048 values at once, so that few outputs still spread over many SMs.
    slices = triton.next_power_of_2(splits)
    block_n = min(triton.next_power_of_2(problem.n), 2048 // slices)
    block_m = min(triton.next_power_of_2(problem.m), 2048 // slices // block_n)
    launch = Launch(
        tritongemm_split_k_sum,
        problem.device,
        problem.batch * ceil_div(problem.m, block_m) * ceil_div(problem.n, block_n),
        warps=4,
        stages=1,
        splits=splits,
        SLICES=slices,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        **epilogue.arguments(problem),
    )
    workspace = sliced(problem, splits).out
    size, dtype = workspace.span, workspace.dtype

    def program(a: Tensor, b: Tensor, out: Tensor, *terms: Any) -> Steps:
        partials = out.new_empty(size, dtype=dtype)
        return [*multiply(a, b, partials, None, 1.0, 1.0), (launch, (partials, out, *terms))]

    return program
