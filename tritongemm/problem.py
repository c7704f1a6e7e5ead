"""What is multiplied, where and how: frozen data, with no Triton in it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Generic, NamedTuple, Self, TypeVar

import torch

VECTOR_BYTES = 16  # The widest load, and the alignment that TMA demands.
LINE_BYTES = 128  # Of the caches.
SCALE_BLOCK = 128  # The side of a block of 8-bit values that share a scale.

T = TypeVar("T")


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

    def distinct(self) -> Self:
        """Without the repeats of a broadcast batch."""
        sizes = zip(self.shape[:-2], self.strides, strict=False)
        return replace(self, shape=(*[n if stride else 1 for n, stride in sizes], *self.shape[-2:]))

    @property
    def is_full(self) -> bool:
        """Whether it varies along both rows and columns."""
        return all(self.strides[-2:])

    def empty(self, device: torch.device | str) -> torch.Tensor:
        """A new tensor of just this layout, misalignment included."""
        offset = 0 if self.aligned else 1
        buffer = torch.empty(offset + self.span, dtype=self.dtype, device=device)
        return buffer.as_strided(self.shape, self.strides, offset)


class Extras(NamedTuple, Generic[T]):
    """The optional tensors of a product: the tensors themselves, or their layouts."""

    bias: T | None = None
    residual: T | None = None
    up: T | None = None  # A second b. The activation gates its product.
    scale_a: T | None = None
    scale_b: T | None = None
    offsets: T | None = None  # Where each group ends.
    saved: T | None = None  # An output: the products before the activation, b's and then up's.

    def map(self, function: Callable[[T], Any]) -> "Extras[Any]":
        return Extras._make([None if x is None else function(x) for x in self])


NO_EXTRAS: Extras[Any] = Extras()


@dataclass(frozen=True)
class Epilogue:
    """out = activation(alpha * scales * product + beta * bias) * up's product + residual."""

    scaled: bool = False  # False promises that alpha and beta are 1.
    activation: str | None = None


@dataclass(frozen=True)
class Problem:
    """out = epilogue(a @ b). All operands have the same batch sizes, at least one of them.

    `a` and `b` may be larger than `out` needs, and longer than each other along K, if the excess
    is zeros: that is what repacking makes. The bias, residual and scales have the shape of `out`.

    `precision` is the arithmetic that may be used besides IEEE's. 8-bit operands have two of their
    own. "fast" leaves the whole sum to the tensor cores. With "blocks", the scales are a batch
    along K, and one element of scale_b serves SCALE_BLOCK columns.
    """

    device: Device
    a: Operand
    b: Operand
    out: Operand
    precision: str = "ieee"
    extras: Extras[Operand] = NO_EXTRAS
    epilogue: Epilogue = Epilogue()
    ragged: str | None = None  # "m", "n" or "k": each matrix of the batch has its own range of it.
    invariant: bool = False  # Only configs that give one another's bits are legal.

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
    def products(self) -> int:
        return 2 if self.extras.up else 1

    @property
    def accumulator(self) -> torch.dtype:
        if self.a.dtype == torch.int8 and self.precision != "blocks":
            return torch.int32
        return torch.float64 if self.a.dtype == torch.float64 else torch.float32

    @property
    def promotes(self) -> bool:
        """Whether each step of K is summed apart, and joins the total outside the tensor cores."""
        is_fp8 = self.a.dtype.itemsize == 1 and self.a.dtype.is_floating_point
        return self.precision == "blocks" or (is_fp8 and self.precision == "ieee")

    def most_tiles(self, rows: int, columns: int) -> int:
        """If so many cover one matrix. Each group may add a row, or a column, of partial tiles."""
        if self.ragged in ("m", "n"):
            return rows * columns + self.batch * (columns if self.ragged == "m" else rows)
        return self.batch * rows * columns

    def transposed(self) -> Self:
        """The same product, written outᵀ = bᵀ @ aᵀ. A gated one has no such form."""
        return replace(
            self,
            a=self.b.transposed(),
            b=self.a.transposed(),
            out=self.out.transposed(),
            extras=self.extras.map(lambda x: x.transposed() if len(x.shape) > 1 else x),
            ragged={"m": "n", "n": "m", "k": "k", None: None}[self.ragged],
        )

    def __str__(self) -> str:
        batch = f"{self.batch} of " if self.batch != 1 else ""
        batch = f"{self.batch} groups in " if self.ragged else batch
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
    peel: bool = False  # Leave the last, ragged wave of tiles to another config.

    def grid(self, problem: Problem) -> tuple[int, int]:
        """Tiles down and across one matrix of the result. A gated tile is half b and half up."""
        m, n = (self.block_n, self.block_m) if self.swap else (self.block_m, self.block_n)
        return ceil_div(problem.m, m), ceil_div(problem.n * problem.products, n)

    def tiles(self, problem: Problem) -> int:
        """Tiles to compute, counting each slice of K. For groups, the number to expect."""
        rows, columns = self.grid(problem)
        if problem.ragged in ("m", "n"):  # On average, a group's last tile is half empty.
            return rows * columns + problem.batch // 2 * (rows if self.swap else columns)
        return problem.batch * self.splits * rows * columns

    def steps(self, problem: Problem) -> int:
        """Trips round the K loop for each tile. For groups, the number to expect."""
        slices = problem.batch if problem.ragged == "k" else self.splits
        return ceil_div(problem.k, self.block_k * self.unroll * slices)

    def __str__(self) -> str:
        words = [
            f"{self.kernel} {self.block_m}×{self.block_n}×{self.block_k}",
            f"{self.stages} stages",
            f"{self.warps} warps",
            f"unroll {self.unroll}" if self.unroll > 1 else "",
            f"split-K {self.splits}" if self.splits > 1 else "",
            "swapped" if self.swap else "",
            "repacked" if self.repack else "",
            "peeled" if self.peel else "",
        ]
        return ", ".join(filter(None, words))
