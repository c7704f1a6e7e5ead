"""How long a config should take: a pure function of the problem, with no GPU in it.

The constants are fitted to timings on an H100. Elsewhere the model still counts waves,
wasted tiles and traffic rightly, and timing the short list does the rest.
"""

from dataclasses import replace
from functools import lru_cache, partial

import torch

from tritongemm import kernels
from tritongemm.kernels import overlap, peel, persistent, repack, split_float32
from tritongemm.problem import LINE_BYTES, Config, Operand, Problem, ceil_div

SHORT_LIST = 8
MAX_SPLITS_OF_A_TILE = 2  # In the short list, which would otherwise fill with near twins.

# For one SM. Rates are in FLOP/s and bytes/s, times in seconds.
MMA_RATE = 7.6e12  # With 16-bit inputs.
FMA_RATE = 0.37e12
FP64_RATE = 0.45e12
LOAD_RATE = {"persistent": 120e9, "general": 84e9, "split_float32": 110e9}
SHARED_RATE = 250e9
ZERO_FILL_RATE = 240e9  # Of TMA, past the edge of an operand.
FREE_LINES = 16  # So many rows or columns past the edge go unnoticed.
STORE_RATE = 72e9
LATENCY = 0.96e-6  # Of a load. The pipeline's stages share it.
L2_LATENCY = 0.3e-6
# Idle time in each step of K.
STEP_GAP = {"persistent": 0.011e-6, "general": 0.0088e-6, "split_float32": 0.2e-6}
SECOND_WARP_GROUP_GAP = 0.078e-6  # Two warp groups meet at barriers, which a wide MMA hides.
WAIT_GAP = 0.074e-6
TILE_GAP = {"persistent": 0.0081e-6, "general": 0.49e-6, "split_float32": 0.3e-6}

# Slowdowns.
IRREGULAR_LOADS = 5.6  # They go an element at a time.
IRREGULAR_STORES = 2.5
STRADDLED_LINES = 1.4  # Rows that do not start on a cache line.
SHORT_RUNS = 1.9  # A tile that takes less than half a cache line at a time.
TRANSPOSED_STORES = 1.5
TRANSPOSING = 3.0  # Operands that reach the tensor cores through registers.
PROMOTING = 1.2  # Adding each step of an fp8 sum outside the tensor cores.
BANK_CONFLICTS = 3.0  # The FMA loop on a column-major b.

# For the whole GPU.
DRAM_RATE = 3.3e12
COPY_RATE = 2.6e12
LAUNCH = {"persistent": 2.7e-6, "general": 1.5e-6, "split_float32": 3e-6}
EXTRA_LAUNCH = 2e-6
HEAD_START = 0.3e-6

# The host's time for a call, and for each launch of it with its workspace.
HOST_CALL, HOST_LAUNCH = 6e-6, 7e-6
EAGER_SHARE = 0.25


def waited(problem: Problem, config: Config, on_gpu: float) -> float:
    """What choices are made by: a weighted mean of what a graph and an eager caller wait for.

    An eager caller waits for the host or the GPU, whichever is slower. One config serves both, so
    that a graph's replay has the bits of the eager call.
    """
    on_host = HOST_CALL + HOST_LAUNCH * (1 + len(_other_passes(problem, config)) + config.peel)
    return on_gpu ** (1 - EAGER_SHARE) * max(on_gpu, on_host) ** EAGER_SHARE


def seconds(problem: Problem, config: Config) -> float:
    """On the GPU."""
    others = sum(EXTRA_LAUNCH + size / COPY_RATE for size in _other_passes(problem, config))
    if config.peel and (cut := peel.cut(problem, config)):
        head, strip = peel.parts(repack.packed(problem) if config.repack else problem, *cut)
        whole = replace(config, repack=False, peel=False)
        return others + _multiplying(head, whole) + seconds(strip, first(strip))
    return others + _multiplying(problem, config)


def _multiplying(problem: Problem, config: Config) -> float:
    inner, device = kernels.inner_problem(problem, config), problem.device
    tiles, steps = config.tiles(problem), config.steps(problem)
    per_sm = ceil_div(tiles, device.sms)
    shared_bytes = kernels.KERNELS[config.kernel].shared_bytes(inner, config)
    resident = min(16 if steps == 1 else 4, device.shared_bytes // shared_bytes)
    waves = ceil_div(per_sm, resident)

    starting, latency = LAUNCH[config.kernel], LATENCY
    if config.kernel == "general" and per_sm == 1 and overlap.heads(inner, config):
        # Blocks that fit beside the last launch's have time to prefetch all their operands.
        starting, latency = starting - HEAD_START, L2_LATENCY if resident > 1 else LATENCY

    # Blocks that share an SM hide each other's gaps.
    busy = _step(inner, config)
    alone = _larger(busy + _gap(inner, config), latency / (config.stages - 1))
    if config.kernel == "persistent":  # Its blocks cannot move to an SM that has gone idle.
        per_sm = waves * min(resident, per_sm)
    storing = config.block_m * config.block_n * inner.out.dtype.itemsize / STORE_RATE
    if not inner.out.regular:
        storing *= IRREGULAR_STORES
    elif inner.out.column_major:
        storing *= TRANSPOSED_STORES
    flattened = config.kernel == "persistent" and persistent.is_flattened(inner, config)
    refilling = 0 if flattened else (waves - 1) * LATENCY
    on_sms = max(per_sm * steps * busy, waves * steps * alone) + refilling

    in_dram = (inner.a.nbytes + inner.b.nbytes * inner.products + inner.out.nbytes) / DRAM_RATE
    # Small tiles of a single step are all start and end, and many overlap on an SM.
    share = min(1, config.block_m * config.block_n / 128**2) if steps == 1 else 1
    gaps = 1 + (per_sm - 1) * share
    ending = waves * storing + gaps * TILE_GAP[config.kernel]
    return starting + _larger(on_sms, in_dram) + ending


def _step(problem: Problem, config: Config) -> float:
    """The time that one step of one tile takes of its SM."""
    a, b, pieces = problem.a, problem.b, 1
    if config.kernel == "split_float32":
        (a, b), pieces = split_float32.copies(problem), split_float32.PIECES[problem.precision][1]
    rows, columns, depth = config.block_m, config.block_n, config.block_k * config.unroll
    line = pieces * depth * a.dtype.itemsize  # The bytes of one row of a, or column of b.
    sides = (a, rows), (b.transposed(), columns)
    loading = sum(n * _slowdown(x, n, depth) for x, n in sides) * line / LOAD_RATE[config.kernel]
    if config.kernel != "general":
        outside = -problem.m % rows, -problem.n * problem.products % columns  # In the last tile.
        loading += sum(max(0, x - FREE_LINES) for x in outside) * line / ZERO_FILL_RATE
    multiplying = 2 * rows * columns * depth / _rate(problem, config)
    # Each MMA reads its 64 rows of a, and all its columns of b, from shared memory.
    lines = ceil_div(rows, 64) * (64 * columns.bit_count() + columns) + rows + columns
    return _larger(multiplying, loading, lines * line / SHARED_RATE)


def _larger(*times: float) -> float:
    """A soft maximum: limits that are nearly level get in each other's way."""
    return sum(time**6 for time in times) ** (1 / 6)


def _rate(problem: Problem, config: Config) -> float:
    if config.kernel == "split_float32":
        return MMA_RATE / (6 if problem.precision == "bf16x6" else 3)
    size = problem.a.dtype.itemsize
    if size == 1 and (problem.a.column_major or not problem.b.column_major):
        return MMA_RATE / TRANSPOSING
    if size == 1 and problem.promotes:
        return MMA_RATE * 2 / PROMOTING
    if size <= 2:
        return MMA_RATE * 2 / size
    if problem.precision == "tf32":
        direct = config.kernel == "persistent" or problem.device.arch < 90
        return MMA_RATE / 2 / (1 if direct else TRANSPOSING)
    if size == 8:
        return FP64_RATE
    return FMA_RATE / (BANK_CONFLICTS if problem.b.column_major else 1)


def _slowdown(operand: Operand, lines: int, depth: int) -> float:
    """Of loading a tile of a, or of bᵀ."""
    if not operand.regular:
        return IRREGULAR_LOADS
    size = operand.dtype.itemsize
    straddles = max(operand.strides[-2:]) * size % LINE_BYTES
    run = (lines if operand.column_major else depth) * size
    return (STRADDLED_LINES if straddles else 1) * (SHORT_RUNS if run < 64 else 1)


def _gap(problem: Problem, config: Config) -> float:
    crowded = SECOND_WARP_GROUP_GAP * (config.warps == 8) * 128 / config.block_n
    # Triton waits for each MMA whose sum is promoted, or is of integers.
    waiting = WAIT_GAP * config.unroll * (problem.promotes or problem.a.dtype == torch.int8)
    return STEP_GAP[config.kernel] + crowded + waiting


def _other_passes(problem: Problem, config: Config) -> list[int]:
    """The bytes that each launch before or after the product moves."""
    moved = [kernels.inner_problem(problem, config).out.nbytes] if config.splits > 1 else []
    if config.repack:
        moved += [2 * copy.nbytes for _, copy in repack.moves(problem).values()]
    copies = kernels.KERNELS[config.kernel].copies(problem)
    return moved + [
        x.nbytes + y.nbytes for x, y in zip((problem.a, problem.b), copies, strict=False)
    ]


def _score(problem: Problem, config: Config) -> float:
    return waited(problem, config, seconds(problem, config))


def ranked(problem: Problem) -> list[Config]:
    """The candidates, best first."""
    return sorted(kernels.candidates(problem), key=partial(_score, problem))


@lru_cache(64)
def first(problem: Problem) -> Config:
    """For a peeled strip, whose host time is hidden."""
    configs = [config for config in kernels.candidates(problem) if not config.peel]
    return min(configs, key=lambda config: seconds(problem, config))


def short_list(problem: Problem) -> list[Config]:
    """The configs that are worth timing."""
    configs, chosen = ranked(problem), list[Config]()
    hopeless = 2 * _score(problem, configs[0])
    for config in configs:
        if len(chosen) == SHORT_LIST or _score(problem, config) > hopeless:
            break
        twins = [c for c in chosen if replace(c, splits=config.splits) == config]
        if len(twins) < MAX_SPLITS_OF_A_TILE:
            chosen.append(config)
    return chosen
