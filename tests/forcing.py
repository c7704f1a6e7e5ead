"""Running a chosen kernel, on operands inside buffers of NaN."""

import dataclasses

import pytest
import torch

import tritongemm
from tests.reference import ON_GPU, Guarded, assert_right

LAYOUTS = ["NN", "NT", "TN", "TT"]


def operands(m, n, k, dtype=torch.bfloat16, layout="NN", batch=(), shift=0):
    a = Guarded(*batch, m, k, dtype=dtype, transposed=layout[0] == "T", shift=shift)
    b = Guarded(*batch, k, n, dtype=dtype, transposed=layout[1] == "T", shift=shift)
    return a.tensor, b.tensor


def pick(a, b, kernel, *, splits=1, swap=False, repack=False, **arguments):
    """The best candidate of this kind."""
    wanted = {"kernel": kernel, "splits": splits, "swap": swap, "repack": repack}
    candidates = tritongemm.plan(a, b, **arguments).candidates
    if kernel != "general" and ON_GPU and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs TMA")
    return next(c for c in candidates if wanted.items() <= dataclasses.asdict(c).items())


def check(config, a, b, *, precision=None, out_dtype=None, **out_layout):
    out = Guarded(*(a @ b).shape, dtype=out_dtype or a.dtype, fill=False, **out_layout)
    plan = tritongemm.plan(a, b, config=config, precision=precision, out_dtype=out_dtype)
    assert plan(a, b, out=out.tensor) is out.tensor
    assert_right(out.tensor, a, b, tf32=precision == "tf32")
    out.assert_intact()
