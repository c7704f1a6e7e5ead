"""What is multiplied, where and how: frozen data, with no Triton in it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch

VECTOR_BYTES = 16  # The widest load, and the alignment that TMA demands.


def ceil_div(x: int, y: int) -> int:
    return -(-x // y)


def round_up(x: int, multiple: int) -> int:
    return ceil_div(x, multiple) * multiple


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


@dataclass(frozen=True)
class Device:
    name: str
    arch: int  # 90 for sm_90.
    sms: int
    shared_bytes: int  # The most that one block may use.
    l2_bytes: int
    index: int = 0

    @property
    def has_tensor_memory(self) -> bool:
        return 100 <= self.arch < 120


@dataclass(frozen=True)
class Operand:
    """A batch of matrices in memory. Shape and strides are (*batch, rows, columns)."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    aligned: bool = True  # The first element is on a 16-byte boundary.

    @property
    def column_major(self) -> bool:
        return self.strides[-2] == 1 and self.strides[-1] != 1

    @cached_property
    def regular(self) -> bool:
        """Whether it is made of whole, aligned 16-byte vectors, as TMA and wide loads need."""
        if self.column_major:
            return self.transposed().regular
        *_, row_stride, column_stride = self.strides
        columns, vector = self.shape[-1], VECTOR_BYTES // self.dtype.itemsize
        return (
            self.aligned
            and column_stride == 1
            and row_stride >= columns
            and 0 not in self.shape
            and all(count % vector == 0 for count in (columns, *self.strides[:-1]))
        )

    @cached_property
    def span(self) -> int:
        """Elements from the first to the last, gaps included."""
        if 0 in self.shape:
            return 0
        return 1 + sum((size - 1) * s for size, s in zip(self.shape, self.strides, strict=True))

    @property
    def nbytes(self) -> int:
        """Bytes of distinct elements: a broadcast dimension counts once."""
        sizes = (size for size, stride in zip(self.shape, self.strides, strict=True) if stride)
        return math.prod(sizes) * self.dtype.itemsize

    def transposed(self) -> Self:
        *batch, rows, columns = self.shape
        *outer, row, column = self.strides
        return replace(self, shape=(*batch, columns, rows), strides=(*outer, column, row))

    def empty(self, device: torch.device | str) -> torch.Tensor:
        """A new tensor of just this layout, misalignment included."""
        offset = 0 if self.aligned else 1
        buffer = torch.empty(offset + self.span, dtype=self.dtype, device=device)
        return buffer.as_strided(self.shape, self.strides, offset)


@dataclass(frozen=True)
class Epilogue:
    """What happens to the product before it is rounded: alpha * product + beta * bias."""

    bias: Operand | None = None
    scaled: bool = False  # False promises that alpha and beta are 1.


@dataclass(frozen=True)
class Problem:
    """out = epilogue(a @ b). All operands have the same batch sizes, at least one of them.

    `a` and `b` may be larger than `out` needs, and longer than each other along K, if the excess
    is zeros: that is what repacking makes.
    """

    device: Device
    a: Operand
    b: Operand
    out: Operand
    precision: str = "ieee"  # For float32: the arithmetic that may be used besides IEEE's.
    epilogue: Epilogue = Epilogue()
    invariant: bool = False  # Only configs that give one another's bits are legal.
    rounded: bool = False  # a and b have been rounded to TF32 already.

    @property
    def batch(self) -> int:
        return math.prod(self.out.shape[:-2])

    @property
    def m(self) -> int:
        return self.out.shape[-2]

    @property
    def n(self) -> int:
        return self.out.shape[-1]

    @property
    def k(self) -> int:
        return min(self.a.shape[-1], self.b.shape[-2])

    @property
    def accumulator(self) -> torch.dtype:
        return torch.float64 if self.a.dtype == torch.float64 else torch.float32

    def transposed(self) -> Self:
        """The same product, written outᵀ = bᵀ @ aᵀ."""
        bias = self.epilogue.bias
        return replace(
            self,
            a=self.b.transposed(),
            b=self.a.transposed(),
            out=self.out.transposed(),
            epilogue=replace(self.epilogue, bias=bias and bias.transposed()),
        )

    def __str__(self) -> str:
        batch = f"{self.batch} of " if self.batch != 1 else ""
        layout = "".join("T" if x.column_major else "N" for x in (self.a, self.b))
        precision = f" ({self.precision})" if self.a.dtype == torch.float32 else ""
        return f"{batch}{self.m}×{self.n}×{self.k} {layout} {dtype_name(self.a.dtype)}{precision}"


@dataclass(frozen=True)
class Config:
    """One way to run a problem. The tuning store holds these fields by name."""

    kernel: str
    block_m: int
    block_n: int
    block_k: int
    stages: int
    warps: int
    unroll: int = 1
    splits: int = 1  # Slices of K, computed apart and then summed.
    swap: bool = False  # Compute the transposed problem, so that block_m tiles N.
    repack: bool = False  # First copy the operands that are laid out badly.

    def tiles(self, problem: Problem) -> int:
        """Tiles to compute, counting each matrix of the batch and each slice of K."""
        m, n = (problem.n, problem.m) if self.swap else (problem.m, problem.n)
        return problem.batch * self.splits * ceil_div(m, self.block_m) * ceil_div(n, self.block_n)

    def steps(self, problem: Problem) -> int:
        """Trips round the K loop for each tile."""
        return ceil_div(problem.k, self.block_k * self.unroll * self.splits)

    def __str__(self) -> str:
        words = [
            f"{self.kernel} {self.block_m}×{self.block_n}×{self.block_k}",
            f"{self.stages} stages",
            f"{self.warps} warps",
            f"unroll {self.unroll}" if self.unroll > 1 else "",
            f"split-K {self.splits}" if self.splits > 1 else "",
            "swapped" if self.swap else "",
            "repacked" if self.repack else "",
        ]
        return ", ".join(filter(None, words))
