"""Checks a program's result before it is timed, to catch wrong indexing and miscompilation.

No matrix product of torch's is used: under `override()` that would be ours.
"""

import torch
from torch import Tensor

from tritongemm.formulas.evaluation import evaluate
from tritongemm.spec.formula import Parts
from tritongemm.spec.layout import COLUMNS, ROWS, Layout
from tritongemm.spec.operand import SCALE_BLOCK, Operand
from tritongemm.spec.program import Runnable
from tritongemm.spec.sizes import ceil_div
from tritongemm.tuning.scratch import Scratch, memory

POINTS = 7  # The elements that are compared form a grid with so many on each side.
POISON = 0xFE  # Outputs are first filled with this byte, which makes NaN or a huge negative number.
# This is wider than any output's rounding but fp8's, and far less than a wrong element's error.
TOLERANCE = 0.02
# The product is also tried larger and smaller by this share, since a formula with a jump in it may
# fall on either side.
NUDGE = 2**-12
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Check:
    """Works out a grid of the last matrix's elements on the host, and holds programs to it."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch, problem = scratch, scratch.problem
        scratch.fill(exactly_summable=True)
        starts = {"m": 0, "n": 0, "k": 0}
        if problem.groups:  # The last group starts where the one before it ends.
            starts[problem.groups.along] = [0, *scratch[problem.groups.ends].tolist()][-2]
        widths = problem.epilogue.formula.parts
        self._rows = _spread(starts["m"], problem.m, widths.get(ROWS))
        self._columns = _spread(starts["n"], problem.out.shape[COLUMNS], widths.get(COLUMNS))

        a = self._lines(problem.a, self._rows)[:, starts["k"] :]
        start, stop, step = self._columns.indices(problem.n)
        shared = problem.columns_for_an_output
        weights = [
            self._lines(b, slice(start * shared + x, stop * shared, step * shared), transposed=True)
            for b in problem.operands[1:]
            for x in range(shared)
        ]
        sums = [torch.from_numpy(a.numpy() @ b[:, starts["k"] :].numpy().T) for b in weights]
        wide = torch.float64 if problem.accumulator == torch.float64 else torch.float32
        formula = problem.epilogue.formula
        inputs = dict(zip(formula.inputs, map(self._grid, problem.epilogue.inputs), strict=True))
        self._expected = [
            evaluate(formula, inputs, scratch.numbers, [(x * (1 + nudge)).to(wide) for x in sums])
            for nudge in (-NUDGE, 0, NUDGE)
        ]

    def _last_matrix(self, layout: Layout) -> Tensor:
        x = self._scratch[layout]
        return x[(-1,) * (x.dim() - 2)]

    def _grid(self, layout: Layout) -> Tensor:
        return self._last_matrix(layout)[self._rows, self._columns].cpu()

    def _lines(self, operand: Operand, lines: slice, transposed: bool = False) -> Tensor:
        """Return some rows of a, or columns of b, decoded and scaled, in float64."""

        def matrix(layout: Layout) -> Tensor:
            return self._last_matrix(layout).mT if transposed else self._last_matrix(layout)

        if operand.packing:
            return self._weight_lines(operand, lines)
        if operand.index:
            return matrix(operand.layout)[self._scratch[operand.index][lines]].cpu().double()
        sharing, values = (
            operand.scaling.lines_per_scale,
            matrix(operand.layout)[lines].cpu().double(),
        )
        if operand.scales and sharing:
            blocks = [i // sharing for i in range(lines.start, lines.stop, lines.step)]
            scales = matrix(operand.scales).cpu()[blocks].repeat_interleave(SCALE_BLOCK, 1)
            values = values * scales[:, : values.shape[1]]
        return values

    def _weight_lines(self, weight: Operand, lines: slice) -> Tensor:
        rows = self._scratch.weight_rows(weight).dequantize(weight.dtype)
        repeated = torch.arange(weight.layouts[1].shape[-1], device=rows.device) % len(rows)
        if weight.layout.column_major:
            values = rows[repeated[lines], : self._scratch.problem.k]
        else:
            values = rows[:, lines][repeated].T
        return values.cpu().double()

    def passes(self, program: Runnable) -> bool:
        """Run a program, and return whether it wrote every element and got the grid right."""
        scratch = self._scratch
        for x in scratch.outputs:
            memory(x).view(torch.uint8).fill_(POISON)
        program(scratch.sets[0], scratch.numbers)
        ending = scratch.problem.epilogue
        outputs = zip(ending.stored, ending.formula.output_parts, *self._expected, strict=True)
        return all(
            self._is_written(layout) and self._is_right(layout, parts, expected)
            for layout, parts, *expected in outputs
        )

    def _is_right(self, layout: Layout, parts: Parts | None, expected: list[Tensor]) -> bool:
        if parts is None:
            return _is_among(self._grid(layout), expected)
        matrix = self._last_matrix(layout)
        last = matrix[-1:, self._columns] if parts.dim == ROWS else matrix[self._rows, -1:]
        # The last bit of a value can decide which place a part's best one has.
        return not layout.dtype.is_floating_point or _is_among(last.cpu(), expected)

    def _is_written(self, layout: Layout) -> bool:
        """Whether no poison is left. A narrow integer or an fp8 may equal it, so those pass."""
        size, distinct = layout.dtype.itemsize, layout.distinct()
        values = self._scratch[layout].as_strided(distinct.shape, distinct.strides)
        bits = values.view(_INTEGERS[size])
        poison = int.from_bytes([POISON] * size, signed=True)
        return size == 1 or layout.dtype == torch.int16 or not (bits == poison).any().item()


def _is_among(result: Tensor, expected: list[Tensor]) -> bool:
    """Whether each element lies between its expected values, give or take the tolerance."""
    bounds = torch.stack([x.expand_as(result).double() for x in expected])
    tolerance = TOLERANCE
    if result.is_floating_point():
        number = torch.finfo(result.dtype)
        tolerance = max(TOLERANCE, number.eps)
        bounds, result = (x.double().clamp(number.min, number.max) for x in (bounds, result))
    elif result.dtype != torch.bool:
        bounds = bounds.long().to(result.dtype).double()
    slack = tolerance * (1 + bounds.abs().amax(0))
    is_between = (bounds.amin(0) - slack <= result) & (result <= bounds.amax(0) + slack)
    return bool((is_between | bounds.isnan().any(0)).all())


def _spread(start: int, stop: int, part_width: int | None) -> slice:
    """Return evenly spaced indices that end with the last, or all those of the last part."""
    if part_width:
        return slice((stop - 1) // part_width * part_width, stop, 1)
    step = max(ceil_div(stop - start, POINTS), 1)
    return slice(start + (stop - start - 1) % step, stop, step)
