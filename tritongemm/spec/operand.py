"""One side of a product: its memory, and how to read numbers out of it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch

from tritongemm.spec.layout import Layout

SCALE_BLOCK = 128  # Values along K that share a scale.


class Format(NamedTuple):
    """How stored elements become the numbers that are multiplied."""

    name: str = ""  # In the tuning store.
    # Rows of a, or columns of b, that share a scale. None if the operand has no scales.
    lines_per_scale: int | None = None
    decodes_to: torch.dtype | None = None  # None if it is multiplied as it is stored.
    decode: Any = None  # A Triton function from a stored tile to a decoded one.
    decode_in_torch: Callable[[torch.Tensor], torch.Tensor] | None = None


PLAIN = Format()


@dataclass(frozen=True)
class Operand:
    layout: Layout
    format: Format = PLAIN
    scales: Layout | None = None  # A matrix with one element for each block of the operand.

    @property
    def dtype(self) -> torch.dtype:
        """Of the numbers that are multiplied."""
        return self.format.decodes_to or self.layout.dtype

    def at(self, layout: Layout) -> Self:
        return replace(self, layout=layout)

    def transposed(self) -> Self:
        scales = self.scales and self.scales.transposed()
        return type(self)(self.layout.transposed(), self.format, scales)
