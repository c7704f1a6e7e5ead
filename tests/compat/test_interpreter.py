"""The short cuts that we take through Triton's interpreter."""

import pytest
import torch
import triton.language as tl

import tritongemm
from tests.reference import ON_GPU, randn
from tritongemm.compat import interpreter

pytestmark = pytest.mark.skipif(ON_GPU, reason="a GPU does not use the interpreter")


def test_they_change_no_bit_and_end_with_the_launch(monkeypatch, launches):
    x, dense = randn(19, 128, dtype=torch.bfloat16), randn(24, 128, dtype=torch.bfloat16)
    weights = dense, tritongemm.quantize(dense, "int4")
    constructors = tl.tensor.__init__, tl.block_type.__init__
    quick = [tritongemm.linear(x, weight, activation="gelu") for weight in weights]
    assert (tl.tensor.__init__, tl.block_type.__init__) == constructors

    monkeypatch.setattr(interpreter, "_skip_needless_work", lambda scope: None)
    for weight, result in zip(weights, quick, strict=True):
        assert torch.equal(tritongemm.linear(x, weight, activation="gelu"), result)
    assert len(launches) >= 4
