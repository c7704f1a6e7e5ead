"""torch's operators as expressions, by name. Others are first decomposed into these."""

import math
from collections.abc import Callable
from functools import partial, reduce
from operator import mul
from typing import Any

from tritongemm.formulas.activations import ACTIVATIONS
from tritongemm.formulas.expression import Expression, Value, apply, expression, where
from tritongemm.formulas.operators import OPERATORS, sign
from tritongemm.spec.formula import BOOL, FLOAT

MAX_MULTIPLIED_POWER = 4  # Beyond it, the rounding of repeated products passes that of `pow`.
INTEGER_BITS = 64

# Elementwise, though torch does not tag them so.
UNTAGGED = (
    *("celu", "elu", "hardshrink", "heaviside", "leaky_relu"),
    *("log_sigmoid_forward", "logaddexp", "mish", "softplus", "softshrink", "threshold"),
    *("mse_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy_with_logits"),
)


def _is_nan(x: Value) -> Expression:
    return apply("ne", x, x)


def _times(x: Value, alpha: Value) -> Value:
    return x if not isinstance(alpha, Expression) and alpha == 1 else apply("mul", x, alpha)


def _remainder(x: Value, y: Value) -> Expression:
    """With the sign of y."""
    rest = apply("fmod", x, y)
    return where(apply("ne", rest, 0) & apply("ne", rest < 0, apply("lt", y, 0)), rest + y, rest)


def _divide(x: Value, y: Value, rounding_mode: str | None = None) -> Expression:
    if rounding_mode is None:
        return apply("div", x, y)
    rest = _remainder(x, y) if rounding_mode == "floor" else apply("fmod", x, y)
    return apply("round", (x - rest) / y) if rest.kind == FLOAT else apply("quotient", x - rest, y)


def is_option(name: str, value: Any) -> bool:
    """Whether a number decides which steps an operator becomes, and so must stay a constant."""
    return name in ("pow", "round") and (
        type(value) is int or (type(value) is float and value in (-0.5, 0.5, 2))
    )


def _power(x: Value, power: Value) -> Expression:
    if isinstance(power, Expression):
        return apply("pow", x, power)
    if abs(power) == 0.5:
        return apply("sqrt" if power > 0 else "rsqrt", x)
    is_exact = expression(x).kind != FLOAT and power < INTEGER_BITS
    if power and (abs(power) <= MAX_MULTIPLIED_POWER or is_exact) and power == int(power):
        repeated = reduce(mul, [expression(x)] * int(abs(power)))
        return repeated if power > 0 else 1 / repeated
    return apply("pow", x, power)


def _clamp(x: Expression, min: Value | None = None, max: Value | None = None) -> Expression:
    """Not `maximum`: at a limit, the whole gradient is x's."""
    if min is not None:
        x = where((x < min) | _is_nan(min), min, x)
    return x if max is None else where((x > max) | _is_nan(max), max, x)


def _round(x: Expression, decimals: int = 0) -> Expression:
    return apply("round", x * 10.0**decimals) / 10.0**decimals if decimals else apply("round", x)


def _on_masks(operator: str) -> Callable[..., Expression]:
    def bitwise(*masks: Value) -> Expression:
        if any(expression(x).kind != BOOL for x in masks):
            raise NotImplementedError
        return apply(operator, *masks)

    return bitwise


def _gelu(x: Expression, approximate: str = "none") -> Expression:
    return ACTIVATIONS["gelu" if approximate == "none" else "gelu_tanh"].expression(x)


def _hardsigmoid(x: Expression) -> Expression:
    """Not by `clamp`: torch gives it no slope at the corners."""
    return where(x <= -3, 0, where(x >= 3, 1, (x + 3) / 6))


def _first(x: Value, *_: Any, **__: Any) -> Value:
    return x


def _constant(value: float) -> Callable[..., Value]:
    return lambda *_, **__: value


LOWERINGS: dict[str, Callable[..., Value]] = {
    **{name: partial(apply, name) for name in OPERATORS},
    **dict.fromkeys(["_to_copy", "convert_element_type", "clone", "alias", "expand"], _first),
    **dict.fromkeys(["scalar_tensor", "lift_fresh", "broadcast_in_dim"], _first),
    **dict.fromkeys(["zeros", "zeros_like", "new_zeros", "zero"], _constant(0)),
    **dict.fromkeys(["ones", "ones_like", "new_ones"], _constant(1)),
    **dict.fromkeys(["full", "full_like", "fill", "copy"], lambda _, value, *a, **k: value),
    "new_full": lambda x, size, value, **_: value,
    "add": lambda x, y, alpha=1: apply("add", x, _times(y, alpha)),
    "sub": lambda x, y, alpha=1: apply("sub", x, _times(y, alpha)),
    "rsub": lambda x, y, alpha=1: apply("sub", y, _times(x, alpha)),
    "div": _divide,
    "floor_divide": partial(_divide, rounding_mode="floor"),
    "remainder": _remainder,
    "hypot": lambda x, y: apply("sqrt", x * x + y * y),
    "reciprocal": lambda x: 1 / x,
    "pow": _power,
    "round": _round,
    "sign": sign,
    "sgn": sign,
    "gt": lambda x, y: apply("lt", y, x),
    "ge": lambda x, y: apply("le", y, x),
    "fmax": lambda x, y: where((x >= y) | _is_nan(y), x, y),
    "fmin": lambda x, y: where((x <= y) | _is_nan(y), x, y),
    "isnan": _is_nan,
    "isinf": lambda x: apply("eq", apply("abs", x), math.inf),
    "signbit": lambda x: (x < 0) | (apply("eq", x, 0) & (1 / x < 0)),
    "where": where,
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, max: _clamp(x, max=max),
    "hardtanh": lambda x, low=-1, high=1: where(x <= low, low, where(x >= high, high, x)),
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda x: x * _hardsigmoid(x),
    "_prelu_kernel": lambda x, slope: where(x > 0, x, x * slope),
    "gelu": _gelu,
    "silu": ACTIVATIONS["silu"].expression,
    **{f"logical_{name}": partial(apply, name) for name in ("and", "or", "not")},
    **{f"bitwise_{name}": _on_masks(name) for name in ("and", "or", "not")},
    "logical_xor": lambda x, y: apply("ne", apply("not", x), apply("not", y)),
    "bitwise_xor": _on_masks("ne"),
}
