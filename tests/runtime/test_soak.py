"""Long runs on the GPU: the same bits under load, and bounded memory."""

import gc
import os
from pathlib import Path

import pytest
import torch

import tritongemm
from tests import calls
from tests.calls import run
from tests.forcing import forced
from tests.reference import DEVICE, python, randn
from tritongemm.runtime import cache

pytestmark = pytest.mark.gpu

BF16 = torch.bfloat16


def each_kind():
    a, b, one = randn(64, 4096), randn(128, 4096).T, torch.ones((), device=DEVICE)
    return {
        "bf16": calls.dense(a.to(BF16), b.to(BF16)),
        "bf16x6": calls.dense(a, b),
        "fp16x3": calls.dense(a, b, precision="fp16x3"),
        "fp8": calls.scaled(*(x.to(torch.float8_e4m3fn) for x in (a, b)), one, one),
    }


@pytest.mark.parametrize(
    ("name", "kernel"),
    [
        *((name, kernel) for name in ("bf16", "fp8") for kernel in ("general", "persistent")),
        *((name, "split_float32") for name in ("bf16x6", "fp16x3")),
    ],
)
def test_split_k_repeats_its_bits_while_another_stream_fills_the_gpu(name, kernel):
    """The load also keeps the blocks from all being resident, so one that waited would hang."""
    call = forced(each_kind()[name], kernel, splits=8)
    first, differs = run(call), torch.zeros((), dtype=torch.bool, device=DEVICE)
    load, other = randn(2048, 2048, dtype=BF16), torch.cuda.Stream()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(100):
            differs |= (run(call) != first).any()
    for _ in range(100):
        with torch.cuda.stream(other):
            for _ in range(50):
                load @ load
        graph.replay()
    torch.cuda.synchronize()
    assert not differs


def test_lengths_in_any_order_keep_their_bits_as_they_move_to_their_own_tiles():
    code = """
import random, torch, tritongemm
from tests.reference import assert_right, randn
from tritongemm.runtime import cache
from tritongemm.runtime.launching import native

native._failure = "it is not under test"
x, w, bias = (randn(*shape, dtype=torch.bfloat16) for shape in [(3000, 896), (4864, 896), (4864,)])
lengths = random.Random(0).sample(range(129, 3000), 40)
first = [tritongemm.linear(x[:m], w, bias) for m in lengths]
tritongemm.wait()
cache.clear()
for m, result in zip(lengths, first):
    assert torch.equal(tritongemm.linear(x[:m], w, bias), result)
    assert_right(result, x[:m], w.T, bias)
assert len({each.choice.config for each in cache.executables()}) > 1
"""
    python("-c", code, TRITONGEMM_TUNING="auto")


def test_memory_is_bounded_over_100_000_calls_on_5000_shapes(timings):
    a, b = randn(500, 256, dtype=BF16), randn(512, 256, dtype=BF16)
    shapes = [(rows, columns) for rows in range(1, 501) for columns in range(432, 512, 8)]

    def used_after(passes):
        for rows, columns in shapes * passes:
            for _ in range(10):
                tritongemm.linear(a[:rows], b[:columns])
        gc.collect()
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        return resident, torch.cuda.memory_allocated(), torch.cuda.memory_reserved()

    before = torch.cuda.memory_allocated()
    first, second = used_after(1), used_after(1)
    assert len(cache._cache) == cache.MAX_CACHED
    assert second[0] - first[0] < 10e6
    assert second[1:] == first[1:]
    assert second[1] <= before
