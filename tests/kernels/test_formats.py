"""A new operand format is a value: the kernels, the rewrites and the tuner need no change."""

from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl

from tests.calls import run
from tests.forcing import forced, operands
from tests.reference import assert_right
from tritongemm.ops.dense import Dense
from tritongemm.runtime.call import Call
from tritongemm.spec.operand import Format, Operand

HALF = torch.float16


@triton.jit
def _halved(stored):
    return stored.to(tl.float16) * 0.5


INT8_HALVES = Format("halves", decodes_to=HALF, decode=_halved, decode_in_torch=lambda x: x / 2)


class WithInt8Weights(Dense):
    def results(self, tensors):
        return super().results((tensors[0], tensors[1].to(HALF), None))

    def problem(self, device, layouts):
        return replace(super().problem(device, layouts), b=Operand(layouts[1], INT8_HALVES))


def make(k=512):
    a, b = operands(24, 80, k, HALF, "NT")[0], operands(24, 80, k, torch.int8, "NT")[1]
    return Call(WithInt8Weights("int8 weights"), (a, b, None)), a, b.to(HALF) / 2


@pytest.mark.parametrize("kernel", ["general", "persistent"])
@pytest.mark.parametrize("kind", [{}, {"swap": True, "splits": 2}, {"repack": True}], ids=str)
def test_every_kernel_decodes(kernel, kind):
    call, a, decoded = make(520 if "repack" in kind else 512)
    assert_right(run(forced(call, kernel, **kind)), a, decoded)


def test_it_is_tuned(timings, caplog):
    call, a, decoded = make()
    assert_right(run(call), a, decoded)
    assert timings
    assert "wrong" not in caplog.text
