"""One side of a product: its memory, and how to read numbers out of it."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch

from tritongemm.spec.layout import COLUMNS, ROWS, Layout

SCALE_BLOCK = 128  # So many values along K share a scale.
WORD_BITS = 32


class Scaling(NamedTuple):
    """The scales of an operand that is multiplied as it is stored. They apply to partial sums."""

    name: str = ""  # Its name in the tuning store.
    # So many rows of a, or columns of b, share a scale. It is None if the operand has no scales.
    lines_per_scale: int | None = None


UNSCALED = Scaling()


class Packing(NamedTuple):
    """How the words of a quantised weight become the numbers that are multiplied.

    weights/packing.py describes the words and the scales.
    """

    format: str
    bits: int
    decode: Any  # The format's Triton function.
    instructions: float  # The instructions that `decode` takes for a pair of values.
    decodes_to: torch.dtype
    group_size: int | None  # None is a whole row.
    scale_dtype: torch.dtype
    has_global_scale: bool
    table: tuple[float, ...] | None
    band: int  # So many rows of the weight lie in one row of words.
    scales: Layout

    @property
    def scales_in_a_word(self) -> int:
        return 4 if self.scale_dtype.itemsize == 1 else 1

    @property
    def word_span(self) -> int | None:
        """The number of values that share a word of scales, or None if a whole row does."""
        return self.group_size and self.group_size * self.scales_in_a_word

    @property
    def values_in_a_word(self) -> int:
        return WORD_BITS // self.bits


@dataclass(frozen=True)
class Operand:
    """The tensors that hold one side of a product, with any scales, packing or index of rows."""

    layout: Layout  # With a packing, this is the layout of the packed words.
    scaling: Scaling = UNSCALED
    scales: Layout | None = None  # A matrix with one element for each block of the operand.
    packing: Packing | None = None
    # For a, a vector of integers: row i of the operand is row index[i] of `layout`.
    index: Layout | None = None

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the numbers that are multiplied, after any decoding."""
        return self.packing.decodes_to if self.packing else self.layout.dtype

    @property
    def words(self) -> Layout:
        """The packed words, with a row for each band of the weight however it is multiplied."""
        return self.layout.transposed() if self.layout.column_major else self.layout

    @property
    def layouts(self) -> list[Layout]:
        """The layouts of all the tensors that the operand is read from."""
        scales = self.packing.scales if self.packing else self.scales
        return [x for x in (self.layout, scales, self.index) if x]

    def at(self, layout: Layout) -> Self:
        return replace(self, layout=layout)

    def transposed(self) -> Self:
        assert not self.index
        scales = self.scales and self.scales.transposed()
        return type(self)(self.layout.transposed(), self.scaling, scales, self.packing)

    def columns(self, start: int, stop: int | None) -> Self:
        """Return a range of columns. A packed row can be cut only where a word of scales begins."""
        if not (packing := self.packing):
            return self.at(self.layout.sliced(COLUMNS, start, stop))
        if self.layout.column_major:
            words = self.layout.sliced(COLUMNS, start // packing.band)
            scales = packing.scales.sliced(COLUMNS, start)
        else:
            words = self.layout.sliced(COLUMNS, start // packing.values_in_a_word * packing.band)
            scales = packing.scales.sliced(
                ROWS, start // packing.word_span if packing.word_span else 0
            )
        return replace(self, layout=words, packing=packing._replace(scales=scales))
