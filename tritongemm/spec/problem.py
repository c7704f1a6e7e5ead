"""What is multiplied, and what becomes of the product."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import torch

from tritongemm.spec.device import Device
from tritongemm.spec.formula import IDENTITY, Formula, Parts
from tritongemm.spec.layout import COLUMNS, ROWS, Layout
from tritongemm.spec.operand import Operand
from tritongemm.spec.program import Launch
from tritongemm.spec.sizes import MMA_ROWS, ceil_div, dtype_name

THIN = 8  # A side this short leaves most of the smallest MMA empty.
LIGHT_STEPS = {"product", "input", "number", "constant", "add", "mul", "fma", "relu"}


@dataclass(frozen=True)
class Epilogue:
    """outputs = formula(products, inputs, the call's numbers), each rounded once.

    All have the result's shape. An input's stride is 0 along an axis that it does not vary along.
    An output may have one value for each part of a row or a column. Along that dimension its
    stride is from one part to the next, and `stored` gives its true shape.
    """

    outputs: tuple[Layout, ...]
    formula: Formula = IDENTITY
    inputs: tuple[Layout, ...] = ()  # In the order of `formula.inputs`.

    @classmethod
    def of(
        cls, formula: Formula, inputs: Mapping[str, Layout | None], outputs: Sequence[Layout]
    ) -> Self:
        read = [inputs[name] for name in formula.inputs]
        return cls(tuple(outputs), formula, tuple(filter(None, read)))

    def map(self, change: Callable[[Layout], Layout]) -> Self:
        outputs, inputs = tuple(map(change, self.outputs)), tuple(map(change, self.inputs))
        return type(self)(outputs, self.formula, inputs)

    def transposed(self) -> Self:
        """Return the epilogue of the transposed product."""
        return replace(self.map(Layout.transposed), formula=self.formula.transposed)

    def sliced(self, dim: int, start: int, stop: int | None) -> Self:
        """Return the epilogue of some rows or columns. They must begin where a part does."""

        def output(x: Layout, parts: Parts | None) -> Layout:
            whole = x.sliced(dim, start, stop)
            if parts is None or parts.dim != dim:
                return whole
            return x.sliced(dim, start // parts.width).viewed(whole.shape, x.strides)

        outputs = tuple(map(output, self.outputs, self.formula.output_parts))
        return type(self)(
            outputs, self.formula, tuple(x.sliced(dim, start, stop) for x in self.inputs)
        )

    @staticmethod
    def spread(
        formula: Formula, results: Sequence[Layout], rows: int, columns: int
    ) -> tuple[Layout, ...]:
        """Return a call's results as outputs. Partial ones are (parts, *batch, lines) in a call."""

        def output(x: Layout, parts: Parts | None) -> Layout:
            if parts is None:
                return x
            between_parts, *batch, between_lines = x.strides
            matrix = (between_parts, between_lines)[:: 1 if parts.dim == ROWS else -1]
            return x.viewed((*x.shape[1:-1], rows, columns), (*batch, *matrix))

        return tuple(map(output, results, formula.output_parts))

    @cached_property
    def stored(self) -> tuple[Layout, ...]:
        """The outputs as they lie in memory."""
        return tuple(
            x.sliced(parts.dim, 0, ceil_div(x.shape[parts.dim], parts.width)) if parts else x
            for x, parts in zip(self.outputs, self.formula.output_parts, strict=True)
        )

    @cached_property
    def whole(self) -> tuple[Layout, ...]:
        """The outputs that have a value for every element."""
        pairs = zip(self.outputs, self.formula.output_parts, strict=True)
        return tuple(x for x, parts in pairs if parts is None)

    @cached_property
    def whole_inputs(self) -> tuple[Layout, ...]:
        return tuple(x for x in self.inputs if x.is_full)

    @cached_property
    def is_light(self) -> bool:
        """Whether its arithmetic and its stores cost too little to change which tile wins."""
        return len(self.outputs) == 1 and all(x.operator in LIGHT_STEPS for x in self.formula.steps)


class Groups(NamedTuple):
    """Each matrix of the batch has its own range of one dimension."""

    along: str  # "m", "n" or "k".
    ends: Layout  # A vector of where each range ends.
    skips_rest: bool = False  # The rows after the last group are left unwritten, and not zeroed.


class Sizes(NamedTuple):
    batch: tuple[int, ...]
    m: int
    n: int
    k: int


@dataclass(frozen=True)
class Problem:
    """epilogue(a @ b), or epilogue(a @ b, a @ second_b).

    Once folded, all layouts have the same batch sizes, at least one of them. `a` and `b` may be
    larger than the result needs, and longer than each other along K, if the excess is zeros: that
    is what repacking makes.
    """

    device: Device
    a: Operand
    b: Operand
    epilogue: Epilogue
    second_b: Operand | None = None
    groups: Groups | None = None
    # The formula's two products are the even and the odd columns of a @ b, so the epilogue's
    # tensors are N / 2 wide. Only with groups of rows.
    interleaved: bool = False
    # What may be used besides IEEE's: for float32 one of the public precisions, and for fp8
    # "fast", which leaves the whole sum to the tensor cores.
    arithmetic: str = "ieee"
    invariant: bool = False  # Batch invariance: only configs that give the same bits are legal.
    features: tuple[str, ...] = ()  # Words for the epilogue, which name it in the tuning store.
    triangular: bool = False  # It is symmetric, and only one triangle is computed.
    # The dtype whose precision the product needs, if that is not the finest of the outputs' dtypes.
    precise_to: torch.dtype | None = None
    # The most that a config may use. By default the limit follows from the operands' size.
    max_workspace_bytes: int | None = None
    # Launches that write its operands, and that read its outputs, whatever the config.
    before: tuple[Launch, ...] = ()
    after: tuple[Launch, ...] = ()

    @classmethod
    def without_product(cls, device: Device, epilogue: Epilogue) -> Self:
        """Return the problem of an epilogue alone, which reads no product.

        Its operands have no elements, but they give the result its shape and its arithmetic.
        """
        *rows, columns = epilogue.outputs[0].shape
        is_wide = any(x.dtype == torch.float64 for x in epilogue.outputs)
        dtype = torch.float64 if is_wide else torch.bfloat16
        a, b = Layout.new((*rows, 0), dtype, 0), Layout.new((0, columns), dtype, 0)
        return cls(device, Operand(a.viewed(a.shape, (0,) * len(a.shape))), Operand(b), epilogue)

    @property
    def out(self) -> Layout:
        """The first output."""
        return self.epilogue.outputs[0]

    @cached_property
    def batch(self) -> int:
        return math.prod(self.out.shape[:-2])

    @cached_property
    def m(self) -> int:
        return self.out.shape[ROWS]

    @cached_property
    def n(self) -> int:
        return self.out.shape[COLUMNS] * self.columns_for_an_output

    @property
    def columns_for_an_output(self) -> int:
        """How many columns of the product make one column of the results."""
        return 2 if self.interleaved else 1

    @cached_property
    def k(self) -> int:
        depth = self.a.layout.shape[COLUMNS]
        return depth if self.b.packing else min(depth, self.b.layout.shape[ROWS])

    @property
    def sizes(self) -> Sizes:
        return Sizes(self.out.shape[:-2], self.m, self.n, self.k)

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (self.a, self.b, self.second_b) if self.second_b else (self.a, self.b)

    @property
    def products(self) -> int:
        return 2 if self.second_b else 1

    def map_b(self, change: Callable[[Operand], Operand]) -> Self:
        """Return the problem with the same change made to b and to any second b."""
        return replace(self, b=change(self.b), second_b=self.second_b and change(self.second_b))

    @property
    def grouped(self) -> str | None:
        """The dimension that the groups divide."""
        return self.groups.along if self.groups else None

    @cached_property
    def dtype(self) -> torch.dtype:
        """The dtype of the numbers that are multiplied, after any decoding."""
        return self.a.dtype

    @cached_property
    def scales_each_step(self) -> bool:
        return bool(self.a.scales or self.b.scales)

    @cached_property
    def promotes(self) -> bool:
        """Whether each step of K is summed apart, and joins the total outside the tensor cores."""
        is_fp8 = self.dtype.itemsize == 1 and self.dtype.is_floating_point
        return self.scales_each_step or (is_fp8 and self.arithmetic == "ieee")

    @property
    def accumulator(self) -> torch.dtype:
        if self.dtype == torch.int8 and not self.scales_each_step:
            return torch.int32
        return torch.float64 if self.dtype == torch.float64 else torch.float32

    @cached_property
    def rounded_to(self) -> torch.dtype:
        """The dtype whose precision the product needs."""
        dtypes = [x.dtype for x in self.epilogue.outputs]
        floats = [dtype if dtype.is_floating_point else torch.float32 for dtype in dtypes]
        return self.precise_to or min(floats, key=lambda dtype: torch.finfo(dtype).eps)

    @cached_property
    def is_symmetric(self) -> bool:
        """Whether the product is symmetric, because b is aᵀ. The outputs need not be."""
        if self.a.layout.address != self.b.layout.address or self.groups or self.second_b:
            return False
        return self.m > 1 and self.k > 0 and self.b == self.a.transposed()

    @cached_property
    def is_thin(self) -> bool:
        """Whether it is a plain product that may be faster without tensor cores."""
        is_plain = not (self.groups or self.second_b or self.scales_each_step or self.b.packing)
        is_plain &= not self.epilogue.formula.parts
        is_float = self.dtype.is_floating_point and self.dtype.itemsize > 1
        short, long = sorted((self.m, self.n))
        # Tensor cores read these as fast as DRAM gives them, however empty their tiles.
        is_streamed = self.dtype.itemsize == 2 and all(x.layout.regular for x in self.operands)
        is_streamed &= short > 1 and long >= MMA_ROWS and self.k > THIN
        return is_plain and is_float and not is_streamed and 0 < min(short, self.k) <= THIN

    def most_tiles(self, rows: int, columns: int) -> int:
        """Return the most tiles in the whole batch, if `rows` × `columns` of them cover a matrix.

        Each group that is not empty may add a line of partial tiles.
        """
        if self.grouped == "m":
            return (rows + min(self.batch, self.m)) * columns
        if self.grouped == "n":
            return rows * (columns + min(self.batch, self.n))
        return self.batch * rows * columns

    @cached_property
    def _hash(self) -> int:
        return hash((self.a, self.b, self.epilogue))

    def __hash__(self) -> int:
        """Return a cached hash, since choosing a config looks a problem up hundreds of times."""
        return self._hash

    def __str__(self) -> str:
        batch = f"{self.batch} of " if self.batch != 1 else ""
        batch = f"{self.batch} groups in " if self.groups else batch
        layout = "".join("T" if x.layout.column_major else "N" for x in (self.a, self.b))
        precision = f" ({self.arithmetic})" if self.dtype == torch.float32 else ""
        precision += f" by {self.b.packing.format}" if self.b.packing else ""
        return f"{batch}{self.m}×{self.n}×{self.k} {layout} {dtype_name(self.dtype)}{precision}"
