"""How long a config should take: a pure function of the problem, with no GPU in it.

On a GPU that its constants were not fitted to, the model still counts waves, wasted tiles and
traffic rightly, and timing the short list does the rest.
"""

from dataclasses import replace
from functools import lru_cache, partial

import torch

from tritongemm import rewrites
from tritongemm.kernels import KERNELS
from tritongemm.kernels.kernel import Profile, Work
from tritongemm.rewrites import peel, repack, split_k
from tritongemm.spec.config import Config
from tritongemm.spec.device import Costs, Device, KernelCosts
from tritongemm.spec.layout import Layout
from tritongemm.spec.problem import Problem
from tritongemm.spec.sizes import LINE_BYTES, ceil_div
from tritongemm.tuning.candidates import candidates

SHORT_LIST = 8
MAX_SPLITS_OF_A_TILE = 2  # In the short list, which would otherwise fill with near twins.
HOPELESS = 2  # Times the best estimate. The model is seldom that far out.

MMA_ROWS = 64  # Of one warp group's instruction.
LARGE_TILE = 128 * 128  # Its start and end occupy an SM alone.
MAX_RESIDENT = 4  # Blocks on an SM, before their registers run out.
MAX_RESIDENT_WITHOUT_LOOP = 16
FREE_LINES = 16  # So many rows or columns past the edge go unnoticed.
SOFTNESS = 6  # Of `_larger`: two level limits take 12% longer than one.

# The host's time for a call, and for each launch of it with its workspace.
HOST_CALL_SECONDS, HOST_LAUNCH_SECONDS = 6e-6, 7e-6
EAGER_SHARE = 0.25  # The weight of callers that do not replay a CUDA graph.


def caller_seconds(problem: Problem, config: Config, on_gpu: float) -> float:
    """What choices are made by: a weighted mean of what a graph and an eager caller wait for.

    An eager caller waits for the host or the GPU, whichever is slower. One config serves both, so
    that a graph's replay has the bits of the eager call.
    """
    launches = 1 + len(_other_passes(problem, config)) + config.peel
    on_host = HOST_CALL_SECONDS + HOST_LAUNCH_SECONDS * launches
    return on_gpu ** (1 - EAGER_SHARE) * max(on_gpu, on_host) ** EAGER_SHARE


def gpu_seconds(problem: Problem, config: Config) -> float:
    costs = problem.device.costs
    passes = _other_passes(problem, config)
    others = len(passes) * costs.pass_launch_seconds + sum(passes) / costs.copy_rate
    if config.peel:
        packed = repack.packed(problem) if config.repack else problem
        if parts := peel.parts(packed, config):
            waves = _multiplying(parts.waves, replace(config, repack=False, peel=False))
            return others + waves + gpu_seconds(parts.strip, for_strip(parts.strip))
    return others + _multiplying(problem, config)


def kernel_costs(device: Device, name: str) -> KernelCosts:
    return dict(device.kernel_costs).get(name) or KERNELS[name].costs


def _multiplying(problem: Problem, config: Config) -> float:
    inner, device = rewrites.inner_problem(problem, config), problem.device
    kernel, costs = KERNELS[config.kernel], device.costs
    own, profile = kernel_costs(device, config.kernel), kernel.profile(inner, config)
    steps, per_sm = config.steps(problem), ceil_div(rewrites.tiles(problem, config), device.sms)
    moved = sum(x.layout.nbytes for x in inner.operands) + inner.out.nbytes
    if isinstance(profile, Work):
        limits = _without_mma(profile, config, per_sm, steps, own, costs)
        return own.launch_seconds + _larger(*limits, moved / costs.dram_rate, softness=3)
    most_resident = MAX_RESIDENT_WITHOUT_LOOP if steps == 1 else MAX_RESIDENT
    resident = min(most_resident, device.shared_bytes // kernel.shared_bytes(inner, config))
    waves = ceil_div(per_sm, resident)

    starting, latency = own.launch_seconds, costs.dram_latency_seconds
    if per_sm == 1 and profile.gains_head_start:
        starting -= costs.head_start_seconds
        if resident > 1:  # Blocks that fit beside the last launch's prefetch all their operands.
            latency = costs.l2_latency_seconds

    # Blocks that share an SM hide each other's gaps.
    busy = _step(inner, config, profile, own)
    alone = _larger(busy + _gap(inner, config, own), latency / max(config.stages - 1, 1))
    if profile.stays_resident:
        per_sm = waves * min(resident, per_sm)
    refilling = 0 if profile.overlaps_tiles else (waves - 1) * costs.dram_latency_seconds
    on_sms = max(per_sm * steps * busy, waves * steps * alone) + refilling

    # Small tiles of a single step are all start and end, and many overlap on an SM.
    share = min(1, config.block_m * config.block_n / LARGE_TILE) if steps == 1 else 1
    gaps = 1 + (per_sm - 1) * share
    ending = waves * _storing(inner.out, config, costs) + gaps * own.tile_gap_seconds
    return starting + _larger(on_sms, moved / costs.dram_rate) + ending


def _without_mma(
    work: Work, config: Config, blocks: int, steps: int, own: KernelCosts, costs: Costs
) -> tuple[float, float]:
    """Two limits of an SM with so many blocks: its throughput, and their waits for memory."""
    looking_up = work.cache_lines / costs.cache_line_rate
    busy = _larger(
        work.instructions / costs.instruction_rate, looking_up, work.l2_bytes / own.load_rate
    )
    issuing = work.instructions / config.warps / costs.warp_instruction_rate
    alone = steps * own.step_gap_seconds / max(config.stages - 1, 1) + issuing + looking_up
    return blocks * busy, ceil_div(blocks, work.resident) * alone


def _step(problem: Problem, config: Config, profile: Profile, own: KernelCosts) -> float:
    """The time that one step of one tile takes of its SM."""
    costs = problem.device.costs
    rows, columns, depth = config.block_m, config.block_n, config.block_k * config.unroll
    # The bytes of one row of a, and of one column of b.
    row, column = (profile.pieces * depth * x.dtype.itemsize for x in (profile.a, profile.b))

    of_a = rows * row * _load_slowdown(profile.a, rows, depth, costs)
    of_b = columns * column * _load_slowdown(profile.b.transposed(), columns, depth, costs)
    loading = (of_a + of_b) / own.load_rate
    if profile.uses_tma:  # It fills in what the last tile has outside the operands.
        filled = max(0, -problem.m % rows - FREE_LINES) * row
        filled += max(0, -problem.n * problem.products % columns - FREE_LINES) * column
        loading += filled / costs.zero_fill_rate

    # A tile is written to shared memory once. Each MMA then reads its rows of a, and its columns
    # of b. A width that is the sum of two powers of two takes two MMAs.
    mmas_down, mmas_across = ceil_div(rows, MMA_ROWS), columns.bit_count()
    shared = (rows + mmas_down * mmas_across * MMA_ROWS) * row + (1 + mmas_down) * columns * column
    multiplying = 2 * rows * columns * depth / profile.flops_rate
    return _larger(multiplying, loading, shared / costs.shared_memory_rate)


def _larger(*times: float, softness: int = SOFTNESS) -> float:
    """A soft maximum: limits that are nearly level get in each other's way."""
    return sum(time**softness for time in times) ** (1 / softness)


def _load_slowdown(layout: Layout, lines: int, depth: int, costs: Costs) -> float:
    """Of a tile of a, or of bᵀ."""
    if not layout.regular:
        return costs.irregular_load_slowdown
    size = layout.dtype.itemsize
    straddles = max(layout.strides[-2:]) * size % LINE_BYTES
    run_bytes = (lines if layout.column_major else depth) * size
    slowdown = costs.straddled_line_slowdown if straddles else 1
    return slowdown * (costs.short_run_slowdown if run_bytes < LINE_BYTES // 2 else 1)


def _storing(out: Layout, config: Config, costs: Costs) -> float:
    seconds = config.block_m * config.block_n * out.dtype.itemsize / costs.store_rate
    if not out.regular:
        return seconds * costs.irregular_store_slowdown
    return seconds * (costs.transposed_store_slowdown if out.column_major else 1)


def _gap(problem: Problem, config: Config, own: KernelCosts) -> float:
    costs = problem.device.costs
    # Eight warps are two warp groups. A wide MMA hides their barriers.
    at_barriers = costs.barrier_gap_seconds * (config.warps == 8) * 128 / config.block_n
    # Triton waits for each MMA whose sum is promoted, or is of integers.
    waits = config.unroll * (problem.promotes or problem.dtype == torch.int8)
    return own.step_gap_seconds + at_barriers + waits * costs.mma_wait_seconds


def _other_passes(problem: Problem, config: Config) -> list[int]:
    """The bytes that each launch before or after the product moves."""
    moved = [split_k.workspace_bytes(problem, config.splits)] if config.splits > 1 else []
    if config.repack:
        moved += [2 * move.target.nbytes for move in repack.moves(problem)]
    return moved + KERNELS[config.kernel].passes(problem)


def _score(problem: Problem, config: Config) -> float:
    return caller_seconds(problem, config, gpu_seconds(problem, config))


def ranked(problem: Problem) -> list[Config]:
    """The candidates, best first."""
    return sorted(candidates(problem), key=partial(_score, problem))


@lru_cache(64)
def for_strip(problem: Problem) -> Config:
    """The config of a peeled strip, whose host time is hidden."""
    configs = [config for config in candidates(problem) if not config.peel]
    return min(configs, key=partial(gpu_seconds, problem))


def is_hopeless(problem: Problem, config: Config) -> bool:
    return _score(problem, config) > HOPELESS * _score(problem, ranked(problem)[0])


def short_list(problem: Problem) -> list[Config]:
    """The configs that are worth timing."""
    configs, chosen = ranked(problem), list[Config]()
    hopeless = HOPELESS * _score(problem, configs[0])
    for config in configs:
        if len(chosen) == SHORT_LIST or _score(problem, config) > hopeless:
            break
        twins = [c for c in chosen if replace(c, splits=config.splits) == config]
        if len(twins) < MAX_SPLITS_OF_A_TILE:
            chosen.append(config)
    return chosen
