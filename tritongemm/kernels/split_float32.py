"""float32 on the 16-bit tensor cores: sm_90 and later.

A first pass writes each operand as pieces that add up to it.

- "bf16x6": three bf16 pieces, which are exact. Of their nine products, the three smallest are
  below float32's rounding, which leaves six.
- "fp16x3": two fp16 pieces, which hold 22 bits, and three products. fp16 has little range, so each
  patch of an operand is first scaled by a power of two.

A value that its pieces cannot hold is written as NaN. Only the tiles that meet one are computed
again, in IEEE arithmetic, with no word to the host.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritongemm.kernels import epilogue, overlap, pointers, repack, tiles, tma
from tritongemm.kernels.arithmetic import multiply, narrow
from tritongemm.kernels.launch import Launch, Program, Steps, View, elementwise, view
from tritongemm.problem import Config, Extras, Operand, Problem, ceil_div, contiguous_strides

MIN_ARCH = 90
# block_m, block_n, block_k, stages, warps.
TILES = {
    "bf16x6": [(128, 64, 32, 3, 4), (64, 64, 64, 2, 4)],  # The second fits sm_120.
    "fp16x3": [(128, 128, 64, 3, 8), (64, 64, 64, 3, 4)],
}
PIECES = {"bf16x6": (torch.bfloat16, 3), "fp16x3": (torch.float16, 2)}
PATCH, PATCH_K = tl.constexpr(128), tl.constexpr(64)  # What shares a scale: lines, by K.
LIFT = tl.constexpr(2.0**11)  # The second fp16 piece is stored times this, clear of underflow.


@triton.jit
def tritongemm_float32_pieces(
    source: tl.tensor,
    pieces: tl.tensor,
    scales: tl.tensor,
    source_view: View,
    target_view: View,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The source is a or bᵀ, so that its columns run along K."""
    matrix, row, column = tiles.locate(tl.program_id(0), target_view, ROWS, COLUMNS)
    tile = pointers.open_tile(source, source_view, matrix, row, column, ROWS, COLUMNS)
    overlap.await_inputs(PDL)
    x = pointers.load(tile, source_view)
    if scales is None:
        for index in tl.static_range(3):
            piece = narrow(x, tl.bfloat16)
            x -= piece.to(tl.float32)
            if index == 2:
                piece = narrow(tl.where(x == 0, piece.to(tl.float32), float("nan")), tl.bfloat16)
            pointers.store(pieces, target_view, 3 * matrix + index, row, column, piece)
    else:
        # The largest value goes just below 2¹⁵. The limits keep a product of two scales normal.
        largest = tl.max(tl.abs(x).to(tl.int32, bitcast=True))
        exponent = tl.minimum(tl.maximum((largest >> 23) - 127 - 14, -57), 57)
        lifted = x * (127 - exponent << 23).to(tl.float32, bitcast=True)
        high = lifted.to(tl.float16)
        rest = (lifted - high.to(tl.float32)) * LIFT
        low = rest.to(tl.float16)
        # Some 2³¹ times below the largest, the first piece underflows. What is dropped, the rest of
        # the second piece and the product of two such, must stay under 2⁻¹⁸ of the value.
        size = tl.abs(lifted) * LIFT
        held = (tl.abs(rest - low.to(tl.float32)) <= size * 2.0**-18) & (tl.abs(rest) <= size / 512)
        low = tl.where(held & ((lifted != 0) | (x == 0)), low, float("nan")).to(tl.float16)
        pointers.store(pieces, target_view, 2 * matrix, row, column, high)
        pointers.store(pieces, target_view, 2 * matrix + 1, row, column, low)
        scale = (127 + exponent << 23).to(tl.float32, bitcast=True)
        tl.store(_scale_of(scales, source_view, matrix, row, column), scale)


@triton.jit
def _scale_of(
    scales: tl.tensor, view: View, matrix: tl.tensor, line: tl.tensor, k: tl.tensor
) -> tl.tensor:
    lines, depth = tl.cdiv(view.shape[-2], PATCH), tl.cdiv(view.shape[-1], PATCH_K)
    return scales + (matrix * lines + line // PATCH) * depth + tl.minimum(k // PATCH_K, depth - 1)


@triton.jit
def tritongemm_split_float32(
    a_pieces: tl.tensor_descriptor,
    b_pieces: tl.tensor_descriptor,
    a_scales: tl.tensor,
    b_scales: tl.tensor,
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
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    BLOCK: tl.constexpr = BLOCK_M, BLOCK_N, BLOCK_K
    tile = tiles.place(tl.program_id(0), None, (0, 0), walk, form.out, BLOCK)
    row, column = tile.row, tile.column
    COUNT: tl.constexpr = 3 if a_scales is None else 2
    i = tl.where(a_view.strides[0] == 0, 0, COUNT * tile.source)  # The first piece of each.
    j = tl.where(b_view.strides[0] == 0, 0, COUNT * tile.source)
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)

    overlap.await_inputs(PDL)
    # The tensor cores truncate as they add. So each step starts from zero, takes its small
    # products first, and joins the total outside them.
    for step in range(tile.steps):
        k = tile.k + step * BLOCK_K
        a0, a1 = tma.load(a_pieces, i, row, k), tma.load(a_pieces, i + 1, row, k)
        b0, b1 = tma.load(b_pieces, j, k, column), tma.load(b_pieces, j + 1, k, column)
        part = tl.zeros_like(acc)
        if a_scales is None:
            a2, b2 = tma.load(a_pieces, i + 2, row, k), tma.load(b_pieces, j + 2, k, column)
            part = multiply(a0, b2, multiply(a2, b0, part, "ieee"), "ieee")
            part = multiply(a1, b1, part, "ieee")
            part = multiply(a0, b1, multiply(a1, b0, part, "ieee"), "ieee")
            acc += multiply(a0, b0, part, "ieee")
        else:
            transposed = View((b_view.shape[2], b_view.shape[1]), b_view.strides)
            scale = tl.load(_scale_of(a_scales, a_view, i // 2, row, k))
            scale *= tl.load(_scale_of(b_scales, transposed, j // 2, column, k))
            part = multiply(a0, b1, multiply(a1, b0, part, "ieee"), "ieee")
            acc = tl.fma(multiply(a0, b0, part * (1 / LIFT), "ieee"), scale, acc)

    overlap.release(PDL)
    if tl.sum(acc * 0) != 0:  # Something is not finite.
        acc = tl.zeros_like(acc)
        for k in tl.range(tile.k, tile.k + tile.steps * BLOCK_K, 16, num_stages=1):
            x = pointers.open_tile(a, a_view, tile.source, row, k, BLOCK_M, 16)
            y = pointers.open_tile(b, b_view, tile.source, k, column, 16, BLOCK_N)
            acc = multiply(pointers.load(x, a_view), pointers.load(y, b_view), acc, "ieee")
    epilogue.finish(
        acc, None, (out, extras.saved), extras, (alpha, beta), form, tile, column, BLOCK_N
    )


def configs(problem: Problem) -> list[Config]:
    legal = (
        len(problem.a.shape) == 3 and problem.k > 0 and not (problem.ragged or problem.extras.up)
    )
    return [Config("split_float32", *t) for t in TILES.get(problem.precision, [])] if legal else []


def shared_bytes(problem: Problem, config: Config) -> int:
    # With tensor memory, Triton takes up to twice the stages for this chain of MMAs.
    stages = config.stages * (2 if problem.device.has_tensor_memory else 1)
    stage = (config.block_m + config.block_n) * config.block_k * 2 * PIECES[problem.precision][1]
    barriers = 512
    return stages * stage + barriers


def copies(problem: Problem) -> list[Operand]:
    """Where the pieces go: two or three matrices in a row for each distinct one of the operand."""
    dtype, count = PIECES[problem.precision]

    def pieces(operand: Operand) -> Operand:
        batch, *matrix = operand.distinct().shape
        shape = count * batch, *matrix
        return repack.padded(Operand(dtype, shape, contiguous_strides(shape)), column_major=False)

    return [pieces(problem.a), pieces(problem.b)]


def build(problem: Problem, config: Config) -> Program:
    a_pieces, b_pieces = copies(problem)
    cut_a = _cutter(problem, problem.a, a_pieces)
    cut_b = _cutter(problem, problem.b.transposed(), b_pieces.transposed())
    walk = tiles.walk(problem, config)
    launch = Launch(
        tritongemm_split_float32,
        problem.device,
        walk.tiles,
        warps=config.warps,
        stages=config.stages,
        a_view=view(problem.a),
        b_view=view(problem.b),
        form=epilogue.form(problem),
        walk=walk,
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        BLOCK_K=config.block_k,
    )
    a_tiling = tma.tiling(a_pieces, config.block_m, config.block_k)
    b_tiling = tma.tiling(b_pieces, config.block_k, config.block_n)

    def program(a: Tensor, b: Tensor, *rest: Any) -> Steps:
        first, second = cut_a(a), cut_b(b)
        (_, (_, x, a_scales)), (_, (_, y, b_scales)) = first, second
        args = (a_tiling, x), (b_tiling, y), a_scales, b_scales, a, b, *rest
        return [first, second, (launch, args)]

    return program


def _cutter(problem: Problem, operand: Operand, pieces: Operand) -> Any:
    """A function from the operand's tensor to the step that writes its pieces and scales."""
    scaled, (batch, lines, depth) = problem.precision == "fp16x3", operand.distinct().shape
    patch = (PATCH.value, PATCH_K.value) if scaled else None
    launch = elementwise(tritongemm_float32_pieces, problem.device, operand, pieces, patch)
    patches = batch * ceil_div(lines, PATCH.value) * ceil_div(depth, PATCH_K.value)

    def step(source: Tensor) -> tuple[Launch, tuple[Any, ...]]:
        target = source.new_empty(pieces.span, dtype=pieces.dtype)
        return launch, (source, target, source.new_empty(patches) if scaled else None)

    return step
