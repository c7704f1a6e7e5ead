"""The configs compile for each supported GPU, within its shared memory. No GPU is needed."""

import itertools
import os

import pytest
import torch

from tests.calls import SHARED_KB, plain
from tests.kernels.compile_for import launchable
from tests.reference import python
from tritongemm.compat import compiler
from tritongemm.tuning.candidates import candidates
from tritongemm.weights.formats import FORMATS

# Every other kernel in the source must be compiled for every GPU.
OLDEST_ARCH = {"persistent": 90, "split_float32": 90, "float32_pieces": 90}
OLDEST_ARCH |= dict.fromkeys(["fp8_rows", "fp8_maxima", "fp8_scales", "fp8_codes"], 89)


def test_every_kernel_compiles_for_every_gpu_and_fits():
    """Of a sample, and of every binary for the GPUs in TRITONGEMM_TEST_COMPILE_ALL, as "80 90"."""
    in_full = os.environ.get("TRITONGEMM_TEST_COMPILE_ALL", "").split()
    command = "-W", "error", "-m", "tests.kernels.compiling", *in_full
    compiled = set(python(*command, TRITON_INTERPRET=None, timeout=None).stdout.splitlines())
    for arch in SHARED_KB:
        kernels = {name for name in launchable() if arch >= OLDEST_ARCH.get(name, 0)}
        kernels -= {"specialised", "specialised_packed"} if arch != 90 else set()
        assert {x.split()[1] for x in compiled if x.startswith(f"sm_{arch} ")} == kernels
    decoders = itertools.product(["packed", "unpack"], FORMATS, [torch.float16, torch.bfloat16])
    assert compiled >= {f"sm_80 {kernel} {format} {dtype}" for kernel, format, dtype in decoders}


def test_every_operator_compiles_in_gluon():
    done = python("-m", "tests.kernels.compile_in_gluon", TRITON_INTERPRET=None)
    assert done.stdout.strip() == "one_small_piece"


@pytest.mark.parametrize("is_mended", [False, True])
def test_no_unrolling_where_triton_would_read_tensor_memory_too_soon(is_mended, monkeypatch):
    monkeypatch.setattr(compiler, "CHAINS_MMAS_IN_TENSOR_MEMORY", is_mended)
    for arch, is_safe in (90, True), (100, is_mended), (120, True):
        assert any(c.unroll > 1 for c in candidates(plain(arch, 256, 256, 256))) == is_safe


def test_a_later_process_finds_the_same_binaries_in_whatever_order_it_asks():
    code = """
from tests.kernels.compile_for import *
case = plain(90, 256, 256, 256)
keys = {x.key() for config in candidates(case)[::%d] for x in specialisations(case, config)}
print(*sorted(keys), sep="\\n")
"""
    runs = [python("-c", code % step, TRITON_INTERPRET=None).stdout for step in (1, -1)]
    assert runs[0] == runs[1]
    assert len(runs[0].splitlines()) > 20


def test_threads_compile_while_the_collector_runs_python():
    """On Python 3.11 that breaks an `ast.parse` which another thread has interrupted."""
    code = """
import gc, sys, time
from tests.kernels.compile_for import *
gc.callbacks.append(lambda *_: time.sleep(1e-5))
gc.set_threshold(50)
case = plain(90, 64, 64, 256, torch.float64)
wanted = [x for c in candidates(case) for x in specialisations(case, c)]
binaries.workers.start = lambda: False
binaries.compile_all(dict(list({binaries.key(x): x for x in wanted}.items())[:6]))
"""
    python("-c", code, TRITON_INTERPRET=None, TRITON_ALWAYS_COMPILE="1")


def test_the_assembler_says_which_gpus_it_knows():
    assert all(compiler.can_compile_for(arch) for arch in SHARED_KB)
    assert not compiler.can_compile_for(990)
