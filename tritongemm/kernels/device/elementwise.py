"""A formula as a Triton function, and the functions that its source can name."""

import hashlib
from functools import lru_cache
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tritongemm.compat import sources
from tritongemm.compat.interpreter import libdevice
from tritongemm.formulas.expression import constant_value
from tritongemm.formulas.operators import OPERATORS
from tritongemm.formulas.splitting import split
from tritongemm.kernels.device import parts  # noqa: F401
from tritongemm.kernels.device.arithmetic import INTERPRETING, narrow, widen  # noqa: F401
from tritongemm.spec.formula import BOOL, FLOAT, INT, PER_PART, Formula, Parts, Step

_TYPES = {BOOL: "tl.int1", INT: "tl.int64", FLOAT: "FLOAT"}
# The value that pads a part past the result's edge, for each reduction. `part_first` needs none,
# since it always finds a place before the edge.
_NEUTRALS = {
    "part_sum": {FLOAT: "0", INT: "0"},
    "part_max": {FLOAT: "float('-inf')", INT: str(-(2**63))},
    "part_min": {FLOAT: "float('inf')", INT: str(2**63 - 1)},
    "part_fmin": {FLOAT: "float('nan')", INT: str(2**63 - 1)},
}
# These steps do not magnify an error, measured against the largest values.
_LINEAR = ("add", "sub", "mul", "fma", "neg", "where", "detach", "no_grad", "through_bfloat16")


class Functions(NamedTuple):
    """The two halves of a formula, as Triton functions that return a tuple.

    Each takes tuples of products, inputs, numbers, and the rows and columns before the edge.
    """

    early: Any
    late: Any


class Style(NamedTuple):
    """What a formula's source depends on, besides its steps."""

    is_wide: bool  # Floats are float64.
    is_rough: bool  # Activations may be approximate.
    ragged: tuple[int, ...] = ()  # The dimensions along which the last part is not full.
    sums_in_order: bool = False  # A part's sum has the same bits in every kernel.


@lru_cache(1024)
def functions(formula: Formula, products: int, vectors: tuple[str, ...], style: Style) -> Functions:
    is_wide = formula.is_wide or style.is_wide
    is_rough = style.is_rough and not is_wide and not _magnifies_rough_steps(formula)
    style = style._replace(is_wide=is_wide, is_rough=is_rough)
    halves = split(formula, products, vectors)
    return Functions._make(_function(half, formula.inputs, style) for half in halves)


def _magnifies_rough_steps(formula: Formula) -> bool:
    """Whether a step such as a logarithm reads an activation, and so needs its small values."""
    inexact: set[int] = set()
    for position, step in enumerate(formula.steps):
        if inexact.intersection(step.arguments):
            only_scales = step.operator == "div" and step.arguments[1] not in inexact
            if not (only_scales or step.operator in _LINEAR):
                return True
            inexact.add(position)
        elif step.arguments and OPERATORS[step.operator].is_rough:
            inexact.add(position)
    return False


def _function(formula: Formula, inputs: tuple[str, ...], style: Style) -> Any:
    lines = [
        f"FLOAT: tl.constexpr = {'tl.float64' if style.is_wide else 'tl.float32'}",
        f"ROUGH: tl.constexpr = {style.is_rough}",
        *(f"x{i} = {_source(step, inputs, style)}" for i, step in enumerate(formula.steps)),
        f"return ({''.join(f'{_output(formula, i)}, ' for i in formula.outputs)})",
    ]
    body = "".join(f"    {line}\n" for line in lines)
    name = f"formula_{hashlib.sha256(body.encode()).hexdigest()[:16]}"  # Triton's key for it.
    return sources.from_text(f"def {name}(products, inputs, numbers, inside):\n{body}", __name__)


def _source(step: Step, inputs: tuple[str, ...], style: Style) -> str:
    """Return the Triton expression for one step of a formula.

    A label is turned into a number first, and never copied into the source. Numbers are 1×1 tiles,
    because the interpreter cannot broadcast a comparison of scalars.
    """
    kind = _TYPES[step.kind]
    if step.operator == "product":
        return f"products[{int(step.label)}].to({kind})"
    if step.operator == "input":
        loaded = f"inputs[{inputs.index(step.label)}]"
        return f"{loaded} != 0" if step.kind == BOOL else f"widen({loaded}, {kind})"
    if step.operator == "number":
        return f"tl.full((1, 1), numbers[{int(step.label)}], tl.float64).to({kind})"
    if step.operator == "constant":
        value = constant_value(step)
        if repr(value) == "-0.0":  # `tl.full` would drop the sign.
            return f"tl.full((1, 1), 0, {kind}) * -1"
        literal = f"float('{value!r}')" if step.kind == FLOAT else repr(value)
        return f"tl.full((1, 1), {literal}, {kind})"
    if of_parts := Parts.of(step):
        return _reducing(step, of_parts, style)
    if step.operator == "add" and step.kind == FLOAT:
        # In a loop of one step, Triton would make an addend the MMA's first accumulator, and that
        # tile would round unlike the others. It leaves this form alone, which compiles to an add.
        return f"fma(x{step.arguments[0]}, tl.full((1, 1), 1, FLOAT), x{step.arguments[1]})"
    return OPERATORS[step.operator].in_triton.format(*(f"x{i}" for i in step.arguments))


def _reducing(step: Step, of_parts: Parts, style: Style) -> str:
    x, axis, name = f"x{step.arguments[0]}", of_parts.dim + 2, step.operator
    if name == PER_PART:
        return x
    x = f"tl.broadcast_to({x}, products[0].shape)"
    if of_parts.dim in style.ragged and name in _NEUTRALS:
        x = f"parts.masked({x}, {axis}, inside[{axis}], {_NEUTRALS[name][step.kind]})"
    name += "_in_order" * (name == "part_sum" and style.sums_in_order)
    return f"parts.{name}({x}, {axis})"


def _output(formula: Formula, position: int) -> str:
    """Return an output's expression. A bare product skips the cast, so integers stay exact."""
    step = formula.steps[position]
    return f"products[{int(step.label)}]" if step.operator == "product" else f"x{position}"


@triton.jit
def fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    a, b = tl.broadcast(a, b)
    a, c = tl.broadcast(a, c)
    b, c = tl.broadcast(b, c)
    return tl.fma(a, b, c)


@triton.jit
def maximum(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Return the larger of x and y. As in torch, a NaN wins."""
    return tl.where((x > y) | (x != x), x, y)


@triton.jit
def minimum(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.where((x < y) | (x != x), x, y)


@triton.jit
def same(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Whether x and y are equal or both NaN.

    Comparing the bits takes one slow instruction, not three. Adding 0 on a GPU first turns -0 into
    0, and every float32 NaN into the same one.

    Adding 0 on a GPU turns -0 into 0, and every float32 NaN into the same one.
    """
    if x.dtype == tl.float32 and not INTERPRETING:
        result = (x + 0.0).to(tl.int32, bitcast=True) == (y + 0.0).to(tl.int32, bitcast=True)
    else:
        result = (x == y) | ((x != x) & (y != y))
    return result


@triton.jit
def fmod(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Return the remainder of x / y that has the sign of x."""
    return libdevice.fmod(x, y) if x.dtype.is_floating() else x % y


@triton.jit
def remainder(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Return the remainder of x / y that has the sign of y."""
    rest = fmod(x, y)
    return tl.where((rest != 0) & ((rest < 0) != (y < 0)), rest + y, rest)


@triton.jit
def nearest_div(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Divide with correct rounding, so that a whole quotient stays whole.

    Triton's `/` is correctly rounded only in float64.
    """
    return tl.div_rn(x, y) if x.dtype == tl.float32 else x / y


@triton.jit
def integer_power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """Raise by repeated squaring. As in torch, it wraps, and a negative power rounds towards 0."""
    base, exponent = tl.broadcast(base, exponent)
    result = tl.where((exponent < 0) & (tl.abs(base) != 1), 0, 1).to(tl.int64)
    for _ in range(63):  # Every bit but the sign's.
        result = tl.where(exponent & 1 != 0, result * base, result)
        base, exponent = base * base, exponent >> 1
    return result


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Return tanh(x), within 2⁻¹⁸ of its value.

    libdevice's has a branch, which stalls the few warps of a block.
    """
    if x.dtype == tl.float64:
        y = libdevice.tanh(x)
    else:
        far = tl.fma(_reciprocal(1 + quick_exp2(x * 2.8853900817779268)), -2.0, 1.0)  # 2 / ln 2.
        square = x * x  # Near 0 `far` cancels, but three terms of the series are enough there.
        near = tl.fma(tl.fma(square, 2 / 15, -1 / 3) * square, x, x)
        y = tl.where(square < 1 / 64, near, far)
    return y


@triton.jit
def quick_exp2(x: tl.tensor) -> tl.tensor:
    """Return 2 to a float32 power, in one instruction. A result that would be subnormal is 0."""
    if INTERPRETING:
        y = tl.exp2(x)
    else:
        y = tl.inline_asm_elementwise(
            "ex2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1
        )
    return y


@triton.jit
def quick_exp(x: tl.tensor) -> tl.tensor:
    return tl.exp(x) if x.dtype == tl.float64 else quick_exp2(x * 1.4426950408889634)  # 1 / ln 2.


@triton.jit
def quick_log(x: tl.tensor) -> tl.tensor:
    """Return ln(x), in two instructions for float32. Near 1 its error is 2⁻²², not relative."""
    if INTERPRETING or x.dtype == tl.float64:
        y = tl.log(x)
    else:
        y = 0.6931471805599453 * tl.inline_asm_elementwise(  # ln 2.
            "lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1
        )
    return y


@triton.jit
def _reciprocal(x: tl.tensor) -> tl.tensor:
    """Return 1 / x for a float32 that is not tiny, without a division's guard against those."""
    if INTERPRETING:
        y = 1 / x
    else:
        y = tl.inline_asm_elementwise(
            "rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1
        )
    return y


@triton.jit
def sigmoid(x: tl.tensor, ROUGH: tl.constexpr) -> tl.tensor:
    if ROUGH and not INTERPRETING:  # One special-function instruction in place of two.
        rough_tanh = tl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1;", "=f,f", [0.5 * x], tl.float32, is_pure=True, pack=1
        )
        y = tl.fma(rough_tanh, 0.5, 0.5)
    elif x.dtype == tl.float32 and not INTERPRETING:
        # The quick instructions flush subnormals, so they compute 8 times the result, which is
        # never subnormal.
        y = 0.125 * _reciprocal(tl.fma(quick_exp(-x), 0.125, 0.125))
    else:
        y = 1 / (1 + tl.exp(-x))
    return y


@triton.jit
def normal_cdf(x: tl.tensor, ROUGH: tl.constexpr) -> tl.tensor:
    if ROUGH:  # A least-squares fit, within 4e-6 of GELU. erf takes three times as long.
        square = x * x
        series = tl.fma(tl.fma(square, 2.28194996e-6, -6.19096106e-5), square, -2.45928679e-4)
        y = sigmoid(x * tl.fma(tl.fma(series, square, 7.29313927e-2), square, 1.59565839), ROUGH)
    else:
        y = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    return y
