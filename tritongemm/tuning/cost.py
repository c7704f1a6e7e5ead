"""How long a config should take: a pure function of the problem, with no GPU in it.

The constants are fitted to timings on an H100. Elsewhere the model still counts waves,
wasted tiles and traffic rightly, and timing the short list does the rest.
"""

from dataclasses import replace

from tritongemm import kernels
from tritongemm.kernels import bf16x6, repack
from tritongemm.problem import Config, Operand, Problem, ceil_div

SHORT_LIST = 8
MAX_SPLITS_OF_A_TILE = 2  # In the short list, which would otherwise fill with near twins.

# For one SM. Rates are in FLOP/s and bytes/s, times in seconds.
MMA_RATE = 7.3e12  # With 16-bit inputs.
FMA_RATE = 0.37e12
FP64_RATE = 0.45e12
LOAD_RATE = {"persistent": 110e9, "general": 81e9, "bf16x6": 110e9}
STORE_RATE = 44e9
LATENCY = 0.87e-6  # Of a load. The pipeline's stages share it.
# Idle time in each step of K.
STEP_GAP = {"persistent": 0.0, "general": 0.04e-6, "bf16x6": 0.3e-6}
SECOND_WARP_GROUP_GAP = 0.07e-6  # Two warp groups meet at barriers, which a wide MMA hides.
TILE_GAP = 0.17e-6

# Slowdowns.
IRREGULAR_LOADS = 5.6  # They go an element at a time.
IRREGULAR_STORES = 2.5
STRADDLED_LINES = 1.3  # Rows that do not start on a cache line.
BANK_CONFLICTS = 3.0  # The FMA loop on a column-major b.

# For the whole GPU.
DRAM_RATE = 3e12
COPY_RATE = 2.6e12
LAUNCH = {"persistent": 3e-6, "general": 2.4e-6, "bf16x6": 3e-6}
EXTRA_LAUNCH = 1.4e-6


def seconds(problem: Problem, config: Config) -> float:
    inner = kernels.inner_problem(problem, config)
    tiles, steps = config.tiles(problem), config.steps(problem)
    depth, device = config.block_k * config.unroll, problem.device

    # One step of one tile: what it takes of the SM, and how long it lasts if it has the SM alone.
    a, b, pieces = inner.a, inner.b, 1
    if config.kernel == "bf16x6":
        a, b, pieces = bf16x6.pieces(a), bf16x6.pieces(b), 3
    step_bytes = pieces * depth * (config.block_m * _weight(a) + config.block_n * _weight(b))
    multiplying = 2 * config.block_m * config.block_n * depth / _rate(inner, config)
    busy = _larger(multiplying, step_bytes / LOAD_RATE[config.kernel])
    alone = _larger(busy + _gap(config), LATENCY / (config.stages - 1))

    # Blocks that share an SM hide each other's gaps.
    per_sm = ceil_div(tiles, device.sms)
    resident = min(4, device.shared_bytes // kernels.shared_bytes(problem, config))
    waves = ceil_div(per_sm, resident)
    if config.kernel == "persistent":  # Its blocks cannot move to an SM that has gone idle.
        per_sm = waves * min(resident, per_sm)
    storing = config.block_m * config.block_n * inner.out.dtype.itemsize / STORE_RATE
    if not inner.out.regular or inner.out.column_major:
        storing *= IRREGULAR_STORES
    flattened = config.kernel == "persistent" and config.block_n.bit_count() == 1
    refilling = 0 if flattened else (waves - 1) * LATENCY
    on_sms = max(per_sm * steps * busy, waves * steps * alone) + refilling
    on_sms += waves * storing + per_sm * TILE_GAP

    in_dram = (a.nbytes + b.nbytes + inner.out.nbytes) / DRAM_RATE
    main = LAUNCH[config.kernel] + _larger(on_sms, in_dram)
    return main + _other_passes(problem, config, inner)


def _larger(*times: float) -> float:
    """A soft maximum: limits that are nearly level get in each other's way."""
    return sum(time**6 for time in times) ** (1 / 6)


def _rate(problem: Problem, config: Config) -> float:
    if config.kernel == "bf16x6":
        return MMA_RATE / 6
    size = problem.a.dtype.itemsize
    if size == 2 or problem.precision == "tf32":
        # Operands that are rounded in registers reach the tensor cores the slow way.
        return MMA_RATE / (1 if size == 2 else 2 if problem.rounded else 6)
    if size == 8:
        return FP64_RATE
    return FMA_RATE / (BANK_CONFLICTS if problem.b.column_major else 1)


def _weight(operand: Operand) -> float:
    """What loading an element costs, in bytes of a perfect load."""
    size = operand.dtype.itemsize
    if not operand.regular:
        return size * IRREGULAR_LOADS
    straddles = max(operand.strides[-2:]) * size % repack.LINE_BYTES
    return size * STRADDLED_LINES if straddles else size


def _gap(config: Config) -> float:
    crowded = SECOND_WARP_GROUP_GAP * (config.warps == 8) * 128 / config.block_n
    return STEP_GAP[config.kernel] + crowded


def _other_passes(problem: Problem, config: Config, inner: Problem) -> float:
    moved = [inner.out.nbytes] if config.splits > 1 else []
    if config.repack:
        moved += [2 * copy.nbytes for copy in repack.copies(problem) if copy]
    if config.kernel == "bf16x6":
        moved += [x.nbytes + bf16x6.pieces(x).nbytes for x in (inner.a, inner.b)]
    return sum(EXTRA_LAUNCH + size / COPY_RATE for size in moved)


def ranked(problem: Problem) -> list[Config]:
    """The candidates, best first."""
    return sorted(kernels.candidates(problem), key=lambda config: seconds(problem, config))


def short_list(problem: Problem) -> list[Config]:
    """The configs that are worth timing."""
    configs, chosen = ranked(problem), list[Config]()
    hopeless = 2 * seconds(problem, configs[0])
    for config in configs:
        if len(chosen) == SHORT_LIST or seconds(problem, config) > hopeless:
            break
        twins = [c for c in chosen if replace(c, splits=config.splits) == config]
        if len(twins) < MAX_SPLITS_OF_A_TILE:
            chosen.append(config)
    return chosen
