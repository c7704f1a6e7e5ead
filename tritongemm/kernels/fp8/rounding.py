"""What the passes share: reading a tile of their values, and the rule for scales and codes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritongemm.formulas.expression import formula, tensor
from tritongemm.kernels.device import elementwise, pointers
from tritongemm.kernels.device.arithmetic import narrow
from tritongemm.spec.formula import Formula
from tritongemm.spec.layout import COLUMNS, ROWS, Layout

E4M3 = torch.float8_e4m3fn
LARGEST = tl.constexpr(torch.finfo(E4M3).max)
FLOOR = tl.constexpr(2.0**-100)  # A line's maximum is at least this, so its scale has an inverse.
AS_IT_IS = formula(tensor("x0"))


class Source(NamedTuple):
    """The matrices that are rounded. They are a formula's outputs, and need not be in memory."""

    formula: Any  # A Triton function.
    inputs: tuple[pointers.Broadcast, ...]
    rows: Any
    columns: Any


def source(steps: Formula, inputs: Sequence[Layout]) -> Source:
    """Describe a formula's outputs. Its inputs share one shape, with stride 0 where broadcast."""
    style = elementwise.Style(is_wide=False, is_rough=False)
    views = tuple(map(pointers.broadcast, inputs))
    shape = views[0].view.shape
    return Source(
        elementwise.functions(steps, 0, (), style).late, views, shape[ROWS], shape[COLUMNS]
    )


@triton.jit
def load(
    source: Source,
    matrix: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tuple:
    """Return a tile of each of the source's matrices in float32, with zeros past its edges."""
    inputs, tiles = (), ()  # type: tuple, tuple
    for index in tl.static_range(len(source.inputs)):
        inputs += (
            pointers.load_broadcast(source.inputs[index], matrix, row, column, ROWS, COLUMNS),
        )
    inside = row + tl.arange(0, ROWS)[:, None] < source.rows
    inside = inside & (column + tl.arange(0, COLUMNS)[None, :] < source.columns)
    values = source.formula((), inputs, (), ())
    for index in tl.static_range(len(values)):
        tiles += (tl.where(inside, values[index].to(tl.float32), 0.0),)
    return tiles


@triton.jit
def scale_for(largest: tl.tensor) -> tl.tensor:
    """Return the scale that gives a line's largest magnitude the largest code."""
    return tl.maximum(largest, FLOOR) * (1 / LARGEST)


@triton.jit
def inverse(scales: tl.tensor) -> tl.tensor:
    """Return 1 / scales, correctly rounded as in torch."""
    return tl.div_rn(tl.full(scales.shape, 1, tl.float32), scales)


@triton.jit
def codes(x: tl.tensor, inverse_scales: tl.tensor) -> tl.tensor:
    """Scale x and round it to fp8.

    A NaN stays NaN, and an infinity becomes NaN, since its line's scale is infinite too.
    """
    return narrow(x * inverse_scales, tl.float8e4nv)


def in_torch(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the codes and the scales of x's rows, with the bits that a pass gives."""
    wide = x.float()
    scales = wide.abs().amax(-1, keepdim=True).clamp(min=FLOOR.value) * (1 / LARGEST.value)
    return (wide * scales.reciprocal()).to(E4M3), scales
