"""How long a config should take: a pure function of the problem, with no GPU in it.

On a GPU that its constants were not fitted to, the model still counts waves, wasted tiles and
traffic rightly, and timing the short list does the rest.
"""

from collections import Counter
from dataclasses import replace
from functools import lru_cache, partial

from tritongemm import rewrites
from tritongemm.kernels import KERNELS
from tritongemm.rewrites import peel, repack
from tritongemm.spec.config import Config
from tritongemm.spec.problem import Problem
from tritongemm.tuning.candidates import candidates, is_choosable, whole_configs
from tritongemm.tuning.cost import loop_time, overheads, screening

SHORT_LIST = 8
MAX_TWINS = 2  # Configs in the short list that differ only in splits, stages or warps.
LEADERS_OF_A_KERNEL = 3  # Two kernels then leave room for a third, or for more of the best.
# These multiply the best estimate. A kernel's first config may be out by twice the model's usual
# error, and its others by once, or they would crowd out the near ties of a better kernel.
FIRST_IS_CLOSE, NEXT_IS_CLOSE = 1.3, 1.15
HOPELESS = 2  # Beyond this factor of the best, nothing is timed. The model is seldom that far out.


def caller_seconds(problem: Problem, config: Config, on_gpu: float) -> float:
    """Return the time that a caller waits, the host's included. Configs are chosen by this."""
    launches = 1 + len(overheads.other_passes(problem, config)) + config.peel
    return float(overheads.waited_seconds(problem, on_gpu, launches))


def gpu_seconds(problem: Problem, config: Config) -> float:
    passes = overheads.other_passes(problem, config)
    others = overheads.passes_seconds(problem, len(passes), sum(passes))
    if parts := peeled_parts(problem, config):
        waves = _multiplying(parts.waves, replace(config, repack=False, peel=False))
        return others + waves + gpu_seconds(parts.strip, for_strip(parts.strip))
    return others + _multiplying(problem, config)


def peeled_parts(problem: Problem, config: Config) -> peel.Parts | None:
    """Return the whole waves and the strip, if the config peels one off at this size."""
    if not config.peel:
        return None
    return peel.parts(repack.repacked(problem) if config.repack else problem, config)


def _multiplying(problem: Problem, config: Config) -> float:
    return loop_time.seconds(rewrites.inner_problem(problem, config), replace(config, swap=False))


def expected(problem: Problem, config: Config, slowdown: float = 1) -> float:
    """Return the seconds a caller should wait, if the GPU takes `slowdown` times the estimate."""
    return caller_seconds(problem, config, slowdown * gpu_seconds(problem, config))


def ranked(problem: Problem) -> list[Config]:
    """Return the candidates, best first."""
    return sorted(candidates(problem), key=partial(expected, problem))


@lru_cache(64)
def for_strip(problem: Problem) -> Config:
    """Choose a peeled strip's config. It leaves K whole, so that no pass has to add slices."""
    screened = screening.finalists(problem, whole=True) if screening.applies(problem) else []
    configs = [config for config in screened if is_choosable(problem, config)]
    return min(configs or whole_configs(problem), key=partial(gpu_seconds, problem))


def short_list(problem: Problem) -> list[Config]:
    """Return the configs that are worth timing.

    The model errs most between kernels, so the best few of each that come close go first.
    """
    scores = {config: expected(problem, config) for config in candidates(problem)}
    best = min(scores.values())
    of_tile, of_kernel = Counter[Config](), Counter[str]()
    leaders, others = [], []
    for config in sorted(scores, key=scores.__getitem__):
        tile = replace(config, splits=1, stages=1, warps=1)
        if scores[config] <= HOPELESS * best and of_tile[tile] < MAX_TWINS:
            close = NEXT_IS_CLOSE if of_kernel[config.kernel] else FIRST_IS_CLOSE
            if scores[config] <= close * best and of_kernel[config.kernel] < LEADERS_OF_A_KERNEL:
                leaders.append(config)
            else:
                others.append(config)
            of_tile[tile] += 1
            of_kernel[config.kernel] += 1
    listed = (leaders + others)[:SHORT_LIST]
    # Splits share a binary, so each costs only its timing.
    erratic = {replace(c, splits=1) for c in listed if KERNELS[c.kernel].has_erratic_splits}
    splits = [c for c in scores if replace(c, splits=1) in erratic and scores[c] <= HOPELESS * best]
    return list(dict.fromkeys(listed + splits))
