"""Calls as the public functions make them, for tests that go below those."""

from collections import OrderedDict
from unittest.mock import patch

import torch

from tritongemm.dispatch.description import SCALES
from tritongemm.dispatch.product import Product, call_of, with_factors
from tritongemm.ops import dense as ops
from tritongemm.ops.grouped import GROUPED
from tritongemm.runtime import cache, devices
from tritongemm.runtime.call import Call
from tritongemm.spec.device import Device

SHARED_KB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}


def dense(a, b, bias=None, alpha=1, beta=1, *, out_dtype=None, precision=None):
    return with_factors(Call(ops.dense("matmul", out_dtype, precision), (a, b, bias)), alpha, beta)


def fused(a, b, bias=None, activation=None, up=None, residual=None, *, saves=False):
    named = {"a": a, "b": b, "bias": bias, "second_b": up, "residual": residual}
    return call_of(Product("fused", activation=activation, saves=saves), named)


def scaled(a, b, scale_a, scale_b, bias=None, precision=None, out_dtype=torch.float32):
    product = Product("scaled_mm", SCALES, (out_dtype,), precision)
    return Call(product, (a, b, bias, scale_a, scale_b))


def grouped(a, b, ends):
    return Call(GROUPED, (a, b, None, ends))


def run(call, **changes):
    """Its result, or its results if it has several."""
    results = cache.run(call._replace(**changes))
    return results[0] if len(results) == 1 else results


def problem_of(call):
    return cache.find(call, call.out).problem


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def gpu(arch):
    return Device(f"sm_{arch}", arch, 108, SHARED_KB[arch] * 1024, 40 << 20)


def described(arch, call):
    """The problem of a call on meta tensors, for a GPU that need not be here."""
    with (
        patch.object(devices, "describe", lambda _: gpu(arch)),
        patch.object(cache, "_cache", OrderedDict()),
    ):
        return problem_of(call)


def plain(arch, m, n, k, dtype=torch.bfloat16, precision="ieee"):
    a, b = meta(m, k, dtype=dtype), meta(n, k, dtype=dtype).T
    return described(arch, dense(a, b, precision=precision))
