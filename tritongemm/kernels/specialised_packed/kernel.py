"""Which problems the kernel takes, and its launch."""

from dataclasses import replace

import torch
import triton.language as tl

from tritongemm.kernels import edges
from tritongemm.kernels.device import long_sums, overlap, tiles, tma, weights
from tritongemm.kernels.kernel import Kernel, Profile
from tritongemm.kernels.specialised import kernel as specialised
from tritongemm.kernels.specialised import room
from tritongemm.kernels.specialised.stages import GROUP_WARPS
from tritongemm.kernels.specialised_packed import loop
from tritongemm.spec.config import Config
from tritongemm.spec.device import Device, KernelCosts
from tritongemm.spec.layout import ROWS
from tritongemm.spec.operand import WORD_BITS, Operand, Packing
from tritongemm.spec.problem import Problem
from tritongemm.spec.program import Launch, Program
from tritongemm.spec.sizes import WARP_THREADS, ceil_div, next_power_of_2

# By bytes in an element of x: block_m, block_n, block_k, stages, warps and unroll. A narrow MMA
# costs nearly as much as one of 64 columns, so sizes between these, such as 224, win nowhere.
TILES = {
    2: [
        (*tile, loop.STAGES_IN_A_STEP.value)
        for tile in (
            (64, 128, 128, 6, 8),
            (96, 128, 128, 5, 8),
            (128, 128, 128, 4, 8),
            (192, 128, 64, 6, 8),
            (256, 128, 64, 5, 8),
            (288, 128, 64, 4, 8),
            # With fewer than 256 tokens, the tensor cores would wait while two warpgroups decode.
            # A third keeps them busy, and its tiles fill the SMs at other sizes.
            (128, 192, 64, 8, 12),
            (160, 192, 64, 6, 12),
            (192, 192, 64, 6, 12),
            # A gated pair takes 128 rows of each weight.
            (64, 256, 64, 8, 8),
            (128, 256, 64, 6, 8),
        )
    ],
}
FEW_ROWS = 32  # With no more, `packed` is always faster: several of its blocks share an SM.


def _packing(weight: Operand) -> Packing:
    assert weight.packing
    return weight.packing


def _weight_rows(config: Config) -> int:
    """Return how many rows of each weight a tile has."""
    return room.groups_for_a_tile(config) * loop.GROUP_ROWS.value


def _blocks(packing: Packing, config: Config) -> tuple[tuple[int, int], tuple[int, int]]:
    """Return the shapes of one stage's words and scales. Gluon loads only powers of two."""
    rows, depth = next_power_of_2(_weight_rows(config)), config.block_k
    words = rows // packing.band, depth * packing.bits // WORD_BITS * packing.band
    return words, (ceil_div(depth, packing.word_span or depth), rows)


def _stage_bytes(problem: Problem, config: Config) -> int:
    words = sum(rows * columns for rows, columns in _blocks(_packing(problem.b), config))
    of_input = config.block_m * config.block_k * problem.dtype.itemsize
    return problem.products * words * WORD_BITS // 8 + of_input


def _turned(problem: Problem, config: Config) -> tuple[Problem, Config]:
    """Return both as they are for outᵀ. Only the sizes and the epilogue of that problem hold."""
    tile = replace(config, block_m=_weight_rows(config), block_n=config.block_m * problem.products)
    return replace(problem, epilogue=problem.epilogue.transposed()), tile


def _pieces(problem: Problem, config: Config) -> room.Pieces:
    return room.pieces(*_turned(problem, config), config.stages * _stage_bytes(problem, config))


class SpecialisedPacked(Kernel):
    name = "specialised_packed"
    min_arch = 90
    tiles = TILES
    costs = KernelCosts(
        launch_seconds=3e-6, load_rate=150e9, step_gap_seconds=1e-9, tile_gap_seconds=8.7e-9
    )
    reads_packed_weights = True
    gains_from_repacking = False
    can_mirror = False
    blocks_to_fill_an_sm = 1

    def runs_on(self, device: Device) -> bool:
        return device.arch == self.min_arch

    def configs(self, problem: Problem) -> list[Config]:
        a, packing, ending = problem.a.layout, _packing(problem.b), problem.epilogue
        is_legal = (
            specialised.has_room_for(ending)
            and not (problem.groups or problem.a.index or ending.formula.parts)
            and problem.m > FEW_ROWS
            and len(a.shape) == 3
            and a.regular
            and not a.column_major
            and problem.b.layout.column_major  # The sum runs along the weight's rows.
            and all(x.words.regular and _packing(x).scales.regular for x in problem.operands[1:])
            and packing.band > 1
            and len(packing.scales.shape) == 2  # It is one weight, and not a stack.
            and packing.scales.dtype == torch.int32
        )

        def suits(config: Config) -> bool:
            span = packing.word_span or config.block_k
            has_whole_scales = span % config.block_k == 0 or config.block_k % span == 0
            has_each_weight = config.block_n == _weight_rows(config) * problem.products
            return has_whole_scales and has_each_weight and not long_sums.period(problem, config)

        return list(filter(suits, self.listed(problem.dtype.itemsize) * is_legal))

    def shared_bytes(self, problem: Problem, config: Config) -> int:
        ring = config.stages * _stage_bytes(problem, config)
        return ring + room.other_bytes(*_turned(problem, config), _pieces(problem, config))

    def spills(self, problem: Problem, config: Config) -> bool:
        return problem.epilogue.formula.is_wide

    def profile(self, problem: Problem, config: Config) -> Profile:
        costs, pairs = problem.device.costs, config.block_n * config.block_k * config.unroll // 2
        instructions = pairs / WARP_THREADS * _packing(problem.b).instructions
        return Profile(
            problem.a.layout,
            replace(problem.b.layout, dtype=torch.uint8),  # A code takes at most a byte.
            costs.mma_rate,
            preparing_seconds=instructions / costs.instruction_rate,
            uses_tma=True,
            moves_last_row=edges.can_move(problem, ROWS),
            moves_last_column=True,
            stays_resident=True,
            overlaps_tiles=True,
            fetches_inputs_early=True,
        )

    def program(self, problem: Problem, config: Config) -> Program:
        (turned, tile), tokens, depth = _turned(problem, config), config.block_m, config.block_k
        spans, (words, scales) = room.spans(tokens), _blocks(_packing(problem.b), config)
        both = problem.operands[1:]
        operands = loop.Operands(
            words=tuple(tma.tiles(x.words, *words) for x in both),
            scales=tuple(tma.tiles(_packing(x).scales.unsqueezed(-3), *scales) for x in both),
            b=tuple(tma.tiles(problem.a.layout.transposed(), depth, width) for width in spans),
            weights=tuple(weights.argument(x, depth) for x in both),
            starts=tuple(tl.constexpr(sum(spans[:span])) for span in range(len(spans))),
            widths=tuple(map(tl.constexpr, spans)),
            stage_bytes=tl.constexpr(_stage_bytes(problem, config)),
            depth=tl.constexpr(depth),
        )
        work = loop.Work(
            operands,
            specialised.ending_of(turned, tile, _pieces(problem, config)),
            tiles.schedule(turned, tile),
            block=(
                tl.constexpr(tile.block_m),
                tl.constexpr(tokens),
                tl.constexpr(depth * config.unroll),
            ),
            row_end=None,
            column_end=edges.end(problem, ROWS, tokens, tokens),
        )
        arguments = {
            "work": work,
            "STAGES": config.stages,
            "PDL": overlap.is_available(problem.device),
        }
        blocks = min(config.most_tiles(problem), problem.device.sms)
        return [Launch(loop.tritongemm_specialised_packed, arguments, blocks, GROUP_WARPS.value)]
