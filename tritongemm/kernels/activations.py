"""The activations and their slopes. All but ReLU are x times a smooth step."""

import triton
import triton.language as tl

from tritongemm.kernels.arithmetic import INTERPRETING

# gelu_tanh's step is sigmoid(x * (LINEAR + CUBIC * x²)).
LINEAR, CUBIC = tl.constexpr(1.5957691216057308), tl.constexpr(0.07135481627260025)


@triton.jit
def _sigmoid(x: tl.tensor, QUICK: tl.constexpr) -> tl.tensor:
    if QUICK and not INTERPRETING:  # One special-function instruction in place of two.
        tanh = tl.inline_asm_elementwise(
            "tanh.approx.f32 $0, $1;", "=f,f", [0.5 * x], tl.float32, is_pure=True, pack=1
        )
        y = tl.fma(tanh, 0.5, 0.5)
    else:
        y = 1 / (1 + tl.exp(-x))
    return y


@triton.jit
def _step(x: tl.tensor, NAME: tl.constexpr, QUICK: tl.constexpr) -> tl.tensor:
    """QUICK is for bf16 results, whose rounding is 8 times coarser than its approximations."""
    if NAME == "silu":
        y = _sigmoid(x, QUICK)
    elif NAME == "gelu_tanh":
        y = _sigmoid(
            x * tl.fma(x * x, tl.full((), CUBIC, x.dtype), tl.full((), LINEAR, x.dtype)), QUICK
        )
    elif QUICK:  # A least-squares fit, within 4e-6 of GELU. erf takes three times as long.
        square = x * x
        series = tl.fma(tl.fma(square, 2.28194996e-6, -6.19096106e-5), square, -2.45928679e-4)
        y = _sigmoid(x * tl.fma(tl.fma(series, square, 7.29313927e-2), square, 1.59565839), QUICK)
    else:
        y = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    return y


@triton.jit
def apply(x: tl.tensor, NAME: tl.constexpr, QUICK: tl.constexpr) -> tl.tensor:
    if NAME == "relu":
        x = tl.where(x < 0, 0, x)  # NaN stays.
    elif NAME is not None:
        x *= _step(x, NAME, QUICK)
    return x


@triton.jit
def times_slope(
    change: tl.tensor, x: tl.tensor, NAME: tl.constexpr, QUICK: tl.constexpr
) -> tl.tensor:
    if NAME == "relu":
        y = tl.where(x <= 0, 0, change)
    else:
        step = _step(x, NAME, QUICK)
        if NAME == "gelu":
            rise = 0.3989422804014327 * tl.exp(-0.5 * x * x)
        else:
            rise = step * (1 - step)
            if NAME == "gelu_tanh":
                rise *= x * x * (3 * CUBIC) + LINEAR
        y = change * tl.fma(x, rise, step)
    return y
