"""Tuning takes little memory, on the GPU and on the host, however large the operands."""

import pytest
import torch

import tritongemm
from tests.memory import with_peak
from tests.reference import python

pytestmark = pytest.mark.gpu

MB = 2**20
BF16 = {"dtype": torch.bfloat16, "device": "cuda"}


def last_token():
    hidden, weight = torch.ones(64, 8192, 4096, **BF16), torch.ones(1024, 4096, **BF16)
    return lambda: tritongemm.linear(hidden[:, -1], weight)


def few_columns():
    a, wide = torch.ones(64, 4096, **BF16), torch.ones(4096, 2**18, **BF16)
    return lambda: tritongemm.matmul(a, wide[:, :256])


def strided_out():
    a, wide = torch.ones(256, 4096, **BF16), torch.ones(256, 2**22, **BF16)
    return lambda: tritongemm.matmul(a, a.T, out=wide[:, :256])


def experts():
    x, weights = torch.ones(512, 4096, **BF16), torch.ones(32, 4096, 4096, **BF16)
    ends = torch.arange(16, 513, 16, dtype=torch.int32, device="cuda")
    return lambda: tritongemm.grouped_mm(x, weights.mT, offs=ends)


@pytest.mark.parametrize("make", [last_token, few_columns, strided_out, experts])
def test_tuning_copies_no_large_operand(make, timings):
    call = make()
    result, cold = with_peak(call)
    assert timings
    assert (result == 4096).all()
    _, warm = with_peak(call)
    assert cold <= warm + result.nbytes + 256 * MB


LONG_K = """
import logging, resource, sys, torch, tritongemm

def product(k):
    side = 32 if sys.argv[1] == "matmul" else 8
    a, b = torch.ones(2, side, k, dtype=torch.bfloat16, device="cuda")
    a.view(side, -1, 256)[..., 1:] = 0  # So that every partial sum is exact.
    if sys.argv[1] == "matmul":
        return tritongemm.matmul(a, b.T)
    ends = torch.tensor([side // 2, side], dtype=torch.int32, device="cuda")
    return tritongemm.grouped_mm(a, torch.stack([b, b]).mT, offs=ends)

def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

logging.basicConfig(level=logging.INFO)
product(2**12)  # What any tuning takes, with CUDA and the compiler, is not the long K's.
before = peak()
print("LONG", file=sys.stderr, flush=True)
result = product(2**24)
assert (result == 2**16).all(), result
print(peak() - before)
"""


@pytest.mark.parametrize("function", ["matmul", "grouped_mm"])
def test_long_k(function):
    done = python("-c", LONG_K, function, TRITONGEMM_TUNING="auto")
    log = done.stderr.partition("LONG")[2]
    assert "tuned" in log
    assert "wrong result" not in log
    assert int(done.stdout) < 1024 * MB
