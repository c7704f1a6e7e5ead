"""Resident blocks that walk over the tiles and load through TMA: sm_90 and later."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from tritongemm.kernels import epilogue, pointers, tma
from tritongemm.kernels.launch import Launch, Program, Steps, View
from tritongemm.kernels.tiles import await_inputs, locate, multiply
from tritongemm.problem import Config, Problem

# By bytes in an element: block_m, block_n, block_k, stages, warps.
TILES = {
    2: [
        (128, 256, 64, 4, 8),
        (128, 256, 64, 3, 8),
        (256, 128, 64, 4, 8),
        (128, 192, 64, 5, 4),
        (128, 160, 64, 5, 4),
        (128, 128, 64, 5, 4),
        (128, 128, 64, 3, 4),
        (128, 128, 128, 3, 8),
        (128, 64, 64, 3, 4),  # The one that fits the 99 KB of sm_120.
        (64, 320, 64, 4, 4),
        (64, 288, 64, 4, 4),
        (64, 256, 64, 5, 4),
        (64, 192, 64, 6, 4),
        (64, 128, 128, 4, 4),
        (64, 128, 64, 4, 4),
        (64, 64, 128, 6, 4),
        (64, 64, 128, 3, 4),
        (64, 32, 128, 8, 4),
        (64, 16, 128, 5, 4),
        (64, 16, 256, 5, 4),
    ],
    4: [(128, 256, 32, 4, 8), (128, 128, 32, 5, 4), (64, 128, 64, 4, 4)],
}
STORE_BYTES = 256  # The widest row of a tile that is stored at once.


@triton.jit
def _store(
    out: tl.tensor,
    view: View,
    matrix: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    values: tl.tensor,
    WIDTH: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    if values.shape[1] > WIDTH:
        # Storing in halves frees the shared memory for another stage.
        HALF: tl.constexpr = values.shape[1] // 2
        left, right = values.reshape(values.shape[0], 2, HALF).permute(0, 2, 1).split()
        _store(out, view, matrix, row, column, left, WIDTH, TMA)
        _store(out, view, matrix, row, column + HALF, right, WIDTH, TMA)
    elif TMA:
        out.store([matrix, row, column], values.reshape(1, values.shape[0], values.shape[1]))
    else:
        pointers.store(out, view, matrix, row, column, values)


@triton.jit
def tritongemm_persistent(
    a: tl.tensor_descriptor,
    b: tl.tensor_descriptor,
    b_extra: tl.tensor_descriptor,
    out: tl.tensor,
    out_extra: tl.tensor,
    bias: tl.tensor,
    alpha: tl.float64,
    beta: tl.float64,
    out_view: View,
    bias_view: View,
    a_batched: tl.tensor,
    b_batched: tl.tensor,
    tiles: tl.tensor,
    splits: tl.tensor,
    steps: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    EXTRA_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STORE_N: tl.constexpr,
    A_T: tl.constexpr,
    B_T: tl.constexpr,
    TMA_OUT: tl.constexpr,
    PRECISION: tl.constexpr,
    SCALED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A tile is BLOCK_N + EXTRA_N wide, since Triton's tensors come only in powers of two."""
    terms = alpha, beta, bias, bias_view
    DTYPE: tl.constexpr = out.dtype if TMA_OUT else out.dtype.element_ty
    tl.assume(steps > 0)
    await_inputs(PDL)
    # Flattening makes one pipeline of both loops: the next tile loads while this one is stored.
    # With two accumulators in such a loop, ptxas would run the MMAs one at a time.
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=EXTRA_N == 0):
        matrix, row, column = locate(tile, out_view, BLOCK_M, BLOCK_N + EXTRA_N)
        source, first = matrix // splits, matrix % splits * steps
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        if EXTRA_N > 0:
            extra = tl.zeros((BLOCK_M, EXTRA_N), tl.float32)
        for step in range(steps):
            k = (first + step) * BLOCK_K
            x = tma.load(a, source * a_batched, row, k, A_T)
            y = tma.load(b, source * b_batched, k, column, B_T)
            if EXTRA_N > 0:
                z = tma.load(b_extra, source * b_batched, k, column + BLOCK_N, B_T)
                extra = multiply(x, z, extra, PRECISION)
            # The wide MMA goes last: it keeps the tensor cores busy while the next loads issue.
            acc = multiply(x, y, acc, PRECISION)
        result = epilogue.finish(acc, terms, matrix, row, column, SCALED, DTYPE)
        _store(out, out_view, matrix, row, column, result, STORE_N, TMA_OUT)
        if EXTRA_N > 0:
            rest = epilogue.finish(extra, terms, matrix, row, column + BLOCK_N, SCALED, DTYPE)
            _store(out_extra, out_view, matrix, row, column + BLOCK_N, rest, STORE_N, TMA_OUT)


def configs(problem: Problem) -> list[Config]:
    a, b = problem.a, problem.b
    legal = (
        problem.device.arch >= 90
        and (a.dtype.itemsize == 2 or problem.rounded)
        and len(a.shape) == 3
        and a.regular
        and b.regular
    )
    return [Config("persistent", *tile) for tile in TILES[a.dtype.itemsize]] if legal else []


def _widths(problem: Problem, config: Config) -> tuple[int, int, int]:
    """The two powers of two that make up a tile's width, and the width of one store."""
    main = 1 << config.block_n.bit_length() - 1
    store = min(max(main // 2, 64), main, STORE_BYTES // problem.out.dtype.itemsize)
    return main, config.block_n - main, store


def shared_bytes(problem: Problem, config: Config) -> int:
    main, extra, store = _widths(problem, config)
    stage = (config.block_m + config.block_n) * config.block_k * problem.a.dtype.itemsize
    staging = config.block_m * (store + extra % store) * problem.out.dtype.itemsize
    if problem.device.has_tensor_memory:  # Triton takes up to half as much again there.
        staging += staging // 2
    if bias := problem.epilogue.bias:  # It changes layout on its way to the accumulator.
        staging += 32768 if all(bias.strides[-2:]) else 4 * max(main, config.block_m)
    barriers = 256
    return config.stages * stage + staging + barriers


def build(problem: Problem, config: Config, tiles: int, steps: int) -> Program:
    device, block_m, block_k = problem.device, config.block_m, config.block_k
    main, extra, store = _widths(problem, config)
    tma_out = problem.out.regular and not problem.out.column_major
    # Each resident block also costs the SM 1 KB of shared memory.
    resident = (device.shared_bytes + 1024) // (shared_bytes(problem, config) + 1024)
    launch = Launch(
        tritongemm_persistent,
        device,
        min(tiles, device.sms * resident),
        warps=config.warps,
        stages=config.stages,
        a_batched=int(problem.a.strides[0] != 0),
        b_batched=int(problem.b.strides[0] != 0),
        tiles=tiles,
        splits=config.splits,
        steps=steps,
        BLOCK_M=block_m,
        BLOCK_N=main,
        EXTRA_N=extra,
        BLOCK_K=block_k,
        STORE_N=store,
        A_T=problem.a.column_major,
        B_T=problem.b.column_major,
        TMA_OUT=tma_out,
        PRECISION=problem.precision,
        **epilogue.arguments(problem),
    )
    a_desc = tma.describe(problem.a, block_m, block_k)
    b_desc, b_extra = (tma.describe(problem.b, block_k, width) for width in (main, extra))
    out_desc, out_extra = (tma.describe(problem.out, block_m, min(w, store)) for w in (main, extra))

    def program(a: Tensor, b: Tensor, out: Tensor, *terms: Any) -> Steps:
        outs = (out_desc(out), out_extra(out)) if tma_out else (out, out)
        return [(launch, (a_desc(a), b_desc(b), b_extra(b), *outs, *terms))]

    return program
