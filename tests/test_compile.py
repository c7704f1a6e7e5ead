"""The configs compile for each supported GPU, within its shared memory. No GPU is needed."""

import pytest

from tests.compile_for import SHARED_KB
from tests.reference import python


@pytest.mark.parametrize("arch", SHARED_KB)
def test_configs_compile_and_fit(arch):
    done = python("-W", "error", "-m", "tests.compile_for", arch, TRITON_INTERPRET=None)
    expected = ["general", "repack", "split_k_sum", *["persistent"] * (arch >= 90)]
    assert set(done.stdout.split()) == {f"tritongemm_{name}" for name in expected}
