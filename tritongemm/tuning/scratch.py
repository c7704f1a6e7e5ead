"""Tensors for checking and timing programs on, so that the user's are never touched."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tritongemm.compat.interpreter import INTERPRETING
from tritongemm.spec.formula import BOOL
from tritongemm.spec.layout import ROWS, Layout
from tritongemm.spec.operand import Operand
from tritongemm.spec.problem import Problem
from tritongemm.spec.sizes import ALLOCATION_BYTES, round_up
from tritongemm.tuning import sample
from tritongemm.weights import packing, rounding
from tritongemm.weights.plain import PlainWeight

LARGEST_INTEGER = 3  # Every dtype holds the integers up to this one exactly.
# A quantised weight repeats so many rows. With an odd number of bands, nearby tiles differ.
DISTINCT_ROWS = 7 * packing.BAND


class Scratch:
    """One or more sets of tensors for a problem that `sample.of` made. They share their outputs."""

    def __init__(self, problem: Problem, sets: int = 1) -> None:
        self.problem = problem
        self.device = torch.device("cpu" if INTERPRETING else problem.device.index)
        self._generator = torch.Generator(self.device).manual_seed(0)
        self._layouts = sample.inputs(problem)
        kinds = [x.kind for x in problem.epilogue.formula.steps if x.operator == "input"]
        self._masks = [
            x for x, kind in zip(problem.epilogue.inputs, kinds, strict=True) if kind == BOOL
        ]
        self.outputs = self._empty(problem.epilogue.stored)
        self.sets = [[*self._empty(self._layouts), *self.outputs] for _ in range(sets)]
        self._unit = 2.0 ** -(max(problem.k, 1).bit_length() // 4 + 1)
        # No number is 1, no two are alike, and none becomes 0 as an integer, so a mix-up shows.
        self.numbers = [1.25 + position for position in range(problem.epilogue.formula.numbers)]

    def __getitem__(self, layout: Layout) -> Tensor:
        """Return the tensor of the first set that has this layout."""
        assert isinstance(layout.address.buffer, int)
        x = self.sets[0][layout.address.buffer]
        return x.as_strided(layout.shape, layout.strides)  # A symmetric problem reads one twice.

    def _empty(self, layouts: Sequence[Layout]) -> list[Tensor]:
        """Make tensors in one allocation, so that one descriptor can reach both of a gated pair."""
        sizes = [round_up((1 + x.span) * x.dtype.itemsize, ALLOCATION_BYTES) for x in layouts]
        buffers = torch.empty(sum(sizes), dtype=torch.uint8, device=self.device).split(sizes)
        return [
            buffer.view(x.dtype)[0 if x.aligned else 1 :].as_strided(x.shape, x.strides)
            for x, buffer in zip(layouts, buffers, strict=True)
        ]

    def fill(self, *, exactly_summable: bool) -> None:
        """Fill the inputs at random, so that the product's variance is near 1 if the dtype allows.

        Exactly summable values are small multiples of a power of two, which have the same sum in
        any order. They draw less power than real data does, so they are not for timing.
        """
        operands = [x.layout for x in self.problem.operands]
        quantized, unit = [x for x in self.problem.operands if x.packing], self._unit
        for tensors in self.sets:
            for weight in quantized:
                _fill_quantized(weight, tensors, self.weight_rows(weight))
            for layout, x in zip(self._layouts, tensors, strict=False):
                values, is_fp8 = memory(x), x.is_floating_point() and x.itemsize == 1
                if any(layout in weight.layouts for weight in quantized):
                    continue
                if self.problem.groups and layout == self.problem.groups.ends:
                    ends = _group_ends(self.problem)
                    values[:: layout.strides[0] or 1] = ends if layout.strides[0] else ends[-1]
                elif layout == self.problem.a.index:
                    values.random_(0, self.problem.a.layout.shape[ROWS], generator=self._generator)
                elif layout in self._masks:
                    values.random_(0, 2, generator=self._generator)
                elif layout not in operands and not is_fp8:  # Scales, biases and such.
                    values.random_(1, 6, generator=self._generator)
                    values.mul_(0.375 if x.is_floating_point() else 1)  # No scale is then 1.
                elif x.dtype.itemsize == 1:
                    # torch has no random fp8.
                    values.copy_(self._integers(torch.empty_like(values, dtype=torch.int8)))
                elif exactly_summable or not x.is_floating_point():
                    self._integers(values).mul_(unit if x.is_floating_point() else 1)
                else:
                    values.normal_(0, 2 * unit, generator=self._generator)

    def weight_rows(self, weight: Operand) -> PlainWeight:
        """Return the random rows that a quantised weight repeats. They are the same each time."""
        assert weight.packing
        x = weight.packing
        columns = self.problem.k if weight.layout.column_major else self.problem.n
        generator = torch.Generator(self.device).manual_seed(self.problem.operands.index(weight))
        dtype = x.scale_dtype if x.scale_dtype.itemsize > 1 else x.decodes_to
        shape = DISTINCT_ROWS, round_up(columns, x.group_size or 1)
        rows = torch.randn(shape, dtype=dtype, device=self.device, generator=generator)
        rounded = rounding.to_nearest(
            rows * 2 * self._unit, x.format, x.group_size or rounding.WHOLE_ROW
        )
        return replace(
            rounded, table=rows.new_tensor(x.table, dtype=torch.float32) if x.table else None
        )

    def _integers(self, x: Tensor) -> Tensor:
        return x.random_(-LARGEST_INTEGER, LARGEST_INTEGER + 1, generator=self._generator)


def _fill_quantized(weight: Operand, tensors: list[Tensor], rows: PlainWeight) -> None:
    """Fill a quantised weight's words and scales by repeating these rows."""
    assert weight.packing
    packed, _ = packing.pack(rows, weight.packing.band)
    words, scales = (
        tensors[x.address.buffer].as_strided(x.distinct().shape, x.strides)  # type: ignore[index]
        for x in (weight.words, weight.packing.scales)
    )
    bands = torch.arange(words.shape[-2], device=words.device)
    lines = torch.arange(scales.shape[-1], device=words.device)
    words.copy_(packed.words[bands % len(packed.words), : words.shape[-1]])
    scales.copy_(packed.scales[:, lines % DISTINCT_ROWS])


def memory(x: Tensor) -> Tensor:
    """Return a flat view of a tensor from its first element to its last, gaps included."""
    return x.as_strided((Layout.of(x, 0).span,), (1,))


def _group_ends(problem: Problem) -> Tensor:
    """Return the ends of uneven groups, which grow from half the mean size to 1.5 times it."""
    size = getattr(problem, problem.grouped or "m")
    share = torch.arange(1, problem.batch + 1, dtype=torch.float64, device="cpu") / problem.batch
    return (size * (share + share**2) / 2).long()
