"""How long the launch of a main loop should take: the heart of the cost model.

An SM has two limits. Its blocks share its units, so their work adds up. And each block waits for
its own loads, which only the blocks that are resident beside it can hide.
"""

from typing import Any, NamedTuple

import torch

from tritongemm.kernels import KERNELS
from tritongemm.kernels.kernel import Profile, Work
from tritongemm.spec.config import Config
from tritongemm.spec.device import Costs, Device, KernelCosts, TileCosts
from tritongemm.spec.layout import Layout
from tritongemm.spec.problem import Problem
from tritongemm.spec.sizes import LINE_BYTES, MMA_ROWS, ceil_div
from tritongemm.tuning.cost import epilogue_time

SCHEDULERS = 4  # An SM has this many warp schedulers, so a block with fewer warps cannot fill it.
REGISTERS, MAX_THREAD_REGISTERS, MAX_RESIDENT = 2**16, 255, 32  # An SM's limits.
BASE_REGISTERS = 40  # A thread needs these besides the registers that grow with its tile.
UNHIDDEN_SHARE = 0.6  # The share of an epilogue's arithmetic that other blocks' MMAs do not hide.
# An epilogue that one warpgroup runs is slower: each scheduler has one warp, and waits on it.
LONE_GROUP_SLOWDOWN = 3.2
# Tiles that take turns are small, so they load more for each MMA. In a long main loop that holds
# the card at its power limit, they take a tenth longer than a short timing shows.
SUSTAINED_SLOWDOWN, LONG_LOOP_STEPS = 1.1, 32
# A product of so many multiply-adds holds the card at that limit with any tile. Over several waves,
# a tile that is smaller than 128×256 then takes a twentieth longer than a short timing shows.
HUGE_PRODUCT, FULL_TILE_AREA, SMALL_TILE_SLOWDOWN = 2**38, 128 * 256, 1.05
FREE_LINES = 16  # This many rows or columns past the edge cost no noticeable time.


class Pace(NamedTuple):
    """What a tile costs in seconds, whatever the number of tiles and of steps.

    The fields may be NumPy arrays, so that `count` takes many configs at once.
    """

    step: Any  # The share of its SM that one step along K takes.
    lone_step: Any  # How long that step lasts for a block that has the SM to itself.
    gap: Any  # `gap` and `lone_gap` are the time between two tiles, measured in the same two ways.
    lone_gap: Any
    exposed: Any  # Before the first load and after the last step, which nothing hides.
    resident: Any  # Blocks that share an SM.
    stays_resident: Any  # If so, the blocks of the last wave may all be on the same few SMs.
    softness: Any


def kernel_costs(device: Device, name: str) -> KernelCosts:
    return dict(device.kernel_costs).get(name) or KERNELS[name].costs


def seconds(problem: Problem, config: Config) -> float:
    """Return a kernel's time for the problem that it is given, with a config that does not swap."""
    tiles = KERNELS[config.kernel].tile_count(problem, config)
    taken = count(problem, pace(problem, config, tiles), max(tiles, 1), config.steps(problem))
    is_sustained = problem.m * problem.n * problem.k >= HUGE_PRODUCT and tiles > problem.device.sms
    is_small = config.block_m * config.block_n < FULL_TILE_AREA
    if is_sustained and is_small and _measured(problem, config):
        return SMALL_TILE_SLOWDOWN * taken
    return taken


def count(problem: Problem, pace: Pace, tiles: Any, steps: Any) -> Any:
    """Count the waves that `tiles` tiles make, and add up their time on the busiest SM."""
    tiles = ceil_div(tiles, problem.device.sms)
    waves = ceil_div(tiles, pace.resident)
    tiles = tiles + pace.stays_resident * (waves > 1) * (waves * pace.resident - tiles)
    working = tiles * steps * pace.step + (tiles - 1) * pace.gap
    waiting = waves * steps * pace.lone_step + (waves - 1) * pace.lone_gap
    a, *weights = (x.layout.nbytes for x in problem.operands)
    # With fewer rows than groups, most of the groups are empty, and their weights are never read.
    read = min(problem.m / problem.batch, 1) if problem.grouped == "m" else 1
    moved = a + read * sum(weights) + problem.epilogue.stored[0].nbytes
    in_dram = moved / problem.device.costs.dram_rate
    return pace.exposed + _larger(working, waiting, in_dram, softness=pace.softness)


def pace(problem: Problem, config: Config, tiles: int) -> Pace:
    """Return a tile's costs in the problem that the kernel is given. The config must not swap."""
    own = kernel_costs(problem.device, config.kernel)
    profile = KERNELS[config.kernel].profile(problem, config)
    if isinstance(profile, Work):
        return _without_mma(problem, config, profile, own)
    return _tiled(problem, config, profile, own, is_one_wave=tiles <= problem.device.sms)


def has_measured_tiles(problem: Problem) -> bool:
    """Whether its operands are of the kind on which a GPU's tiles are measured."""
    return problem.dtype.itemsize == 2 and all(x.layout.regular for x in problem.operands)


def _measured(problem: Problem, config: Config) -> TileCosts | None:
    """Return what the tile was measured to cost on this GPU, if that holds for the problem."""
    tiles = problem.device.measured_tiles
    return tiles.get(config.tile_name) if has_measured_tiles(problem) else None


def _larger(*times: Any, softness: Any) -> Any:
    """Return a soft maximum, since limits that are nearly level get in each other's way."""
    return sum(time**softness for time in times) ** (1 / softness)


def _resident(config: Config, registers: float) -> int:
    """Return how many blocks fit an SM, if a thread needs `registers` besides the base ones."""
    used = min(BASE_REGISTERS + registers, MAX_THREAD_REGISTERS) * config.threads
    return max(min(int(REGISTERS // used), MAX_RESIDENT), 1)


def _spilling(registers: float, costs: Costs) -> float:
    """Return the slowdown from spilled registers, which is 1 if they all fit."""
    return costs.spill_slowdown if BASE_REGISTERS + registers > MAX_THREAD_REGISTERS else 1


def _without_mma(problem: Problem, config: Config, work: Work, own: KernelCosts) -> Pace:
    costs, steps = problem.device.costs, max(config.steps(problem), 1)
    looking_up = work.cache_lines / costs.cache_line_rate
    issuing, loading = work.instructions / costs.instruction_rate, work.l2_bytes / own.load_rate
    busy = _larger(issuing, looking_up, loading, softness=own.softness)
    alone = steps * own.step_gap_seconds
    alone += looking_up + work.instructions / config.warps / costs.warp_instruction_rate
    return Pace(
        step=(busy + own.tile_gap_seconds) / steps,
        lone_step=alone / steps,
        gap=0,
        lone_gap=0,
        exposed=own.launch_seconds,
        resident=_resident(config, 2 * work.values),
        stays_resident=False,
        softness=own.softness,
    )


def _tiled(
    problem: Problem, config: Config, profile: Profile, own: KernelCosts, is_one_wave: bool
) -> Pace:
    device, costs = problem.device, problem.device.costs
    area, depth = config.block_m * config.block_n, config.block_k * config.unroll
    sides = (profile.a, config.block_m), (profile.b, config.block_n)
    by_element = sum(lines * depth for x, lines in sides if not x.regular)
    fitting = device.shared_bytes // KERNELS[config.kernel].shared_bytes(problem, config)
    # A float32 sum has a second tile for each step. An address takes two registers.
    in_loop = (area * (1 if problem.dtype.itemsize <= 2 else 2) + 2 * by_element) / config.threads
    outputs = problem.epilogue.whole
    in_store = area * (2 if outputs and not outputs[0].regular else 1) / config.threads
    resident = max(min(fitting, _resident(config, max(in_loop, in_store))), 1)

    starting, latency = own.launch_seconds, costs.dram_latency_seconds
    if is_one_wave and profile.gains_head_start:
        starting = own.launch_seconds - costs.head_start_seconds
        if resident > 1:  # Blocks that fit beside the last launch's prefetch all their operands.
            latency = costs.l2_latency_seconds

    busy = _step(problem, config, profile, own) * (_spilling(in_loop, costs) if by_element else 1)
    alone = busy * max(SCHEDULERS / config.warps, 1) + _gap(problem, config, own)
    if by_element and problem.dtype.itemsize <= 2:  # Triton does not pipeline such narrow loads.
        alone += costs.narrow_load_seconds
    alone = _larger(alone, latency / max(config.stages - 1, 1), softness=own.softness)

    storing = _storing(outputs[0], area, profile, costs) if outputs else 0
    storing *= _spilling(in_store, costs)
    opening = own.tile_gap_seconds + by_element * costs.element_address_seconds
    refilling = 0 if profile.overlaps_tiles else costs.refill_seconds
    slowdown = _measured(problem, config) or TileCosts()
    ending = (opening + storing) * slowdown.ending
    computing = epilogue_time.seconds(problem, config, profile)
    exposed = starting + ending + computing
    if profile.hides_epilogue:  # Only what outlasts the other warpgroup's main loop shows.
        alone_seconds = LONE_GROUP_SLOWDOWN * (ending + computing)
        ending, computing = max(alone_seconds - config.steps(problem) * busy, 0) / 2, 0
        if config.steps(problem) > LONG_LOOP_STEPS:
            busy, alone = SUSTAINED_SLOWDOWN * busy, SUSTAINED_SLOWDOWN * alone
    return Pace(
        step=busy * slowdown.step,
        lone_step=alone * slowdown.lone_step,
        gap=ending + computing * (UNHIDDEN_SHARE if resident > 1 else 1),
        lone_gap=refilling + ending + computing,
        exposed=exposed,
        resident=resident,
        stays_resident=profile.stays_resident,
        softness=own.softness,
    )


def _step(problem: Problem, config: Config, profile: Profile, own: KernelCosts) -> float:
    """Return the time that one step of one tile takes of its SM."""
    costs = problem.device.costs
    rows, columns, depth = config.block_m, config.block_n, config.block_k * config.unroll
    # The bytes of one row of a, and of one column of b.
    row, column = (profile.pieces * depth * x.dtype.itemsize for x in (profile.a, profile.b))

    of_a = rows * row * _load_slowdown(profile.a, own, costs)
    # Along b's rows, a tile of an odd width starts inside a cache line.
    is_odd = columns.bit_count() > 1 and columns * profile.b.dtype.itemsize % LINE_BYTES != 0
    starts_inside = is_odd and not profile.b.column_major
    of_b = columns * column * _load_slowdown(profile.b, own, costs, starts_inside)
    loading = (of_a + of_b) / own.load_rate
    if profile.uses_tma:  # It fills in what the last tile has outside the operands.
        filled = _filled_lines(problem.m, rows, profile.moves_last_row) * row
        width = problem.n * problem.products
        filled += _filled_lines(width, columns, profile.moves_last_column) * column
        loading += filled / costs.zero_fill_rate

    # A tile is written to shared memory once. Each MMA then reads its rows of a, and its columns
    # of b. A width that is the sum of two powers of two takes two MMAs.
    mmas_down, mmas_across = ceil_div(rows, MMA_ROWS), columns.bit_count()
    shared = (1 + mmas_across) * rows * row + (1 + mmas_down) * columns * column
    multiplying = 2 * rows * columns * depth / profile.flops_rate + profile.preparing_seconds
    return _larger(multiplying, loading, shared / costs.shared_memory_rate, softness=own.softness)


def _filled_lines(size: int, side: int, can_move: bool) -> int:
    """Count the lines past the edge that TMA is slow to fill with zeros.

    A tile that can move back has none, once its first part fits inside.
    """
    is_inside = can_move and size >= 1 << side.bit_length() - 1
    return 0 if is_inside else max(0, -size % side - FREE_LINES)


def _load_slowdown(
    layout: Layout, own: KernelCosts, costs: Costs, starts_inside_a_line: bool = False
) -> float:
    if not layout.regular:
        size = layout.dtype.itemsize
        return costs.irregular_load_slowdown if size <= 2 else own.wide_element_slowdown
    return costs.straddled_line_slowdown if starts_inside_a_line or straddles_lines(layout) else 1


def straddles_lines(layout: Layout) -> bool:
    return max(layout.strides[-2:]) * layout.dtype.itemsize % LINE_BYTES != 0


def _storing(out: Layout, area: int, profile: Profile, costs: Costs) -> float:
    if not out.regular:
        return area / costs.element_store_rate
    slowdown = costs.transposed_store_slowdown if out.column_major and not profile.uses_tma else 1
    return slowdown * area * out.dtype.itemsize / costs.store_rate


def _gap(problem: Problem, config: Config, own: KernelCosts) -> float:
    costs = problem.device.costs
    # Eight warps are two warp groups. A wide MMA hides their barriers.
    at_barriers = costs.barrier_gap_seconds * (config.warps == 8) * 128 / config.block_n
    # Triton waits for each MMA whose sum is promoted, or is of integers.
    waits = config.unroll * (problem.promotes or problem.dtype == torch.int8)
    return own.step_gap_seconds + at_barriers + waits * costs.mma_wait_seconds
