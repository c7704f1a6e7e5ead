"""Resident blocks that walk over the tiles and load through TMA: sm_90 and later."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritongemm.kernels import copies, edges
from tritongemm.kernels.device import (
    arithmetic,
    epilogue,
    long_sums,
    overlap,
    paired,
    pointers,
    scaling,
    tiles,
    tma,
)
from tritongemm.kernels.kernel import Kernel, Profile, flops_rate, stage_bytes
from tritongemm.spec.config import Config
from tritongemm.spec.device import KernelCosts
from tritongemm.spec.layout import COLUMNS, ROWS, Layout
from tritongemm.spec.operand import SCALE_BLOCK
from tritongemm.spec.problem import Problem
from tritongemm.spec.program import Launch, Program

# By bytes in an element: block_m, block_n, block_k, stages, warps. No width ends in a part of 8:
# on Triton 3.6, a block with several such tiles gave wrong sums.
TILES = {
    1: [
        (128, 256, 128, 4, 8),
        (128, 128, 128, 3, 4),
        (64, 128, 128, 4, 4),
        (64, 32, 128, 4, 4),  # The one that fits the 99 KB of sm_120.
        (64, 32, 256, 4, 4),
        (64, 32, 256, 8, 4),
    ],
    2: [
        (128, 256, 64, 4, 8),
        (128, 256, 64, 3, 8),
        (128, 192, 64, 5, 4),
        (128, 128, 64, 5, 4),
        (128, 128, 64, 5, 8),  # The largest with registers for a long sum's total.
        (128, 128, 64, 3, 4),
        (128, 64, 64, 3, 4),  # The one that fits the 99 KB of sm_120.
        (64, 320, 64, 4, 4),
        (64, 288, 64, 5, 4),
        (64, 256, 64, 5, 4),
        (64, 192, 64, 7, 4),
        (64, 160, 128, 4, 4),
        (64, 144, 128, 4, 4),
        (64, 128, 128, 4, 4),
        (64, 128, 64, 4, 4),
        (64, 96, 128, 5, 4),
        (64, 64, 128, 6, 4),
        (64, 64, 128, 3, 4),
        (64, 32, 128, 8, 4),
        (64, 32, 128, 4, 4),
        (64, 16, 128, 5, 4),
        (64, 16, 256, 5, 4),
    ],
    4: [(128, 256, 32, 4, 8), (64, 128, 64, 4, 4), (64, 64, 64, 6, 4)],
    # These are for 16-bit operands too. Three share an SM, so one multiplies while another reduces.
    "reducing": [(128, 128, 64, 2, 4)],
}
STORE_BYTES = 256  # The widest row of a tile that is stored at once.
MIN_STORE_WIDTH = 64  # One cache line of 16-bit values.
MAX_PREFETCHING_TILE = 128 * 128  # A larger one is never a short launch, and lacks the registers.
BARRIER_BYTES = 256  # More than a pipeline's barriers take.
BLOCK_OVERHEAD_BYTES = 1024  # The shared memory that each resident block costs its SM besides.


@triton.jit
def tritongemm_persistent(
    a: tma.Tiles,
    a_index: pointers.View,
    b: tma.Tiles,
    b_extra: tma.Tiles,
    flipped: tl.tensor,
    a_scales: scaling.Scales,
    b_scales: scaling.Scales,
    ending: epilogue.Epilogue,
    extra_ending: epilogue.Epilogue,
    mirror: epilogue.Epilogue,
    schedule: tiles.Schedule,
    row_end: tl.tensor,
    column_end: tl.tensor,
    prefetches: tl.tuple,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    EXTRA_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STORE_N: tl.constexpr,
    EXTRA_STORE_N: tl.constexpr,
    FLATTEN: tl.constexpr,
    STAGES: tl.constexpr,
    TILE_STAGES: tl.constexpr,
    SLOTS: tl.constexpr,
    CARRY: tl.constexpr,
    ACCUMULATOR: tl.constexpr,
    SUMMING: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Compute tiles that are BLOCK_N + EXTRA_N wide, since Triton's tensors are powers of two.

    TMA cannot gather rows, so with an index `a` is a `pointers.View`.
    """
    PAIRED: tl.constexpr = flipped is not None
    BLOCK: tl.constexpr = BLOCK_M, BLOCK_N // 2 if PAIRED else BLOCK_N + EXTRA_N, BLOCK_K
    overlap.prefetch(prefetches, PDL)
    overlap.await_inputs(PDL)
    count, groups = tiles.count(schedule, BLOCK, SLOTS)
    first, stride = tl.program_id(0), tl.num_programs(0)
    for index in tl.range(first, count, stride, flatten=FLATTEN, num_stages=TILE_STAGES):
        tile = tiles.place(index, groups, schedule, BLOCK)
        if row_end is not None:
            tile = tiles.at_row(tile, tl.minimum(tile.row, row_end - BLOCK_M))
        left, right = tile.column, tile.column + BLOCK_N
        if column_end is not None:  # In a matrix narrower than the tile, the two parts overlap.
            left = tl.maximum(tl.minimum(left, column_end - (BLOCK_N + EXTRA_N)), 0)
            right = tl.minimum(right, column_end - EXTRA_N)
        acc = tl.zeros((BLOCK_M, BLOCK_N), ACCUMULATOR)
        total = acc
        if EXTRA_N > 0:
            extra = tl.zeros((BLOCK_M, EXTRA_N), ACCUMULATOR)
            extra_total = extra
        if a_index is not None:
            a_rows = pointers.open_gathered(a, a_index, tile.row, tile.end, BLOCK_M)
        tl.assume(tile.steps > 0)
        for step in tl.range(tile.steps, num_stages=STAGES):
            k = tile.k + step * BLOCK_K
            if a_index is None:
                x = tma.load(a, tile.source, tile.row, k, tile.end)
            else:
                x = pointers.load_gathered(a_rows, a, k, BLOCK_K)
            y = tma.load(b, tile.source, k, left, tile.end)
            scale = scaling.scale(a_scales, b_scales, tile.row, left, k, acc)
            if EXTRA_N > 0:
                z = tma.load(b_extra, tile.source, k, right, tile.end)
                extra_scale = scaling.scale(a_scales, b_scales, tile.row, right, k, extra)
                extra = arithmetic.multiply(x, z, extra, SUMMING, extra_scale)
            # The wide MMA goes last: it keeps the tensor cores busy while the next loads issue.
            acc = arithmetic.multiply(x, y, acc, SUMMING, scale)
            if CARRY is not None:  # noqa: SIM102 (Only this one is decided when compiling.)
                if long_sums.is_due(step, tile.steps, CARRY):
                    total, acc = long_sums.carry(total, acc)
                    if EXTRA_N > 0:
                        extra_total, extra = long_sums.carry(extra_total, extra)
        overlap.release_if_short(prefetches, PDL)  # With a head start, a block has only one tile.
        if CARRY is not None:
            acc += total
            if EXTRA_N > 0:
                extra += extra_total
        if PAIRED:
            epilogue.finish(paired.separate(acc, flipped), ending, tile, left, STORE_N)
        else:
            epilogue.finish((acc,), ending, tile, left, STORE_N)
            epilogue.finish_mirrored(acc, mirror, tile, schedule.m, STORE_N)
        if EXTRA_N > 0:
            epilogue.finish((extra,), extra_ending, tile, right, EXTRA_STORE_N)
    overlap.release(PDL)


class Widths(NamedTuple):
    main: int  # This and `extra` are the two powers of two that make up a tile's width.
    extra: int
    store: int  # The columns in one store of the main part.
    extra_store: int


def _main_width(problem: Problem, config: Config) -> int:
    main = 1 << config.block_n.bit_length() - 1
    return min(main, SCALE_BLOCK) if problem.promotes else main  # A step's sum needs registers too.


def _stores_borrow_the_pipeline(config: Config) -> bool:
    """Whether the stores go through the memory of the stages, which is idle by then.

    A tile of an odd width then needs only two or three stores, and has room for another stage.
    """
    return config.block_n.bit_count() > 1


def _widths(problem: Problem, config: Config) -> Widths:
    main = _main_width(problem, config)
    extra = config.block_n - main
    # Each store waits for the one before, so fewer are faster. But a buffer of their own has to be
    # narrow, to leave the shared memory for the stages.
    if _stores_borrow_the_pipeline(config):
        store = main
    else:
        store = MIN_STORE_WIDTH if extra else max(main // 2, MIN_STORE_WIDTH)
    moved = *problem.epilogue.whole, *problem.epilogue.whole_inputs
    widest = STORE_BYTES // max((x.dtype.itemsize for x in moved), default=1)
    store = min(store, main // problem.products, widest)
    store = problem.epilogue.formula.parts.get(COLUMNS, store)  # A piece is then one part.
    return Widths(main, extra, store, extra_store=min(extra, store))


def _is_flattened(problem: Problem, config: Config) -> bool:
    """Whether the loops over tiles and over K are one pipeline.

    The next tile then loads while this one is stored. With two accumulators in such a loop, ptxas
    would run the MMAs one at a time. A promoted sum has no registers to spare for it.
    """
    is_one_sum = not (problem.promotes or long_sums.period(problem, config))
    return _main_width(problem, config) == config.block_n and is_one_sum


def _holds_a_pair(problem: Problem, config: Config) -> bool:
    return config.block_n in paired.WIDTHS and not _widths(problem, config).extra


class Persistent(Kernel):
    name = "persistent"
    min_arch = 90
    tiles = TILES
    costs = KernelCosts(
        launch_seconds=2.4e-6, load_rate=100e9, step_gap_seconds=9e-9, tile_gap_seconds=8.7e-9
    )

    def configs(self, problem: Problem) -> list[Config]:
        size = problem.dtype.itemsize
        legal = (
            len(problem.a.layout.shape) == 3
            and (size <= 2 or problem.arithmetic == "tf32")
            and not any(copies.badly_laid_out(problem))
        )
        if problem.groups:
            legal &= max(problem.m, problem.k) <= tma.MAX_GROUPED.value
        # Only 16-bit operands may cross K, and only TMA rounds float32 to TF32.
        if problem.grouped == "k" or problem.a.index:
            legal &= size == 2
        only_reduces = size == 2 and not problem.epilogue.whole
        return [
            config
            for config in (self.listed(size) + self.listed("reducing") * only_reduces) * legal
            if (not problem.second_b or _holds_a_pair(problem, config))
            and scaling.fit(problem, config, mma_width=_main_width(problem, config))
        ]

    def gains_from_peeling(self, config: Config) -> bool:
        """Only large tiles gain: small ones waste little of a wave, and odd widths fill one."""
        return config.block_m * config.block_n >= 128 * 128 and config.block_n.bit_count() == 1

    def shared_bytes(self, problem: Problem, config: Config) -> int:
        widths, stage = _widths(problem, config), stage_bytes(problem, config)
        longer_side = max(config.block_m, widths.main)
        if problem.scales_each_step:  # A float32 for each line, and a vector for the other's scale.
            stage += 4 * longer_side + 16
        # Outputs of one dtype take turns in one buffer.
        dtypes = {x.dtype for x in problem.epilogue.whole}
        staging = config.block_m * widths.store * sum(dtype.itemsize for dtype in dtypes)
        if problem.triangular and widths.store != config.block_m:  # A transpose has another shape.
            staging *= 2
        if problem.device.has_tensor_memory:  # Triton takes up to half as much again there.
            staging += staging // 2
            if problem.epilogue.formula.parts:  # Triton may stage the whole accumulator.
                staging += config.block_m * widths.main * torch.float32.itemsize
        if ROWS in problem.epilogue.formula.parts:  # Each warp's results go through to the others.
            staging += config.warps * widths.main * torch.int64.itemsize
        elif problem.epilogue.formula.parts:
            staging += config.block_m * torch.int64.itemsize
        if problem.epilogue.inputs:
            # Inputs change layout in shared memory on their way to the accumulator. A vector goes
            # whole, in float32, and a tile takes 4 KB for each warp. The stores' staging can reuse
            # that memory, except in a flattened loop.
            change = 4096 * config.warps if problem.epilogue.whole_inputs else 4 * longer_side
            staging = staging + change if _is_flattened(problem, config) else max(staging, change)
        pipeline, borrows = config.stages * stage, _stores_borrow_the_pipeline(config)
        return (max(pipeline, staging) if borrows else pipeline + staging) + BARRIER_BYTES

    def profile(self, problem: Problem, config: Config) -> Profile:
        return Profile(
            problem.a.layout,
            problem.b.layout,
            flops_rate(problem, tf32_from_shared_memory=True),
            uses_tma=True,
            moves_last_row=edges.can_move(problem, ROWS),
            moves_last_column=edges.can_move(problem, COLUMNS),
            stays_resident=True,
            overlaps_tiles=_is_flattened(problem, config),
        )

    def program(self, problem: Problem, config: Config) -> Program:
        device, widths, grid = problem.device, _widths(problem, config), config.grid(problem)
        needed = self.shared_bytes(problem, config) + BLOCK_OVERHEAD_BYTES
        resident = (device.shared_bytes + BLOCK_OVERHEAD_BYTES) // needed
        count = config.most_tiles(problem)
        blocks = min(count, device.sms * resident)
        # With so few rows or columns of tiles, DRAM sets the pace.
        head_start = blocks == count and (overlap.is_short(problem) or min(grid) <= 2)
        is_large = config.block_m * config.block_n > MAX_PREFETCHING_TILE

        def loads(layout: Layout, rows: int, columns: int) -> tma.Tiles:
            grouped, tf32 = problem.grouped == "k", problem.arithmetic == "tf32"
            return tma.tiles(layout, rows, columns, grouped=grouped, tf32=tf32)

        a, index = problem.a.layout, problem.a.index
        b, flipped = loads(problem.b.layout, config.block_k, widths.main), None
        if problem.second_b:
            b, flipped = paired.join(b, problem.second_b.layout)
        b_extra = extra_ending = None
        if widths.extra:
            b_extra = loads(problem.b.layout, config.block_k, widths.extra)
            extra_ending = epilogue.argument(problem, (config.block_m, widths.extra_store))
        arguments = {
            "a": pointers.view(a) if index else loads(a, config.block_m, config.block_k),
            "a_index": pointers.row_index(index),
            "b": b,
            "b_extra": b_extra,
            "flipped": flipped,
            **scaling.arguments(problem, config),
            "ending": epilogue.argument(problem, tma_block=(config.block_m, widths.store)),
            "extra_ending": extra_ending,
            "mirror": epilogue.mirrored(problem, tma_block=(config.block_m, widths.store)),
            **tiles.arguments(problem, config),
            "row_end": edges.end(problem, ROWS, config.block_m, config.block_m),
            "column_end": edges.end(problem, COLUMNS, config.block_n, widths.main),
            "prefetches": None if is_large else overlap.prefetches(problem, head_start),
            "BLOCK_M": config.block_m,
            "BLOCK_N": widths.main,
            "EXTRA_N": widths.extra,
            "BLOCK_K": config.block_k,
            "STORE_N": widths.store,
            "EXTRA_STORE_N": widths.extra_store,
            "FLATTEN": _is_flattened(problem, config),
            # With one stage in the loop over tiles, Triton keeps no buffer for the stores.
            "TILE_STAGES": 1 if _stores_borrow_the_pipeline(config) else None,
            "CARRY": long_sums.period(problem, config),
            **arithmetic.arguments(problem),
            "PDL": overlap.is_available(device),
        }
        return [Launch(tritongemm_persistent, arguments, blocks, config.warps, config.stages)]
