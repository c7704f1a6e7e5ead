"""Has the workers compile what later calls are likely to want, so that those need not wait."""

from dataclasses import replace
from pathlib import Path

from tritongemm.rewrites import fold
from tritongemm.runtime import loading
from tritongemm.runtime.compiling import workers
from tritongemm.spec.config import Config
from tritongemm.spec.layout import ROWS, Layout
from tritongemm.spec.operand import Operand
from tritongemm.spec.problem import Epilogue, Problem, Sizes
from tritongemm.spec.sizes import round_up
from tritongemm.tuning import evidence, ranking, sample, store
from tritongemm.tuning.cost import estimates, loop_time, screening

LENGTHS = 8  # How many of a bucket's lengths are tried. The best tile seldom changes more often.
MIN_STEP = 8  # The fewest rows between two lengths that are tried. No tile is narrower.
LAYER_RATIO = 4  # About how much wider a transformer's MLP is, and how much narrower its keys.
LAYER_MULTIPLE = 128  # The width of a model's layer is nearly always a multiple of this.

# The first problem that was timed in each family. It becomes None when a second one comes.
_firsts: dict[Path, Problem | None] = {}
_buckets: set[Path] = set()  # The buckets that `compile_for_bucket` has been called for.


def has_done(problem: Problem) -> bool:
    """Whether this process has already started compiling for the problem's bucket."""
    return store.name(problem) in _buckets


def forget() -> None:
    _firsts.clear()
    _buckets.clear()


def compile_for_bucket(problem: Problem) -> None:
    """Start compiling the winners at the bucket's other lengths, and at the edges of its N and K.

    A size may also need another binary of the same config: a kernel may be told that the rows come
    in eights, or that it is short enough to prefetch.
    """
    known, sizes = evidence.of(problem), problem.sizes
    _buckets.add(store.name(problem))
    if not (screening.applies(problem) or known.sizes):
        return  # Each size would take a ranking of all the candidates.
    least, most = store.bucket_edges(sizes.m)
    step = max((most - least + 1) // LENGTHS, MIN_STEP)
    others = [
        *(sizes._replace(m=m) for m in (least, *range(most, least, -step))),
        *(sizes._replace(n=n) for n in store.bucket_edges(sizes.n)),
        *(sizes._replace(k=k) for k in store.bucket_edges(sizes.k)),
    ]
    for other in (sample.resized(problem, x) for x in others):
        if store.name(other) == store.name(problem):
            loading.start_compiling(other, [ranking.best(other, known)])


def compile_for_gradients(problem: Problem) -> None:
    """Start compiling the two products of a layer's backward pass, whose layouts differ."""
    a, b = problem.a.layout, problem.b.layout
    is_layer = problem.batch == 1 and b.column_major and not a.column_major
    if not (is_layer and loop_time.has_measured_tiles(problem)) or problem.b.packing:
        return
    grad = Layout.new((problem.m, problem.n), problem.dtype, 0)
    input, weight = (Layout.new((x, problem.k), problem.dtype, 1) for x in (problem.m, problem.n))
    for left, right in (grad, weight), (grad.transposed(), input):
        out = Layout.new((left.shape[ROWS], problem.k), problem.dtype, 2)
        other = Problem(problem.device, Operand(left), Operand(right), Epilogue((out,)))
        compile_for_first_call(fold.folded(replace(other, invariant=problem.invariant)))


def compile_for_first_call(problem: Problem, *, is_tuned: bool = True) -> None:
    """Start compiling the configs that a problem's first call would otherwise wait for."""
    if is_tuned:
        known = evidence.of(problem)
        best = ranking.best(problem, known)
        is_timed = not known.is_settled and ranking.needs_timing(problem, best)
        configs = ranking.short_list(problem) if is_timed else [best]
    else:
        configs = estimates.ranked(problem)[:1]
    workers.hurry(loading.start_compiling(problem, configs))


def compile_for_family(problem: Problem, short_list: list[Config]) -> None:
    """From a family's second bucket on, compile the short lists of a model's likely other sizes.

    A second bucket with the same layouts and epilogue is seldom the last, and each would wait for
    a few binaries with most cores idle.
    """
    family = store.name(problem).with_name(store.family(problem))
    first = _firsts.setdefault(family, problem)
    if first is None or first is problem:
        return
    _firsts[family] = None
    loading.start_compiling(problem, short_list)
    for other in (sample.resized(first, x) for x in _likely_sizes(first.sizes)):
        loading.start_compiling(other, ranking.short_list(other))


def _likely_sizes(sizes: Sizes) -> list[Sizes]:
    """Guess the sizes that come next.

    After few tokens those are a model's other layers, also at one token. After many tokens they are
    the same layer at other lengths.
    """
    if sizes.m > ranking.FEW_TOKENS:
        return [sizes._replace(m=m) for m in (sizes.m // LAYER_RATIO, sizes.m * LAYER_RATIO)]
    narrow = round_up(max(sizes.n // LAYER_RATIO, 1), LAYER_MULTIPLE)
    layers = [
        sizes._replace(n=sizes.n * LAYER_RATIO),
        sizes._replace(k=sizes.k * LAYER_RATIO),
        sizes,
        sizes._replace(n=narrow),
    ]
    return list(dict.fromkeys(x._replace(m=m) for m in (sizes.m, 1) for x in layers))
