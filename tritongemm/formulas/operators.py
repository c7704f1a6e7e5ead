"""The operators that formulas are made of: each in Triton, in torch, and with its derivative.

Triton source is only ever put together from the templates here, so no other text can reach it.
The names in them are those of `kernels/device/elementwise.py`.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from tritongemm.formulas.expression import Expression, Value, apply, where

# From a change, the result and the arguments: the change times each argument's partial derivative.
Derivative = Callable[..., Sequence[Expression | None]]


class Operator(NamedTuple):
    in_triton: str
    in_torch: Callable[..., Any]
    derivative: Derivative | None = None  # None if it is flat wherever it has one.


def sign(x: Expression) -> Expression:
    return (x > 0) - (x < 0)


def _smooth(name: str, slope: Callable[[Expression, Expression], Value]) -> Operator:
    """A function of libdevice and of torch. `slope` takes the argument and the result."""
    template = f"libdevice.{name}({{0}})"
    return Operator(template, getattr(torch, name), lambda d, y, x: [d * slope(x, y)])


def _rsqrt(x: Expression) -> Expression:
    return apply("rsqrt", x)


def _bell(x: Expression) -> Expression:
    """erf's slope."""
    return 2 / math.sqrt(math.pi) * apply("exp", -(x * x))


def _of_sigmoid(d: Expression, y: Expression, x: Expression) -> list[Expression]:
    return [d * (y * (1 - y))]


def _of_normal_cdf(d: Expression, y: Expression, x: Expression) -> list[Expression]:
    return [d * (apply("exp", -0.5 * x * x) * (2 * math.pi) ** -0.5)]


def _of_maximum(d: Expression, y: Expression, a: Expression, b: Expression) -> list[Expression]:
    """As in torch, a tie is shared."""
    share = where(apply("eq", a, b), 0.5 * d, d)
    return [where(a < b, 0, share), where(b < a, 0, share)]


def _of_pow(d: Expression, y: Expression, x: Expression, power: Expression) -> list[Expression]:
    of_base = where(apply("eq", power, 0), 0, d * (power * apply("pow", x, power - 1)))
    return [of_base, where(apply("eq", x, 0) & (power >= 0), 0, d * (y * apply("log", x)))]


def _of_atan2(d: Expression, _: Expression, y: Expression, x: Expression) -> list[Expression]:
    square = x * x + y * y
    scaled = where(apply("eq", square, 0), 0, d / square)
    return [scaled * x, -(scaled * y)]


def _same(x: torch.Tensor) -> torch.Tensor:
    return x


OPERATORS = {
    "add": Operator("{0} + {1}", torch.add, lambda d, y, a, b: [d, d]),
    "sub": Operator("{0} - {1}", torch.sub, lambda d, y, a, b: [d, -d]),
    "mul": Operator("{0} * {1}", torch.mul, lambda d, y, a, b: [d * b, d * a]),
    "div": Operator("{0} / {1}", torch.div, lambda d, y, a, b: [d / b, -(d * (y / b))]),
    "fma": Operator(
        "fma({0}, {1}, {2})", lambda a, b, c: a * b + c, lambda d, y, a, b, c: [d * b, d * a, d]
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
    "fmod": Operator(
        "fmod({0}, {1})", torch.fmod, lambda d, y, a, b: [d, -(d * apply("trunc", a / b))]
    ),
    "quotient": Operator("{0} // {1}", partial(torch.div, rounding_mode="trunc")),  # Of integers.
    "pow": Operator("libdevice.pow({0}, {1})", torch.pow, _of_pow),
    "atan2": Operator("libdevice.atan2({0}, {1})", torch.atan2, _of_atan2),
    "exp": Operator("tl.exp({0})", torch.exp, lambda d, y, x: [d * y]),
    "exp2": _smooth("exp2", lambda x, y: y * math.log(2)),
    "expm1": _smooth("expm1", lambda x, y: y + 1),
    "log": _smooth("log", lambda x, y: 1 / x),
    "log2": _smooth("log2", lambda x, y: 1 / (x * math.log(2))),
    "log10": _smooth("log10", lambda x, y: 1 / (x * math.log(10))),
    "log1p": _smooth("log1p", lambda x, y: 1 / (x + 1)),
    "sqrt": _smooth("sqrt", lambda x, y: 0.5 / y),
    "rsqrt": _smooth("rsqrt", lambda x, y: -0.5 * y * y * y),
    "sin": _smooth("sin", lambda x, y: apply("cos", x)),
    "cos": _smooth("cos", lambda x, y: -apply("sin", x)),
    "tan": _smooth("tan", lambda x, y: 1 + y * y),
    "asin": _smooth("asin", lambda x, y: _rsqrt(1 - x * x)),
    "acos": _smooth("acos", lambda x, y: -_rsqrt(1 - x * x)),
    "atan": _smooth("atan", lambda x, y: 1 / (1 + x * x)),
    "sinh": _smooth("sinh", lambda x, y: apply("cosh", x)),
    "cosh": _smooth("cosh", lambda x, y: apply("sinh", x)),
    "tanh": Operator("tanh({0})", torch.tanh, lambda d, y, x: [d * (1 - y * y)]),
    "asinh": _smooth("asinh", lambda x, y: _rsqrt(x * x + 1)),
    "acosh": _smooth("acosh", lambda x, y: _rsqrt(x * x - 1)),
    "atanh": _smooth("atanh", lambda x, y: 1 / (1 - x * x)),
    "erf": _smooth("erf", lambda x, y: _bell(x)),
    "erfc": _smooth("erfc", lambda x, y: -_bell(x)),
    "sigmoid": Operator("sigmoid({0}, False)", torch.sigmoid, _of_sigmoid),
    # For activations. Where every output is bf16, these two are good to about 2⁻¹².
    "rough_sigmoid": Operator("sigmoid({0}, ROUGH)", torch.sigmoid, _of_sigmoid),
    "rough_normal_cdf": Operator("normal_cdf({0}, ROUGH)", torch.special.ndtr, _of_normal_cdf),
    "floor": Operator("libdevice.floor({0})", torch.floor),
    "ceil": Operator("libdevice.ceil({0})", torch.ceil),
    "trunc": Operator("libdevice.trunc({0})", torch.trunc),
    "round": Operator("libdevice.rint({0})", torch.round),
    "lt": Operator("{0} < {1}", torch.lt),
    "le": Operator("{0} <= {1}", torch.le),
    "eq": Operator("{0} == {1}", torch.eq),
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
    "to_bool": Operator("{0} != 0", torch.Tensor.bool),
    "to_int": Operator("{0}.to(tl.int64)", torch.Tensor.long),
    "to_float": Operator("{0}.to(FLOAT)", _same),  # `evaluate` gives every step its dtype.
}

# The dtypes that a value can be cast to on its way, with Triton's names for them.
NARROW_DTYPES = {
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


def _cast_through(dtype: torch.dtype) -> Operator:
    def in_torch(x: torch.Tensor) -> torch.Tensor:
        return x.to(dtype).to(x.dtype)

    template = f"narrow({{0}}, tl.{NARROW_DTYPES[dtype]}).to({{0}}.dtype)"
    return Operator(template, in_torch, lambda d, y, x: [d])


OPERATORS |= {f"through_{name}": _cast_through(dtype) for dtype, name in NARROW_DTYPES.items()}
