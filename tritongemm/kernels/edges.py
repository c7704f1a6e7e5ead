"""Moving the last row or column of tiles back, so that it ends at the edge of the result.

TMA is slow to fill in zeros past an edge, so computing some lines twice is faster. They get the
same bits both times.
"""

from tritongemm.spec.layout import COLUMNS, ROWS
from tritongemm.spec.problem import Problem
from tritongemm.spec.program import Integer
from tritongemm.spec.sizes import VECTOR_BYTES


def can_move(problem: Problem, dim: int) -> bool:
    """Whether the tiles may start at any line of `dim` that keeps their vectors aligned."""
    is_paired = dim == COLUMNS and problem.second_b is not None
    if problem.groups or problem.triangular or problem.scales_each_step or is_paired:
        return False
    if dim in problem.epilogue.formula.parts:  # A line would be counted twice.
        return False
    # A full input may be the output itself, which the other tile has then already changed.
    has_full_input = any(x.is_full for x in problem.epilogue.inputs)
    return not has_full_input and problem.out.shape[dim] % _multiple(problem, dim) == 0


def end(problem: Problem, dim: int, side: int, first_part: int) -> Integer | None:
    """Return a kernel's argument for the line that no tile, `side` lines long, may reach past.

    A tile may have two parts. If not even the first fits in the result, nothing moves.
    """
    if not can_move(problem, dim):
        return None
    size = problem.out.shape[dim]
    # In a result of one line, a vector input may be the output too.
    has_vector = any(x.strides[dim] for x in problem.epilogue.inputs)
    stays = size <= first_part or (has_vector and 1 in (problem.m, problem.n))
    return Integer(size + side if stays else size, multiple_of=_multiple(problem, dim))


def _multiple(problem: Problem, dim: int) -> int:
    """Return the multiple of lines at which a tile must start, to keep its vectors aligned."""
    moved = (problem.a if dim == ROWS else problem.b).layout, *problem.epilogue.whole
    adjacent = [x for x in moved if x.regular and x.column_major == (dim == ROWS)]
    return max((VECTOR_BYTES // x.dtype.itemsize for x in adjacent), default=1)
