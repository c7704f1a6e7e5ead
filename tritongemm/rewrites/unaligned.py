"""A product that is over at once gains nothing from alignment, so all its sizes share a binary."""

from dataclasses import replace

from tritongemm.spec.layout import Layout
from tritongemm.spec.operand import Operand
from tritongemm.spec.problem import Problem

MAX_K = 4  # Outer products and the like, such as the angles of a rotary embedding.
MAX_RESULT_BYTES = 1 << 20  # This many bytes are written in about the time that a launch takes.


def is_trivial(problem: Problem) -> bool:
    return 0 < problem.k <= MAX_K and problem.out.nbytes <= MAX_RESULT_BYTES


def if_trivial(problem: Problem) -> Problem:
    if not is_trivial(problem) or problem.b.packing:
        return problem

    def unaligned(x: Layout) -> Layout:
        return replace(x, aligned=False)

    def operand(x: Operand) -> Operand:
        return x.at(unaligned(x.layout))

    epilogue = problem.epilogue.map(unaligned)
    return replace(problem.map_b(operand), a=operand(problem.a), epilogue=epilogue)
