"""Reducing each part of a tile, for the steps of `formulas/partial_reductions.py`.

A piece of a tile is one part wide along any axis that its formula reduces.
"""

import triton
import triton.language as tl

from tritongemm.kernels.device.arithmetic import INTERPRETING

THREAD_BITS = tl.constexpr(0b110)  # The bits of an MMA's column that tell which thread holds it.


@triton.jit
def _places(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return tl.expand_dims(tl.arange(0, x.shape[AXIS]), 1 - AXIS)


@triton.jit
def masked(x: tl.tensor, AXIS: tl.constexpr, inside: tl.tensor, NEUTRAL: tl.constexpr) -> tl.tensor:
    """Replace what lies past the result's edge, which is `inside` lines from the piece's start."""
    return tl.where(_places(x, AXIS) < inside, x, tl.full((1, 1), NEUTRAL, x.dtype))


@triton.jit
def part_sum(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return tl.sum(x, AXIS, keep_dims=True)


@triton.jit
def part_sum_in_order(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """Sum a part by repeatedly adding its halves, since `tl.sum`'s order depends on the layout."""
    if x.shape[AXIS] == 1:
        return x
    elif AXIS == 0:
        return part_sum_in_order(tl.sum(x.reshape(2, x.shape[0] // 2, x.shape[1]), 0), AXIS)
    else:
        return part_sum_in_order(tl.sum(x.reshape(x.shape[0], 2, x.shape[1] // 2), 1), AXIS)


@triton.jit
def _larger_or_nan(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _smaller_or_nan(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.minimum(x, y, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def part_max(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """Return a part's maximum.

    As in torch, a NaN wins. The interpreter has its own branch, since it would run `tl.reduce` an
    element at a time.
    """
    if not x.dtype.is_floating():
        best = tl.max(x, AXIS, keep_dims=True)
    elif INTERPRETING:
        best = tl.max(tl.where(x == x, x, 0), AXIS, keep_dims=True)
        best = tl.where(part_sum((x != x).to(tl.int32), AXIS) > 0, float("nan"), best)
    else:
        best = tl.reduce(x, AXIS, _larger_or_nan, keep_dims=True)
    return best


@triton.jit
def part_min(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    if not x.dtype.is_floating():
        best = tl.min(x, AXIS, keep_dims=True)
    elif INTERPRETING:
        best = part_max(x * -1, AXIS) * -1
    else:
        best = tl.reduce(x, AXIS, _smaller_or_nan, keep_dims=True)
    return best


@triton.jit
def part_fmin(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """Return a part's minimum, ignoring NaNs. It is NaN only where the whole part is."""
    if INTERPRETING and x.dtype.is_floating():  # NumPy would warn of such a part.
        best = tl.min(tl.where(x == x, x, float("inf")), AXIS, keep_dims=True)
        best = tl.where(part_sum((x == x).to(tl.int32), AXIS) > 0, best, float("nan"))
    else:
        best = tl.min(x, AXIS, keep_dims=True)
    return best


@triton.jit
def part_first(mask: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """Return the place of the first true element.

    The bits of a place that depend on the thread are added last. The rest are constants in its
    code, where whole places would each take a register.
    """
    places = _places(mask, AXIS)
    of_thread = places & THREAD_BITS
    places = tl.where(mask, places - of_thread, mask.shape[AXIS]) + of_thread
    return tl.min(places, AXIS, keep_dims=True).to(tl.int64)
