"""Split-K, for problems with too few tiles to fill the GPU.

Another kernel computes each slice of K as a matrix of its own, in the accumulator's type. The
kernel here then sums the slices in a fixed order. With no counters to reset and no block that
waits for another, calls share no state and cannot hang.
"""

from dataclasses import replace
from typing import Any

import triton
import triton.language as tl

from tritongemm.kernels import KERNELS
from tritongemm.kernels.device import epilogue, overlap, pointers, tiles
from tritongemm.spec.config import Config
from tritongemm.spec.layout import Layout
from tritongemm.spec.problem import Epilogue, Problem
from tritongemm.spec.program import Integer, Launch
from tritongemm.spec.sizes import ceil_div, next_power_of_2

SPLITS = (2, 3, 4, 5, 6, 8, 16, 32, 64, 128, 256, 512, 1024)
MAX_WORKSPACE_BYTES = 64_000_000  # Partial sums that leave L2 cost more than the split gains.
VALUES_FOR_A_BLOCK = 2048  # Few enough that a small result still spreads over many SMs.
SMALLEST_BLOCK = 16  # So that all smaller results share one binary.


@triton.jit
def tritongemm_split_k_sum(
    partials: pointers.View,
    ending: epilogue.Epilogue,
    splits: tl.tensor,
    SLICES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    HEAD_START: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    m, n = partials.shape[-2], partials.shape[-1]
    matrix, row, column = tiles.locate(tl.program_id(0), m, n, BLOCK_M, BLOCK_N)
    slices = tl.arange(0, SLICES)[:, None, None]
    rows = row + tl.arange(0, BLOCK_M)[None, :, None]
    columns = column + tl.arange(0, BLOCK_N)[None, None, :]
    # The workspace is small enough for 32-bit offsets.
    offsets = ((matrix * splits + slices) * m + rows) * n
    inside = (slices < splits) & (rows < m) & (columns < n)

    if HEAD_START:  # The head start is for the launch after this one.
        overlap.release(PDL)
    overlap.await_inputs(PDL)
    acc = tl.sum(tl.load(partials.base + (offsets + columns), inside, 0), axis=0)
    tile = tiles.Tile(matrix, matrix, row, column, 0, 0, 0)
    epilogue.finish((acc,), ending, tile, column, BLOCK_N)


def worthwhile(problem: Problem, config: Config, tiles: int) -> list[int]:
    steps = config.steps(problem)
    room = KERNELS[config.kernel].blocks_to_fill_an_sm * problem.device.sms
    return [splits for splits in SPLITS if is_worthwhile(splits, tiles, steps, room)]


def is_worthwhile(splits: Any, tiles: Any, steps: Any, room: Any) -> Any:
    """Whether the blocks fit in `room`, and at most one slice in 16 is empty. It takes arrays."""
    is_filled = ceil_div(steps, splits) * (splits - 1 - splits // 16) < steps
    return (tiles * splits <= room) & is_filled


def workspace_bytes(problem: Problem, splits: Any) -> Any:
    return problem.batch * problem.m * problem.n * problem.accumulator.itemsize * splits


def is_possible(problem: Problem) -> bool:
    """Whether K can be split. The summing pass has its own tiles, which hold no formula's parts."""
    return not (problem.groups or problem.second_b or problem.epilogue.formula.parts)


def is_legal(problem: Problem, splits: int) -> bool:
    if not is_possible(problem) or splits not in SPLITS:
        return False
    return 0 < workspace_bytes(problem, splits) <= MAX_WORKSPACE_BYTES


def _partials(problem: Problem, splits: int) -> Layout:
    shape = problem.batch * splits, problem.m, problem.n
    return problem.out.workspace("partial sums", shape, problem.accumulator)


def sliced(problem: Problem, splits: int) -> Problem:
    """Return the problem that stores each slice's partial sums in the workspace."""
    ending = Epilogue(outputs=(_partials(problem, splits),))
    return replace(problem, epilogue=ending, precise_to=problem.rounded_to)


def summing(problem: Problem, splits: int) -> Launch:
    """Return the launch that sums the slices from `sliced`, and runs the epilogue."""
    slices = next_power_of_2(splits)
    block_n = min(next_power_of_2(max(problem.n, SMALLEST_BLOCK)), VALUES_FOR_A_BLOCK // slices)
    block_m = min(
        next_power_of_2(max(problem.m, SMALLEST_BLOCK)), VALUES_FOR_A_BLOCK // slices // block_n
    )
    arguments = {
        "partials": pointers.view(_partials(problem, splits)),
        "ending": epilogue.argument(problem),
        "splits": Integer(splits),
        "SLICES": slices,
        "BLOCK_M": block_m,
        "BLOCK_N": block_n,
        "HEAD_START": problem.b.packing is not None,
        "PDL": overlap.is_available(problem.device),
    }
    blocks = problem.batch * ceil_div(problem.m, block_m) * ceil_div(problem.n, block_n)
    return Launch(tritongemm_split_k_sum, arguments, blocks, warps=4)
