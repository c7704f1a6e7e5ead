"""Products with a quantised weight."""

from dataclasses import replace

import torch
from hypothesis import strategies as st

from tests.formulas.functions import capped
from tests.kernels.properties.drawing import Operator, Trial, among
from tests.kernels.properties.epilogues import assert_epilogue
from tests.kernels.properties.products import assert_like_a_gemm
from tests.reference import (
    ACTIVATIONS,
    DEVICE,
    DTYPES,
    ON_GPU,
    _product,
    assert_fused,
    spread_groups,
)
from tests.weights import making
from tests.weights.making import call_of
from tritongemm import QuantizedWeight, epilogue, gated_linear, grouped_mm, linear, matmul
from tritongemm.dispatch import routing
from tritongemm.rewrites import fp8_input
from tritongemm.spec.sizes import round_up
from tritongemm.weights.formats import FORMATS
from tritongemm.weights.plain import ZERO_RANGES
from tritongemm.weights.rounding import to_nearest

EXPERTS = 3
# Of an fp8 product's magnitude. Tensor cores align each term to 14 bits of the sum so far.
FP8_SUMMING = 2**-9 if ON_GPU else 2**-20


def _ends(rows):
    """The second expert gets no rows, and the last row no expert."""
    return torch.tensor([rows // 3, rows // 3, rows - 1], device=DEVICE)


def _plain(*lines, k, format, group_size, scale_dtype, has_zeros):
    """As checkpoints have them: the last group may be partial, and int8 may have zero points."""
    group_size = FORMATS[format].group_size if FORMATS[format].has_fixed_groups else group_size
    dense = making.dense(*lines, round_up(k, group_size or 1), dtype=scale_dtype)
    plain = to_nearest(dense, format, group_size or k)
    plain = replace(plain, codes=plain.codes[..., :k])
    if has_zeros and format in ZERO_RANGES:
        low, high = ZERO_RANGES[format]
        plain = replace(
            plain, zeros=torch.randint(low, high + 1, plain.scales.shape, device=DEVICE)
        )
    return plain


def quantized(matrix, m, n, k, *, use, activation, **options):
    x = matrix(m, n if "gradient" in use else k)
    plain = _plain(*[EXPERTS] * ("experts" in use), n, k=k, **options)
    if use == "act-order":
        plain = replace(plain, order=torch.randperm(k, device=DEVICE))
    facts = {
        "zero points": plain.zeros is not None,
        "act-order": plain.order is not None,
        "a partial group": k % plain.group_size,
    }
    w, values = QuantizedWeight.from_plain(plain, x.dtype), plain.dequantize(x.dtype)

    def trial(call, verify):
        return Trial(call, verify, weights=tuple(name for name in facts if facts[name]))

    if use == "gradient":
        return trial(call_of(matmul, x, w), lambda out: assert_like_a_gemm(out, x, values))
    if "experts" in use:
        b, values = (w, values) if "gradient" in use else (w.mT, values.mT)
        call, spread = call_of(grouped_mm, x, b, offs=_ends(m)), spread_groups(x, values, _ends(m))
        return trial(call, lambda out: assert_like_a_gemm(out, *spread))
    if use == "written":
        args, products = (matrix(1, n), 3.0), [_product(x, values.T)]
        call = _written_call(capped, x, w.T, *args)
        return trial(call, lambda out: assert_epilogue([out], capped, products, args))
    if use == "gated":
        up = _plain(n, k=k, **options)
        args = x, values.T, None, activation, up.dequantize(x.dtype).T
        up_weight = QuantizedWeight.from_plain(up, x.dtype)
        call = call_of(gated_linear, x, w, up_weight, activation=activation)
    else:
        bias, residual = matrix(1, n), matrix(m, n)
        args = x, values.T, bias, activation, None, residual
        call = call_of(linear, x, w, bias, activation=activation, residual=residual)
    return trial(call, lambda out: assert_fused(out, *args))


def _written_call(function, *args):
    """The call on packed tensors that `epilogue(function)` makes."""
    call = call_of(epilogue(function), *args)
    return call_of(routing.run, call)


def fp8_activations(matrix, m, n, k, *, use, activation):
    """Against the product of what both sides were rounded to."""
    x, activate = matrix(m, k), ACTIVATIONS[activation]
    rounded = fp8_input.in_torch(x).double()

    def weight(*experts):
        w = making.weight(*experts, n, k, format="fp8", dtype=x.dtype, activations="fp8")
        return w, w.dequantize(torch.float32).double().mT

    def product(a, b):
        return a @ b, FP8_SUMMING * (a.abs() @ b.abs())

    def trial(call, function, products, args=()):
        return Trial(call, lambda out: assert_epilogue([out], function, products, args))

    if use == "experts":
        w, values = weight(EXPERTS)
        products = [product(*spread_groups(rounded, values, _ends(m)))]
        return trial(call_of(grouped_mm, x, w.mT, offs=_ends(m)), lambda p: p, products)
    w, values = weight()
    if use == "gated":
        up, up_values = weight()
        call = call_of(gated_linear, x, w, up, activation=activation)
        products = [product(rounded, values), product(rounded, up_values)]
        return trial(call, lambda gate, up: activate(gate) * up, products)
    bias, residual = args = matrix(1, n), matrix(m, n)
    call = call_of(linear, x, w, bias, activation=activation, residual=residual)
    products = [product(rounded, values)]
    return trial(call, lambda p, bias, residual: activate(p + bias) + residual, products, args)


ACTIVATION = among(list(filter(None, ACTIVATIONS)))
USES = ["linear", "gated", "experts", "act-order", "written", "gradient", "experts' gradient"]
QUANTIZED = {
    "dtype": among(DTYPES[:2]),
    "activation": ACTIVATION,
    # None is a whole row. 48 divides no tile, and 256 spans several.
    "group_size": among([16, None, 32, 48, 128, 256]),
    "scale_dtype": among(DTYPES[:3]),
    "has_zeros": st.booleans(),
}
OPERATORS = [
    Operator(quantized, each={"format": list(FORMATS)}, options={"use": among(USES), **QUANTIZED}),
    Operator(
        quantized, each={"use": USES[1:]}, options={"format": among(list(FORMATS)), **QUANTIZED}
    ),
    Operator(
        fp8_activations,
        each={"use": ["linear", "gated", "experts"]},
        options={"dtype": among(DTYPES[:3]), "activation": ACTIVATION},
    ),
]
