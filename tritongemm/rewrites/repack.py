"""One copy of an operand that is laid out badly, so that a fast kernel can read it.

A copy is dense, so it may also let a batch of small products join into one large one. The copy of
an operand with an index has its rows gathered, and TMA can then read it.

The copy costs time in proportion to the operand; the product is M or N times more work.
"""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import triton
import triton.language as tl

from tritongemm.kernels import copies
from tritongemm.kernels.device import overlap, pointers
from tritongemm.rewrites import fold, unpack
from tritongemm.spec.layout import ROWS, Layout, Workspace
from tritongemm.spec.operand import Operand
from tritongemm.spec.problem import Problem
from tritongemm.spec.program import Program


class Move(NamedTuple):
    source: Layout
    target: Layout
    row_index: Layout | None = None

    @property
    def workspace_bytes(self) -> int:
        workspace = self.target.address.buffer
        assert isinstance(workspace, Workspace)
        return workspace.nbytes


@triton.jit
def tritongemm_repack(
    source: pointers.View,
    target: pointers.View,
    index: pointers.View,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    if index is None:
        matrix, row, column, values = copies.read(source, target, ROWS, COLUMNS, PDL)
    else:
        matrix, row, column = copies.locate(target, ROWS, COLUMNS)
        overlap.await_inputs(PDL)
        rows = pointers.open_gathered(source, index, row, target.shape[-2], ROWS)
        values = pointers.load_gathered(rows, source, column, COLUMNS)
    pointers.store(target, matrix, row, column, values)


def is_needed(problem: Problem) -> bool:
    is_wanted = any(copies.badly_laid_out(problem)) or _joins_rows(problem) or _gathers(problem)
    return problem.k > 0 and is_wanted


def _gathers(problem: Problem) -> bool:
    """Whether a copy should gather a's indexed rows. A quantised weight leaves no room for one."""
    return problem.a.index is not None and not problem.b.packing


@lru_cache(64)
def _joins_rows(problem: Problem) -> bool:
    """Whether only a's strides keep a batch that shares one b from being folded into the rows."""
    if problem.batch == 1 or problem.groups or any(problem.b.layout.strides[:-2]):
        return False
    dense = problem.a.at(copies.padded(problem.a.layout, column_major=False, purpose="copy"))
    return fold.folded(replace(problem, a=dense)).batch < problem.batch


def _copied(problem: Problem) -> Problem:
    """Point the operands at their copies. A gated pair moves together, to be laid out alike."""
    a_moves, b_moves = copies.badly_laid_out(problem)
    a_order, b_order = copies.wanted_orders(problem)
    if _joins_rows(problem) or _gathers(problem):
        a_moves, a_order = True, False

    def copy(x: Operand, column_major: bool, name: str) -> Operand:
        if x.packing:
            return unpack.decoded(problem, x)
        layout = x.layout.sliced(ROWS, 0, problem.m) if x.index else x.layout
        return replace(x, layout=copies.padded(layout, column_major, f"copy of {name}"), index=None)

    a = copy(problem.a, a_order, "a") if a_moves else problem.a
    if problem.is_symmetric and a_order != b_order:  # One copy serves both.
        return replace(problem, a=a, b=a.transposed())
    return replace(problem.map_b(lambda b: copy(b, b_order, "b")) if b_moves else problem, a=a)


def repacked(problem: Problem) -> Problem:
    """Return the problem that is left once the copies are made."""
    copied = _copied(problem)
    if problem.max_workspace_bytes is not None:  # A peeled strip gets what the copies leave.
        room = problem.max_workspace_bytes - sum(move.workspace_bytes for move in moves(problem))
        copied = replace(copied, max_workspace_bytes=max(room, 0))
    return fold.folded(copied) if _joins_rows(problem) else copied


@lru_cache(64)
def moves(problem: Problem) -> list[Move]:
    copied = _copied(problem)
    pairs = zip(problem.operands, copied.operands, strict=True)
    found = [Move(old.layout, new.layout, old.index) for old, new in pairs if old != new]
    return found[:1] if copied.is_symmetric else found


def copying(problem: Problem) -> Program:
    """Return the launches that make the copies. A quantised weight is left to `unpack`."""
    plain = [x for x in moves(problem) if x.source.dtype == x.target.dtype]
    return [
        copies.launch(
            tritongemm_repack,
            problem.device,
            x.source,
            x.target,
            index=pointers.row_index(x.row_index),
        )
        for x in plain
    ]
