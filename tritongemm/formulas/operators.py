"""The operators that formulas are made of: each in Triton, in torch, and with its derivative.

Triton source is only ever put together from the templates here, so no other text can reach it.
The names in them are those of `kernels/device/elementwise.py`.

Exported programs name these operators, so none may be removed or change its meaning. A derivative
is written so that no step of it overflows, underflows or cancels before torch's does.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from tritongemm.formulas.expression import Expression, apply, kind_of, where

# A derivative is given a change d, the step's result y and its arguments. For each argument, it
# returns d times the partial derivative by that argument.
Derivative = Callable[..., Sequence[Expression | None]]


class Operator(NamedTuple):
    """One kind of step. `in_triton` is a template, with {0}, {1} and so on for the arguments."""

    in_triton: str
    in_torch: Callable[..., Any]
    derivative: Derivative | None = None  # It is None if the slope is zero wherever it exists.
    is_rough: bool = False  # Where every output is bf16, it may be good to only about 2⁻¹².


def sign(x: Expression) -> Expression:
    return (x > 0) - (x < 0)


def _smooth(name: str, change: Callable[..., Expression]) -> Operator:
    """Describe a function that libdevice and torch both have. `change` is its derivative."""
    template = f"libdevice.{name}({{0}})"
    return Operator(template, getattr(torch, name), lambda d, y, x: [change(d, y, x)])


def _rsqrt(x: Expression) -> Expression:
    return apply("rsqrt", x)


def _bell(x: Expression) -> Expression:
    """Return the slope of erf."""
    return 2 / math.sqrt(math.pi) * apply("exp", -(x * x))


def _of_sigmoid(d: Expression, y: Expression, x: Expression) -> list[Expression]:
    return [d * (y * (1 - y))]


def _normal_density(x: Expression) -> Expression:
    return apply("exp", -0.5 * x * x) * (2 * math.pi) ** -0.5


def _of_silu(d: Expression, y: Expression, x: Expression) -> list[Expression]:
    gate = apply("rough_sigmoid", x)
    return [d * (gate * (1 + x * (1 - gate)))]


def _of_gelu(d: Expression, y: Expression, x: Expression) -> list[Expression]:
    return [d * (apply("rough_normal_cdf", x) + x * _normal_density(x))]


# (1 + tanh(y)) / 2 is sigmoid(2y), so GELU's approximation is x * sigmoid(LINEAR x + CUBIC x³).
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR
_GELU_TANH = (
    "{0} * sigmoid({0} * fma({0} * {0}, "
    f"tl.full((1, 1), {_CUBIC!r}, FLOAT), tl.full((1, 1), {_LINEAR!r}, FLOAT)), ROUGH)"
)


def _of_gelu_tanh(d: Expression, y: Expression, x: Expression) -> list[Expression]:
    gate = apply("rough_sigmoid", x * apply("fma", x * x, _CUBIC, _LINEAR))
    inner_slope = apply("fma", x * x, 3 * _CUBIC, _LINEAR)
    return [d * (gate + x * (gate * (1 - gate)) * inner_slope)]


def _of_maximum(d: Expression, y: Expression, a: Expression, b: Expression) -> list[Expression]:
    """Give the change to the larger argument. As in torch, a tie shares it."""
    share = where(apply("eq", a, b), 0.5 * d, d)
    return [where(a < b, 0, share), where(b < a, 0, share)]


def _of_pow(d: Expression, y: Expression, x: Expression, power: Expression) -> list[Expression]:
    of_base = where(apply("eq", power, 0), 0, d * (power * apply("pow", x, power - 1)))
    return [of_base, where(apply("eq", x, 0) & (power >= 0), 0, d * (y * apply("log", x)))]


def _of_hypot(d: Expression, y: Expression, a: Expression, b: Expression) -> list[Expression]:
    """Return the changes for both sides. At the origin there is no slope, as with `abs`."""
    return [where(apply("eq", y, 0), 0, d * (side / y)) for side in (a, b)]


def _of_atan2(d: Expression, _: Expression, y: Expression, x: Expression) -> list[Expression]:
    square = x * x + y * y
    scaled = where(apply("eq", square, 0), 0, 1 / square)
    return [d * x * scaled, -(d * y * scaled)]


def _of_fmod(d: Expression, y: Expression, a: Expression, b: Expression) -> list[Expression]:
    return [d, -(d * apply("trunc", apply("nearest_div", a, b)))]


def rounds_up(x: Expression, y: Expression) -> Expression:
    """Whether x / y goes up when it is rounded towards zero."""
    rest = apply("fmod", x, y)
    return apply("ne", rest, 0) & apply("ne", rest < 0, y < 0)


def floor_divide(x: Expression, y: Expression) -> Expression:
    """Floor the quotient of floats as Python and torch do, so that 1 // 0.1 is 9."""
    ratio = apply("nearest_div", x, y)
    floored = apply("round", apply("nearest_div", x - apply("fmod", x, y), y)) - rounds_up(x, y)
    overflows = apply("eq", apply("abs", ratio), math.inf) & (apply("abs", x) < math.inf)
    return apply("detach", where(apply("eq", y, 0) | overflows, ratio, floored))


def _of_div(d: Expression, y: Expression, a: Expression, b: Expression) -> list[Expression]:
    return [d / b, -(d * (y / b))]


def _without_grad(x: torch.Tensor) -> torch.Tensor:
    with torch.no_grad():
        return x.clone()


def _same(x: torch.Tensor) -> torch.Tensor:
    return x


OPERATORS = {
    "add": Operator("{0} + {1}", torch.add, lambda d, y, a, b: [d, d]),
    "sub": Operator("{0} - {1}", torch.sub, lambda d, y, a, b: [d, -d]),
    "mul": Operator("{0} * {1}", torch.mul, lambda d, y, a, b: [d * b, d * a]),
    # On a GPU, this quotient is within two units in the last place.
    "div": Operator("{0} / {1}", torch.div, _of_div),
    "nearest_div": Operator("nearest_div({0}, {1})", torch.div, _of_div),
    "fma": Operator(
        "fma({0}, {1}, {2})",
        lambda a, b, c: c.addcmul(a, b),
        lambda d, y, a, b, c: [d * b, d * a, d],
    ),
    "neg": Operator("{0} * -1", torch.neg, lambda d, y, x: [-d]),  # Triton's own loses -0.
    "abs": Operator("tl.abs({0})", torch.abs, lambda d, y, x: [d * sign(x)]),
    "maximum": Operator("maximum({0}, {1})", torch.maximum, _of_maximum),
    "minimum": Operator(
        "minimum({0}, {1})", torch.minimum, lambda d, y, a, b: _of_maximum(d, y, b, a)
    ),
    "relu": Operator(
        "tl.where({0} < 0, 0, {0})", torch.relu, lambda d, y, x: [where(x <= 0, 0, d)]
    ),
    "fmod": Operator("fmod({0}, {1})", torch.fmod, _of_fmod),
    "remainder": Operator(
        "remainder({0}, {1})", torch.remainder, lambda d, y, a, b: [d, -(d * floor_divide(a, b))]
    ),
    "quotient": Operator("{0} // {1}", partial(torch.div, rounding_mode="trunc")),
    "integer_power": Operator("integer_power({0}, {1})", torch.pow),
    "pow": Operator("libdevice.pow({0}, {1})", torch.pow, _of_pow),
    "hypot": Operator("libdevice.hypot({0}, {1})", torch.hypot, _of_hypot),
    "atan2": Operator("libdevice.atan2({0}, {1})", torch.atan2, _of_atan2),
    "exp": Operator("tl.exp({0})", torch.exp, lambda d, y, x: [d * y]),
    "quick_exp": Operator("quick_exp({0})", torch.exp, lambda d, y, x: [d * y]),
    "quick_log": Operator("quick_log({0})", torch.log, lambda d, y, x: [d / x]),
    "exp2": _smooth("exp2", lambda d, y, x: d * y * math.log(2)),
    "expm1": _smooth("expm1", lambda d, y, x: d * apply("exp", x)),
    "log": _smooth("log", lambda d, y, x: d / x),
    "log2": _smooth("log2", lambda d, y, x: d / (x * math.log(2))),
    "log10": _smooth("log10", lambda d, y, x: d / (x * math.log(10))),
    "log1p": _smooth("log1p", lambda d, y, x: d / (x + 1)),
    "sqrt": _smooth("sqrt", lambda d, y, x: d / (2 * y)),
    "rsqrt": _smooth("rsqrt", lambda d, y, x: -0.5 * d * (y * y * y)),
    "sin": _smooth("sin", lambda d, y, x: d * apply("cos", x)),
    "cos": _smooth("cos", lambda d, y, x: d * -apply("sin", x)),
    "tan": _smooth("tan", lambda d, y, x: d * (1 + y * y)),
    "asin": _smooth("asin", lambda d, y, x: d * _rsqrt(1 - x * x)),
    "acos": _smooth("acos", lambda d, y, x: d * -_rsqrt(1 - x * x)),
    "atan": _smooth("atan", lambda d, y, x: d / (1 + x * x)),
    "sinh": _smooth("sinh", lambda d, y, x: d * apply("cosh", x)),
    "cosh": _smooth("cosh", lambda d, y, x: d * apply("sinh", x)),
    "tanh": Operator("tanh({0})", torch.tanh, lambda d, y, x: [d * (1 - y * y)]),
    "asinh": _smooth("asinh", lambda d, y, x: d / apply("hypot", x, 1)),
    "acosh": _smooth("acosh", lambda d, y, x: d * (_rsqrt(x - 1) * _rsqrt(x + 1))),
    "atanh": _smooth("atanh", lambda d, y, x: d / (1 - x * x)),
    "erf": _smooth("erf", lambda d, y, x: d * _bell(x)),
    "erfc": _smooth("erfc", lambda d, y, x: d * -_bell(x)),
    "logit": Operator(
        "libdevice.log({0} / (1 - {0}))", torch.logit, lambda d, y, x: [d / (x * (1 - x))]
    ),
    "sigmoid": Operator("sigmoid({0}, False)", torch.sigmoid, _of_sigmoid),
    "silu": Operator("{0} * sigmoid({0}, ROUGH)", F.silu, _of_silu, is_rough=True),
    "gelu": Operator("{0} * normal_cdf({0}, ROUGH)", F.gelu, _of_gelu, is_rough=True),
    "gelu_tanh": Operator(
        _GELU_TANH, partial(F.gelu, approximate="tanh"), _of_gelu_tanh, is_rough=True
    ),
    "rough_sigmoid": Operator("sigmoid({0}, ROUGH)", torch.sigmoid, _of_sigmoid, is_rough=True),
    "rough_normal_cdf": Operator(
        "normal_cdf({0}, ROUGH)",
        torch.special.ndtr,
        lambda d, y, x: [d * _normal_density(x)],
        is_rough=True,
    ),
    "floor": Operator("libdevice.floor({0})", torch.floor),
    "ceil": Operator("libdevice.ceil({0})", torch.ceil),
    "trunc": Operator("libdevice.trunc({0})", torch.trunc),
    "round": Operator("libdevice.rint({0})", torch.round),
    "lt": Operator("{0} < {1}", torch.lt),
    "le": Operator("{0} <= {1}", torch.le),
    "eq": Operator("{0} == {1}", torch.eq),
    "same": Operator("same({0}, {1})", lambda x, y: (x == y) | (x.isnan() & y.isnan())),
    "ne": Operator("{0} != {1}", torch.ne),
    "and": Operator("{0} & {1}", torch.logical_and),
    "or": Operator("{0} | {1}", torch.logical_or),
    "not": Operator("{0} == 0", torch.logical_not),
    "where": Operator(
        "tl.where({0}, {1}, {2})",
        torch.where,
        lambda d, y, c, a, b: [None, where(c, d, 0), where(c, 0, d)],
    ),
    "detach": Operator("{0}", torch.detach),
    "no_grad": Operator("{0}", _without_grad),  # It stops a gradient, but not a tangent.
    "to_bool": Operator("{0} != 0", torch.Tensor.bool),
    "to_int": Operator("{0}.to(tl.int64)", torch.Tensor.long),
    "to_float": Operator("{0}.to(FLOAT)", _same),  # `evaluate` gives every step its dtype.
}

# The operators that `linear`, `gated_linear` and `moe` take by name, as their activation.
ACTIVATIONS = "relu", "gelu", "gelu_tanh", "silu"

# The dtypes that a value can be cast to on its way, with Triton's names for them. A cast to
# float64 rounds nothing, and has the whole formula computed in float64: see `Formula.is_wide`.
CAST_DTYPES = {
    torch.float64: "float64",
    torch.float32: "float32",
    torch.float16: "float16",
    torch.bfloat16: "bfloat16",
    torch.float8_e4m3fn: "float8e4nv",
    torch.float8_e5m2: "float8e5",
    torch.int32: "int32",
    torch.int16: "int16",
    torch.int8: "int8",
    torch.uint8: "uint8",
}


# The name of the operator that casts to each of those dtypes.
CASTS = {dtype: f"through_{name}" for dtype, name in CAST_DTYPES.items()}


def through(dtype: torch.dtype, x: Expression) -> Expression:
    """Round x to `dtype`, and keep computing with it. It must already be of that dtype's kind."""
    return Expression(CASTS[dtype], kind_of(dtype), (x,))


def narrowed(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Cast as `x.to(dtype)` does, except that fp8 saturates, as it does in a kernel."""
    if dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
        x = x.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return x.to(dtype)


def _cast_through(dtype: torch.dtype) -> Operator:
    template = f"narrow({{0}}, tl.{CAST_DTYPES[dtype]}).to({{0}}.dtype)"
    return Operator(template, lambda x: narrowed(x, dtype).to(x.dtype), lambda d, y, x: [d])


OPERATORS |= {name: _cast_through(dtype) for dtype, name in CASTS.items()}
