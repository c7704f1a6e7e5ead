"""Running a chosen kernel, on operands inside buffers of NaN."""

import itertools

import pytest
import torch

import tritongemm
from tests import calls
from tests.calls import problem_of
from tests.reference import ON_GPU, Guarded, assert_right
from tritongemm.tuning.cost import estimates

LAYOUTS = ["NN", "NT", "TN", "TT"]


def crossed(cases, variants):
    """Pairs of a case and a variant: all on a GPU, and in the slow interpreter one for each case.

    There the cases take the variants in turn.
    """
    if ON_GPU:
        return list(itertools.product(cases, variants))
    return list(zip(cases, itertools.cycle(variants)))


def operands(m, n, k, dtype=torch.bfloat16, layout="NN", batch=(), shift=0):
    a = Guarded(*batch, m, k, dtype=dtype, transposed=layout[0] == "T", shift=shift)
    b = Guarded(*batch, k, n, dtype=dtype, transposed=layout[1] == "T", shift=shift)
    return a.tensor, b.tensor


def pick(a, b, kernel, *, precision=None, out_dtype=None, **kind):
    call = calls.dense(a, b, out_dtype=out_dtype, precision=precision)
    return forced(call, kernel, **kind).config


def forced(call, kernel, **kind):
    """The call, with the best config of this kind."""
    wanted = {"kernel": kernel, "splits": 1, "swap": False, "repack": False} | kind
    if kernel != "general" and ON_GPU and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs TMA")
    configs = estimates.ranked(problem_of(call))
    return call._replace(config=next(c for c in configs if wanted.items() <= vars(c).items()))


def check(config, a, b, *, precision=None, out_dtype=None, **out_layout):
    out = Guarded(
        *(a.float() @ b.float()).shape, dtype=out_dtype or a.dtype, fill=False, **out_layout
    )
    plan = tritongemm.plan(a, b, config=config, precision=precision, out_dtype=out_dtype)
    assert plan(a, b, out=out.tensor) is out.tensor
    assert_right(out.tensor, a, b, precision=precision)
    out.assert_intact()
