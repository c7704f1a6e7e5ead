"""Quantised weights for tests, and the calls that products with them make."""

from dataclasses import replace
from unittest.mock import patch

import torch

import tritongemm
from tests.reference import DEVICE, randn
from tritongemm.dispatch import routing
from tritongemm.weights.rounding import to_nearest

BF16, FP16 = torch.bfloat16, torch.float16
FORMATS = ["int4", "int8", "fp8", "mxfp4", "nvfp4", "nf4"]


def dense(*shape, dtype=BF16):
    """Its rows, and its runs of sixteen, differ in size, so that a misplaced scale shows."""
    *lines, k = shape
    sizes = (randn(*lines, 1) + randn(*lines, -(-k // 16))).mul(0.5).exp()
    return (randn(*shape) * sizes.repeat_interleave(16, -1)[..., :k] * k**-0.5).to(dtype)


def weight(*shape, format="int4", dtype=BF16, **options):
    return tritongemm.quantize(dense(*shape, dtype=dtype), format, **options)


def call_of(function, *args, **kwargs):
    """The one call on packed tensors that `function` makes."""
    with patch.object(routing, "run_all", side_effect=lambda call: [call]):
        return function(*args, **kwargs)


def shuffled(n, k):
    """As an act-order checkpoint gives it."""
    plain = replace(to_nearest(dense(n, k), "int4", 32), order=torch.randperm(k, device=DEVICE))
    return tritongemm.QuantizedWeight.from_plain(plain, BF16)
