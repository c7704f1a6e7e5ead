"""float32 on the 16-bit tensor cores: sm_90 and later.

A first pass writes each operand as pieces that add up to it.

- "bf16x6": three bf16 pieces, which are exact. Of their nine products, the three smallest are
  below float32's rounding, which leaves six.
- "fp16x3": two fp16 pieces, which hold 22 bits, and three products. fp16 has little range, so each
  patch of an operand is first scaled by a power of two.

A value that its pieces cannot hold is written as NaN. Only the tiles that meet one are computed
again, in IEEE arithmetic, with no word to the host.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tritongemm.kernels import copies
from tritongemm.kernels.device import epilogue, overlap, pointers, tiles, tma
from tritongemm.kernels.device.arithmetic import multiply, narrow
from tritongemm.kernels.device.pointers import View
from tritongemm.kernels.kernel import Kernel, Profile
from tritongemm.spec.config import Config
from tritongemm.spec.device import KernelCosts
from tritongemm.spec.layout import Layout
from tritongemm.spec.problem import Problem
from tritongemm.spec.program import Launch, Program
from tritongemm.spec.sizes import ceil_div, contiguous_strides


class Scheme(NamedTuple):
    dtype: torch.dtype
    pieces: int
    products: int
    is_scaled: bool


SCHEMES = {
    "bf16x6": Scheme(torch.bfloat16, pieces=3, products=6, is_scaled=False),
    "fp16x3": Scheme(torch.float16, pieces=2, products=3, is_scaled=True),
}
# block_m, block_n, block_k, stages, warps.
TILES = {
    "bf16x6": [(128, 64, 32, 3, 4), (64, 64, 64, 2, 4)],  # The second fits sm_120.
    "fp16x3": [(128, 128, 64, 3, 8), (64, 64, 64, 3, 4)],
}
PATCH, PATCH_K = tl.constexpr(128), tl.constexpr(64)  # What shares a scale: lines, by K.
LIFT = tl.constexpr(2.0**11)  # The second fp16 piece is stored times this, clear of underflow.
BARRIER_BYTES = 512  # More than the pipeline's barriers take.


@triton.jit
def tritongemm_float32_pieces(
    source: View,
    target: View,
    scales: View,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The source is a or bᵀ, so that its columns run along K."""
    place = tiles.locate(tl.program_id(0), target.shape[-2], target.shape[-1], ROWS, COLUMNS)
    matrix, row, column = place
    tile = pointers.open_tile(source, matrix, row, column, ROWS, COLUMNS)
    overlap.await_inputs(PDL)
    x = pointers.load(tile, source)
    if scales is None:
        for index in tl.static_range(3):
            piece = narrow(x, tl.bfloat16)
            x -= piece.to(tl.float32)
            if index == 2:
                piece = narrow(tl.where(x == 0, piece.to(tl.float32), float("nan")), tl.bfloat16)
            pointers.store(target, 3 * matrix + index, row, column, piece)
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
        pointers.store(target, 2 * matrix, row, column, high)
        pointers.store(target, 2 * matrix + 1, row, column, low)
        scale = (127 + exponent << 23).to(tl.float32, bitcast=True)
        tl.store(_scale_of(scales, matrix, row, column), scale)


@triton.jit
def _scale_of(scales: View, matrix: tl.tensor, line: tl.tensor, k: tl.tensor) -> tl.tensor:
    lines, depth = scales.shape[1], scales.shape[2]
    patch = (matrix * lines + line // PATCH) * depth + tl.minimum(k // PATCH_K, depth - 1)
    return scales.base + patch


@triton.jit
def tritongemm_split_float32(
    a_pieces: tma.Tiles,
    b_pieces: tma.Tiles,
    a_scales: View,
    b_scales: View,
    a: View,
    b: View,
    ending: epilogue.Epilogue,
    schedule: tiles.Schedule,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    BLOCK: tl.constexpr = BLOCK_M, BLOCK_N, BLOCK_K
    tile = tiles.place(tl.program_id(0), (0, 0), schedule, BLOCK)
    row, column = tile.row, tile.column
    COUNT: tl.constexpr = 3 if a_scales is None else 2
    i = tl.where(a.strides[0] == 0, 0, COUNT * tile.source)  # The first piece of each.
    j = tl.where(b.strides[0] == 0, 0, COUNT * tile.source)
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
            part = multiply(a0, b2, multiply(a2, b0, part))
            part = multiply(a1, b1, part)
            part = multiply(a0, b1, multiply(a1, b0, part))
            acc += multiply(a0, b0, part)
        else:
            scale = tl.load(_scale_of(a_scales, i // 2, row, k))
            scale *= tl.load(_scale_of(b_scales, j // 2, column, k))
            part = multiply(a0, b1, multiply(a1, b0, part))
            acc = tl.fma(multiply(a0, b0, part * (1 / LIFT)), scale, acc)

    overlap.release(PDL)
    if tl.sum(acc * 0) != 0:  # Something is not finite.
        acc = tl.zeros_like(acc)
        for k in tl.range(tile.k, tile.k + tile.steps * BLOCK_K, 16, num_stages=1):
            x = pointers.open_tile(a, tile.source, row, k, BLOCK_M, 16)
            y = pointers.open_tile(b, tile.source, k, column, 16, BLOCK_N)
            acc = multiply(pointers.load(x, a), pointers.load(y, b), acc, "stepwise")
    epilogue.finish((acc,), ending, tile, column, BLOCK_N)


def _pieces(operand: Layout, scheme: Scheme, purpose: str) -> Layout:
    """Where they go: two or three matrices in a row for each distinct one of the operand."""
    batch, *matrix = operand.distinct().shape
    shape = scheme.pieces * batch, *matrix
    dense = replace(operand, dtype=scheme.dtype, shape=shape, strides=contiguous_strides(shape))
    return copies.padded(dense, column_major=False, purpose=purpose)


def _both_pieces(problem: Problem) -> tuple[Layout, Layout]:
    scheme = SCHEMES[problem.arithmetic]
    a, b = problem.a.layout, problem.b.layout
    return _pieces(a, scheme, "pieces of a"), _pieces(b, scheme, "pieces of b")


def _cutting(problem: Problem, operand: Layout, pieces: Layout) -> Launch:
    """Writes the pieces of a or bᵀ, and any scales."""
    patch, scales = None, None
    if SCHEMES[problem.arithmetic].is_scaled:
        patch, (batch, lines, depth) = (PATCH.value, PATCH_K.value), operand.distinct().shape
        shape = batch, ceil_div(lines, PATCH.value), ceil_div(depth, PATCH_K.value)
        layout = Layout(torch.float32, shape, contiguous_strides(shape), pieces.address)
        scales = pointers.view(layout.in_workspace("scales"))
    function = tritongemm_float32_pieces
    return copies.launch(function, problem.device, operand, pieces, patch, scales=scales)


class SplitFloat32(Kernel):
    name = "split_float32"
    min_arch = 90
    tiles = TILES
    costs = KernelCosts(
        launch_seconds=3e-6, load_rate=110e9, step_gap_seconds=0.2e-6, tile_gap_seconds=0.3e-6
    )
    gains_from_repacking = False  # It makes copies of its own.

    def configs(self, problem: Problem) -> list[Config]:
        is_plain = not (problem.groups or problem.second_b)
        legal = is_plain and len(problem.a.layout.shape) == 3 and problem.k > 0
        return self._listed(problem.arithmetic) if legal else []

    def shared_bytes(self, problem: Problem, config: Config) -> int:
        scheme = SCHEMES[problem.arithmetic]
        # With tensor memory, Triton takes up to twice the stages for this chain of MMAs.
        stages = config.stages * (2 if problem.device.has_tensor_memory else 1)
        values = (config.block_m + config.block_n) * config.block_k * scheme.pieces
        return stages * values * scheme.dtype.itemsize + BARRIER_BYTES

    def passes(self, problem: Problem) -> list[int]:
        pairs = zip(problem.operands, _both_pieces(problem), strict=True)
        return [operand.layout.nbytes + pieces.nbytes for operand, pieces in pairs]

    def profile(self, problem: Problem, config: Config) -> Profile:
        scheme = SCHEMES[problem.arithmetic]
        rate = problem.device.costs.mma_rate / scheme.products
        return Profile(*_both_pieces(problem), rate, pieces=scheme.pieces, uses_tma=True)

    def program(self, problem: Problem, config: Config) -> Program:
        a_pieces, b_pieces = _both_pieces(problem)
        cut_a = _cutting(problem, problem.a.layout, a_pieces)
        cut_b = _cutting(problem, problem.b.layout.transposed(), b_pieces.transposed())
        arguments = {
            "a_pieces": tma.tiles(a_pieces, config.block_m, config.block_k),
            "b_pieces": tma.tiles(b_pieces, config.block_k, config.block_n),
            "a_scales": cut_a.arguments["scales"],
            "b_scales": cut_b.arguments["scales"],
            "a": pointers.view(problem.a.layout),
            "b": pointers.view(problem.b.layout),
            "ending": epilogue.argument(problem),
            "schedule": tiles.schedule(problem, config),
            "BLOCK_M": config.block_m,
            "BLOCK_N": config.block_n,
            "BLOCK_K": config.block_k,
            "PDL": overlap.is_available(problem.device),
        }
        blocks = problem.most_tiles(*config.grid(problem))
        product = Launch(tritongemm_split_float32, arguments, blocks, config.warps, config.stages)
        return [cut_a, cut_b, product]
