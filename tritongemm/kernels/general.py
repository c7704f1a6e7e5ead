"""One block for each tile, through pointers: any shape, any strides, sm_80 and later."""

import triton
import triton.language as tl

from tritongemm.kernels import epilogue, pointers
from tritongemm.kernels.launch import Launch, Program, View, view
from tritongemm.kernels.tiles import await_inputs, locate, multiply, round_to_tf32
from tritongemm.problem import Config, Problem

# By bytes in an element: block_m, block_n, block_k, stages, warps, unroll.
TILES = {
    2: [
        (128, 256, 64, 3, 8, 1),
        (128, 128, 64, 3, 8, 1),
        (64, 64, 64, 4, 4, 1),
        (64, 32, 128, 4, 4, 1),
        (64, 32, 128, 6, 4, 1),
        (64, 32, 64, 4, 4, 2),
        (64, 16, 128, 3, 4, 1),
        (64, 16, 128, 6, 4, 1),
        (32, 16, 256, 4, 4, 1),
        (32, 32, 32, 2, 2, 1),
    ],
    4: [
        (128, 64, 32, 3, 4, 1),
        (64, 64, 32, 3, 4, 1),
        (64, 16, 64, 3, 4, 1),
        (32, 32, 32, 3, 4, 1),
    ],
    8: [(128, 64, 16, 3, 4, 1), (32, 32, 32, 3, 4, 1)],
}


@triton.jit
def tritongemm_general(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    alpha: tl.float64,
    beta: tl.float64,
    a_view: View,
    b_view: View,
    out_view: View,
    bias_view: View,
    splits: tl.tensor,
    steps: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    UNROLL: tl.constexpr,
    PRECISION: tl.constexpr,
    ROUND: tl.constexpr,
    SCALED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    matrix, row, column = locate(tl.program_id(0), out_view, BLOCK_M, BLOCK_N)
    # Under split-K, each pair of operands gives `splits` consecutive matrices of the output.
    source, k = matrix // splits, matrix % splits * steps * (BLOCK_K * UNROLL)
    a_tile = pointers.open_tile(a, a_view, source, row, k, BLOCK_M, BLOCK_K)
    b_tile = pointers.open_tile(b, b_view, source, k, column, BLOCK_K, BLOCK_N)
    WIDE: tl.constexpr = tl.float64 if a.dtype.element_ty == tl.float64 else tl.float32
    acc = tl.zeros((BLOCK_M, BLOCK_N), WIDE)

    await_inputs(PDL)
    # num_stages makes this loop a pipeline: later tiles load into shared memory meanwhile.
    for _ in range(steps):
        for _ in tl.static_range(UNROLL):
            x, y = pointers.load(a_tile, a_view), pointers.load(b_tile, b_view)
            if ROUND:
                x, y = round_to_tf32(x), round_to_tf32(y)
            acc = multiply(x, y, acc, PRECISION)
            a_tile = pointers.advance(a_tile, a_view, 0, BLOCK_K)
            b_tile = pointers.advance(b_tile, b_view, BLOCK_K, 0)

    terms = alpha, beta, bias, bias_view
    result = epilogue.finish(acc, terms, matrix, row, column, SCALED, out.dtype.element_ty)
    pointers.store(out, out_view, matrix, row, column, result)


def configs(problem: Problem) -> list[Config]:
    return [Config("general", *tile) for tile in TILES[problem.a.dtype.itemsize]]


def shared_bytes(problem: Problem, config: Config) -> int:
    stage = (config.block_m + config.block_n) * config.block_k * config.unroll
    return config.stages * stage * problem.a.dtype.itemsize


def build(problem: Problem, config: Config, tiles: int, steps: int) -> Program:
    launch = Launch(
        tritongemm_general,
        problem.device,
        tiles,
        warps=config.warps,
        stages=config.stages,
        a_view=view(problem.a),
        b_view=view(problem.b),
        splits=config.splits,
        steps=steps,
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        BLOCK_K=config.block_k,
        UNROLL=config.unroll,
        PRECISION="tf32" if problem.precision == "tf32" else "ieee",
        ROUND=problem.precision == "tf32" and not problem.rounded,
        **epilogue.arguments(problem),
    )
    return lambda *args: [(launch, args)]
