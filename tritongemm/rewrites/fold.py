"""From operands as `torch.matmul` takes them, 1-D, broadcast and batched, to equal batches.

Nothing is copied. The batch gets as few dimensions as the strides allow.
"""

from dataclasses import replace
from typing import NamedTuple

from tritongemm.spec.layout import COLUMNS, ROWS, Layout
from tritongemm.spec.problem import Epilogue, Problem
from tritongemm.spec.sizes import VECTOR_BYTES, round_up


class Dimension(NamedTuple):
    size: int
    strides: tuple[int, ...]  # The strides of a, b, and then each output and input.


def folded(problem: Problem) -> Problem:
    a, b = problem.a.layout, problem.b.layout
    shape = problem.out.shape
    if problem.groups:  # An epilogue's input may differ between the groups.
        shape = *problem.groups.ends.shape, *shape[-2:]
    epilogue = problem.epilogue.map(lambda x: x.expanded(shape))
    if len(b.shape) == 1:
        b, epilogue = b.unsqueezed(COLUMNS), epilogue.map(lambda x: x.unsqueezed(COLUMNS))
    if len(a.shape) == 1:
        a, epilogue = a.unsqueezed(ROWS), epilogue.map(lambda x: x.unsqueezed(ROWS))
    layouts = [a, b, *epilogue.outputs, *epilogue.inputs]
    if problem.groups:
        a, b, *rest = (_one_for_each_group(x, problem.groups.ends.shape[0]) for x in layouts)
    else:
        # Matrices must not join along a dimension that is reduced.
        reduced = epilogue.formula.parts
        a, b, *rest = _merged(layouts, joins_rows=ROWS not in reduced)
        shares_a = any(b.strides[:-2]) and not any(a.strides[:-2])
        if shares_a and not problem.b.packing and COLUMNS not in reduced:  # Join the columns.
            b, a, *rest = _transposed(_merged(_transposed([b, a, *rest])))

    second_b, count = problem.second_b, len(epilogue.outputs)
    if second_b:
        strides = *b.strides[:-2], *second_b.layout.strides[-2:]
        second_b = second_b.at(_tidied(second_b.layout.viewed(b.shape, strides)))
    # An input keeps its zero strides, which mark a broadcast.
    epilogue = Epilogue(tuple(map(_tidied, rest[:count])), epilogue.formula, tuple(rest[count:]))
    return replace(
        problem,
        a=problem.a.at(_tidied(a)),
        b=problem.b.at(_tidied(b)),
        second_b=second_b,
        epilogue=epilogue,
    )


def _transposed(layouts: list[Layout]) -> list[Layout]:
    return [x.transposed() for x in layouts]


def _one_for_each_group(x: Layout, count: int) -> Layout:
    x = x.expanded((count, *x.shape[-2:]))
    return x if count > 1 else x.viewed(x.shape, (0, *x.strides[1:]))


def _merged(layouts: list[Layout], joins_rows: bool = True) -> list[Layout]:
    """Merge batch dimensions. A batch that shares one b joins the rows, as one large product."""
    *batch, m, _ = layouts[2].shape
    layouts = [x.expanded((*batch, *x.shape[-2:])) for x in layouts]
    b = layouts[1]

    # The rows are one more batch dimension, along which b does not move.
    walks = [x.strides[:-1] for x in layouts]
    walks[1] = (*b.strides[:-2], 0)
    *dims, rows = map(Dimension, [*batch, m], zip(*walks, strict=True))
    single = Dimension(1, (0,) * len(layouts))
    dims = _joined([*dims, rows] if joins_rows else dims)
    if joins_rows:
        rows = dims.pop() if dims and dims[-1].strides[1] == 0 else single
    dims = dims or [single]

    def merged(index: int, x: Layout) -> Layout:
        size, stride = (rows.size, rows.strides[index])
        if index == 1:
            size, stride = b.shape[ROWS], b.strides[ROWS]
        shape = *(dim.size for dim in dims), size, x.shape[COLUMNS]
        return x.viewed(shape, (*(dim.strides[index] for dim in dims), stride, x.strides[COLUMNS]))

    return [merged(index, x) for index, x in enumerate(layouts)]


def _joined(dims: list[Dimension]) -> list[Dimension]:
    """Drop dimensions of size 1, and join neighbours that every layout steps through evenly."""
    joined: list[Dimension] = []
    for size, strides in dims:
        if size == 1:
            continue
        if joined and joined[-1].strides == tuple(stride * size for stride in strides):
            size *= joined.pop().size
        joined.append(Dimension(size, strides))
    return joined


def _tidied(x: Layout) -> Layout:
    """A dimension of size 1 may have any stride: give it the one that kernels like best."""
    (rows, columns), (row_stride, column_stride) = x.shape[-2:], x.strides[-2:]
    if rows == 1 and (column_stride == 1 or columns == 1):
        matrix = round_up(columns, VECTOR_BYTES), 1
    elif columns == 1 and row_stride == 1:
        matrix = 1, round_up(rows, VECTOR_BYTES)
    else:
        matrix = 1 if rows == 1 else row_stride, 1 if columns == 1 else column_stride
    return x.viewed(x.shape, (*x.strides[:-2], *matrix))
