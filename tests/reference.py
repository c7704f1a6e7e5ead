"""Operands for tests, and the bounds that a result must meet."""

import os
import subprocess
import sys
from pathlib import Path

import torch
import torch.nn.functional as F

ON_GPU = torch.cuda.is_available()
ON_HOPPER = ON_GPU and torch.cuda.get_device_capability() == (9, 0)
DEVICE = "cuda" if ON_GPU else "cpu"
DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
ROOT = Path(__file__).parent.parent
INPUT_ROUNDING = {"tf32": 2.0**-11, "fp16x3": 2.0**-22}
MIN_SAMPLE = 32
ACTIVATIONS = {
    None: lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
}


def randn(*shape, dtype=torch.float32, grad=False):
    return torch.randn(shape, device=DEVICE).to(dtype).requires_grad_(grad)


def ones(*shape, dtype=torch.bfloat16):
    return torch.ones(shape, dtype=dtype, device=DEVICE)


class Guarded:
    """A matrix, or a batch of them, inside a buffer of NaN. It stays aligned unless shifted."""

    def __init__(self, *shape, dtype, transposed=False, shift=0, step=1, fill=True):
        *batch, rows, columns = shape
        if transposed:
            rows, columns = columns, rows
        padded = (*batch, rows + 2, (columns * step + 63) // 16 * 16)
        self.poison = (
            torch.nan if dtype.is_floating_point or dtype.is_complex else torch.iinfo(dtype).max
        )
        self.buffer = torch.full(padded, self.poison, dtype=dtype, device=DEVICE)
        inside = self.buffer[..., 1:-1, 16 + shift : 16 + shift + columns * step : step]
        self.tensor = inside.mT if transposed else inside
        if fill and dtype.is_complex:
            self.tensor.normal_()
        elif fill and dtype.is_floating_point:
            self.tensor.copy_(randn(*shape, dtype=torch.float64))
        elif fill:
            self.tensor.random_(-128, 127)

    def assert_intact(self):
        wide = self.buffer.real.double()
        poisoned = wide.isnan() | (wide == self.poison)
        assert poisoned.sum() == self.buffer.numel() - self.tensor.numel()


def by_torch(a, b, dtype):
    if dtype == a.dtype:
        return a @ b
    if ON_GPU and a.dim() > 1 and b.dim() > 1 and a.numel() and b.numel():
        batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a, b = (x.expand(*batch, -1, -1).reshape(-1, *x.shape[-2:]) for x in (a, b))
        return torch.bmm(a, b, out_dtype=dtype).view(*batch, a.shape[1], b.shape[2])
    return a.to(dtype) @ b.to(dtype)


def _product(a, b, bias=None, alpha=1, beta=1, precision=None):
    """In float64, with the usual bound on the error of each element."""
    wide_a, wide_b = a.detach().double(), b.detach().double()
    addend = beta * bias.detach().double() if bias is not None and beta != 0 else 0.0
    summing = torch.finfo(torch.promote_types(a.dtype, torch.float32)).eps * (a.shape[-1] + 2)
    magnitude = abs(alpha) * (wide_a.abs() @ wide_b.abs()) + abs(addend)
    bound = (summing + 2 * INPUT_ROUNDING.get(precision, 0)) * magnitude
    return alpha * (wide_a @ wide_b) + addend, bound


def assert_within(result, exact, bound):
    """No element is further from `exact` than `bound` and one rounding. Returns the errors."""
    assert (result.shape, result.device) == (exact.shape, exact.device)
    error = (result.detach().double() - exact).abs()
    if result.is_floating_point():
        number = torch.finfo(result.dtype)
        bound = bound + number.eps / 2 * (exact.abs() + bound + number.smallest_normal)
    assert (error <= bound).all(), f"{(~(error <= bound)).sum()} elements are out of bounds"
    return error


def assert_right(result, a, b, bias=None, *, alpha=1, beta=1, precision=None, peer=by_torch):
    """Against float64: no element outside the usual bound, and at most twice torch's error."""
    exact, bound = _product(a, b, bias, alpha, beta, precision)
    error = assert_within(result, exact, bound if a.is_floating_point() else 0)
    # There is nothing wider to measure float64's error against, and a few errors are no sample.
    if a.dtype in DTYPES[:3] and exact.count_nonzero() >= MIN_SAMPLE:
        wide_a, wide_b = a.detach().double(), b.detach().double()
        addend = exact - alpha * (wide_a @ wide_b)
        theirs = (alpha * peer(a.detach(), b.detach(), result.dtype).double() + addend) - exact
        # One rounding of the terms, which is more than one of their sum where they cancel.
        size = max(exact.norm(), (alpha**2 * (wide_a**2 @ wide_b**2) + addend**2).sqrt().norm())
        floor = INPUT_ROUNDING.get(precision, torch.finfo(result.dtype).eps / 2) * size
        assert error.norm() <= 2 * max(theirs.norm(), floor)


def assert_fused(result, a, b, bias=None, activation=None, up=None, residual=None, precision=None):
    """The same for activation(a @ b + bias) * (a @ up) + residual."""
    gate, bound = _product(a, b, bias, precision=precision)
    exact = ACTIVATIONS[activation](gate)
    # No activation is steeper than 1.13. For bf16, its step is from a tanh good to 2⁻¹¹.
    evaluating = {torch.bfloat16: 2**-12, torch.float64: 2**-50}.get(result.dtype, 2**-21)
    bound = 1.13 * bound + evaluating * gate.abs()
    if up is not None:
        factor, slack = _product(a, up, precision=precision)
        exact, bound = exact * factor, bound * (factor.abs() + slack) + exact.abs() * slack
    if residual is not None:
        exact = exact + residual.detach().double()
    error = assert_within(result, exact, bound)
    if a.dtype in DTYPES[:2] and error.numel() > 100:
        theirs = ACTIVATIONS[activation](a @ b + (0 if bias is None else bias))
        theirs = theirs * (1 if up is None else a @ up) + (0 if residual is None else residual)
        assert error.norm() <= 2 * (theirs.double() - exact).norm()


def assert_scaled(result, a, b, scale_a, scale_b, bias=None):
    """For `scaled_mm`. The tensor cores align each fp8 product to 14 bits of the sum so far."""
    (m, k), n = a.shape, b.shape[1]
    if scale_a.numel() not in (1, m) or scale_b.numel() not in (1, n):
        scale_a = scale_a.repeat_interleave(128, 1)[:, :k]
        scale_b = scale_b.repeat_interleave(128, 0).repeat_interleave(128, 1)[:k, :n]
    wide_a, wide_b = a.double() * scale_a.double(), b.double() * scale_b.double()
    exact = wide_a @ wide_b + (0 if bias is None else bias.double())
    summing = 2**-10 if ON_GPU and a.is_floating_point() else 2**-20
    assert_within(result, exact, summing * (wide_a.abs() @ wide_b.abs() + exact.abs()))


def spread_groups(a, b, ends):
    """A grouped product as a dense one, whose operands are zero outside each group.

    Groups of rows or columns become slices of a K that is as many times longer.
    """
    size = a.shape[0] if b.dim() == 3 else b.shape[1] if a.dim() == 3 else a.shape[1]
    index = torch.arange(size, device=DEVICE)
    group = torch.bucketize(index, ends.cummax(0).values.long(), right=True)
    member = group == torch.arange(len(ends), device=DEVICE)[:, None]
    if b.dim() == 3:
        return torch.cat([a.where(x[:, None], 0) for x in member], 1), b.flatten(0, 1)
    if a.dim() == 3:
        return torch.cat(list(a), 1), torch.cat([b.where(x, 0) for x in member])
    return a.where(member[:, None], 0), b.where(member[..., None], 0)


def python(*args, check=True, timeout=900, **variables):
    """Run another Python in the checkout. A variable set to None is removed."""
    env = {k: v for k, v in (os.environ | variables).items() if v is not None}
    command = [sys.executable, *map(str, args)]
    done = subprocess.run(
        command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=timeout
    )
    assert done.returncode == 0 or not check, done.stdout + done.stderr
    return done
