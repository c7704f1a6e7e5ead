"""Loads and stores for the kernels that take one token at a time."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tritongemm.kernels.device import pointers
from tritongemm.kernels.device.arithmetic import narrow
from tritongemm.spec.layout import Layout

# A running maximum starts here, and not at -inf: the difference of two infinities is NaN.
LOWEST = tl.constexpr(-3e38)


class Matrix(NamedTuple):
    """A matrix whose rows are contiguous, as a kernel receives it."""

    base: Any
    columns: Any
    stride: Any


def matrix(layout: Layout | None) -> Matrix | None:
    if layout is None:
        return None
    view = pointers.view(layout)
    return Matrix(view.base, columns=view.shape[-1], stride=view.strides[-2])


def vector(layout: Layout | None) -> Any:
    """Return a contiguous vector as a kernel's argument, or None if there is no vector."""
    return layout and pointers.pointer(layout)


@triton.jit
def load(source: Matrix, row: tl.tensor, columns: tl.tensor, wanted: tl.tensor = True) -> tl.tensor:
    """Load some columns of a row, with zeros past its end and where `wanted` is false."""
    address = source.base + row.to(tl.int64) * source.stride + columns
    return tl.load(address, (columns < source.columns) & wanted, 0.0)


@triton.jit
def store(
    target: Matrix, row: tl.tensor, columns: tl.tensor, values: tl.tensor, wanted: tl.tensor = True
) -> None:
    address = target.base + row.to(tl.int64) * target.stride + columns
    values = narrow(values, target.base.dtype.element_ty)
    tl.store(address, values, (columns < target.columns) & wanted)
