"""Which problems the specialised kernel takes, and its launch."""

from typing import Any

import torch
import triton.language as tl

from tritongemm.kernels import copies
from tritongemm.kernels.device import epilogue, long_sums, overlap, scaling, tiles, tma
from tritongemm.kernels.kernel import Kernel, Profile, stage_bytes
from tritongemm.kernels.specialised import loops
from tritongemm.kernels.specialised.ending import Ending
from tritongemm.kernels.specialised.stages import GROUP_WARPS, Operands
from tritongemm.spec.config import Config
from tritongemm.spec.device import Device, KernelCosts
from tritongemm.spec.layout import COLUMNS, ROWS
from tritongemm.spec.problem import Problem
from tritongemm.spec.program import Launch, Program

# By loop: block_m, block_n, block_k, stages, and the warps that share a tile. Fewer stages leave
# room for the epilogue's buffers.
TILES = {
    "take_turns": [(128, 128, 64, 5, 4), (128, 128, 64, 4, 4)],
    "sum_each_step": [(128, 256, 128, 4, 8), (128, 256, 128, 3, 8)],
    "carry_long_sums": [(128, 256, 64, 4, 8), (128, 256, 64, 3, 8)],
}
PIECE_WIDTHS = 128, 64, 32
PIECES_AHEAD = 2  # Of the whole inputs. One is in use while the next arrives.
OTHER_SHARED_BYTES = 1024  # More than the barriers take, with the arguments that the warps get.
GROUPS = 2
MAX_STEPS = 64  # Of a formula. Each warpgroup has its own copy, and more overflow the code cache.
NEVER = 2**20  # Steps between carries, for a sample that is timed with too short a K to need any.


def _loop(config: Config) -> str:
    tile = config.block_m, config.block_n, config.block_k, config.stages, config.warps
    return next(name for name in TILES if tile in TILES[name])


def _wanted_loop(problem: Problem, config: Config) -> str | None:
    """Return the loop that the problem needs. A product that stalls nowhere gains from none."""
    if problem.promotes:  # int8 does too, with scales in blocks, but its MMAs give integers.
        return "sum_each_step" if problem.dtype.is_floating_point else None
    if problem.dtype.itemsize != 2:
        return None
    if period := long_sums.period(problem, config):
        is_accurate = config.steps(problem) <= long_sums.MAX_NARROW_PERIODS * period
        # Rows carry at different steps, so an element and its mirror image would differ.
        return "carry_long_sums" if is_accurate and not problem.is_symmetric else None
    ending = problem.epilogue
    return None if ending.is_light and not ending.whole_inputs else "take_turns"


def _groups_for_a_tile(config: Config) -> int:
    return config.warps // GROUP_WARPS.value


def _pieces_ahead(config: Config, width: int) -> int:
    return min(PIECES_AHEAD, config.block_n // width)


def _shared_bytes(problem: Problem, config: Config, width: int) -> int:
    """Return what a block needs if its epilogue's pieces are so wide."""
    ending, rows = problem.epilogue, config.block_m // _groups_for_a_tile(config)
    moved = *ending.whole_inputs * _pieces_ahead(config, width), *ending.whole
    buffers = rows * width * sum(x.dtype.itemsize for x in moved)
    # A row of an input goes to all the warps, and a column's partial results come from them all.
    exchanged = GROUP_WARPS.value if ROWS in ending.formula.parts else 1
    of_group = buffers + exchanged * width * torch.int64.itemsize
    return config.stages * stage_bytes(problem, config) + GROUPS * of_group + OTHER_SHARED_BYTES


def _piece_width(problem: Problem, config: Config) -> int:
    """Return the widest that fits, or that of a part where the formula reduces along rows."""
    room = problem.device.shared_bytes
    fitting = (x for x in PIECE_WIDTHS if _shared_bytes(problem, config, x) <= room)
    return problem.epilogue.formula.parts.get(COLUMNS) or next(fitting, PIECE_WIDTHS[-1])


def _ending(problem: Problem, config: Config) -> Ending:
    rows, width = config.block_m // _groups_for_a_tile(config), _piece_width(problem, config)
    element_bytes = sum(x.dtype.itemsize for x in problem.epilogue.whole_inputs)
    return Ending(
        epilogue.argument(problem, tma_block=(rows, width)),
        wholes=tuple(
            tma.tiles(x, rows, width) if x.is_full else () for x in problem.epilogue.inputs
        ),
        piece_rows=tl.constexpr(rows),
        piece_width=tl.constexpr(width),
        piece_bytes=tl.constexpr(rows * width * element_bytes),
        pieces=tl.constexpr(config.block_n // width),
        pieces_ahead=tl.constexpr(_pieces_ahead(config, width)),
    )


class Specialised(Kernel):
    name = "specialised"
    min_arch = 90
    tiles = TILES
    can_mirror = False
    blocks_to_fill_an_sm = 0  # Slices of K would have no epilogue to hide.
    costs = KernelCosts(
        launch_seconds=3e-6, load_rate=150e9, step_gap_seconds=1e-9, tile_gap_seconds=8.7e-9
    )

    def runs_on(self, device: Device) -> bool:
        """Later GPUs have other MMA instructions."""
        return device.arch == self.min_arch

    def configs(self, problem: Problem) -> list[Config]:
        ending = problem.epilogue
        is_legal = (
            len(problem.a.layout.shape) == 3
            and len(ending.formula.steps) <= MAX_STEPS
            and not (problem.groups or problem.second_b or any(copies.badly_laid_out(problem)))
            and all(
                x.regular and x.dtype.is_floating_point for x in ending.whole_inputs + ending.whole
            )
            # A scale for each column would take too many registers, and a sum in a fixed order
            # would need layouts of its own.
            and problem.b.scaling.lines_per_scale != 1
            and not (problem.invariant and ending.formula.sums_parts)
        )
        listed = [config for loop in TILES for config in self.listed(loop)] * is_legal
        return [config for config in listed if _loop(config) == _wanted_loop(problem, config)]

    def holds_parts(self, problem: Problem, config: Config) -> bool:
        """A warpgroup that has half a tile's rows has no whole part of a column."""
        is_cut = ROWS in problem.epilogue.formula.parts and _groups_for_a_tile(config) > 1
        return super().holds_parts(problem, config) and not is_cut

    def keeps_order(self, problem: Problem, config: Config) -> bool:
        return _loop(config) != "carry_long_sums"

    def spills(self, problem: Problem, config: Config) -> bool:
        return False

    def shared_bytes(self, problem: Problem, config: Config) -> int:
        return _shared_bytes(problem, config, _piece_width(problem, config))

    def profile(self, problem: Problem, config: Config) -> Profile:
        return Profile(
            problem.a.layout,
            problem.b.layout,
            problem.device.costs.mma_rate * 2 / problem.dtype.itemsize,
            uses_tma=True,
            stays_resident=True,
            overlaps_tiles=True,
            fetches_inputs_early=True,
            hides_epilogue=_loop(config) == "take_turns",
        )

    def program(self, problem: Problem, config: Config) -> Program:
        scales = scaling.arguments(problem, config)
        block: Any = config.block_m, config.block_n, config.block_k
        work = loops.Work(
            Operands(
                tma.tiles(problem.a.layout, config.block_m, config.block_k),
                tma.tiles(problem.b.layout, config.block_k, config.block_n),
            ),
            scales["a_scales"],
            scales["b_scales"],
            _ending(problem, config),
            tiles.schedule(problem, config),
            block=tuple(map(tl.constexpr, block)),
            carry=tl.constexpr(long_sums.period(problem, config) or NEVER),
        )
        arguments = {
            "work": work,
            "LOOP": getattr(loops, _loop(config)),
            "STAGES": config.stages,
            "GROUPS_FOR_A_TILE": _groups_for_a_tile(config),
            "PDL": overlap.is_available(problem.device),
        }
        blocks = min(config.most_tiles(problem), problem.device.sms)
        return [Launch(loops.tritongemm_specialised, arguments, blocks, GROUP_WARPS.value)]
