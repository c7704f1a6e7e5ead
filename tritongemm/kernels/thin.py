"""Products that are bound by memory: one side is a few elements, too few for a tensor core.

A tile may be any shape down to 1×1, and holds a sum for each of BLOCK_K lanes along K. So the
threads spread along whichever dimension is long, and multiply in their own registers. Matrices
with fewer rows than a tile are stacked, many to a block.
"""

import math

import triton
import triton.language as tl

from tritongemm.kernels import thin_work
from tritongemm.kernels.device import arithmetic, epilogue, long_sums, overlap, pointers, tiles
from tritongemm.kernels.device.arithmetic import INTERPRETING, widen
from tritongemm.kernels.device.elementwise import fma
from tritongemm.kernels.device.pointers import View
from tritongemm.kernels.kernel import Kernel, Work
from tritongemm.spec.config import Config
from tritongemm.spec.device import KernelCosts
from tritongemm.spec.problem import Problem
from tritongemm.spec.program import Integer, Launch, Program
from tritongemm.spec.sizes import MAX_INDEX, ceil_div

# block_m, block_n, lanes, stages, warps, unroll.
TILES = {
    "any": [
        # For a long K.
        (1, 1, 512, 1, 4, 4),
        (1, 4, 1024, 1, 4, 1),
        (1, 32, 128, 1, 4, 1),
        (2, 8, 256, 1, 2, 1),
        (4, 4, 256, 1, 2, 1),
        (8, 4, 128, 1, 1, 1),
        # For a K of tens.
        (1, 64, 32, 1, 4, 1),
        (128, 1, 8, 1, 4, 1),
        # For a tiny K, or an operand that is contiguous across K.
        (128, 4, 1, 1, 4, 4),
        (512, 4, 1, 1, 4, 4),
        (128, 8, 1, 1, 4, 8),
        (32, 32, 1, 1, 4, 4),
        (16, 256, 1, 1, 4, 1),
        (8, 512, 1, 1, 4, 1),
    ]
}


@triton.jit
def tritongemm_thin(
    a: View,
    b: View,
    ending: epilogue.Epilogue,
    schedule: tiles.Schedule,
    matrices: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    UNROLL: tl.constexpr,
    CARRY: tl.constexpr,
    ACCUMULATOR: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Multiply without tensor cores. `matrices` counts the stacked results, or is None."""
    BLOCK: tl.constexpr = BLOCK_M, BLOCK_N, BLOCK_K * UNROLL
    if matrices is None:
        tile = tiles.place(tl.program_id(0), (0, 0), schedule, BLOCK)
    else:
        tile = tiles.place_stacked(tl.program_id(0), matrices, schedule, BLOCK)

    lanes = tile.k + tl.arange(0, BLOCK_K)[:, None, None]
    rows = pointers.rows_from(tile.row, BLOCK_M)[None, :, :]
    columns = tile.column + tl.arange(0, BLOCK_N)[None, None, :]
    a_lines = a.base + pointers.batch_offset(a, tile.source) + rows.to(tl.int64) * a.strides[-2]
    b_lines = b.base + pointers.batch_offset(b, tile.source) + columns.to(tl.int64) * b.strides[-1]
    acc = tl.zeros((BLOCK_K, BLOCK_M, BLOCK_N), ACCUMULATOR)
    total = tl.zeros_like(acc)

    overlap.await_inputs(PDL)
    for step in range(tile.steps):
        summed = acc if UNROLL == 1 else tl.zeros_like(acc)  # Summing apart cuts the error.
        for part in tl.static_range(UNROLL):
            k = lanes + (step * UNROLL + part) * BLOCK_K
            in_a = (rows < a.shape[-2]) & (k < a.shape[-1])
            in_b = (columns < b.shape[-1]) & (k < b.shape[-2])
            x = tl.load(a_lines + k.to(tl.int64) * a.strides[-1], in_a, 0.0)
            y = tl.load(b_lines + k.to(tl.int64) * b.strides[-2], in_b, 0.0)
            summed = fma(widen(x, ACCUMULATOR), widen(y, ACCUMULATOR), summed)
        acc = summed if UNROLL == 1 else acc + summed
        if CARRY is not None:  # noqa: SIM102 (Only this one is decided when compiling.)
            if long_sums.is_due(step, tile.steps, CARRY):
                total, acc = long_sums.carry(total, acc)
    overlap.release(PDL)
    if CARRY is not None:
        acc += total
    if INTERPRETING:  # NumPy adds the lanes one after another, where a GPU has a tree.
        acc = acc.to(tl.float64)
    epilogue.finish((tl.sum(acc, axis=0).to(ACCUMULATOR),), ending, tile, tile.column, BLOCK_N)


def is_stacked(problem: Problem, config: Config) -> bool:
    return problem.a.layout.shape[0] > 1 and problem.m < config.block_m


class Thin(Kernel):
    name = "thin"
    min_arch = 80
    tiles = TILES
    costs = KernelCosts(
        launch_seconds=0.85e-6,
        load_rate=100e9,
        step_gap_seconds=0.32e-6,
        tile_gap_seconds=5.2e-9,
        softness=1.8,
    )
    gains_from_repacking = False
    can_mirror = False
    blocks_to_fill_an_sm = 16

    def configs(self, problem: Problem) -> list[Config]:
        # Rows are counted through the whole batch in 32 bits, and so are tiles.
        return [
            config
            for config in (self.listed("any") if problem.is_thin else [])
            if problem.batch * max(problem.m, math.prod(config.grid(problem))) <= MAX_INDEX
        ]

    def keeps_order(self, problem: Problem, config: Config) -> bool:
        return False

    def shared_bytes(self, problem: Problem, config: Config) -> int:
        return config.block_m * config.block_n * problem.accumulator.itemsize

    def tile_count(self, problem: Problem, config: Config) -> int:
        if not is_stacked(problem, config):
            return config.tiles(problem)
        return ceil_div(problem.batch * problem.m, config.block_m) * config.grid(problem)[1]

    def profile(self, problem: Problem, config: Config) -> Work:
        return thin_work.count(problem, config, is_stacked(problem, config))

    def program(self, problem: Problem, config: Config) -> Program:
        longest = long_sums.MAX_ROUNDED_ADDITIONS * config.block_k * config.unroll
        arguments = {
            "a": pointers.view(problem.a.layout),
            "b": pointers.view(problem.b.layout),
            "ending": epilogue.argument(problem),
            "schedule": tiles.schedule(problem, config),
            "matrices": Integer(problem.batch) if is_stacked(problem, config) else None,
            "BLOCK_M": config.block_m,
            "BLOCK_N": config.block_n,
            "BLOCK_K": config.block_k,
            "UNROLL": config.unroll,
            "CARRY": long_sums.period(problem, config, longest),
            "ACCUMULATOR": arithmetic.arguments(problem)["ACCUMULATOR"],
            "PDL": overlap.is_available(problem.device),
        }
        return [Launch(tritongemm_thin, arguments, self.tile_count(problem, config), config.warps)]
