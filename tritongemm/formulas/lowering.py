"""Writes each of torch's operators as an expression. Any other must be decomposed into these."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from tritongemm.formulas.expression import Expression, Value, apply, cast, expression, where
from tritongemm.formulas.operators import OPERATORS, floor_divide, rounds_up, sign
from tritongemm.formulas.reductions import Extent, reduce
from tritongemm.spec.formula import BOOL, FLOAT

# The powers of a float that have a quicker form than `pow`. Beyond the fourth, the rounding of
# repeated products would pass that of `pow`.
QUICK_POWERS = (-4, -3, -2, -1, -0.5, 0.5, 1, 2, 3, 4)

# These can be decomposed into the operators here, though torch does not tag them as elementwise.
UNTAGGED = (
    *("celu", "elu", "hardshrink", "heaviside", "leaky_relu"),
    *("log_sigmoid_forward", "logaddexp", "softplus", "softshrink", "threshold"),
    *("mse_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy_with_logits"),
    *("_softmax", "_log_softmax"),
)
# These take their shape from their first argument, whose value they do not read.
SHAPED_LIKE = "zeros_like", "ones_like", "full_like", "zero", "fill", "copy"


class CannotFuseError(NotImplementedError):
    """No formula can do what the message names."""


def _is_nan(x: Value) -> Expression:
    return apply("ne", x, x)


def _add(x: Value, y: Value, alpha: Value = 1) -> Expression:
    """Give x + alpha * y. As in torch, a product of floats is neither rounded nor out of range."""
    if not isinstance(alpha, Expression) and alpha == 1:
        return apply("add", x, y)
    scaled = apply("mul", y, alpha)
    return apply("fma", y, alpha, x) if scaled.kind == FLOAT else scaled + x


def _subtract(x: Value, y: Value, alpha: Value = 1) -> Expression:
    if not isinstance(alpha, Expression) and alpha == 1:
        return apply("sub", x, y)
    return _add(x, apply("neg", y), alpha)


def _addcmul(x: Expression, y: Expression, z: Expression, value: Value = 1) -> Expression:
    is_one = not isinstance(value, Expression) and value == 1
    return _add(x, y if is_one else y * cast(value, x.kind), alpha=z)


def _divide(dividend: Value, divisor: Value, rounding_mode: str | None = None) -> Expression:
    x, y = expression(dividend), expression(divisor)
    if rounding_mode is None:
        return x / y
    if FLOAT not in (x.kind, y.kind):
        truncated = apply("quotient", x, y)
        return truncated - rounds_up(x, y) if rounding_mode == "floor" else truncated
    if rounding_mode == "floor":
        return floor_divide(x, y)
    return apply("trunc", apply("nearest_div", x, y))


def is_option(name: str, parameter: int | str, value: Any) -> bool:
    """Say whether the number at a position or keyword decides which steps an operator becomes."""
    if (name, parameter) == ("pow", 1):
        return isinstance(value, int | float) and value in QUICK_POWERS
    return parameter == "decimals"


def _power(x: Value, power: Value) -> Expression:
    """Raise x to a power. If torch's result is a float, x has already been made one."""
    base = expression(x)
    if base.kind != FLOAT and expression(power).kind != FLOAT:
        if isinstance(power, Expression) or power < 1:
            return apply("integer_power", base, power)
        return _multiplied(base, int(power))
    if isinstance(power, Expression) or power not in QUICK_POWERS:
        return apply("pow", base, power)
    if abs(power) == 0.5:
        return apply("sqrt" if power > 0 else "rsqrt", base)
    # The reciprocal comes first, so that no step lies further out of range than the result.
    return _multiplied(cast(base, FLOAT) if power > 0 else 1 / base, int(abs(power)))


def _multiplied(x: Expression, count: int) -> Expression:
    """Raise x to a positive power, by repeated squaring."""
    result = x
    for bit in f"{count:b}"[1:]:
        result = result * result * x if bit == "1" else result * result
    return result


def _clamp(x: Expression, min: Value | None = None, max: Value | None = None) -> Expression:
    """Clamp x so that at a limit it gets the whole gradient, which `maximum` would share."""
    if min is not None:
        x = where((x < min) | _is_nan(min), min, x)
    return x if max is None else where((x > max) | _is_nan(max), max, x)


def _to_whole(operator: str, x: Expression) -> Expression:
    """Round a float. An integer is left alone, since it would lose digits as a float."""
    return apply(operator, x) if x.kind == FLOAT else x


def _round(x: Expression, decimals: int = 0) -> Expression:
    if not decimals:
        return _to_whole("round", x)
    scale = float(f"1e{abs(decimals)}")  # Unlike `10.0**n`, this overflows without an error.
    if decimals > 0:
        return apply("nearest_div", apply("round", x * scale), scale)
    return apply("round", apply("nearest_div", x, scale)) * scale


def _bitwise(name: str, *masks: Value) -> Expression:
    if any(expression(x).kind != BOOL for x in masks):
        raise CannotFuseError(f"bitwise_{name} on integers")
    return apply("ne" if name == "xor" else name, *masks)


def _hardsigmoid(x: Expression) -> Expression:
    """Write hardsigmoid without `clamp`, since torch gives it no slope at the corners."""
    return where(x <= -3, 0, where(x >= 3, 1, (x + 3) / 6))


def _mish(x: Expression) -> Expression:
    """Write mish as straight lines far out, where x times a gradient could overflow."""
    curve = x * apply("tanh", apply("log1p", apply("exp", x)))
    return where(x > 20, x, where(x < -1000, x * 0, curve))  # Float64 shows no curve beyond these.


def _logit(x: Expression, eps: Value | None = None) -> Expression:
    if eps is not None:
        x = where(x < eps, eps, where(x > 1 - expression(eps), 1 - expression(eps), x))
    return apply("logit", x)


def _times_logarithm(operator: str, x: Value, y: Value) -> Expression:
    """Give x times a logarithm of y, or 0 where x is 0. torch's decomposition loses that slope."""
    logarithm = apply(operator, y)
    is_finite = apply("abs", logarithm) < math.inf
    return where(apply("ne", x, 0) | is_finite | _is_nan(y), logarithm * x, 0)


LOWERINGS: dict[str, Callable[..., Value]] = {
    **{name: partial(apply, name) for name in OPERATORS},
    **dict.fromkeys(["_to_copy", "convert_element_type", "clone", "alias"], lambda x, *a, **k: x),
    **dict.fromkeys(["scalar_tensor", "expand", "broadcast_in_dim"], lambda x, *a, **k: x),
    **dict.fromkeys(["zeros", "zeros_like", "new_zeros", "zero"], lambda *a, **k: 0),
    **dict.fromkeys(["ones", "ones_like", "new_ones"], lambda *a, **k: 1),
    **dict.fromkeys(["full", "full_like", "fill", "copy"], lambda _, value, *a, **k: value),
    "new_full": lambda x, size, value, **_: value,
    "add": _add,
    "sub": _subtract,
    "rsub": lambda x, y, alpha=1: _subtract(y, x, alpha),
    "addcmul": _addcmul,
    "div": _divide,
    "floor_divide": partial(_divide, rounding_mode="floor"),
    "reciprocal": lambda x: 1 / x,
    "pow": _power,
    "round": _round,
    **{name: partial(_to_whole, name) for name in ("floor", "ceil", "trunc")},
    "detach": lambda x: apply("detach", x) if x.kind == FLOAT else x,
    "sign": sign,
    "sgn": sign,
    "gt": lambda x, y: apply("lt", y, x),
    "ge": lambda x, y: apply("le", y, x),
    "fmax": lambda x, y: where((x >= y) | _is_nan(y), x, y),
    "fmin": lambda x, y: where((x <= y) | _is_nan(y), x, y),
    "isnan": _is_nan,
    "isinf": lambda x: apply("eq", apply("abs", x), math.inf),
    "isposinf": lambda x: apply("eq", x, math.inf),
    "isneginf": lambda x: apply("eq", x, -math.inf),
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
    "gelu": lambda x, approximate="none": apply(
        "gelu" if approximate == "none" else "gelu_tanh", x
    ),
    "mish": _mish,
    "logit": _logit,
    "xlogy": partial(_times_logarithm, "log"),
    "special_xlog1py": partial(_times_logarithm, "log1p"),
    **{f"logical_{name}": partial(apply, name) for name in ("and", "or", "not")},
    **{f"bitwise_{name}": partial(_bitwise, name) for name in ("and", "or", "not", "xor")},
    "logical_xor": lambda x, y: apply("ne", apply("not", x), apply("not", y)),
}


def _extent(rank: int, dim: Any = None, keepdim: bool = False, k: int = 1) -> Extent:
    """Count a reduction's dimensions from the end. As in torch, no `dim` means all of them."""
    rank = max(rank, 1)  # A 0-D tensor may be reduced as if it had one.
    dims = [dim] if isinstance(dim, int) else dim or range(rank)
    return Extent(tuple(sorted(x % rank - rank for x in dims)), keepdim, k)


def _reduce(name: str, x: Expression, *args: Any, **kwargs: Any) -> list[Expression]:
    extent = _extent(*args, **kwargs)
    if name.startswith("arg") and len(extent.dims) > 1:
        raise CannotFuseError(f"{name} over several dimensions at once (reduce one at a time)")
    return [reduce(name, x, extent)]


def _select(name: str, x: Expression, rank: int, *args: Any) -> list[Expression]:
    """Give the values and indices of `max` or `min` along a dimension, or one value without."""
    names = [name, f"arg{name}"] if args else [f"a{name}"]
    return [reduce(each, x, _extent(rank, *args)) for each in names]


def _topk(
    x: Expression, rank: int, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> list[Expression]:
    name = "largest" if largest else "smallest"
    return [reduce(each, x, _extent(rank, dim, k=k)) for each in (name, f"arg{name}")]


def _norm(x: Expression, rank: int, order: float = 2, *args: Any) -> list[Expression]:
    """Give a vector norm. As in torch it has no slope at zero, where a root's is infinite."""
    if not 0 < order < math.inf:
        raise CannotFuseError(f"a norm of order {order}")
    total = reduce("sum", _power(apply("abs", x), order), _extent(rank, *args))
    is_zero = apply("eq", total, 0)
    return [where(is_zero, 0, _power(where(is_zero, 1, total), 1 / order))]


# Each takes a value, its rank and the operator's other arguments, and gives all of its results.
REDUCTION_LOWERINGS: dict[str, Callable[..., list[Expression]]] = {
    **{x: partial(_reduce, x) for x in ("sum", "mean", "logsumexp")},
    **{x: partial(_reduce, x) for x in ("amax", "amin", "argmax", "argmin")},
    **{x: partial(_select, x) for x in ("max", "min")},
    "topk": _topk,
    "linalg_vector_norm": _norm,
}
