"""Rounding matrices to fp8: the operation, and `torch.ops.tritongemm.fp8_cast` for compilers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tritongemm.dispatch import operators
from tritongemm.dispatch.steps import Step, broadcast_shape
from tritongemm.formulas import evaluation
from tritongemm.formulas.parsing import parse
from tritongemm.formulas.reductions import has_reductions
from tritongemm.kernels.fp8 import rounding, rows, tiles
from tritongemm.runtime.call import Call, Result
from tritongemm.spec.device import Device
from tritongemm.spec.formula import Formula
from tritongemm.spec.layout import Layout
from tritongemm.spec.program import Program
from tritongemm.spec.sizes import LINE_BYTES, round_up


class Rounded(NamedTuple):
    """A matrix whose rows are codes * scales. They are padded with zeros to whole cache lines."""

    codes: Tensor
    scales: Tensor


class Copies(NamedTuple):
    """The copies of one matrix that were asked for."""

    by_rows: Rounded | None
    by_columns: Rounded | None  # It holds the transpose, so its rows are the matrix's columns.


class Cast(NamedTuple):
    """The operation that rounds each output of a formula. A call's tensors are its inputs.

    The results are the codes and the scales of each output's copies, with those by rows first.
    """

    by_rows: bool
    by_columns: bool
    formula: Formula = rounding.AS_IT_IS

    @property
    def name(self) -> str:
        return "fp8_cast"

    @property
    def sides(self) -> list[bool]:
        """Say for each copy of an output whether it has a scale for each column."""
        return [False] * self.by_rows + [True] * self.by_columns

    def results(self, tensors: Sequence[Any]) -> list[Result]:
        shape = broadcast_shape(tensors)
        if len(shape) != 2 or not self.sides:
            raise ValueError(f"{self.name}: it cannot make {len(self.sides)} copies of {shape}")
        found = []
        for lines, length in (shape[::-1] if by_columns else shape for by_columns in self.sides):
            found += [
                Result((lines, round_up(length, LINE_BYTES)), rounding.E4M3),
                Result((lines, 1), torch.float32),
            ]
        return found * len(self.formula.outputs)

    def program(self, device: Device, layouts: Sequence[Any]) -> Program:
        """Describe the launches, from the layouts of the tensors and then of the results."""
        count, sides = len(self.formula.inputs), self.sides
        inputs = [x.expanded(broadcast_shape(layouts[:count])) for x in layouts[:count]]
        if all(x.column_major for x in inputs):  # The kernels read along the rows in memory.
            inputs, sides = list(map(Layout.transposed, inputs)), [not x for x in sides]
        source, results = rounding.source(self.formula, inputs), iter(layouts[count:])
        targets = [
            tiles.Target(matrix, is_by_columns, codes=next(results), scales=next(results))
            for matrix in range(len(self.formula.outputs))
            for is_by_columns in sides
        ]
        if len(targets) == 1 and not targets[0].is_by_columns:
            return [rows.launch(device, source, targets[0].codes, targets[0].scales)]
        return tiles.program(device, source, targets)

    def reference(self, call: Call) -> list[Tensor]:
        if not all(x.numel() for x in call.tensors):  # A line with no values still has a scale.
            return [x.zero_() for x in operators.uninitialised(call)]
        inputs = dict(zip(self.formula.inputs, call.tensors, strict=True))
        found: list[Tensor] = []
        for x in evaluation.evaluate(self.formula, inputs):
            x = x.expand(broadcast_shape(call.tensors))
            for lines in (x.T if by_columns else x for by_columns in self.sides):
                length = lines.shape[1]
                found += rounding.in_torch(F.pad(lines, (0, round_up(length, LINE_BYTES) - length)))
        return found


def copies(x: Tensor, *, by_rows: bool, by_columns: bool) -> Copies:
    """Round a matrix with a scale for each row, for each column, or both, outside autograd."""
    if not (by_rows or by_columns):
        return Copies(None, None)
    codes_and_scales = cast([x.detach()], by_rows, by_columns, rounding.AS_IT_IS.text)
    first, last = Rounded(*codes_and_scales[:2]), Rounded(*codes_and_scales[-2:])
    return Copies(first if by_rows else None, last if by_columns else None)


def call_from(inputs: list[Any], by_rows: bool, by_columns: bool, formula: str) -> Call:
    """Return the call that the operator's arguments stand for. They may come from a file."""
    steps = parse(formula)
    is_elementwise = not (steps.numbers or steps.reads_product or has_reductions(steps))
    if not is_elementwise or len(steps.inputs) != len(inputs):
        raise ValueError(f"fp8_cast: the formula is not an elementwise one of {len(inputs)} inputs")
    return Call(Cast(by_rows, by_columns, steps), tuple(inputs))


cast = Step("fp8_cast(Tensor[] inputs, bool by_rows, bool by_columns, str formula)", call_from)
operator = cast.operator
