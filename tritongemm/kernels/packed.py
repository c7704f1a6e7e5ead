"""Quantised weights, decoded in registers: any format, sm_80 and later.

It computes outᵀ = W @ xᵀ. An MMA can take its left operand from registers, and its right one may be
as narrow as eight rows of x.
"""

import math
from dataclasses import replace

import triton
import triton.language as tl

from tritongemm.kernels.device import (
    arithmetic,
    epilogue,
    long_sums,
    overlap,
    pointers,
    tiles,
    tma,
    weights,
)
from tritongemm.kernels.kernel import Kernel, Work
from tritongemm.spec.config import Config
from tritongemm.spec.device import KernelCosts
from tritongemm.spec.problem import Problem
from tritongemm.spec.program import Integer, Launch, Program
from tritongemm.spec.sizes import VECTOR_BYTES, WARP_THREADS

# block_m, block_n, block_k, stages, warps. A gated pair takes a tile of each weight.
TILES = {
    # Each warp takes its own slice of a step along K. Narrow tiles then fill the GPU with no
    # second launch.
    "sliced": [(8, 16, 512, 4, 4), (8, 32, 512, 4, 4), (8, 32, 256, 4, 2)],
    "whole": [
        (16, 64, 128, 4, 4),
        (16, 64, 256, 3, 4),
        (16, 128, 128, 4, 4),
        (32, 64, 256, 3, 4),
        (32, 128, 128, 4, 4),
        (64, 64, 128, 3, 4),
        (64, 64, 256, 3, 4),
        (64, 128, 128, 3, 4),
        (128, 64, 128, 3, 4),
        (256, 128, 128, 3, 8),
    ],
}
# These often win when they are timed alone. But between the other launches of `moe`, which alone
# skips the rows after its groups, they lose up to 12% and never gain 2%.
SLOW_AMONG_EXPERTS = (8, 32, 256), (16, 64, 128)
SLICED_ROWS = 8  # A tile with this many rows is a sliced one.
MIN_TMA_ROWS = 32  # With fewer, TMA saves too few instructions to make up for its slow start.
# The shortest row of a weight's tile: up to this many values share a word of one-byte scales.
MIN_ROW_LENGTH = 128
MAX_VALUES_FOR_A_THREAD = 128  # No more sums fit, since the decoded weights need registers too.
# For the cost model: a warp's instructions in each step, and for each 16 bytes of x that a thread
# loads.
STEP_INSTRUCTIONS, LOAD_INSTRUCTIONS = 100, 5
BARRIER_BYTES = 64  # More than TMA's barriers take.


@triton.jit
def tritongemm_packed(
    a: pointers.View,
    a_index: pointers.View,
    a_tiles: tma.Tiles,
    b: weights.Weight,
    second_b: weights.Weight,
    ending: epilogue.Epilogue,
    schedule: tiles.Schedule,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SLICES: tl.constexpr,
    WARP_MMA: tl.constexpr,
    GATED: tl.constexpr,
    ACROSS: tl.constexpr,
    STAGES: tl.constexpr,
    SLOTS: tl.constexpr,
    CARRY: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Multiply by a quantised W. ACROSS sums down its columns, as the input's gradient does."""
    BLOCK: tl.constexpr = BLOCK_M, BLOCK_N, BLOCK_K
    if schedule.grouped is not None:
        overlap.await_inputs(PDL)
    count, groups = tiles.count(schedule, BLOCK, SLOTS)
    if schedule.grouped == "m" and tl.program_id(0) >= count:
        return
    tile = tiles.place(tl.program_id(0), groups, schedule, BLOCK)
    if a_index is None:
        a_tile = pointers.open_tile(a, tile.source, tile.row, tile.k, BLOCK_M, BLOCK_K)
    else:
        a_rows = pointers.open_gathered(a, a_index, tile.row, tile.end, BLOCK_M)
    acc = tl.zeros((BLOCK_N, BLOCK_M) if SLICES == 1 else (SLICES, BLOCK_N, BLOCK_M), tl.float32)
    total, second_acc, second_total = acc, acc, acc

    if schedule.grouped is None:
        overlap.await_inputs(PDL)
    overlap.release(PDL)  # This can come early, since the blocks share little through L2.
    for step in tl.range(tile.steps, num_stages=STAGES):
        k = tile.k + step * BLOCK_K
        if a_index is not None:
            x = pointers.load_gathered(a_rows, a, k, BLOCK_K)
        elif a_tiles is None:
            x = pointers.load(a_tile, a)
            a_tile = pointers.advance(a_tile, a, 0, BLOCK_K)
        else:
            x = tma.load(a_tiles, tile.source, tile.row, k)
        x = _arranged(x, SLICES, WARP_MMA)
        x = x.T if SLICES == 1 else x.permute(0, 2, 1)
        w = _arranged(_load(b, tile, k, BLOCK, ACROSS), SLICES, WARP_MMA)
        acc = _multiply(w, x, acc)
        if GATED:
            w = _arranged(_load(second_b, tile, k, BLOCK, ACROSS), SLICES, WARP_MMA)
            second_acc = _multiply(w, _aliased(x) if WARP_MMA else x, second_acc)
        if CARRY is not None:  # noqa: SIM102 (Only this one is decided when compiling.)
            if long_sums.is_due(step, tile.steps, CARRY):
                total, acc = long_sums.carry(total, acc)
                second_total, second_acc = long_sums.carry(second_total, second_acc)
    if CARRY is not None:
        acc, second_acc = total + acc, second_total + second_acc
    products = (_product(acc), _product(second_acc)) if GATED else (_product(acc),)
    epilogue.finish(products, ending, tile, tile.column, BLOCK_N)


@triton.jit
def _multiply(w: tl.tensor, x: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """Return acc + w @ x, with an empty instruction that makes the MMA end within its step.

    Triton would leave it running while the next step decodes into the registers that it reads.
    That gives wrong results when an SM is busy (triton-lang/triton#9433).
    """
    acc = arithmetic.multiply(w, x, acc)
    if not arithmetic.INTERPRETING:
        acc = tl.inline_asm_elementwise("", "=f,0", [acc], tl.float32, is_pure=True, pack=1)
    return acc


@triton.jit
def _aliased(x: tl.tensor) -> tl.tensor:
    """Return x through an empty instruction, so that Triton takes it for another tile.

    Triton 3.8 would copy a tile through shared memory for the second of two MMAs that read it.
    A register holds two of x's 16-bit values, hence `pack=2`.
    """
    if not arithmetic.INTERPRETING:
        x = tl.inline_asm_elementwise("", "=r,0", [x], x.dtype, is_pure=True, pack=2)
    return x


@triton.jit
def _load(
    b: weights.Weight, tile: tiles.Tile, k: tl.tensor, BLOCK: tl.constexpr, ACROSS: tl.constexpr
) -> tl.tensor:
    """Load and decode one step's tile of bᵀ."""
    if ACROSS:
        return weights.load(b, tile.source, k, tile.column, BLOCK[2], BLOCK[1]).T
    else:
        return weights.load(b, tile.source, tile.column, k, BLOCK[1], BLOCK[2])


@triton.jit
def _arranged(x: tl.tensor, SLICES: tl.constexpr, WARP_MMA: tl.constexpr) -> tl.tensor:
    """Rearrange a tile, whose columns run along K, for `tl.dot`. No value changes its thread.

    For a warp's own MMA on a decoded tile, Triton deals K out in fours, and not in pairs as the
    hardware takes it. Reordering both operands undoes that. Triton also gives each warp one product
    of a batch, so the slices of K become a batch.
    """
    if WARP_MMA:
        x = x.reshape(x.shape[0], x.shape[1] // 32, 2, 8, 2).permute(0, 1, 3, 2, 4).reshape(x.shape)
    if SLICES > 1:
        x = x.reshape(x.shape[0], SLICES, x.shape[1] // SLICES).permute(1, 0, 2)
    return x


@triton.jit
def _product(acc: tl.tensor) -> tl.tensor:
    return (acc if len(acc.shape) == 2 else tl.sum(acc, axis=0)).T


def _slices(config: Config) -> int:
    return config.warps if config.block_m == SLICED_ROWS else 1


def _is_across(problem: Problem) -> bool:
    return not problem.b.layout.column_major


def _uses_warp_mma(problem: Problem, config: Config) -> bool:
    """Whether each warp runs its own MMA, and not sm_90's warpgroup MMA or tensor memory's."""
    device = problem.device
    return _slices(config) > 1 or not (device.arch == 90 or device.has_tensor_memory)


def _uses_tma(problem: Problem, config: Config) -> bool:
    a = problem.a.layout
    is_possible = a.regular and not a.column_major and len(a.shape) == 3 and not problem.a.index
    return is_possible and problem.device.arch >= 90 and config.block_m >= MIN_TMA_ROWS


def _step_bytes(problem: Problem, config: Config) -> tuple[int, int]:
    """Return the bytes that one step loads of a, and of the weight with its scales."""
    packing = problem.b.packing
    assert packing
    rows, columns = config.block_n, config.block_k
    rows, columns = (columns, rows) if _is_across(problem) else (rows, columns)
    words = columns // math.gcd(packing.word_span or 0, columns) + packing.has_global_scale
    weight = rows * (columns * packing.bits // 8 + words * packing.scales.dtype.itemsize)
    return config.block_m * config.block_k * problem.dtype.itemsize, weight


class Packed(Kernel):
    name = "packed"
    min_arch = 80
    tiles = TILES
    costs = KernelCosts(
        launch_seconds=1.7e-6,
        load_rate=200e9,
        step_gap_seconds=0.2e-6,
        tile_gap_seconds=0.19e-6,
        softness=2,
    )
    reads_packed_weights = True
    gains_from_repacking = False
    can_mirror = False
    blocks_to_fill_an_sm = 6
    has_erratic_splits = True

    def configs(self, problem: Problem) -> list[Config]:
        slow = SLOW_AMONG_EXPERTS if problem.groups and problem.groups.skips_rest else ()
        return [
            replace(config, block_n=config.block_n * problem.products)
            for config in self.listed("sliced") + self.listed("whole")
            if (config.block_m, config.block_n, config.block_k) not in slow
            and (config.block_n >= MIN_ROW_LENGTH or not _is_across(problem))
            and config.block_m * config.block_n * problem.products
            <= MAX_VALUES_FOR_A_THREAD * config.threads
        ]

    def keeps_order(self, problem: Problem, config: Config) -> bool:
        return _slices(config) == 1

    def shared_bytes(self, problem: Problem, config: Config) -> int:
        """Return the larger of what the loop's stages take and what the sums take after it.

        A tile that goes to registers frees its stage at once, and so needs one stage fewer.
        """
        a, weight = _step_bytes(problem, config)
        a_stages = config.stages - _uses_warp_mma(problem, config)
        in_loop = a_stages * a + (config.stages - 1) * weight + BARRIER_BYTES
        if problem.device.has_tensor_memory and _slices(config) == 1:  # Its MMA reads no registers.
            in_loop += 2 * config.block_n * config.block_k * problem.dtype.itemsize
        sums = config.block_m * config.block_n * _slices(config)
        return max(in_loop, sums * problem.accumulator.itemsize)

    def profile(self, problem: Problem, config: Config) -> Work:
        packing, costs = problem.b.packing, problem.device.costs
        assert packing
        (a, weight), area = _step_bytes(problem, config), config.block_n * config.block_k
        decoding = area / 2 / WARP_THREADS * packing.instructions
        loads = 0 if _uses_tma(problem, config) else a / VECTOR_BYTES / WARP_THREADS
        loads *= 1 if problem.a.layout.regular else costs.irregular_load_slowdown
        waiting_for_mma = 2 * config.block_m * area / costs.mma_rate * costs.instruction_rate
        step = decoding + loads * LOAD_INSTRUCTIONS + config.warps * STEP_INSTRUCTIONS
        return Work(
            instructions=config.steps(problem) * (step + waiting_for_mma),
            cache_lines=0,
            l2_bytes=config.steps(problem) * (a + weight),
            values=config.block_m * config.block_n * _slices(config) // config.threads,
        )

    def program(self, problem: Problem, config: Config) -> Program:
        a, block_n = problem.a.layout, config.block_n // problem.products
        row_length = block_n if _is_across(problem) else config.block_k
        uses_tma = _uses_tma(problem, config)
        arguments = {
            "a": pointers.view(a),
            "a_index": pointers.row_index(problem.a.index),
            "a_tiles": tma.tiles(a, config.block_m, config.block_k) if uses_tma else None,
            "b": weights.argument(problem.b, row_length),
            "second_b": problem.second_b and weights.argument(problem.second_b, row_length),
            "ending": epilogue.argument(problem),
            **tiles.arguments(problem, config),
            "BLOCK_M": config.block_m,
            "BLOCK_N": block_n,
            "BLOCK_K": config.block_k,
            "SLICES": _slices(config),
            "WARP_MMA": _uses_warp_mma(problem, config),
            "GATED": problem.second_b is not None,
            "ACROSS": _is_across(problem),
            "STAGES": config.stages,
            "CARRY": long_sums.period(problem, config),
            "PDL": overlap.is_available(problem.device),
        }
        # Even one step stays a loop: only in a loop does Triton decode in the MMA's layout.
        steps = Integer(config.steps(problem))
        arguments["schedule"] = tiles.schedule(problem, config)._replace(steps=steps)
        blocks = config.most_tiles(problem)
        return [Launch(tritongemm_packed, arguments, blocks, config.warps, config.stages)]
