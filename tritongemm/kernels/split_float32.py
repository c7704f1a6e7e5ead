"""float32 on the 16-bit tensor cores: sm_90 and later.

A first pass writes each operand as pieces that add up to it: see `device/pieces.py`.

Each patch of an operand is first scaled by a power of two, into the pieces' range. A patch with a
value that they still cannot hold, such as an infinity, gets the scale 0. Just the steps of K that
meet one are then done in IEEE arithmetic, with no word to the host.
"""

from dataclasses import replace

import torch
import triton
import triton.language as tl

from tritongemm.kernels import copies
from tritongemm.kernels.device import epilogue, overlap, pieces, pointers, tiles, tma
from tritongemm.kernels.device.pointers import View
from tritongemm.kernels.kernel import Kernel, Profile
from tritongemm.spec.config import Config
from tritongemm.spec.device import KernelCosts
from tritongemm.spec.layout import Layout
from tritongemm.spec.problem import Problem
from tritongemm.spec.program import Launch, Program
from tritongemm.spec.sizes import ceil_div, contiguous_strides

# block_m, block_n, block_k, stages, warps. None is wider than it is tall.
TILES = {
    "bf16x6": [(128, 64, 32, 3, 4), (64, 64, 64, 2, 4)],  # The second fits sm_120.
    "fp16x3": [(128, 128, 64, 3, 8), (64, 64, 64, 3, 4)],
}
PATCH, PATCH_K = tl.constexpr(128), tl.constexpr(64)  # The lines and the K that share a scale.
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
    """Cut one patch into pieces, and store its scale. The source is a or bᵀ, with K along rows."""
    matrix, row, column, x = copies.read(source, target, ROWS, COLUMNS, PDL)
    if target.base.dtype.element_ty == tl.bfloat16:
        exponent, is_held = pieces.fit_in_three(x)
        parts = pieces.cut_in_three(tl.where(is_held, x * pieces.power_of_2(-exponent), 0.0))
    else:
        exponent, is_held = pieces.fit_in_two(x)
        parts = pieces.cut_in_two(tl.where(is_held, x * pieces.power_of_2(-exponent), 0.0))
    for index in tl.static_range(len(parts)):
        pointers.store(target, len(parts) * matrix + index, row, column, parts[index])
    scale = tl.where(is_held, pieces.power_of_2(exponent), 0.0)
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
    mirror: epilogue.Epilogue,
    schedule: tiles.Schedule,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PIECES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    BLOCK: tl.constexpr = BLOCK_M, BLOCK_N, BLOCK_K
    tile = tiles.place(tl.program_id(0), (0, 0), schedule, BLOCK)
    row, column = tile.row, tile.column
    i = tl.where(a.strides[0] == 0, 0, tile.source)  # A broadcast operand has one set of pieces.
    j = tl.where(b.strides[0] == 0, 0, tile.source)
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    first, last = tile.steps, -1  # These bound the steps that have no pieces.

    overlap.await_inputs(PDL)
    for step in range(tile.steps):
        k = tile.k + step * BLOCK_K
        scale = tl.load(_scale_of(a_scales, i, row, k)) * tl.load(_scale_of(b_scales, j, column, k))
        x, y = (), ()  # type: tuple, tuple
        for index in tl.static_range(PIECES):
            x += (tma.load(a_pieces, PIECES * i + index, row, k),)
            y += (tma.load(b_pieces, PIECES * j + index, k, column),)
        acc = tl.fma(pieces.product(x, y), scale, acc)
        first = tl.where(scale == 0, tl.minimum(first, step), first)
        last = tl.where(scale == 0, step, last)

    overlap.release(PDL)
    has_overflowed = not pieces.is_finite(acc)  # A scaled sum may overflow where IEEE's would not.
    if has_overflowed:
        acc, first, last = tl.zeros_like(acc), 0, tile.steps - 1
    for step in tl.range(first, last + 1, num_stages=1):
        k = tile.k + step * BLOCK_K
        scale = tl.load(_scale_of(a_scales, i, row, k)) * tl.load(_scale_of(b_scales, j, column, k))
        if has_overflowed | (scale == 0):
            acc = pieces.add_in_ieee(acc, a, b, tile, k, BLOCK_K)
    epilogue.finish_symmetrically(acc, ending, mirror, tile)


def _pieces(operand: Layout, cut: pieces.Cut, purpose: str) -> Layout:
    """Return the workspace for an operand's pieces: two or three matrices for each distinct one."""
    batch, *matrix = operand.distinct().shape
    shape = cut.pieces * batch, *matrix
    dense = replace(operand, dtype=cut.dtype, shape=shape, strides=contiguous_strides(shape))
    return copies.padded(dense, column_major=False, purpose=purpose)


def _both_pieces(problem: Problem) -> tuple[Layout, Layout]:
    cut = pieces.CUTS[problem.arithmetic]
    a = _pieces(problem.a.layout, cut, "pieces of a")
    if problem.is_symmetric:
        return a, a.transposed()
    return a, _pieces(problem.b.layout, cut, "pieces of b")


def _cutting(problem: Problem, operand: Layout, target: Layout) -> Launch:
    """Return the launch that writes the pieces of a or bᵀ, and their scales."""
    patch, (batch, lines, depth) = (PATCH.value, PATCH_K.value), operand.distinct().shape
    shape = batch, ceil_div(lines, PATCH.value), ceil_div(depth, PATCH_K.value)
    scales = pointers.view(target.workspace("scales", shape, torch.float32))
    function = tritongemm_float32_pieces
    return copies.launch(function, problem.device, operand, target, patch, scales=scales)


class SplitFloat32(Kernel):
    name = "split_float32"
    min_arch = 90
    tiles = TILES
    costs = KernelCosts(
        launch_seconds=3.2e-6,
        load_rate=76e9,
        step_gap_seconds=0.21e-6,
        tile_gap_seconds=0.59e-6,
        softness=3.6,
    )
    gains_from_repacking = False  # It makes copies of its own.
    sums_symmetrically = False

    def configs(self, problem: Problem) -> list[Config]:
        is_plain = not (problem.groups or problem.second_b)
        legal = is_plain and len(problem.a.layout.shape) == 3 and problem.k > 0
        return self.listed(problem.arithmetic) if legal else []

    def shared_bytes(self, problem: Problem, config: Config) -> int:
        cut = pieces.CUTS[problem.arithmetic]
        # With tensor memory, Triton takes up to twice the stages for this chain of MMAs.
        stages = config.stages * (2 if problem.device.has_tensor_memory else 1)
        values = (config.block_m + config.block_n) * config.block_k * cut.pieces
        return stages * values * cut.dtype.itemsize + BARRIER_BYTES

    def passes(self, problem: Problem) -> list[int]:
        sources = problem.a.layout, problem.b.layout.transposed()
        pairs = zip(sources, _both_pieces(problem), strict=True)
        moved = [copies.bytes_worth(*pair, tile=(PATCH.value, PATCH_K.value)) for pair in pairs]
        return moved[:1] if problem.is_symmetric else moved

    def workspace_bytes(self, problem: Problem) -> int:
        return sum(x.nbytes for x in _both_pieces(problem))

    def profile(self, problem: Problem, config: Config) -> Profile:
        cut = pieces.CUTS[problem.arithmetic]
        rate = problem.device.costs.mma_rate / cut.products
        return Profile(*_both_pieces(problem), rate, pieces=cut.pieces, uses_tma=True)

    def program(self, problem: Problem, config: Config) -> Program:
        a_pieces, b_pieces = _both_pieces(problem)
        cutting_a = _cutting(problem, problem.a.layout, a_pieces)
        cutting_b = _cutting(problem, problem.b.layout.transposed(), b_pieces.transposed())
        arguments = {
            "a_pieces": tma.tiles(a_pieces, config.block_m, config.block_k),
            "b_pieces": tma.tiles(b_pieces, config.block_k, config.block_n),
            "a_scales": cutting_a.arguments["scales"],
            "b_scales": cutting_b.arguments["scales"],
            "a": pointers.view(problem.a.layout),
            "b": pointers.view(problem.b.layout),
            "ending": epilogue.argument(problem),
            "mirror": epilogue.mirrored(problem),
            "schedule": tiles.schedule(problem, config),
            "BLOCK_M": config.block_m,
            "BLOCK_N": config.block_n,
            "BLOCK_K": config.block_k,
            "PIECES": pieces.CUTS[problem.arithmetic].pieces,
            "PDL": overlap.is_available(problem.device),
        }
        blocks = config.most_tiles(problem)
        product = Launch(tritongemm_split_float32, arguments, blocks, config.warps, config.stages)
        return [cutting_a, product] if problem.is_symmetric else [cutting_a, cutting_b, product]
