"""All that a product is besides its tensors and numbers, as one hashable value."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from tritongemm.compat import dynamo
from tritongemm.formulas.expression import Expression, apply, formula, substituted, tensor
from tritongemm.formulas.parsing import parse
from tritongemm.formulas.reductions import PRODUCT, has_reductions
from tritongemm.spec.formula import Formula
from tritongemm.weights.packing import Scheme

SECOND_PRODUCT = "second_product"  # The input of a formula that is a @ second_b.
# The compile backend gives its products this name. Autocast skips them: their graph has its casts.
COMPILED = "compiled"

FP8_PRECISION = "fp8"  # The precision that rounds a layer's operands, in all three products.

WEIGHTS = "b", "second_b"
SCALES = "scale_a", "scale_b"  # Only 8-bit operands have these.
# A quantised weight is two tensors: its packed words, under a name in `WEIGHTS`, and these scales.
PACKED_SCALES = "b_scales", "second_b_scales"
# Every other tensor broadcasts to the product, and is read an element at a time.
OPERANDS = "a", *WEIGHTS, "offsets", "a_rows", "group_bias", *SCALES, *PACKED_SCALES
# How the columns of one b hold two weights: one after the other, or a column of each in turn.
PAIRINGS = HALVES, INTERLEAVED = "halves", "interleaved"


class Quantization(NamedTuple):
    """How the words and scales of a quantised weight stand for b, and for any second b."""

    scheme: Scheme
    transposed: bool  # They stand for the K×N view of the weight.
    quantizes_input: bool  # The rows of a are rounded to fp8 first.


class Description(NamedTuple):
    """results = tail(alpha * (a * scale_a) @ (b * scale_b) + beta * bias, a @ second_b, inputs).

    The one or two products, with the bias, are the **heads**. The **tail** is `formula`, or else
    activation(first head) * second head + residual. `offsets` divide the work into groups.

    With groups of rows, `a_rows` may list the rows of a that are multiplied, in their order, and
    `group_bias` has a row of bias for each group. These two, `pairing` and `skips_rest` have no
    derivative: they serve `moe`, which has its own.

    A call's tensors are a, b, the bias and then `others`. All but a and b may be None.
    """

    name: str  # The function that was called. It decides some checks, and starts each error.
    others: tuple[str, ...] = ()  # The names of the tensors that follow the bias.
    dtypes: tuple[torch.dtype, ...] = ()  # Each result has one. By default a lone result has a's.
    # A way to multiply float32, `FP8_PRECISION`, or "fast" for operands that are fp8 already.
    precision: str | None = None  # None leaves it to the options.
    activation: str | None = None
    # Dynamo and exported programs can hold a formula only as its text.
    formula: str | Formula | None = None
    # The weights are N×K, as layers store them. A view to transpose one takes 2 µs to make.
    takes_weights: bool = False
    has_factors: bool = False  # The call's numbers are alpha and beta, and not the formula's.
    reads_product: bool = True  # As in BLAS, a NaN that is multiplied by 0 is not read.
    reads_bias: bool = True
    saves: bool = False  # The heads are returned too, after the results, for backward to read.
    # The sum need be only as accurate as a result in a's dtype, even if the results are wider.
    sums_like_operands: bool = False
    quantization: Quantization | None = None
    # If any, the results are the gradients of these tensors: see `reducing/gradients.py`.
    wanted: tuple[str, ...] = ()
    pairing: str | None = None  # One of PAIRINGS, if b and its bias make both heads of a formula.
    skips_rest: bool = False  # The rows after the last group hold anything, and cost no time.

    @property
    def names(self) -> tuple[str, ...]:
        """The names of a call's tensors, in their order."""
        return "a", "b", "bias", *self.others

    def named(self, tensors: Sequence[Any]) -> dict[str, Any]:
        """Return a call's tensors, or their layouts, by name. Those that are None are left out."""
        pairs = zip(self.names, tensors, strict=False)
        return {name: x for name, x in pairs if x is not None}

    @property
    def is_scaled(self) -> bool:
        return "scale_a" in self.others

    @property
    def rounds_to_fp8(self) -> bool:
        return self.precision == FP8_PRECISION

    @property
    def is_step_of_experts(self) -> bool:
        """Whether it uses any of the features that only groups of rows have."""
        has_tensors = "a_rows" in self.others or "group_bias" in self.others
        return has_tensors or self.skips_rest or self.pairing is not None

    @property
    def written(self) -> Formula:
        """The steps of its `formula`, which must not be None."""
        assert self.formula is not None
        return _parsed(self.formula)

    @property
    def reduces(self) -> bool:
        """Whether its formula has reductions, which take more than one launch."""
        return self.formula is not None and _reduces(self.formula)

    @property
    def sums_along_weight_rows(self) -> bool:
        """Whether K runs along the rows of a quantised weight, as in a layer's forward pass."""
        assert self.quantization
        return self.quantization.transposed != self.takes_weights

    def tail(self, named: dict[str, Any]) -> Formula | None:
        """Return what follows the heads in a call with these tensors, if anything does."""
        if self.formula is not None:
            return _parsed(self.formula)
        return _built_in(self.activation, "second_b" in named, "residual" in named)

    def outputs(self, named: dict[str, Any], heads: dict[str, Expression]) -> list[Expression]:
        """Return the expression of each result, from those of PRODUCT and any SECOND_PRODUCT."""
        tail = self.tail(named)
        results = substituted(tail, **heads) if tail else [heads[PRODUCT]]
        return [*results, *(heads.values() if self.saves else ())]


def _parsed(steps: str | Formula) -> Formula:
    return parse(steps) if isinstance(steps, str) else steps


@dynamo.run_while_tracing
def _reduces(steps: str | Formula) -> bool:
    return has_reductions(_parsed(steps))


@functools.cache
def _built_in(activation: str | None, is_gated: bool, has_residual: bool) -> Formula | None:
    if not (activation or is_gated or has_residual):
        return None
    value = apply(activation, tensor(PRODUCT)) if activation else tensor(PRODUCT)
    value = value * tensor(SECOND_PRODUCT) if is_gated else value
    return formula(value + tensor("residual") if has_residual else value)


def paired_columns(pairing: str, width: int) -> tuple[slice, slice]:
    """Return the columns of each head, in a product of this width."""
    if pairing == INTERLEAVED:
        return slice(0, width, 2), slice(1, width, 2)
    return slice(0, width // 2, 1), slice(width // 2, width, 1)


def wide(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype in which a kernel computes a formula, given that of the operands."""
    return dtype if dtype == torch.float64 else torch.float32


def float_dtype(steps: Formula, operands: torch.dtype) -> torch.dtype:
    """Return the dtype of this formula's floats, which a cast to float64 among its steps widens."""
    return torch.float64 if steps.is_wide else wide(operands)
