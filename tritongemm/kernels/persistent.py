"""Resident blocks that walk over the tiles and load through TMA: sm_90 and later."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from tritongemm.kernels import block_scales, epilogue, overlap, paired, repack, tiles, tma
from tritongemm.kernels.arithmetic import ACCUMULATORS, multiply
from tritongemm.kernels.launch import Launch, Program, Steps
from tritongemm.problem import SCALE_BLOCK, Config, Extras, Operand, Problem

MIN_ARCH = 90
# By bytes in an element: block_m, block_n, block_k, stages, warps.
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
        (128, 192, 64, 4, 4),
        (128, 128, 64, 5, 4),
        (128, 128, 64, 3, 4),
        (128, 64, 64, 3, 4),  # The one that fits the 99 KB of sm_120.
        (64, 320, 64, 4, 4),
        (64, 256, 64, 5, 4),
        (64, 192, 64, 6, 4),
        (64, 128, 128, 4, 4),
        (64, 128, 64, 4, 4),
        (64, 64, 128, 6, 4),
        (64, 64, 128, 3, 4),
        (64, 32, 128, 8, 4),
        (64, 32, 128, 4, 4),
        (64, 16, 128, 5, 4),
        (64, 16, 256, 5, 4),
    ],
    4: [(128, 256, 32, 4, 8), (64, 128, 64, 4, 4), (64, 64, 64, 6, 4)],
}
STORE_BYTES = 256  # The widest row of a tile that is stored at once.


@triton.jit
def tritongemm_persistent(
    a: tl.tensor_descriptor,
    b: tl.tensor_descriptor,
    b_extra: tl.tensor_descriptor,
    outs: tl.tuple,
    flipped: tl.tensor,
    operands: tl.tuple,
    extras: Extras,
    alpha: tl.float64,
    beta: tl.float64,
    form: epilogue.Form,
    walk: tiles.Walk,
    heads: tl.tuple,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    EXTRA_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STORE_N: tl.constexpr,
    A_T: tl.constexpr,
    B_T: tl.constexpr,
    FLATTEN: tl.constexpr,
    STAGES: tl.constexpr,
    SLOTS: tl.constexpr,
    ACCUMULATOR: tl.constexpr,
    PRECISION: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A tile is BLOCK_N + EXTRA_N wide, since Triton's tensors come only in powers of two."""
    GATED: tl.constexpr = extras.up is not None
    BLOCK: tl.constexpr = BLOCK_M, BLOCK_N // 2 if GATED else BLOCK_N + EXTRA_N, BLOCK_K
    overlap.prefetch(operands, heads, PDL)
    overlap.await_inputs(PDL)
    count, groups = tiles.count(extras.offsets, walk, form.out, BLOCK, SLOTS)
    for index in tl.range(tl.program_id(0), count, tl.num_programs(0), flatten=FLATTEN):
        tile = tiles.place(index, extras.offsets, groups, walk, form.out, BLOCK)
        left, right = tile.column, tile.column + BLOCK_N
        acc = tl.zeros((BLOCK_M, BLOCK_N), ACCUMULATOR)
        if EXTRA_N > 0:
            extra = tl.zeros((BLOCK_M, EXTRA_N), ACCUMULATOR)
        tl.assume(tile.steps > 0)
        # Naming the stages pipelines every load in the loop, and so the scales of blocks.
        for step in tl.range(tile.steps, num_stages=STAGES):
            k = tile.k + step * BLOCK_K
            x = tma.load(a, tile.source, tile.row, k, A_T, tile.end)
            y = tma.load(b, tile.source, k, left, B_T, tile.end)
            if EXTRA_N > 0:
                z = tma.load(b_extra, tile.source, k, right, B_T, tile.end)
                scale = block_scales.load(extras, form, tile.row, right, k, extra)
                extra = multiply(x, z, extra, PRECISION, scale)
            # The wide MMA goes last: it keeps the tensor cores busy while the next loads issue.
            scale = block_scales.load(extras, form, tile.row, left, k, acc)
            acc = multiply(x, y, acc, PRECISION, scale)
        if heads is not None:  # This is the block's only tile.
            overlap.release(PDL)
        if GATED:
            gate, up = paired.separate(acc, flipped)
            epilogue.finish(gate, up, outs, extras, (alpha, beta), form, tile, left, STORE_N)
        else:
            epilogue.finish(acc, None, outs, extras, (alpha, beta), form, tile, left, STORE_N)
        if EXTRA_N > 0:
            epilogue.finish(extra, None, outs, extras, (alpha, beta), form, tile, right, STORE_N)
    overlap.release(PDL)


def configs(problem: Problem) -> list[Config]:
    a, b, size = problem.a, problem.b, problem.a.dtype.itemsize
    legal = (
        len(a.shape) == 3
        and (size <= 2 or problem.precision == "tf32")
        and a.regular
        and b.regular
        and not repack.moves(problem)
    )
    if problem.ragged:
        legal &= max(problem.m, problem.k) <= tma.MAX_RAGGED.value
    if problem.ragged == "k":  # The operands then cross K, as only 16-bit ones may.
        legal &= size == 2
    configs = [Config("persistent", *tile) for tile in TILES[size]] if legal else []
    return [c for c in configs if not problem.extras.up or c.block_n in paired.WIDTHS]


def widths(problem: Problem, config: Config) -> tuple[int, int, int]:
    """The two powers of two that make up a tile's width, and the width of one store."""
    main = 1 << config.block_n.bit_length() - 1
    if problem.promotes:
        main = min(main, SCALE_BLOCK)  # A step's own sum needs registers too.
    extra = config.block_n - main
    widest = STORE_BYTES // problem.out.dtype.itemsize
    return main, extra, min(64 if extra else max(main // 2, 64), main // problem.products, widest)


def is_flattened(problem: Problem, config: Config) -> bool:
    """Whether the loops over tiles and over K are one pipeline.

    The next tile then loads while this one is stored. With two accumulators in such a loop, ptxas
    would run the MMAs one at a time. A promoted sum has no registers to spare for it.
    """
    return widths(problem, config)[1] == 0 and not problem.promotes


def shared_bytes(problem: Problem, config: Config) -> int:
    main, _, store = widths(problem, config)
    stage = (config.block_m + config.block_n) * config.block_k * problem.a.dtype.itemsize
    bias, residual, _, scale, _, _, saved = problem.extras
    sizes = {x.dtype.itemsize for x in (problem.out, saved) if x}
    staging = config.block_m * store * sum(sizes)
    if problem.device.has_tensor_memory:  # Triton takes up to half as much again there.
        staging += staging // 2
    if addends := [x for x in (bias, residual, problem.precision != "blocks" and scale) if x]:
        # They change layout on their way to the accumulator, in memory that only a flattened
        # loop cannot also use for staging.
        change = 4 * max(main, config.block_m)
        if any(x.is_full for x in addends):
            change = 4096 * config.warps
        staging = staging + change if is_flattened(problem, config) else max(staging, change)
    if problem.precision == "blocks":
        stage += 4 * max(config.block_m, main) + 16
    barriers = 256
    return config.stages * stage + staging + barriers


def copies(problem: Problem) -> list[Operand]:
    return []


def build(problem: Problem, config: Config) -> Program:
    device, block_m, block_k = problem.device, config.block_m, config.block_k
    main, extra, store = widths(problem, config)
    # Each resident block also costs the SM 1 KB of shared memory.
    resident = (device.shared_bytes + 1024) // (shared_bytes(problem, config) + 1024)
    walk = tiles.walk(problem, config)
    blocks = min(walk.tiles, device.sms * resident)
    heads = overlap.heads(problem, config) if blocks == walk.tiles else None
    launch = Launch(
        tritongemm_persistent,
        device,
        blocks,
        warps=config.warps,
        stages=config.stages,
        form=epilogue.form(problem),
        walk=walk,
        heads=heads,
        BLOCK_M=block_m,
        BLOCK_N=main,
        EXTRA_N=extra,
        BLOCK_K=block_k,
        STORE_N=store,
        A_T=problem.a.column_major,
        B_T=problem.b.column_major,
        FLATTEN=is_flattened(problem, config),
        STAGES=config.stages if problem.precision == "blocks" else None,
        SLOTS=tiles.slots(problem),
        ACCUMULATOR=ACCUMULATORS[problem.accumulator],
        PRECISION=problem.precision,
    )
    in_rows = problem.ragged == "m"
    along_k = {"ragged": problem.ragged == "k", "tf32": problem.precision == "tf32"}
    a_tiling = tma.tiling(problem.a, block_m, block_k, **along_k)
    b_tiling, b_extra = (tma.tiling(problem.b, block_k, w, **along_k) for w in (main, extra))
    results = problem.out, problem.extras.saved or problem.out
    # TMA cannot end a group along a row in memory.
    by_tma = all(x.regular for x in results) and not (in_rows and problem.out.column_major)
    out_tiling, saved_tiling = (tma.tiling(x, block_m, store, ragged=in_rows) for x in results)

    def program(a: Tensor, b: Tensor, out: Tensor, extras: Extras, *scalars: float) -> Steps:
        weights, flipped = (b_tiling, b), None
        if extras.up is not None:
            weights, flipped = paired.join(problem.b, b_tiling, b, extras.up)
        loads = (a_tiling, a), weights, (b_extra, b) if extra else None
        outs: Any = out, extras.saved
        if by_tma:
            outs = (out_tiling, out), None if extras.saved is None else (saved_tiling, extras.saved)
        return [(launch, (*loads, outs, flipped, heads and (a, b, extras.up), extras, *scalars))]

    return program
