"""Reads the operands of a Problem off tensors: 1-D, broadcast and batched, with no copy."""

import math

from torch import Tensor

from tritongemm.problem import VECTOR_BYTES, Operand, round_up


def operands(a: Tensor, b: Tensor, out: Tensor, bias: Tensor | None) -> list[Operand]:
    """Describe a, b, out and, if given, the bias, with as few batch dimensions as strides allow.

    A batch that shares one `b` is folded into the rows, which makes one large product of many.
    """
    results = [out] if bias is None else [out, bias.expand(out.shape)]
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
        is_bias = index == 3
        described.append(
            Operand(
                x.dtype,
                (*batch_shape, rows, x.shape[-1]),
                (
                    *(strides[index] for strides in batch_strides),
                    *(matrix if is_bias else _tidy(rows, x.shape[-1], *matrix)),
                ),
                aligned=x.data_ptr() % VECTOR_BYTES == 0,
            )
        )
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
