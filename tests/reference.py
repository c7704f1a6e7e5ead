"""Operands for tests, and the bounds that a result must meet."""

import os
import subprocess
import sys
from pathlib import Path

import torch

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
ROOT = Path(__file__).parent.parent
TF32_ROUNDING = 2.0**-11


def randn(*shape, dtype=torch.float32, grad=False):
    return torch.randn(shape, device=DEVICE).to(dtype).requires_grad_(grad)


def ones(*shape, dtype=torch.bfloat16):
    return torch.ones(shape, dtype=dtype, device=DEVICE)


class Guarded:
    """A matrix, or a batch of them, inside a buffer of NaN. It stays aligned unless shifted."""

    def __init__(self, *shape, dtype, transposed=False, shift=0, fill=True):
        *batch, rows, columns = shape
        if transposed:
            rows, columns = columns, rows
        padded = (*batch, rows + 2, (columns + 31) // 8 * 8)
        self.buffer = torch.full(padded, torch.nan, dtype=dtype, device=DEVICE)
        inside = self.buffer[..., 1:-1, 8 + shift : 8 + shift + columns]
        self.tensor = inside.mT if transposed else inside
        if fill:
            self.tensor.normal_()

    def assert_intact(self):
        assert self.buffer.isnan().sum() == self.buffer.numel() - self.tensor.numel()


def assert_right(result, a, b, bias=None, *, alpha=1, beta=1, tf32=False):
    """Against float64: no element outside the usual bound, and at most twice torch's error."""
    wide_a, wide_b = a.detach().double(), b.detach().double()
    addend = beta * bias.detach().double() if bias is not None and beta != 0 else 0.0
    exact = alpha * (wide_a @ wide_b) + addend
    assert result.shape == exact.shape
    assert result.device == a.device
    error = (result.detach().double() - exact).abs()

    rounding = torch.finfo(result.dtype).eps / 2
    summing = torch.finfo(torch.promote_types(a.dtype, torch.float32)).eps * (a.shape[-1] + 2)
    magnitude = abs(alpha) * (wide_a.abs() @ wide_b.abs()) + abs(addend)
    underflow = torch.finfo(result.dtype).smallest_normal * rounding
    bound = (summing + 2 * TF32_ROUNDING * tf32) * magnitude + rounding * exact.abs() + underflow
    assert (error <= bound).all(), f"{(~(error <= bound)).sum()} elements are out of bounds"

    if a.dtype != torch.float64:  # There is nothing wider to measure float64's error against.
        theirs = (alpha * _by_torch(a.detach(), b.detach(), result.dtype).double() + addend) - exact
        # One rounding of the terms, which is more than one of their sum where they cancel.
        size = max(exact.norm(), (alpha**2 * (wide_a**2 @ wide_b**2) + addend**2).sqrt().norm())
        floor = (TF32_ROUNDING if tf32 else rounding) * size
        assert error.norm() <= 2 * max(theirs.norm(), floor)


def _by_torch(a, b, dtype):
    if dtype == a.dtype:
        return a @ b
    if ON_GPU and a.dim() == b.dim() == 2:
        return torch.mm(a, b, out_dtype=dtype)
    return a.to(dtype) @ b.to(dtype)


def python(*args, check=True, **variables):
    """Run another Python in the checkout. A variable set to None is removed."""
    env = {k: v for k, v in (os.environ | variables).items() if v is not None}
    command = [sys.executable, *map(str, args)]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0 or not check, done.stdout + done.stderr
    return done
