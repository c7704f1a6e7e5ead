"""The configs compile for each supported GPU, within its shared memory. No GPU is needed."""

import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
import triton
from triton.runtime.errors import OutOfResources

from tests.compile_for import SHARED_KB
from tests.reference import python
from tritongemm.compat import compiler, launcher


@pytest.mark.parametrize("arch", SHARED_KB)
def test_configs_compile_and_fit(arch):
    done = python("-W", "error", "-m", "tests.compile_for", arch, TRITON_INTERPRET=None)
    expected = ["general", "repack", "split_k_sum", "activation_gradient"]
    expected += ["persistent", "split_float32", "float32_pieces"] * (arch >= 90)
    assert set(done.stdout.split()) == {f"tritongemm_{name}" for name in expected}


def test_threads_share_one_binary_and_each_learns_that_it_does_not_fit(monkeypatch):
    compiled = []

    def slow_compile(*args):
        time.sleep(0.05)
        compiled.append(Mock(**{"_init_handles.side_effect": OutOfResources(2, 1, "memory")}))
        compiled[-1].metadata.tensordesc_meta = None
        return compiled[-1]

    monkeypatch.setattr(triton, "compile", slow_compile)
    binary = compiler.Binary(Mock(signature={"x": "i32", "y": "i32"}), 90, {})
    with ThreadPoolExecutor(4) as pool:
        loads = [pool.submit(launcher.load, binary, 1, [7], [7]) for _ in range(4)]
    assert all(isinstance(load.exception(), OutOfResources) for load in loads)
    assert len(compiled) == 1


def test_a_later_process_finds_the_same_binaries_in_whatever_order_it_asks():
    code = """
from tests.compile_for import *
case = problem(90, 256, 256, 256, BF16)
hashes = []
for config in kernels.candidates(case)[::{}]:
    for launch, args in example_steps(kernels.build(case, config, cost.first), case):
        hashes.append(launch.binary(args).source.hash())
print(*sorted(set(hashes)))
"""
    runs = [python("-c", code.format(step), TRITON_INTERPRET=None).stdout for step in (1, -1)]
    assert runs[0] == runs[1]
    assert len(runs[0].split()) > 20
