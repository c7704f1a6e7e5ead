"""Where a tensor's elements are, in terms that hold for every call of a problem."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import torch

from tritongemm.spec.sizes import VECTOR_BYTES, ceil_div, contiguous_strides

ROWS, COLUMNS = -2, -1


class Workspace(NamedTuple):
    """Memory that lasts for one call. Equal workspaces are the same memory."""

    purpose: str
    serves: "Address"  # The tensor that it is a copy or a part of.
    nbytes: int


class Address(NamedTuple):
    buffer: int | Workspace  # An integer is a position among the call's tensors, results last.
    offset: int = 0  # In bytes.


@dataclass(frozen=True)
class Layout:
    """A batch of matrices in memory. Shape and strides are (*batch, rows, columns)."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    address: Address
    aligned: bool = True  # The first element is on a 16-byte boundary.

    @classmethod
    def of(cls, x: torch.Tensor, position: int) -> Self:
        return cls.new(x.shape, x.dtype, position, x.stride(), x.data_ptr() % VECTOR_BYTES == 0)

    @classmethod
    def new(
        cls,
        shape: Sequence[int],
        dtype: torch.dtype,
        position: int,
        strides: Sequence[int] | None = None,
        aligned: bool = True,
    ) -> Self:
        """Return the layout of one of a call's tensors, which by default is contiguous.

        A mask becomes uint8, which is how a kernel reads it.
        """
        dtype = torch.uint8 if dtype == torch.bool else dtype
        strides = contiguous_strides(shape) if strides is None else strides
        return cls(dtype, tuple(shape), tuple(strides), Address(position), aligned)

    def _in_workspace(self, purpose: str) -> Self:
        """Return the same arrangement in a workspace of its own."""
        workspace = Workspace(purpose, self.address, self.span * self.dtype.itemsize)
        return replace(self, address=Address(workspace), aligned=True)

    def workspace(self, purpose: str, shape: tuple[int, ...], dtype: torch.dtype) -> Self:
        """Return a contiguous layout in a workspace that serves this one."""
        dense = replace(self, dtype=dtype, shape=shape, strides=contiguous_strides(shape))
        return dense._in_workspace(purpose)

    def workspace_for_copy(self, purpose: str, *, rows: int, columns: int) -> Self:
        """Return a workspace of row-major matrices, whose batch is broadcast as this one's is."""
        *outer, row, column = contiguous_strides((*self.distinct().shape[:-2], rows, columns))
        outer = [new if old else 0 for new, old in zip(outer, self.strides, strict=False)]
        copy = self.viewed((*self.shape[:-2], rows, columns), (*outer, row, column))
        return copy._in_workspace(purpose)

    @property
    def column_major(self) -> bool:
        return self.strides[ROWS] == 1 and self.strides[COLUMNS] != 1

    @cached_property
    def regular(self) -> bool:
        """Whether it is made of whole, aligned 16-byte vectors, as TMA and wide loads need."""
        if self.column_major:
            return self.transposed().regular
        *_, row_stride, column_stride = self.strides
        columns, vector = self.shape[COLUMNS], VECTOR_BYTES // self.dtype.itemsize
        return (
            self.aligned
            and column_stride == 1
            and row_stride >= columns
            and 0 not in self.shape
            and all(count % vector == 0 for count in (columns, *self.strides[:-1]))
        )

    @property
    def is_full(self) -> bool:
        """Whether it varies along both rows and columns."""
        return all(self.strides[-2:])

    @cached_property
    def span(self) -> int:
        """The number of elements from the first to the last, gaps included."""
        if 0 in self.shape:
            return 0
        return 1 + sum((size - 1) * s for size, s in zip(self.shape, self.strides, strict=True))

    @cached_property
    def nbytes(self) -> int:
        """The bytes of the distinct elements, so that a broadcast dimension counts once."""
        sizes = (size for size, stride in zip(self.shape, self.strides, strict=True) if stride)
        return math.prod(sizes) * self.dtype.itemsize

    def viewed(self, shape: tuple[int, ...], strides: tuple[int, ...]) -> Self:
        return type(self)(self.dtype, shape, strides, self.address, self.aligned)

    def transposed(self) -> Self:
        *batch, rows, columns = self.shape
        *outer, row, column = self.strides
        return self.viewed((*batch, columns, rows), (*outer, column, row))

    def distinct(self) -> Self:
        """Return the layout without the repeats of a broadcast batch."""
        sizes = zip(self.shape[:-2], self.strides, strict=False)
        batch = [size if stride else 1 for size, stride in sizes]
        return self.viewed((*batch, *self.shape[-2:]), self.strides)

    def expanded(self, shape: tuple[int, ...]) -> Self:
        """Broadcast the layout to a shape, as `Tensor.expand` does."""
        new = len(shape) - len(self.shape)
        dims = zip(self.shape, shape[new:], self.strides, strict=True)
        strides = [stride if size == wanted else 0 for size, wanted, stride in dims]
        return self.viewed(shape, (*[0] * new, *strides))

    def unsqueezed(self, dim: int) -> Self:
        """Insert a dimension of size 1 at `dim`, which counts from the end."""
        at = len(self.shape) + dim + 1
        shape, strides = self.shape, self.strides
        return self.viewed((*shape[:at], 1, *shape[at:]), (*strides[:at], 0, *strides[at:]))

    def sliced(self, dim: int, start: int, stop: int | None = None) -> Self:
        shape = list(self.shape)
        shape[dim] = (shape[dim] if stop is None else stop) - start
        skipped = start * self.strides[dim] * self.dtype.itemsize
        address = Address(self.address.buffer, self.address.offset + skipped)
        aligned = self.aligned and skipped % VECTOR_BYTES == 0
        return replace(self, shape=tuple(shape), address=address, aligned=aligned)

    def strided(self, dim: int, lines: slice) -> Self:
        """Slice one dimension as `sliced` does, but with a step."""
        x = self.sliced(dim, lines.start, lines.stop)
        shape, strides = list(x.shape), list(x.strides)
        shape[dim], strides[dim] = ceil_div(shape[dim], lines.step), strides[dim] * lines.step
        return x.viewed(tuple(shape), tuple(strides))
