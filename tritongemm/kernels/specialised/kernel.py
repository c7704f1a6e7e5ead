"""Which problems the specialised kernel takes, and its launch."""

import triton.language as tl

from tritongemm.kernels import copies, edges
from tritongemm.kernels.device import epilogue, long_sums, overlap, paired, scaling, tiles, tma
from tritongemm.kernels.kernel import Kernel, Profile, stage_bytes
from tritongemm.kernels.specialised import loops, narrow_totals, room
from tritongemm.kernels.specialised.ending import Ending
from tritongemm.kernels.specialised.stages import GROUP_WARPS, Operands
from tritongemm.spec.config import Config
from tritongemm.spec.device import Device, KernelCosts
from tritongemm.spec.layout import COLUMNS, ROWS
from tritongemm.spec.problem import Epilogue, Problem
from tritongemm.spec.program import Launch, Program

# By bytes in an element: block_m, block_n, block_k, stages, and the warps that share a tile. Fewer
# stages leave room for the epilogue's buffers.
TILES = {
    1: [(128, 256, 128, 4, 8), (128, 256, 128, 3, 8)],
    2: [
        (128, 352, 64, 3, 8),
        (128, 320, 64, 3, 8),
        (128, 288, 64, 4, 8),
        (128, 272, 64, 4, 8),
        (128, 256, 64, 4, 8),
        (128, 256, 64, 3, 8),
        (128, 224, 64, 4, 8),
        (128, 96, 64, 7, 8),
        (128, 128, 64, 6, 4),
        (128, 128, 64, 5, 4),
        (128, 128, 64, 4, 4),
    ],
}
MAX_STEPS = 64  # The longest formula. Each warpgroup has a copy, and more overflow the code cache.
# The MMAs of a narrower tile end before the other group has read its rows of a into registers.
MIN_HOLDING_WIDTH = 208
MAX_HELD_VALUES = 184  # A thread has 240 registers, and needs the rest for a and for addresses.


def _loop(problem: Problem, config: Config) -> str:
    if problem.promotes:
        return "sum_each_step"
    if room.groups_for_a_tile(config) == 1:
        return "take_turns"
    return "carry_long_sums" if long_sums.period(problem, config) else "share_tiles"


def _suits(problem: Problem, config: Config) -> bool:
    """Say whether a tile can run the problem, and may win."""
    ending, is_odd = problem.epilogue, len(room.spans(config.block_n)) > 1
    if problem.dtype.itemsize == 1:  # int8 promotes too, with scales in blocks, but into integers.
        return problem.promotes and problem.dtype.is_floating_point and not problem.second_b
    if problem.promotes:
        return False
    if period := long_sums.period(problem, config):
        is_accurate = config.steps(problem) <= narrow_totals.MAX_CARRIES * period
        has_room = _loop(problem, config) == "carry_long_sums" and not (is_odd or problem.second_b)
        # Elements carry at different steps, so one and its mirror image would differ.
        return has_room and is_accurate and not problem.is_symmetric
    # An odd width's epilogue goes in many narrow pieces, while nothing multiplies.
    return not is_odd or (ending.is_light and not problem.second_b)


def has_room_for(ending: Epilogue) -> bool:
    """Say whether the warpgroups can run an epilogue, whose whole tensors move by TMA."""
    wholes = ending.whole_inputs + ending.whole
    is_short = len(ending.formula.steps) <= MAX_STEPS
    return is_short and all(x.regular and x.dtype.is_floating_point for x in wholes)


def _pieces(problem: Problem, config: Config) -> room.Pieces:
    return room.pieces(problem, config, config.stages * stage_bytes(problem, config))


def ending_of(problem: Problem, config: Config, pieces: room.Pieces) -> Ending:
    ending, (rows, width, ahead, behind) = problem.epilogue, pieces
    element_bytes = sum(x.dtype.itemsize for x in ending.whole_inputs)
    return Ending(
        epilogue.argument(problem, tma_block=(rows, width)),
        wholes=tuple(tma.tiles(x, rows, width) if x.is_full else () for x in ending.inputs),
        piece_rows=tl.constexpr(rows),
        piece_width=tl.constexpr(width),
        piece_bytes=tl.constexpr(rows * width * element_bytes),
        pieces=tl.constexpr(config.block_n // problem.products // width),
        pieces_ahead=tl.constexpr(ahead),
        pieces_behind=tl.constexpr(behind),
        whole_outputs=tl.constexpr(len(ending.whole)),
    )


def _work(problem: Problem, config: Config, may_overlap: bool) -> loops.Work:
    """Return the kernel's `work`. With `may_overlap`, the last tiles move back from the edges."""
    rows, columns, depth = config.block_m, config.block_n // problem.products, config.block_k
    spans, scales = room.spans(config.block_n), scaling.arguments(problem, config)
    b, flipped = [tma.tiles(problem.b.layout, depth, width) for width in spans], None
    if problem.second_b:
        b[0], flipped = paired.join(b[0], problem.second_b.layout)
    operands = Operands(
        tma.tiles(problem.a.layout, rows, depth),
        tuple(b),
        starts=tuple(tl.constexpr(sum(spans[:span])) for span in range(len(spans))),
        widths=tuple(map(tl.constexpr, spans)),
        stage_bytes=tl.constexpr(stage_bytes(problem, config)),
    )
    return loops.Work(
        operands,
        scales["a_scales"],
        scales["b_scales"],
        ending_of(problem, config, _pieces(problem, config)),
        tiles.schedule(problem, config),
        block=(tl.constexpr(rows), tl.constexpr(columns), tl.constexpr(depth)),
        carry=tl.constexpr(long_sums.period(problem, config)),
        row_end=edges.end(problem, ROWS, rows, rows) if may_overlap else None,
        column_end=edges.end(problem, COLUMNS, columns, columns) if may_overlap else None,
        flipped=flipped,
        holds_a=tl.constexpr(len(spans) > 1 and columns >= MIN_HOLDING_WIDTH),
    )


class Specialised(Kernel):
    name = "specialised"
    min_arch = 90
    tiles = TILES
    can_mirror = False
    hides_stores = True
    compiles_slowly = True  # It takes about three times as long as `persistent`.
    blocks_to_fill_an_sm = 0  # Slices of K would have no epilogue to hide.
    costs = KernelCosts(
        launch_seconds=3e-6, load_rate=150e9, step_gap_seconds=1e-9, tile_gap_seconds=8.7e-9
    )

    def runs_on(self, device: Device) -> bool:
        """Accept sm_90 alone, since later GPUs have other MMA instructions."""
        return device.arch == self.min_arch

    def configs(self, problem: Problem) -> list[Config]:
        ending = problem.epilogue
        is_legal = (
            len(problem.a.layout.shape) == 3
            and has_room_for(ending)
            and not (problem.groups or any(copies.badly_laid_out(problem)))
            # A scale for each column would take too many registers, and a sum in a fixed order
            # would need layouts of its own.
            and problem.b.scaling.lines_per_scale != 1
            and not (problem.invariant and ending.formula.sums_parts)
        )
        return [x for x in self.listed(problem.dtype.itemsize) * is_legal if _suits(problem, x)]

    def holds_parts(self, problem: Problem, config: Config) -> bool:
        """Also refuse to reduce columns in a shared tile, where no warpgroup has a whole part."""
        is_cut = ROWS in problem.epilogue.formula.parts and room.groups_for_a_tile(config) > 1
        return super().holds_parts(problem, config) and not is_cut

    def keeps_order(self, problem: Problem, config: Config) -> bool:
        return long_sums.period(problem, config) is None

    def spills(self, problem: Problem, config: Config) -> bool:
        """Whether the sums and all the pieces' vectors overflow registers. A float64 takes two."""
        ending = problem.epilogue
        vectors = len(ending.inputs) - len(ending.whole_inputs)
        pieces = config.block_n // _pieces(problem, config).width
        sums = config.block_m * config.block_n // config.threads
        is_full = sums + pieces * vectors > MAX_HELD_VALUES
        return ending.formula.is_wide or (is_full and _loop(problem, config) == "share_tiles")

    def shared_bytes(self, problem: Problem, config: Config) -> int:
        ring = config.stages * stage_bytes(problem, config)
        return ring + room.other_bytes(problem, config, _pieces(problem, config))

    def profile(self, problem: Problem, config: Config) -> Profile:
        may_overlap = self.keeps_order(problem, config)
        has_two_across = problem.n > config.block_n
        return Profile(
            problem.a.layout,
            problem.b.layout,
            problem.device.costs.mma_rate * 2 / problem.dtype.itemsize,
            uses_tma=True,
            moves_last_row=may_overlap and edges.can_move(problem, ROWS),
            moves_last_column=may_overlap and has_two_across and edges.can_move(problem, COLUMNS),
            stays_resident=True,
            overlaps_tiles=True,
            fetches_inputs_early=True,
            hides_epilogue=_loop(problem, config) == "take_turns",
        )

    def program(self, problem: Problem, config: Config) -> Program:
        arguments = {
            "work": _work(problem, config, may_overlap=self.keeps_order(problem, config)),
            "LOOP": getattr(loops, _loop(problem, config)),
            "STAGES": config.stages,
            "GROUPS_FOR_A_TILE": room.groups_for_a_tile(config),
            "PDL": overlap.is_available(problem.device),
        }
        blocks = min(config.most_tiles(problem), problem.device.sms)
        return [Launch(loops.tritongemm_specialised, arguments, blocks, GROUP_WARPS.value)]
