"""float32 on the 16-bit tensor cores, cut into bf16 pieces as each tile is loaded.

That is done again for every tile of the result that reads a value, but needs no pass and no
workspace. So it suits products with a short side, where `split_float32` would spend most of its
time writing the long operand's pieces.

Every value is lifted, so that even a subnormal is cut exactly. A tile whose sum is then not finite
is computed again in IEEE arithmetic.
"""

import triton
import triton.language as tl

from tritongemm.kernels.device import epilogue, overlap, pieces, pointers, tiles
from tritongemm.kernels.device.pointers import View
from tritongemm.kernels.kernel import Kernel, Profile, stage_bytes
from tritongemm.spec.config import Config
from tritongemm.spec.device import KernelCosts
from tritongemm.spec.problem import Problem
from tritongemm.spec.program import Launch, Program

# block_m, block_n, block_k, stages, warps. None is wider than it is tall.
_TILES = [
    (64, 16, 64, 3, 4),
    (64, 32, 32, 4, 4),
    (64, 64, 32, 3, 4),
    (128, 64, 32, 3, 4),
    (128, 64, 16, 3, 8),  # It has the registers for irregular operands.
]
TILES = {"bf16x6": _TILES, "fp16x3": _TILES}  # A call may always be more accurate than it asked.
LIFT = tl.constexpr(2.0**pieces.BITS_BELOW_BF16.value)


@triton.jit
def tritongemm_split_in_loop(
    a: View,
    b: View,
    ending: epilogue.Epilogue,
    mirror: epilogue.Epilogue,
    schedule: tiles.Schedule,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    B_AHEAD: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Multiply float32 tiles as bf16 pieces. With B_AHEAD, b is loaded into registers a step early.

    Triton's own pipeline would stage an irregular b across the banks of shared memory, with 32-way
    conflicts.
    """
    BLOCK: tl.constexpr = BLOCK_M, BLOCK_N, BLOCK_K
    tile = tiles.place(tl.program_id(0), (0, 0), schedule, BLOCK)
    a_tile = pointers.open_tile(a, tile.source, tile.row, tile.k, BLOCK_M, BLOCK_K)
    b_tile = pointers.open_tile(b, tile.source, tile.k, tile.column, BLOCK_K, BLOCK_N)
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)

    overlap.await_inputs(PDL)
    if B_AHEAD:
        ahead = pointers.load(b_tile, b)
    for _ in range(tile.steps):
        x = pieces.cut_in_three(pointers.load(a_tile, a) * LIFT)
        y = pieces.cut_in_three((ahead if B_AHEAD else pointers.load(b_tile, b)) * LIFT)
        a_tile = pointers.advance(a_tile, a, 0, BLOCK_K)
        b_tile = pointers.advance(b_tile, b, BLOCK_K, 0)
        if B_AHEAD:
            ahead = pointers.load(b_tile, b)
        acc = tl.fma(pieces.product(x, y), 1 / (LIFT * LIFT), acc)

    overlap.release(PDL)
    if not pieces.is_finite(acc):
        acc = tl.zeros_like(acc)
        for step in tl.range(tile.steps, num_stages=1):
            acc = pieces.add_in_ieee(acc, a, b, tile, tile.k + step * BLOCK_K, BLOCK_K)
    epilogue.finish_symmetrically(acc, ending, mirror, tile)


class SplitInLoop(Kernel):
    name = "split_in_loop"
    min_arch = 80
    tiles = TILES
    costs = KernelCosts(
        launch_seconds=1.3e-6,
        load_rate=100e9,
        step_gap_seconds=0.33e-6,
        tile_gap_seconds=0.3e-6,
        softness=2.8,
        wide_element_slowdown=5,
    )
    gains_from_repacking = False
    blocks_to_fill_an_sm = 4
    sums_symmetrically = False

    def configs(self, problem: Problem) -> list[Config]:
        return [] if problem.groups or problem.second_b else self.listed(problem.arithmetic)

    def shared_bytes(self, problem: Problem, config: Config) -> int:
        """Count the stage that is being multiplied as 1.5 stages, since it is held as pieces."""
        return (2 * config.stages + 1) * stage_bytes(problem, config) // 2

    def profile(self, problem: Problem, config: Config) -> Profile:
        costs = problem.device.costs
        cutting = (config.block_m + config.block_n) * config.block_k / costs.cutting_rate
        rate = costs.mma_rate / pieces.CUTS["bf16x6"].products
        return Profile(problem.a.layout, problem.b.layout, rate, preparing_seconds=cutting)

    def program(self, problem: Problem, config: Config) -> Program:
        arguments = {
            "a": pointers.view(problem.a.layout),
            "b": pointers.view(problem.b.layout),
            "ending": epilogue.argument(problem),
            "mirror": epilogue.mirrored(problem),
            "schedule": tiles.schedule(problem, config),
            "BLOCK_M": config.block_m,
            "BLOCK_N": config.block_n,
            "BLOCK_K": config.block_k,
            "B_AHEAD": not problem.b.layout.regular,
            "PDL": overlap.is_available(problem.device),
        }
        blocks = config.most_tiles(problem)
        return [Launch(tritongemm_split_in_loop, arguments, blocks, config.warps, config.stages)]
