"""A product as the text that compiled graphs and exported programs hold, and back again.

The text is a JSON object with a format number and the fields that differ from their defaults.
"""

import json
from functools import lru_cache
from typing import Any

import torch

from tritongemm.compat import dynamo
from tritongemm.dispatch.description import OPERANDS, SECOND_PRODUCT, Quantization
from tritongemm.dispatch.product import Product
from tritongemm.dispatch.results import FORMULA_DTYPES
from tritongemm.formulas import reductions
from tritongemm.formulas.parsing import parse
from tritongemm.spec.formula import MAX_TENSORS, Formula
from tritongemm.spec.sizes import dtype_name
from tritongemm.weights.packing import Scheme

FORMAT = 1
MAX_KEPT = 4096  # The caches hold more kinds of product than a program has.
_DTYPES = {dtype_name(x): x for x in (*FORMULA_DTYPES, torch.complex64)}


@dynamo.run_while_tracing
def text(*fields: Any) -> str:
    """Return a product's text. It is given the fields one by one, as constants for Dynamo."""
    return _text(Product(*fields))


@lru_cache(MAX_KEPT)
def _text(product: Product) -> str:
    def plain(x: torch.dtype | Formula) -> str:
        return x.text if isinstance(x, Formula) else dtype_name(x)

    defaults = Product._field_defaults
    fields = {key: x for key, x in product._asdict().items() if x != defaults.get(key, "")}
    return json.dumps({"format": FORMAT, **fields}, default=plain)


@lru_cache(MAX_KEPT)
def product_of(description: str) -> Product:
    """Read a text that may come from a file. Raises ValueError if it is damaged."""
    try:
        fields = json.loads(description)
        if (version := fields.pop("format")) != FORMAT:
            raise ValueError(f"it has format {version!r}, from a newer tritongemm")
        product = Product(**{key: _field(key, value) for key, value in fields.items()})
        hash(product)
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"tritongemm: cannot read a product: {error!r:.300}") from None
    if product.formula is not None:
        _check_formula(product)
    return product


def dtypes_of(names: list[str]) -> tuple[torch.dtype, ...]:
    """Return the dtypes of these names, or raise ValueError."""
    for name in names:
        if name not in _DTYPES:
            raise ValueError(f"epilogue: the formula has a result of the unknown dtype {name!r}")
    return tuple(_DTYPES[name] for name in names)


def _field(key: str, value: Any) -> Any:
    """Turn a field's value from JSON back into the type that a product holds."""
    if key == "dtypes":
        return dtypes_of(value)
    if key == "quantization":
        scheme, flags = Scheme(*value[0]), value[1:]
        table = scheme.table and tuple(scheme.table)
        dtype = _DTYPES[str(scheme.scale_dtype)]
        return Quantization(scheme._replace(scale_dtype=dtype, table=table), *flags)
    return tuple(value) if isinstance(value, list) else value


def _check_formula(product: Product) -> None:
    formula = parse(product.formula)
    check_fit(formula, product)
    if product.has_factors or product.activation:
        raise ValueError("epilogue: the formula cannot go with factors or an activation")
    if product.reduces and reductions.split(formula).fused != formula:
        raise ValueError("epilogue: the formula has steps that only follow a product's operator")


def check_fit(formula: Formula, product: Product) -> None:
    """Raise ValueError unless the formula has the product's results, and reads only its tensors."""
    inputs = [name for name in product.others if name not in OPERANDS]
    is_pair = "second_b" in product.others or product.pairing is not None
    heads = reductions.PRODUCT, *[SECOND_PRODUCT] * is_pair
    missing = [name for name in formula.inputs if name not in (*heads, *inputs)]
    if len(formula.outputs) != len(product.dtypes):
        cause = f"has {len(formula.outputs)} outputs, and the call has {len(product.dtypes)} dtypes"
    elif len(inputs) > MAX_TENSORS and not product.wanted:
        cause = f"is given {len(inputs)} tensors, and {MAX_TENSORS} is the most"
    elif missing:
        cause = f"reads the tensor {missing[0]!r}, and the call has {len(inputs)} tensors"
    else:
        return
    raise ValueError(f"epilogue: the formula {cause}")


def check_numbers(formula: Formula, given: int) -> None:
    """Raise ValueError if the formula reads more numbers than a call has."""
    if formula.numbers > given:
        cause = f"reads {formula.numbers} numbers, and the call has {given}"
        raise ValueError(f"epilogue: the formula {cause}")
