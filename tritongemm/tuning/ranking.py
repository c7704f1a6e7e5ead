"""Ranks the configs for one exact size by the cost model, corrected by its bucket's timings."""

import itertools
from collections.abc import Iterator

from tritongemm.kernels import KERNELS
from tritongemm.rewrites import unaligned
from tritongemm.spec.config import Config
from tritongemm.spec.problem import Problem
from tritongemm.tuning import candidates, evidence, sample, store
from tritongemm.tuning.cost import estimates, hopper, loop_time, screening
from tritongemm.tuning.evidence import Evidence

# Below this a product is mostly its launch, and configs differ by a fraction of a microsecond.
MIN_TIMED_SECONDS = 2.5e-6
# Up to so many tokens, or with so short a side, DRAM and split-K decide, and the model is rough.
FEW_TOKENS, SHORT_SIDE = 128, 64
SMALL_PRODUCT = 512**3  # With up to so many multiply-adds, starting and ending decide the time.
# With few tokens through a layer, the winner is nearly always within this of the best estimate.
NEAR_TIE, NARROWEST_LAYER = 1.15, 512


def best_first(problem: Problem, known: Evidence) -> Iterator[Config]:
    """Yield configs, best first. The first is quick to find, and the rest are for if it fails."""
    timed = list(itertools.islice(known.slowdowns, estimates.SHORT_LIST))
    if known.sizes == problem.sizes:  # What was measured needs no estimate.
        finalists = timed
    else:
        finalists = timed + (screening.finalists(problem) if screening.applies(problem) else [])
        if len(finalists := list(dict.fromkeys(finalists))) > 1:
            finalists.sort(key=lambda x: expected(problem, x, known))
    if known.sizes or screening.applies(problem):
        yield from (x for x in finalists if candidates.is_choosable(problem, x))
    yield from sorted(candidates.candidates(problem), key=lambda x: expected(problem, x, known))


def best(problem: Problem, known: Evidence) -> Config:
    """Return the config that is expected to be fastest."""
    return next(best_first(problem, known))


def expected(problem: Problem, config: Config, known: Evidence) -> float:
    """Return the seconds that a caller can expect to wait, by the corrected cost model."""
    return estimates.expected(problem, config, known.slowdowns.get(config, known.of_others))


def needs_timing(problem: Problem, best: Config) -> bool:
    """Whether timing a problem's bucket is worth a wait. `best` is the cost model's choice."""
    if unaligned.is_trivial(problem) or not problem.epilogue.formula.reads_product:
        return False
    if is_well_modelled(problem):
        return False
    largest = sample.resized(problem, store.largest_sizes(problem))
    return estimates.gpu_seconds(largest, best) >= MIN_TIMED_SECONDS


def short_list(problem: Problem) -> list[Config]:
    """Return the configs to time. Each has to be compiled, so the list is as short as is safe."""
    configs = estimates.short_list(problem)
    seconds = {config: estimates.expected(problem, config) for config in configs}
    least = min(seconds.values())
    if problem.batch == 1 and problem.m <= FEW_TOKENS:
        # A kernel that compiles slowly has large tiles, which here do not beat their estimates.
        configs = [x for x in configs if seconds[x] == least or not compiles_slowly(x)]
    if _is_of_the_measured_kind(problem) and min(problem.n, problem.k) >= NARROWEST_LAYER:
        configs = [x for x in configs if seconds[x] <= NEAR_TIE * least]
    return configs


def compiles_slowly(config: Config) -> bool:
    return KERNELS[config.kernel].compiles_slowly


def for_first_call(problem: Problem) -> list[Config]:
    """Return the configs that a problem's first call needs: those that it times, or the best."""
    known = evidence.of(problem)
    first = best(problem, known)
    is_timed = not known.is_settled and needs_timing(problem, first)
    return short_list(problem) if is_timed else [first]


def is_well_modelled(problem: Problem) -> bool:
    """Whether the cost model's choice is, on average, within 1 or 2% of the best in its bucket."""
    _, m, n, k = store.largest_sizes(problem)
    # A weight's gradient has a column-major a, whose rows are not tokens.
    has_few_tokens = m <= FEW_TOKENS and not problem.a.layout.column_major
    is_large = min(m, n, k) > SHORT_SIDE and m * n * k > SMALL_PRODUCT and not has_few_tokens
    return is_large and _is_of_the_measured_kind(problem)


def _is_of_the_measured_kind(problem: Problem) -> bool:
    """Whether a problem is like those on which this GPU's tiles were measured, sizes aside."""
    is_plain = problem.batch == 1 and not (problem.groups or problem.second_b or problem.b.packing)
    is_light = problem.epilogue.is_light and problem.out.regular
    is_measured = hopper.is_described(problem.device) and bool(problem.device.tile_costs)
    is_measured = is_measured and loop_time.has_measured_tiles(problem)
    return is_measured and is_plain and is_light and screening.applies(problem)


def have_same_bits(problem: Problem, config: Config, other: Config) -> bool:
    """Whether two configs add the same products in the same order, and so give the same bits."""
    if problem.epilogue.formula.sums_parts and not problem.invariant:
        return config == other
    lengths = {x.steps(problem) * x.block_k * x.unroll for x in (config, other)}
    is_cut_alike = config.splits == other.splits and (config.splits == 1 or len(lengths) == 1)
    return is_cut_alike and _keeps_order(problem, config) and _keeps_order(problem, other)


def _keeps_order(problem: Problem, config: Config) -> bool:
    parts = estimates.peeled_parts(problem, config)
    if parts and not _keeps_order(parts.strip, estimates.for_strip(parts.strip)):
        return False
    return KERNELS[config.kernel].keeps_order(problem, config)
