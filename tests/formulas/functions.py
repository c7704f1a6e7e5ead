"""Epilogues that people write, and one for each operation that they may use."""

import torch
import torch.nn.functional as F

# Of a value between 0.1 and 0.9 or so, where all of them are smooth.
SMOOTH = """acos asin asinh atan atanh cos cosh erf erfc exp exp2 expm1 log log10 log1p log2 logit
reciprocal rsqrt sigmoid sin sinc sinh sqrt square tan tanh deg2rad"""
ACTIVATIONS = """celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish
relu relu6 selu silu softplus softshrink softsign tanhshrink"""
STEPPED = "abs ceil floor frac neg round sgn sign trunc nan_to_num"

# Each takes the product p, a vector v, a column of integers i and a number s.
OPERATIONS = {
    **{x: lambda p, *_, x=x: getattr(torch, x)(0.1 + 0.8 * p.sigmoid()) for x in SMOOTH.split()},
    **{x: lambda p, *_, x=x: getattr(F, x)(p) for x in ACTIVATIONS.split()},
    **{x: lambda p, *_, x=x: getattr(torch, x)(p) * p for x in STEPPED.split()},
    "acosh": lambda p, v, i, s: torch.acosh(p * p + s),
    "arithmetic": lambda p, v, i, s: (1 - p) * s + 2 / (v * v + 1) - torch.add(p, v, alpha=3) / s,
    "powers": lambda p, v, i, s: p**2 + p**3 + (p * p + 1) ** -0.5 + (p * p + 1) ** s + 1.5**p,
    "gelu_tanh": lambda p, v, i, s: F.gelu(p + v, approximate="tanh"),
    "clamp": lambda p, v, i, s: p.clamp(-s, s) + p.clamp(min=v) + p.clamp_max(0.5) + p.clip(0),
    "extremes": lambda p, v, i, s: torch.maximum(p, v) * torch.min(p, v) + torch.fmax(p, v),
    "where": lambda p, v, i, s: torch.where((p > v) & ~(i == 1) | (p <= -s), p, 0.5),
    "masks": lambda p, v, i, s: p.masked_fill((i >= 2) ^ (v < 0), -3) * (p != v) + p.isfinite(),
    "logical": lambda p, v, i, s: p * torch.logical_xor(i, torch.logical_or(p > 0, v.isnan())),
    "modulo": lambda p, v, i, s: (
        p % s + torch.fmod(p, -s) + p.detach() // s + p.div(s, rounding_mode="trunc")
    ),
    "integers": lambda p, v, i, s: p * ((i - 2) // 2 + (i - 2) % 3 + (i * i).clamp(max=3).abs()),
    "blends": lambda p, v, i, s: torch.lerp(p, v, 0.25) + torch.addcmul(v, p, p, value=2),
    "angles": lambda p, v, i, s: torch.atan2(p, v) + torch.logaddexp(p, v),
    "casts": lambda p, v, i, s: (p * 4).int() * p + i.to(p.dtype) + p.bool().type_as(p),
    "constants": lambda p, v, i, s: p * torch.tensor(3) + torch.full_like(p, 2) + p.new_ones(()),
    "in place": lambda p, v, i, s: F.relu(p.mul_(s).add_(v).clamp_(max=4), inplace=True),
    "losses": lambda p, v, i, s: (
        F.huber_loss(p, p.sin(), reduction="none") + p.hypot(v) + i**7 % 10
    ),
    "integer powers": lambda p, v, i, s: p * (2**i + i**i) + torch.xlogy(v, p * p + s),
    "detach": lambda p, v, i, s: p + (p.round() - p).detach(),
    "options": lambda p, v, i, s: F.leaky_relu(p, s) + F.softplus(p, beta=s) + F.threshold(p, s, 1),
}


def everything(*args):
    return sum(function(args[0].clone(), *args[1:]).float() for function in OPERATIONS.values())


def capped(product, bias, cap):
    return cap * torch.tanh((product + bias) / cap)


def rbf(product, x_squared, y_squared, gamma):
    return torch.exp(-gamma * (x_squared + y_squared - 2 * product))


def swiglu_derivative(change, gate, up):
    sigmoid = gate.sigmoid()
    return change * up * sigmoid * (1 + gate * (1 - sigmoid)), change * gate * sigmoid
