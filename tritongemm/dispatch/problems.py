"""From a product and the layouts of its tensors to the problem that the kernels are given."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tritongemm.dispatch.description import (
    HALVES,
    INTERLEAVED,
    SECOND_PRODUCT,
    Description,
    paired_columns,
)
from tritongemm.dispatch.results import has_block_scales
from tritongemm.formulas import expression
from tritongemm.formulas.expression import Expression, apply, number, tensor
from tritongemm.formulas.reductions import PRODUCT
from tritongemm.rewrites import fp8_input
from tritongemm.spec.device import Device
from tritongemm.spec.formula import Formula
from tritongemm.spec.layout import COLUMNS, ROWS, Layout
from tritongemm.spec.operand import SCALE_BLOCK, Operand, Scaling
from tritongemm.spec.problem import Epilogue, Groups, Problem
from tritongemm.weights import packing

DIVIDED = {(2, 3): "m", (3, 2): "n", (2, 2): "k"}  # What offsets divide, by the operands' ranks.
ROW_BLOCKS = Scaling("blocks", lines_per_scale=1)
SQUARE_BLOCKS = Scaling("blocks", lines_per_scale=SCALE_BLOCK)
# A weight was quantised to save memory, so a call takes little.
MAX_QUANTIZED_WORKSPACE_BYTES = 128_000_000


def of(product: Description, device: Device, layouts: Sequence[Any]) -> Problem:
    """Return the problem, not yet folded. The layouts are the tensors' and then the results'."""
    named, outputs = product.named(layouts), layouts[3 + len(product.others) :]
    if not product.reads_bias:
        named.pop("bias", None)
    if "group_bias" in named:
        named["bias"] = named["group_bias"].unsqueezed(ROWS)
    if product.pairing:
        named |= _unpaired(product, named)
    a, b = Operand(named["a"], index=named.get("a_rows")), _weight(product, named, "b")
    if not product.reads_product:  # A product with K = 0 is zeros.
        a = Operand(a.layout.sliced(COLUMNS, 0, 0))
    has_blocks = product.is_scaled and has_block_scales(named)
    if has_blocks:
        a = Operand(a.layout, ROW_BLOCKS, named["scale_a"])
        b = Operand(b.layout, SQUARE_BLOCKS, named["scale_b"])

    formula = _formula(product, named, a)
    if formula.parts:
        outputs = Epilogue.spread(formula, outputs, a.layout.shape[ROWS], _columns(product, b))
    groups = None
    if offsets := named.get("offsets"):
        along = DIVIDED[len(a.layout.shape), len(b.layout.shape)]
        groups = Groups(along, offsets, product.skips_rest)
    problem = Problem(
        device,
        a,
        b,
        Epilogue.of(formula, named, outputs),
        second_b=_weight(product, named, "second_b") if "second_b" in named else None,
        groups=groups,
        interleaved=product.pairing == INTERLEAVED,
        arithmetic="fast" if product.precision == "fast" and not has_blocks else "ieee",
        features=_features(product, named, formula, groups),
        # A float32 residual stream does not make a layer's product more precise.
        precise_to=a.dtype if product.sums_like_operands or "residual" in named else None,
    )
    if not product.quantization:
        return problem
    problem = replace(problem, max_workspace_bytes=MAX_QUANTIZED_WORKSPACE_BYTES)
    quantizes_input = product.quantization.quantizes_input
    return fp8_input.with_input_quantized(problem) if quantizes_input else problem


def _unpaired(product: Description, named: dict[str, Layout]) -> dict[str, Layout]:
    """Return each head's share of the bias, and of a b that has them in halves.

    Quantised halves must each be whole bands of rows: `quantized/products.py` sees to that.
    """
    dims = {"bias": COLUMNS}
    if product.pairing == HALVES:
        dims["b"] = ROWS if product.quantization or product.takes_weights else COLUMNS
        dims["b_scales"] = COLUMNS
    shares: dict[str, Layout] = {}
    for name in dims.keys() & named.keys():
        x, dim = named[name], dims[name]
        first, second = paired_columns(str(product.pairing), x.shape[dim])
        shares |= {name: x.strided(dim, first), f"second_{name}": x.strided(dim, second)}
    return shares


def _weight(product: Description, named: dict[str, Layout], name: str) -> Operand:
    """Return b or the second b, as K×N."""
    layout = named[name]
    if product.quantization:
        scheme, scales = product.quantization.scheme, named[f"{name}_scales"]
        weight = packing.operand(scheme, layout, scales, named["a"].dtype)
        return weight.transposed() if product.sums_along_weight_rows else weight
    is_transposed = product.takes_weights and len(layout.shape) >= 2
    return Operand(layout.transposed() if is_transposed else layout)


def _columns(product: Description, b: Operand) -> int:
    """Return N. The words of a quantised weight are padded, so their layout does not show it."""
    if not (b.packing and product.quantization):
        return b.layout.shape[COLUMNS]
    weight_rows = b.packing.scales.shape[COLUMNS]
    return weight_rows if product.sums_along_weight_rows else product.quantization.scheme.columns


def _formula(product: Description, named: dict[str, Layout], a: Operand) -> Formula:
    """Return the steps from the accumulators to the results: those of the heads, and the tail."""
    first = expression.product(0)
    if product.is_scaled and not a.scales:
        first = first * tensor("scale_a") * tensor("scale_b")
    if product.has_factors and a.layout.shape[COLUMNS]:  # An empty sum is 0 whatever alpha is.
        first *= number(0)
    if "bias" in named:
        bias = tensor("bias")
        first = apply("fma", bias, number(1), first) if product.has_factors else first + bias
    heads: dict[str, Expression] = {PRODUCT: first}
    if "second_b" in named or product.pairing:
        heads[SECOND_PRODUCT] = expression.product(1)
    if "second_bias" in named:
        heads[SECOND_PRODUCT] += tensor("second_bias")
    return expression.formula(*product.outputs(named, heads))


def _features(
    product: Description, named: dict[str, Layout], formula: Formula, groups: Groups | None
) -> tuple[str, ...]:
    """Return the words that name the epilogue in the tuning store."""
    is_written = product.formula is not None
    present = {
        "bias": "bias" in named and not is_written,
        "residual": "residual" in named,
        "up": "second_b" in named,
        "saved": product.saves and not is_written,
        product.activation or "": product.activation,
        "gathered": "a_rows" in named,
        "interleaved": product.pairing == INTERLEAVED,
        "scalea": product.is_scaled,
        "scaleb": product.is_scaled,
    }
    words = [formula.digest, *formula.inputs] if is_written else []
    words += [word for word, is_present in present.items() if is_present]
    return (*words, "offsets", groups.along) if groups else tuple(words)
