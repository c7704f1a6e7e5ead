"""Guesses, from one problem, the problems and configs that a program will want next."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from tritongemm.formulas import expression
from tritongemm.rewrites import fold
from tritongemm.spec.config import Config
from tritongemm.spec.layout import ROWS, Layout
from tritongemm.spec.operand import Operand
from tritongemm.spec.problem import Epilogue, Problem
from tritongemm.spec.sizes import round_up
from tritongemm.tuning import ranking, sample, store
from tritongemm.tuning.cost import loop_time
from tritongemm.tuning.evidence import Evidence

LENGTHS = 8  # How many of a bucket's lengths are tried. The best tile seldom changes more often.
MIN_STEP = 8  # The fewest rows between two lengths that are tried. No tile is narrower.
LAYER_RATIO = 4  # About how much wider a transformer's MLP is, and how much narrower its keys.
LAYER_MULTIPLE = 128  # The width of a model's layer is nearly always a multiple of this.
VOCABULARY = 2**17  # About the width of a language model's head. Any so wide wants the same tiles.

_ADDED = expression.formula(expression.product(0) + expression.tensor("bias"))


class Guess(NamedTuple):
    """A problem that may come soon, and the configs that its first call would need."""

    problem: Problem
    configs: list[Config]


def other_sizes(problem: Problem, known: Evidence) -> Iterator[Guess]:
    """Yield the winners at the bucket's other lengths, and at the edges of its N and K.

    A size may also need another binary of the same config: a kernel may be told that the rows come
    in eights, or that it is short enough to prefetch.
    """
    sizes = problem.sizes
    least, most = store.bucket_edges(sizes.m)
    step = max((most - least + 1) // LENGTHS, MIN_STEP)
    others = [
        *(sizes._replace(m=m) for m in (least, *range(most, least, -step))),
        *(sizes._replace(n=n) for n in store.bucket_edges(sizes.n)),
        *(sizes._replace(k=k) for k in store.bucket_edges(sizes.k)),
    ]
    for other in (sample.resized(problem, x) for x in others):
        if store.name(other) == store.name(problem):
            yield Guess(other, [ranking.best(other, known)])


def is_layer(problem: Problem) -> bool:
    """Whether it multiplies tokens by a dense 16-bit weight, as a linear layer does."""
    a, b = problem.a.layout, problem.b.layout
    has_layouts = problem.batch == 1 and b.column_major and not a.column_major
    return has_layouts and loop_time.has_measured_tiles(problem) and not problem.b.packing


def gradients(layer: Problem) -> Iterator[Guess]:
    """Yield the products of a layer's backward pass, whose layouts differ from its own."""

    def product(a: Layout, b: Layout) -> Problem:
        out = Layout.new((a.shape[ROWS], layer.k), layer.dtype, 3)
        plain = Problem(layer.device, Operand(a), Operand(b), Epilogue((out,)))
        return replace(plain, invariant=layer.invariant)

    grad = Layout.new((layer.m, layer.n), layer.dtype, 0)
    input, weight = (Layout.new((x, layer.k), layer.dtype, 1) for x in (layer.m, layer.n))
    of_input = product(grad, weight)
    problems = [of_input, product(grad.transposed(), input)]
    if layer.second_b:  # The second weight's part of the input's gradient is added to the first's.
        first = Layout.new(input.shape, layer.dtype, 2)
        epilogue = Epilogue(of_input.epilogue.outputs, _ADDED, (first,))
        problems.append(replace(of_input, epilogue=epilogue, features=("bias",)))
    for problem in map(fold.folded, problems):
        yield Guess(problem, ranking.for_first_call(problem))


def other_layers(first: Problem) -> Iterator[Guess]:
    """Yield the short lists of the sizes that follow a model's first layer.

    After few tokens those are the model's other layers and its head, also at one token. After many
    tokens they are the same layer at other lengths.
    """
    sizes = first.sizes
    if sizes.m > ranking.FEW_TOKENS:
        likely = [sizes._replace(m=m) for m in (sizes.m // LAYER_RATIO, sizes.m * LAYER_RATIO)]
    else:
        layers = [
            sizes._replace(n=sizes.n * LAYER_RATIO),
            sizes._replace(k=sizes.k * LAYER_RATIO),
            sizes._replace(n=VOCABULARY),
            sizes,
            sizes._replace(n=round_up(max(sizes.n // LAYER_RATIO, 1), LAYER_MULTIPLE)),
        ]
        likely = [x._replace(m=m) for m in (sizes.m, 1) for x in layers]
    for other in (sample.resized(first, x) for x in dict.fromkeys(likely)):
        yield Guess(other, ranking.short_list(other))
