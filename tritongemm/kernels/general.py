"""One block for each tile, through pointers: any shape, any strides, sm_80 and later."""

import triton
import triton.language as tl

from tritongemm.kernels import block_scales, epilogue, overlap, pointers, tiles
from tritongemm.kernels.arithmetic import ACCUMULATORS, multiply, round_to_tf32
from tritongemm.kernels.launch import Launch, Program, View, view
from tritongemm.problem import Config, Extras, Operand, Problem

MIN_ARCH = 80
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
        (64, 16, 128, 6, 4, 1),
        (32, 32, 32, 2, 2, 1),
    ],
    4: [
        (128, 64, 32, 3, 4, 1),
        (64, 64, 32, 3, 4, 1),
        (32, 32, 32, 3, 4, 1),
    ],
    8: [(64, 64, 16, 3, 2, 1), (64, 32, 16, 4, 2, 1), (32, 32, 32, 3, 4, 1)],
}


@triton.jit
def tritongemm_general(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    extras: Extras,
    alpha: tl.float64,
    beta: tl.float64,
    a_view: View,
    b_view: View,
    form: epilogue.Form,
    walk: tiles.Walk,
    heads: tl.tuple,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    UNROLL: tl.constexpr,
    STAGES: tl.constexpr,
    SLOTS: tl.constexpr,
    ACCUMULATOR: tl.constexpr,
    PRECISION: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    BLOCK: tl.constexpr = BLOCK_M, BLOCK_N, BLOCK_K * UNROLL
    if walk.ragged is not None:
        overlap.await_inputs(PDL)
    count, groups = tiles.count(extras.offsets, walk, form.out, BLOCK, SLOTS)
    if walk.ragged == "m" and tl.program_id(0) >= count:
        return
    tile = tiles.place(tl.program_id(0), extras.offsets, groups, walk, form.out, BLOCK)
    if walk.ragged == "k":
        a_view = View((a_view.shape[0], a_view.shape[1], tile.end), a_view.strides)
        b_view = View((b_view.shape[0], tile.end, b_view.shape[2]), b_view.strides)
    a_tile = pointers.open_tile(a, a_view, tile.source, tile.row, tile.k, BLOCK_M, BLOCK_K)
    b_tile = pointers.open_tile(b, b_view, tile.source, tile.k, tile.column, BLOCK_K, BLOCK_N)
    acc, up = tl.zeros((BLOCK_M, BLOCK_N), ACCUMULATOR), None
    if extras.up is not None:
        up = tl.zeros_like(acc)
        up_tile = pointers.open_tile(extras.up, form.extras.up, 0, 0, tile.column, BLOCK_K, BLOCK_N)

    overlap.prefetch((a, b, extras.up), heads, PDL)
    if walk.ragged is None:
        overlap.await_inputs(PDL)
    if heads is not None:
        overlap.release(PDL)
    # num_stages makes this loop a pipeline: later tiles load into shared memory meanwhile.
    for step in tl.range(tile.steps, num_stages=STAGES):
        for part in tl.static_range(UNROLL):
            k = tile.k + (step * UNROLL + part) * BLOCK_K
            scale = block_scales.load(extras, form, tile.row, tile.column, k, acc)
            x = _load(a_tile, a_view, PRECISION)
            acc = multiply(x, _load(b_tile, b_view, PRECISION), acc, PRECISION, scale)
            a_tile = pointers.advance(a_tile, a_view, 0, BLOCK_K)
            b_tile = pointers.advance(b_tile, b_view, BLOCK_K, 0)
            if extras.up is not None:
                up = multiply(x, _load(up_tile, form.extras.up, PRECISION), up, PRECISION)
                up_tile = pointers.advance(up_tile, form.extras.up, BLOCK_K, 0)
    overlap.release(PDL)
    epilogue.finish(
        acc, up, (out, extras.saved), extras, (alpha, beta), form, tile, tile.column, BLOCK_N
    )


@triton.jit
def _load(tile: tl.tensor, view: View, PRECISION: tl.constexpr) -> tl.tensor:
    values = pointers.load(tile, view)
    return round_to_tf32(values) if PRECISION == "tf32" else values


def configs(problem: Problem) -> list[Config]:
    # ptxas 12.8 miscompiles two MMAs whose tiles take turns in one buffer, in unlike layouts.
    if (up := problem.extras.up) and up.strides != problem.b.strides and problem.k:
        return []
    configs = [Config("general", *tile) for tile in TILES[problem.a.dtype.itemsize]]
    return [config for config in configs if config.block_n >= 16 * problem.products]


def shared_bytes(problem: Problem, config: Config) -> int:
    stage = (config.block_m + config.block_n) * config.block_k * config.unroll
    return config.stages * stage * problem.a.dtype.itemsize


def copies(problem: Problem) -> list[Operand]:
    return []


def build(problem: Problem, config: Config) -> Program:
    walk = tiles.walk(problem, config)
    launch = Launch(
        tritongemm_general,
        problem.device,
        walk.tiles,
        warps=config.warps,
        stages=config.stages,
        a_view=view(problem.a),
        b_view=view(problem.b),
        form=epilogue.form(problem),
        walk=walk,
        heads=overlap.heads(problem, config) if walk.tiles <= problem.device.sms else None,
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n // problem.products,
        BLOCK_K=config.block_k,
        UNROLL=config.unroll,
        STAGES=config.stages if problem.precision == "blocks" else None,
        SLOTS=tiles.slots(problem),
        ACCUMULATOR=ACCUMULATORS[problem.accumulator],
        PRECISION=problem.precision if problem.precision not in ("bf16x6", "fp16x3") else "ieee",
    )
    return lambda *args: [(launch, args)]
