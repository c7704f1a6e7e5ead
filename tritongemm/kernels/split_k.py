"""Split-K, for problems with too few tiles to fill the GPU.

Another kernel computes each slice of K as a matrix of its own, in the accumulator's type. The
kernel here then sums the slices in a fixed order. With no counters to reset and no block that
waits for another, calls share no state and cannot hang.
"""

from dataclasses import replace

import triton
import triton.language as tl
from torch import Tensor

from tritongemm.kernels import epilogue, overlap, tiles
from tritongemm.kernels.launch import Launch, Program, Steps
from tritongemm.problem import (
    NO_EXTRAS,
    Config,
    Epilogue,
    Extras,
    Operand,
    Problem,
    ceil_div,
    contiguous_strides,
)

SPLITS = (2, 3, 4, 5, 6, 8, 16, 32, 64, 128)
MAX_WORKSPACE_BYTES = 64_000_000


@triton.jit
def tritongemm_split_k_sum(
    partials: tl.tensor,
    out: tl.tensor,
    extras: Extras,
    alpha: tl.float64,
    beta: tl.float64,
    form: epilogue.Form,
    splits: tl.tensor,
    SLICES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    m, n = form.out.shape[-2], form.out.shape[-1]
    matrix, row, column = tiles.locate(tl.program_id(0), form.out, BLOCK_M, BLOCK_N)
    slices = tl.arange(0, SLICES)[:, None, None]
    rows = row + tl.arange(0, BLOCK_M)[None, :, None]
    columns = column + tl.arange(0, BLOCK_N)[None, None, :]
    # The workspace is small enough for 32-bit offsets.
    offsets = ((matrix * splits + slices) * m + rows) * n
    inside = (slices < splits) & (rows < m) & (columns < n)

    overlap.await_inputs(PDL)
    acc = tl.sum(tl.load(partials + (offsets + columns), inside, 0), axis=0)
    tile = tiles.Tile(matrix, matrix, row, column, 0, 0, 0)
    epilogue.finish(
        acc, None, (out, extras.saved), extras, (alpha, beta), form, tile, column, BLOCK_N
    )


def worthwhile(problem: Problem, config: Config) -> list[int]:
    """The splits that leave no slice empty and at most two tiles for each SM."""
    count, steps = config.tiles(problem), config.steps(problem)
    return [
        splits
        for splits in SPLITS
        if count * splits <= 2 * problem.device.sms
        and ceil_div(steps, splits) * (splits - 1) < steps
    ]


def is_legal(problem: Problem, splits: int) -> bool:
    if problem.ragged or problem.extras.up or 0 in problem.out.shape:
        return False
    return splits in SPLITS and sliced(problem, splits).out.nbytes <= MAX_WORKSPACE_BYTES


def sliced(problem: Problem, splits: int) -> Problem:
    """The problem whose output is the workspace."""
    shape = (problem.batch * splits, problem.m, problem.n)
    partials = Operand(problem.accumulator, shape, contiguous_strides(shape))
    extras = _within_the_sum(problem, problem.extras)
    return replace(problem, out=partials, extras=extras, epilogue=Epilogue())


def _within_the_sum(problem: Problem, extras: Extras) -> Extras:
    if problem.precision == "blocks":
        return Extras(scale_a=extras.scale_a, scale_b=extras.scale_b)
    return NO_EXTRAS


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
        form=epilogue.form(problem),
    )
    workspace = sliced(problem, splits).out
    size, dtype = workspace.span, workspace.dtype

    def program(a: Tensor, b: Tensor, out: Tensor, extras: Extras, *scalars: float) -> Steps:
        partials = out.new_empty(size, dtype=dtype)
        steps = multiply(a, b, partials, _within_the_sum(problem, extras), 1.0, 1.0)
        return [*steps, (launch, (partials, out, extras, *scalars))]

    return program
