"""The configs compile for each supported GPU, within its shared memory. No GPU is needed."""

import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
import triton
from triton.runtime.errors import OutOfResources

from tests.compile_for import SHARED_KB
from tests.reference import python
from tritongemm.compat import compiler


@pytest.mark.parametrize("arch", SHARED_KB)
def test_configs_compile_and_fit(arch):
    done = python("-W", "error", "-m", "tests.compile_for", arch, TRITON_INTERPRET=None)
    expected = [
        "general",
        "repack",
        "split_k_sum",
        *["persistent", "bf16x6", "bf16x6_split"] * (arch >= 90),
    ]
    assert set(done.stdout.split()) == {f"tritongemm_{name}" for name in expected}


def test_threads_share_one_binary_and_each_learns_that_it_does_not_fit(monkeypatch):
    compiled = []

    def slow_compile(*args):
        time.sleep(0.05)
        compiled.append(Mock(**{"_init_handles.side_effect": OutOfResources(2, 1, "memory")}))
        return compiled[-1]

    monkeypatch.setattr(triton, "compile", slow_compile)
    binary = compiler.Binary(None, 90, {})
    with ThreadPoolExecutor(4) as pool:
        errors = [f.exception() for f in [pool.submit(binary.load) for _ in range(4)]]
    assert all(isinstance(error, OutOfResources) for error in errors)
    assert len(compiled) == 1
