"""Reads the operands of a Problem off tensors: 1-D, broadcast and batched, with no copy."""

import math
from collections.abc import Sequence

from torch import Tensor

from tritongemm.problem import VECTOR_BYTES, Extras, Operand, round_up

Operands = tuple[Operand, Operand, Operand, Extras[Operand]]


def operands(
    a: Tensor, b: Tensor, out: Tensor, extras: Extras[Tensor], in_blocks: bool
) -> Operands:
    """The layouts of a, b, out and the extras. `in_blocks` says what the scales are for."""
    bias, residual, up, scale_a, scale_b, offsets, saved = extras
    addends = (
        Extras(bias, residual) if in_blocks else Extras(bias, residual, None, scale_a, scale_b)
    )
    given = [x.expand(out.shape) for x in addends if x is not None]
    if offsets is None:
        left, right, result, *rest = _folded(a, b, out, given)
    else:
        left, right, result = (_matrices(x, len(offsets)) for x in (a, b, out))
        rest = [_matrices(x, len(offsets), tidy=False) for x in given]
    described = addends.map(lambda _: rest.pop(0))

    if up is not None:
        strides = *right.strides[:-2], *_tidy(*up.shape, *up.stride())
        described = described._replace(up=_operand(up, right.shape, strides))
    if scale_a is not None and scale_b is not None and in_blocks:
        shape = len(scale_b), *out.shape
        described = described._replace(
            scale_a=_operand(scale_a, shape, (scale_a.stride(1), scale_a.stride(0), 0)),
            scale_b=_operand(scale_b, shape, (scale_b.stride(0), 0, scale_b.stride(1))),
        )
    if offsets is not None:
        described = described._replace(offsets=_operand(offsets, offsets.shape, offsets.stride()))
    if saved is not None:  # A new tensor, like `out`: one batch for each product.
        *batch, m, n = result.shape
        shape, strides = (len(saved) * math.prod(batch), m, n), (m * n, *result.strides[-2:])
        described = described._replace(saved=_operand(saved, shape, strides))
    return left, right, result, described


def _operand(x: Tensor, shape: Sequence[int], strides: Sequence[int]) -> Operand:
    return Operand(x.dtype, tuple(shape), tuple(strides), x.data_ptr() % VECTOR_BYTES == 0)


def _matrices(x: Tensor, count: int, tidy: bool = True) -> Operand:
    """A batch of `count`, which a 2-D tensor is broadcast to."""
    x = x.expand(count, -1, -1)
    strides = _tidy(*x.shape[1:], *x.stride()[1:]) if tidy else x.stride()[1:]
    return _operand(x, x.shape, (x.stride(0) if count > 1 else 0, *strides))


def _folded(a: Tensor, b: Tensor, out: Tensor, addends: list[Tensor]) -> list[Operand]:
    """With as few batch dimensions as the strides allow.

    A batch that shares one `b` is folded into the rows, which makes one large product of many.
    """
    results = [out, *addends]
    if b.dim() == 1:
        b, results = b.unsqueeze(-1), [x.unsqueeze(-1) for x in results]
    if a.dim() == 1:
        a, results = a.unsqueeze(-2), [x.unsqueeze(-2) for x in results]
    *batch, m, n = results[0].shape
    k = a.shape[-1]
    a, b = a.expand(*batch, m, k), b.expand(*batch, k, n)
    tensors = [a, b, *results]

    # The rows are one more batch dimension, along which b does not move.
    walks = [x.stride()[:-1] for x in tensors]
    walks[1] = (*b.stride()[:-2], 0)
    dims = _merge([*batch, m], list(zip(*walks, strict=True)))
    single = (1, (0,) * len(tensors))
    m, row_strides = dims.pop() if dims and dims[-1][1][1] == 0 else single
    batch_shape, batch_strides = zip(*(dims or [single]), strict=True)

    described = []
    for index, x in enumerate(tensors):
        rows, row_stride = (k, b.stride(-2)) if index == 1 else (m, row_strides[index])
        matrix = row_stride, x.stride(-1)
        if index < 3:  # An addend keeps its zero strides, which mark a broadcast.
            matrix = _tidy(rows, x.shape[-1], *matrix)
        outer = [strides[index] for strides in batch_strides]
        described.append(_operand(x, (*batch_shape, rows, x.shape[-1]), (*outer, *matrix)))
    return described


def _merge(sizes: list[int], strides: list[tuple[int, ...]]) -> list[tuple[int, tuple[int, ...]]]:
    """Drop dimensions of size 1, and join neighbours that every operand steps through evenly."""
    dims: list[tuple[int, tuple[int, ...]]] = []
    for size, inner in zip(sizes, strides, strict=True):
        if size == 1:
            continue
        if dims and dims[-1][1] == tuple(stride * size for stride in inner):
            size *= dims.pop()[0]
        dims.append((size, inner))
    return dims


def _tidy(rows: int, columns: int, row_stride: int, column_stride: int) -> tuple[int, int]:
    """A dimension of size 1 may have any stride: give it the one that kernels like best."""
    if rows == 1 and (column_stride == 1 or columns == 1):
        return round_up(columns, VECTOR_BYTES), 1
    if columns == 1 and row_stride == 1:
        return 1, round_up(rows, VECTOR_BYTES)
    return 1 if rows == 1 else row_stride, 1 if columns == 1 else column_stride


def extent(x: Tensor) -> int:
    """Bytes from a tensor's first element to the end of its last."""
    return Operand(x.dtype, x.shape, x.stride()).span * x.itemsize


def may_overlap_itself(x: Tensor) -> bool:
    """False if the strides prove that no two elements share an address."""
    reach = 0
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride <= reach:
            return math.prod(x.shape) > 0
        reach += (size - 1) * stride
    return False
