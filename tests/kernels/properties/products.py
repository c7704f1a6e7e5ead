"""Products of dense operands, with the built-in epilogues."""

import itertools

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

from tests import calls
from tests.kernels.properties.drawing import Operator, Trial, among
from tests.kernels.test_configs import a_wave_and_a_bit
from tests.ops.test_complex import assert_product
from tests.ops.test_scaled import SCALINGS, scales
from tests.reference import (
    ACTIVATIONS,
    DEVICE,
    DTYPES,
    assert_fused,
    assert_right,
    assert_scaled,
    by_torch,
    spread_groups,
)
from tritongemm.dispatch.checks import FP8
from tritongemm.runtime.settings import PRECISIONS
from tritongemm.spec.operand import SCALE_BLOCK


def assert_like_a_gemm(result, a, b, bias=None, **arguments):
    """`assert_right`, with torch's error taken on the same values padded to whole tiles.

    For a thin or unaligned operand torch leaves its tensor cores, or sums in a tree, and a forced
    config cannot follow it there.
    """
    m, n = result.shape[-2:]

    def padded(a, b, dtype):
        a, b = (F.pad(x, (0, -x.shape[-1] % 64, 0, -x.shape[-2] % 64)) for x in (a, b))
        return by_torch(a, b, dtype)[..., :m, :n]

    assert_right(result, a, b, bias, peer=padded, **arguments)


def dense(matrix, m, n, k, *, batches, bias_rows, factors, wide, precision):
    a, b = matrix(*batches[0], m, k), matrix(*batches[1], k, n)
    if a.dtype == torch.int8:
        return Trial(calls.dense(a, b, out_dtype=torch.int32), lambda out: assert_right(out, a, b))
    bias = None if bias_rows is None else matrix({"one": 1, "all": m}[bias_rows], n)
    (alpha, beta), out_dtype = factors, torch.float32 if wide and a.itemsize == 2 else None
    options = {"alpha": alpha, "beta": beta}
    options["precision"] = precision if a.dtype == torch.float32 else None
    call = calls.dense(a, b, bias, out_dtype=out_dtype, **options)
    return Trial(call, lambda out: assert_like_a_gemm(out, a, b, bias, **options))


def float32(matrix, m, n, k, *, precision, batches, has_bias):
    """It has the most kernels, and a precision chooses among them."""
    a, b = matrix(*batches[0], m, k), matrix(*batches[1], k, n)
    bias = matrix(1, n) if has_bias else None
    call = calls.dense(a, b, bias, precision=precision)
    return Trial(call, lambda out: assert_like_a_gemm(out, a, b, bias, precision=precision))


def symmetric(matrix, m, _, k, *, batch, has_bias, precision):
    x, bias = matrix(*batch, m, k), matrix(m, m) if has_bias else None
    precision = precision if x.dtype == torch.float32 else None
    call = calls.dense(x, x.mT, bias, precision=precision)
    return Trial(call, lambda out: assert_like_a_gemm(out, x, x.mT, bias, precision=precision))


def thin(matrix, m, n, k, *, short, batches, has_bias):
    m, n, k = (side or size for side, size in zip(short, (m, n, k), strict=True))
    a, b = matrix(*batches[0], m, k), matrix(*batches[1], k, n)
    bias = matrix(1, n) if has_bias else None
    return Trial(calls.dense(a, b, bias), lambda out: assert_like_a_gemm(out, a, b, bias))


def complex64(matrix, m, n, k, *, batch, conjugated, factors):
    a, b, bias = matrix(*batch, m, k), matrix(k, n), matrix(1, n) if factors else None
    a, b = (x.conj() if flag else x for x, flag in zip((a, b), conjugated, strict=True))
    args = a, b, bias, *(factors or (1, 1))
    return Trial(calls.dense(*args), lambda out: assert_product(out, *args))


def fused(matrix, m, n, k, *, batch, activation, extras, saves):
    a, b = matrix(*batch, m, k), matrix(k, n)
    shapes = {"bias": (1, n), "up": (k, n), "residual": (m, n)}
    bias, up, residual = (matrix(*shapes[x]) if x in extras else None for x in shapes)
    args = a, b, bias, activation, up, residual

    def verify(out, *saved):
        assert_fused(out, *args)
        if saves:
            assert_like_a_gemm(saved[0], a, b, bias)
        if saves and up is not None:
            assert_like_a_gemm(saved[1], a, up)

    return Trial(calls.fused(*args, saves=saves), verify)


def last_wave(matrix, _m, _n, k, *, tall, **options):
    """A result with a few tiles more than the GPU has SMs, so that they can be peeled."""
    return fused(matrix, *a_wave_and_a_bit(tall), k, batch=(), **options)


def scaled(matrix, m, n, k, *, scaling, has_bias, out_dtype, precision):
    k += SCALE_BLOCK * (scaling == "blocks")  # The scales of a lone block are those of lines.
    bias = torch.randn(n, device=DEVICE) if has_bias else None
    args = matrix(m, k), matrix(k, n), *scales(scaling, m, n, k), bias
    return Trial(calls.scaled(*args, precision, out_dtype), lambda out: assert_scaled(out, *args))


def grouped(matrix, m, n, k, *, along, shares):
    batch = [len(shares)]
    a, b = matrix(*batch * (along == "n"), m, k), matrix(*batch * (along == "m"), k, n)
    size = {"m": m, "n": n, "k": k}[along] + 8
    ends = torch.tensor([size * x // 100 for x in sorted(shares)], dtype=torch.int32, device=DEVICE)
    spread = spread_groups(a, b, ends)
    return Trial(calls.grouped(a, b, ends), lambda out: assert_like_a_gemm(out, *spread))


BATCH = among([(), (2,)])
BATCHES = st.tuples(*[among([(), (2,), (1,), (3, 2), (3, 1), (1, 2)])] * 2)
# Of M, N and K. None leaves a side as it was drawn.
SHORT_SIDES = list(filter(any, itertools.product([None, 1, 3, 8], repeat=3)))
FUSED = {
    "extras": among([("bias", "residual"), (), ("bias",), ("residual",), ("up",)]),
    "saves": among([False, False, True]),
}
OPERATORS = [
    Operator(
        dense,
        each={"dtype": [*DTYPES, torch.int8]},
        options={
            "batches": BATCHES,
            "bias_rows": among([None, "one", "all"]),
            "factors": among([(1, 1), (0.5, -3), (2, 0)]),
            "wide": st.booleans(),
            "precision": among(PRECISIONS),
        },
    ),
    Operator(
        float32,
        each={"precision": ["bf16x6", "fp16x3", "tf32"]},
        options={
            "dtype": st.just(torch.float32),
            "batches": st.tuples(BATCH, BATCH),
            "has_bias": st.booleans(),
        },
    ),
    Operator(
        symmetric,
        each={"dtype": DTYPES},
        options={"batch": BATCH, "has_bias": st.booleans(), "precision": among(PRECISIONS)},
    ),
    Operator(
        thin,
        each={"dtype": DTYPES},
        options={
            "short": among(SHORT_SIDES),
            "batches": among([((), ()), ((37,), (37,)), ((), (5,)), ((3, 1), (3, 4))]),
            "has_bias": st.booleans(),
        },
    ),
    Operator(
        complex64,
        each={"factors": [None, (1, 1), (2 - 1j, 0.5j)]},
        options={
            "dtype": st.just(torch.complex64),
            "batch": BATCH,
            "conjugated": st.tuples(st.booleans(), st.booleans()),
        },
    ),
    Operator(
        fused,
        each={"activation": list(ACTIVATIONS)},
        options={"dtype": among(DTYPES), "batch": BATCH, **FUSED},
    ),
    Operator(
        last_wave,
        each={"tall": [False, True]},
        options={"dtype": among(DTYPES[:2]), "activation": among(list(ACTIVATIONS)), **FUSED},
    ),
    Operator(
        scaled,
        each={"scaling": SCALINGS},
        options={
            "dtype": among([*FP8, torch.int8]),
            "has_bias": st.booleans(),
            "out_dtype": among([torch.bfloat16, torch.float16, torch.float32]),
            "precision": among([None, "fast"]),
        },
    ),
    Operator(
        grouped,
        each={"along": ["m", "n", "k"]},
        options={
            "dtype": among(DTYPES),
            "shares": st.lists(st.integers(0, 100), min_size=1, max_size=5),
        },
    ),
]
