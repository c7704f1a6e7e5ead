"""An epilogue that reads no product, such as the gradient of another: one pass over its inputs."""

import triton
import triton.language as tl

from tritongemm.kernels import copies
from tritongemm.kernels.device import epilogue, overlap, tiles
from tritongemm.kernels.kernel import Kernel, Profile
from tritongemm.spec.config import Config
from tritongemm.spec.device import KernelCosts
from tritongemm.spec.problem import Problem
from tritongemm.spec.program import Integer, Launch, Program

# block_m, block_n, block_k, stages, warps.
TILES = {
    "along rows": [(*copies.STRAIGHT_TILE, 1, 1, 4)],
    "across rows": [(*copies.TRANSPOSING_TILE, 1, 1, 4)],  # For a column-major input.
    "merging": [(8, 512, 1, 1, 4), (32, 128, 1, 1, 4)],  # Each is one part tall.
}


@triton.jit
def tritongemm_pointwise(
    ending: epilogue.Epilogue,
    m: tl.tensor,
    n: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    matrix, row, column = tiles.locate(tl.program_id(0), m, n, BLOCK_M, BLOCK_N)
    overlap.await_inputs(PDL)
    tile = tiles.Tile(matrix, matrix, row, column, 0, 0, 0)
    epilogue.finish((tl.zeros((BLOCK_M, BLOCK_N), tl.float32),), ending, tile, column, BLOCK_N)


class Pointwise(Kernel):
    name = "pointwise"
    min_arch = 80
    tiles = TILES
    costs = KernelCosts(
        launch_seconds=1.5e-6, load_rate=84e9, step_gap_seconds=0, tile_gap_seconds=0
    )
    multiplies = False

    def configs(self, problem: Problem) -> list[Config]:
        if problem.epilogue.formula.parts:
            return self.listed("merging")
        is_across = any(x.is_full and x.column_major for x in problem.epilogue.inputs)
        return self.listed("across rows" if is_across else "along rows")

    def keeps_order(self, problem: Problem, config: Config) -> bool:
        return True

    def shared_bytes(self, problem: Problem, config: Config) -> int:
        return config.block_m * config.block_n * problem.accumulator.itemsize

    def profile(self, problem: Problem, config: Config) -> Profile:
        return Profile(problem.a.layout, problem.b.layout, problem.device.costs.fma_rate)

    def program(self, problem: Problem, config: Config) -> Program:
        arguments = {
            "ending": epilogue.argument(problem),
            "m": Integer(problem.m),
            "n": Integer(problem.n),
            "BLOCK_M": config.block_m,
            "BLOCK_N": config.block_n,
            "PDL": overlap.is_available(problem.device),
        }
        return [Launch(tritongemm_pointwise, arguments, config.tiles(problem), config.warps)]
