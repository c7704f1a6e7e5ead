"""One block for each tile, through pointers: any shape, any strides, sm_80 and later."""

import triton
import triton.language as tl

from tritongemm.compat import compiler
from tritongemm.kernels.device import (
    arithmetic,
    epilogue,
    long_sums,
    overlap,
    pointers,
    scaling,
    tiles,
)
from tritongemm.kernels.device.pointers import View
from tritongemm.kernels.kernel import Kernel, Profile, flops_rate, stage_bytes
from tritongemm.spec.config import Config
from tritongemm.spec.device import KernelCosts
from tritongemm.spec.problem import Problem
from tritongemm.spec.program import Launch, Program

# By bytes in an element: block_m, block_n, block_k, stages, warps, unroll. The large 8-bit and
# 16-bit tiles are for GPUs without TMA.
TILES = {
    1: [
        (128, 128, 128, 3, 8, 1),
        (64, 64, 128, 3, 4, 1),
        (64, 32, 128, 4, 4, 2),
    ],
    2: [
        (128, 256, 64, 3, 8, 1),
        (128, 128, 64, 3, 8, 1),
        (64, 64, 64, 4, 4, 1),
        (64, 32, 128, 4, 4, 1),
        (64, 32, 128, 6, 4, 1),
        (64, 32, 64, 4, 4, 2),
        (64, 16, 128, 3, 4, 1),
        (32, 32, 32, 2, 2, 1),
        (64, 128, 64, 4, 4, 1),
        (32, 64, 32, 2, 4, 1),
        (16, 32, 64, 3, 4, 1),
        (16, 16, 16, 2, 1, 1),
    ],
    4: [
        (128, 64, 32, 3, 4, 1),
        (64, 64, 32, 3, 4, 1),
        (32, 32, 32, 3, 4, 1),
        (16, 64, 16, 3, 4, 1),
        (16, 32, 32, 3, 4, 1),
        (16, 16, 64, 3, 4, 1),
        (16, 16, 16, 2, 1, 1),
    ],
    8: [(64, 64, 16, 3, 2, 1), (64, 32, 16, 4, 2, 1), (32, 32, 32, 3, 4, 1)],
    # For 16-bit groups of a few rows each, as in decoding. They keep many bytes of b in flight.
    "short groups": [
        (16, 32, 256, 3, 2, 1),
        (16, 64, 128, 4, 4, 1),
        (16, 64, 256, 3, 4, 1),
        (16, 128, 128, 3, 4, 1),
    ],
}
MIN_WIDTH = 16  # The narrowest tile that `tl.dot` takes.
MAX_PREFETCHING_FLOAT64_WIDTH = 32  # A wider tile has no registers to spare for prefetching.
INVARIANT_BLOCK_K = 32  # The FMA loop sums each step apart, so its steps must be of one length.


@triton.jit
def tritongemm_general(
    a: View,
    a_index: View,
    b: View,
    second_b: View,
    a_scales: scaling.Scales,
    b_scales: scaling.Scales,
    ending: epilogue.Epilogue,
    mirror: epilogue.Epilogue,
    schedule: tiles.Schedule,
    prefetches: tl.tuple,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    UNROLL: tl.constexpr,
    STAGES: tl.constexpr,
    SLOTS: tl.constexpr,
    CARRY: tl.constexpr,
    ACCUMULATOR: tl.constexpr,
    SUMMING: tl.constexpr,
    RELEASES_EARLY: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    BLOCK: tl.constexpr = BLOCK_M, BLOCK_N, BLOCK_K * UNROLL
    if schedule.grouped is not None:
        overlap.await_inputs(PDL)
    if RELEASES_EARLY:
        overlap.release(PDL)
    count, groups = tiles.count(schedule, BLOCK, SLOTS)
    if schedule.grouped == "m" and tl.program_id(0) >= count:
        return
    tile = tiles.place(tl.program_id(0), groups, schedule, BLOCK)
    if schedule.grouped == "k":
        a = View(a.base, (a.shape[0], a.shape[1], tile.end), a.strides)
        b = View(b.base, (b.shape[0], tile.end, b.shape[2]), b.strides)
    if a_index is None:
        a_tile = pointers.open_tile(a, tile.source, tile.row, tile.k, BLOCK_M, BLOCK_K)
    else:
        a_rows = pointers.open_gathered(a, a_index, tile.row, tile.end, BLOCK_M)
    b_tile = pointers.open_tile(b, tile.source, tile.k, tile.column, BLOCK_K, BLOCK_N)
    acc = tl.zeros((BLOCK_M, BLOCK_N), ACCUMULATOR)
    total, second_acc, second_total = acc, acc, acc
    if second_b is not None:
        second_tile = pointers.open_tile(
            second_b, tile.source, tile.k, tile.column, BLOCK_K, BLOCK_N
        )

    overlap.prefetch(prefetches, PDL)
    if schedule.grouped is None:
        overlap.await_inputs(PDL)
    overlap.release_if_short(prefetches, PDL)
    # num_stages makes this loop a pipeline: later tiles load into shared memory meanwhile.
    for step in tl.range(tile.steps, num_stages=STAGES):
        for part in tl.static_range(UNROLL):
            k = tile.k + (step * UNROLL + part) * BLOCK_K
            scale = scaling.scale(a_scales, b_scales, tile.row, tile.column, k, acc)
            if a_index is None:
                x = _rounded(pointers.load(a_tile, a), SUMMING)
            else:
                x = _rounded(pointers.load_gathered(a_rows, a, k, BLOCK_K), SUMMING)
            y = _rounded(pointers.load(b_tile, b), SUMMING)
            acc = arithmetic.multiply(x, y, acc, SUMMING, scale)
            if a_index is None:
                a_tile = pointers.advance(a_tile, a, 0, BLOCK_K)
            b_tile = pointers.advance(b_tile, b, BLOCK_K, 0)
            if second_b is not None:
                y = _rounded(pointers.load(second_tile, second_b), SUMMING)
                second_acc = arithmetic.multiply(x, y, second_acc, SUMMING)
                second_tile = pointers.advance(second_tile, second_b, BLOCK_K, 0)
        if CARRY is not None:  # noqa: SIM102 (Only this one is decided when compiling.)
            if long_sums.is_due(step, tile.steps, CARRY):
                total, acc = long_sums.carry(total, acc)
                second_total, second_acc = long_sums.carry(second_total, second_acc)
    overlap.release(PDL)
    if CARRY is not None:
        acc, second_acc = total + acc, second_total + second_acc
    if second_b is None:
        epilogue.finish((acc,), ending, tile, tile.column, BLOCK_N)
        epilogue.finish_mirrored(acc, mirror, tile, schedule.m, BLOCK_N)
    else:
        epilogue.finish((acc, second_acc), ending, tile, tile.column, BLOCK_N)


@triton.jit
def _rounded(values: tl.tensor, SUMMING: tl.constexpr) -> tl.tensor:
    return arithmetic.round_to_tf32(values) if SUMMING == "tf32" else values


class General(Kernel):
    name = "general"
    min_arch = 80
    tiles = TILES
    costs = KernelCosts(
        launch_seconds=0.92e-6,
        load_rate=88e9,
        step_gap_seconds=9.2e-9,
        tile_gap_seconds=82e-9,
        softness=3.4,
        wide_element_slowdown=4.6,
    )

    def configs(self, problem: Problem) -> list[Config]:
        # ptxas 12.8 miscompiles two MMAs whose tiles take turns in one buffer, in unlike layouts.
        second = problem.second_b
        if second and second.layout.strides != problem.b.layout.strides and problem.k:
            return []
        can_unroll = compiler.CHAINS_MMAS_IN_TENSOR_MEMORY or not problem.device.has_tensor_memory
        size = problem.dtype.itemsize
        short_groups = self.listed("short groups") if problem.grouped == "m" and size == 2 else []
        return [
            config
            for config in self.listed(size) + short_groups
            if config.block_n >= MIN_WIDTH * problem.products
            and (config.unroll == 1 or can_unroll)
            and scaling.fit(problem, config, mma_width=config.block_n)
        ]

    def keeps_order(self, problem: Problem, config: Config) -> bool:
        return super().keeps_order(problem, config) or config.block_k == INVARIANT_BLOCK_K

    def shared_bytes(self, problem: Problem, config: Config) -> int:
        return config.stages * stage_bytes(problem, config)

    def profile(self, problem: Problem, config: Config) -> Profile:
        # From sm_90, an operand that was rounded in registers takes a detour to the MMA.
        rate = flops_rate(problem, tf32_from_shared_memory=problem.device.arch < 90)
        head_start = overlap.is_short(problem) and overlap.depth(problem) > 0
        return Profile(problem.a.layout, problem.b.layout, rate, gains_head_start=head_start)

    def program(self, problem: Problem, config: Config) -> Program:
        blocks = config.most_tiles(problem)
        head_start = blocks <= problem.device.sms and overlap.is_short(problem)
        is_full = problem.dtype.itemsize == 8 and config.block_n > MAX_PREFETCHING_FLOAT64_WIDTH
        arguments = {
            "a": pointers.view(problem.a.layout),
            "a_index": pointers.row_index(problem.a.index),
            "b": pointers.view(problem.b.layout),
            "second_b": problem.second_b and pointers.view(problem.second_b.layout),
            **scaling.arguments(problem, config),
            "ending": epilogue.argument(problem),
            "mirror": epilogue.mirrored(problem),
            **tiles.arguments(problem, config),
            "prefetches": None if is_full else overlap.prefetches(problem, head_start),
            "BLOCK_M": config.block_m,
            "BLOCK_N": config.block_n // problem.products,
            "BLOCK_K": config.block_k,
            "UNROLL": config.unroll,
            "CARRY": long_sums.period(problem, config),
            **arithmetic.arguments(problem),
            # Such tiles share little through L2, and the next launch of a decoding step is short.
            "RELEASES_EARLY": config in self.listed("short groups"),
            "PDL": overlap.is_available(problem.device),
        }
        return [Launch(tritongemm_general, arguments, blocks, config.warps, config.stages)]
