"""Peeling, for when the last wave of large tiles would leave most SMs idle.

The config computes as many whole rows (or columns) of tiles as fill whole waves. The strip that
is left is a small problem of its own, for small tiles or split-K to spread over the whole GPU.
"""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from tritongemm.kernels.launch import Program, Steps
from tritongemm.problem import Config, Extras, Operand, Problem, T

ROWS, COLUMNS = -2, -1
MAX_STRIP = 0.5  # Of a wave.


def cut(problem: Problem, config: Config) -> tuple[int, int] | None:
    """The dimension and the index at which the strip starts, if one is worth peeling."""
    if problem.batch > 1 or problem.ragged or problem.precision == "blocks":
        return None
    (rows, columns), sms = config.grid(problem), problem.device.sms
    whole = rows * columns // sms * sms
    height, width = config.block_m, config.block_n // problem.products
    height, width = (width, height) if config.swap else (height, width)
    options = [
        (1 - whole // columns * height / problem.m, ROWS, whole // columns * height),
        (1 - whole // rows * width / problem.n, COLUMNS, whole // rows * width),
    ]
    strip, dim, index = min(options)
    return (dim, index) if index and 0 < strip * rows * columns <= MAX_STRIP * sms else None


def is_worthwhile(problem: Problem, config: Config) -> bool:
    large = config.kernel == "persistent" and config.block_m * config.block_n >= 128 * 128
    return large and config.block_n.bit_count() == 1 and cut(problem, config) is not None


def parts(problem: Problem, dim: int, index: int) -> tuple[Problem, Problem]:
    """The problem before the cut, and the strip after it."""

    def part(start: int, stop: int | None) -> Problem:
        def shortened(x: Operand, _: Operand) -> Operand:
            shape = list(x.shape)
            shape[dim] = (stop or shape[dim]) - start
            return replace(x, shape=tuple(shape))

        layouts = problem.a, problem.b, problem.out, problem.extras
        a, b, out, extras = _along(problem, dim, shortened, *layouts)
        return replace(problem, a=a, b=b, out=out, extras=extras)

    return part(0, index), part(index, None)


def _along(
    problem: Problem,
    dim: int,
    change: Callable[[T, Operand], T],
    a: T,
    b: T,
    out: T,
    extras: Extras[T],
) -> tuple[T, T, T, Extras[T]]:
    """Apply `change`, which also gets the layout, to all that extends along `dim` of the result."""
    layouts = problem.extras._replace(up=None) if dim == ROWS else problem.extras
    pairs = zip(extras, layouts, strict=True)
    changed: Extras[T] = Extras._make(x if x is None or not y else change(x, y) for x, y in pairs)
    if dim == ROWS:
        return change(a, problem.a), b, change(out, problem.out), changed
    return a, change(b, problem.b), change(out, problem.out), changed


def build(problem: Problem, dim: int, index: int, head: Program, strip: Program) -> Program:
    """`head` and `strip` run the `parts`. A cut at a whole tile keeps every alignment."""

    def moved(x: Tensor, layout: Operand) -> Tensor:
        return x.as_strided((), (), x.storage_offset() + index * layout.strides[dim])

    def program(a: Tensor, b: Tensor, out: Tensor, extras: Extras, *scalars: float) -> Steps:
        after = _along(problem, dim, moved, a, b, out, extras)
        return head(a, b, out, extras, *scalars) + strip(*after, *scalars)

    return program
