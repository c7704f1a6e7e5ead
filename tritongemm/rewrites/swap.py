"""Swapping the operands, to compute outᵀ = bᵀ @ aᵀ.

An MMA is 64 rows tall but can be as narrow as 8 columns, so this suits a product with few rows.
"""

from dataclasses import replace

from tritongemm.spec.problem import Problem

_OTHER_DIMENSION = {"m": "n", "n": "m", "k": "k"}


def choices(problem: Problem) -> tuple[bool, ...]:
    """Return the legal values of `swap`. Kernels take groups only of rows or K, and pairs as b."""
    if problem.grouped == "n":
        return (True,)
    can_swap = problem.epilogue.formula.reads_product and not (problem.groups or problem.second_b)
    return (False, True) if can_swap else (False,)


def transposed(problem: Problem) -> Problem:
    groups = problem.groups
    return replace(
        problem,
        a=problem.b.transposed(),
        b=problem.a.transposed(),
        epilogue=problem.epilogue.transposed(),
        groups=groups and groups._replace(along=_OTHER_DIMENSION[groups.along]),
    )
