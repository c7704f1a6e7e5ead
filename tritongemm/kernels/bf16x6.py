"""float32 on the bf16 tensor cores, with no loss: sm_90 and later.

A first pass writes each operand as three bf16 pieces that add up to it exactly. Of the nine
products of pieces, the three smallest are below float32's rounding, which leaves six.

A value with no exact split (an infinity, a NaN, or one at either end of the range) is written as
NaN. Only the tiles that meet one are computed again, in IEEE arithmetic, with no word to the host.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritongemm.kernels import epilogue, pointers, repack, tma
from tritongemm.kernels.launch import Launch, Program, Steps, View, view
from tritongemm.kernels.tiles import await_inputs, locate, multiply, narrow
from tritongemm.problem import Config, Operand, Problem

# By bytes in an element: block_m, block_n, block_k, stages, warps.
TILES = {4: [(128, 64, 32, 3, 4), (128, 64, 64, 3, 4), (64, 128, 64, 3, 4), (64, 64, 64, 2, 4)]}


@triton.jit
def tritongemm_bf16x6_split(
    source: tl.tensor,
    pieces: tl.tensor,
    source_view: View,
    packed_view: View,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    matrix, row, column = locate(tl.program_id(0), packed_view, ROWS, COLUMNS)
    tile = pointers.open_tile(source, source_view, matrix, row, column, ROWS, COLUMNS)
    await_inputs(PDL)
    rest = pointers.load(tile, source_view)
    for index in tl.static_range(3):
        piece = narrow(rest, tl.bfloat16)
        rest -= piece.to(tl.float32)
        if index == 2:
            piece = narrow(tl.where(rest == 0, piece.to(tl.float32), float("nan")), tl.bfloat16)
        pointers.store(pieces, packed_view, 3 * matrix + index, row, column, piece)


@triton.jit
def tritongemm_bf16x6(
    a_pieces: tl.tensor_descriptor,
    b_pieces: tl.tensor_descriptor,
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
    a_batched: tl.tensor,
    b_batched: tl.tensor,
    splits: tl.tensor,
    steps: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    A_T: tl.constexpr,
    B_T: tl.constexpr,
    SCALED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    matrix, row, column = locate(tl.program_id(0), out_view, BLOCK_M, BLOCK_N)
    source, first = matrix // splits, matrix % splits * steps * BLOCK_K
    a_at, b_at = 3 * source * a_batched, 3 * source * b_batched
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)

    await_inputs(PDL)
    for step in range(steps):
        k = first + step * BLOCK_K
        a0 = tma.load(a_pieces, a_at, row, k, A_T)
        a1 = tma.load(a_pieces, a_at + 1, row, k, A_T)
        a2 = tma.load(a_pieces, a_at + 2, row, k, A_T)
        b0 = tma.load(b_pieces, b_at, k, column, B_T)
        b1 = tma.load(b_pieces, b_at + 1, k, column, B_T)
        b2 = tma.load(b_pieces, b_at + 2, k, column, B_T)
        # The tensor cores truncate as they add. So each step starts from zero, takes its small
        # products first, and joins the total outside them.
        part = multiply(a2, b0, tl.zeros_like(acc), "ieee")
        part = multiply(a0, b2, part, "ieee")
        part = multiply(a1, b1, part, "ieee")
        part = multiply(a1, b0, part, "ieee")
        part = multiply(a0, b1, part, "ieee")
        acc += multiply(a0, b0, part, "ieee")

    if tl.sum(acc * 0) != 0:  # Something is not finite.
        acc = tl.zeros_like(acc)
        for k in tl.range(first, first + steps * BLOCK_K, 16, num_stages=1):
            x = pointers.open_tile(a, a_view, source, row, k, BLOCK_M, 16)
            y = pointers.open_tile(b, b_view, source, k, column, 16, BLOCK_N)
            acc = multiply(pointers.load(x, a_view), pointers.load(y, b_view), acc, "ieee")

    terms = alpha, beta, bias, bias_view
    result = epilogue.finish(acc, terms, matrix, row, column, SCALED, tl.float32)
    pointers.store(out, out_view, matrix, row, column, result)


def configs(problem: Problem) -> list[Config]:
    legal = (
        problem.precision == "bf16x6"
        and problem.device.arch >= 90
        and len(problem.a.shape) == 3
        and problem.k > 0
    )
    return [Config("bf16x6", *tile) for tile in TILES[4]] if legal else []


def shared_bytes(problem: Problem, config: Config) -> int:
    # With tensor memory, Triton takes up to twice the stages for this chain of MMAs.
    stages = config.stages * (2 if problem.device.has_tensor_memory else 1)
    barriers = 512
    return stages * (config.block_m + config.block_n) * config.block_k * 6 + barriers


def pieces(operand: Operand) -> Operand:
    """Where an operand's pieces go: three matrices in a row for each distinct one of its own."""
    batch, *matrix = repack.distinct(operand).shape
    tripled = Operand(torch.bfloat16, (3 * batch, *matrix), (1, *operand.strides[1:]))
    return repack.padded(tripled, operand.column_major)


def build(problem: Problem, config: Config, tiles: int, steps: int) -> Program:
    a_pieces, b_pieces = pieces(problem.a), pieces(problem.b)
    split_a = repack.copier(tritongemm_bf16x6_split, problem.device, problem.a, a_pieces)
    split_b = repack.copier(tritongemm_bf16x6_split, problem.device, problem.b, b_pieces)
    launch = Launch(
        tritongemm_bf16x6,
        problem.device,
        tiles,
        warps=config.warps,
        stages=config.stages,
        a_view=view(problem.a),
        b_view=view(problem.b),
        a_batched=int(problem.a.strides[0] != 0),
        b_batched=int(problem.b.strides[0] != 0),
        splits=config.splits,
        steps=steps,
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        BLOCK_K=config.block_k,
        A_T=problem.a.column_major,
        B_T=problem.b.column_major,
        **epilogue.arguments(problem),
    )
    a_desc = tma.describe(a_pieces, config.block_m, config.block_k)
    b_desc = tma.describe(b_pieces, config.block_k, config.block_n)

    def program(a: Tensor, b: Tensor, *rest: Any) -> Steps:
        x, y = (a.new_empty(p.span, dtype=torch.bfloat16) for p in (a_pieces, b_pieces))
        return [(split_a, (a, x)), (split_b, (b, y)), (launch, (a_desc(x), b_desc(y), a, b, *rest))]

    return program
