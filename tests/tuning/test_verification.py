"""The tuner's check rejects a program that mistakes any one input, number or output."""

import pytest
import torch

from tests import calls
from tests.kernels.compile_for import reducing
from tests.ops.test_scaled import quantized
from tests.reference import DEVICE, randn
from tritongemm.runtime import loading
from tritongemm.tuning import sample
from tritongemm.tuning.cost import estimates
from tritongemm.tuning.scratch import Scratch
from tritongemm.tuning.verification import Check

BF16 = torch.bfloat16


def halves(*shapes):
    return [randn(*shape, dtype=BF16) for shape in shapes]


CALLS = {
    "addmm": lambda: calls.dense(*halves((24, 64), (64, 40), (40,)), 2, 3),
    "saved": lambda: calls.fused(
        *halves((24, 64), (64, 40), (40,)), "gelu", None, *halves((24, 40)), saves=True
    ),
    "gated": lambda: calls.fused(
        *halves((24, 64), (64, 40)), None, "silu", *halves((64, 40)), saves=True
    ),
    "lines": lambda: calls.scaled(*quantized(24, 40, 256, "lines")),
    "tensor": lambda: calls.scaled(*quantized(24, 40, 256, "tensor")),
    "blocks": lambda: calls.scaled(*quantized(24, 136, 256, "blocks")),
    "groups": lambda: calls.grouped(
        *halves((48, 64), (2, 64, 40)), torch.tensor([9, 48], device=DEVICE)
    ),
}


@pytest.mark.parametrize("make", CALLS.values(), ids=CALLS)
def test_planted_faults(make):
    problem = sample.of(calls.problem_of(make()))
    (program,) = loading.load(problem, estimates.ranked(problem)[:1]).values()
    scratch = Scratch(problem)
    check, count = Check(scratch), len(scratch.sets[0])
    assert check.passes(program)

    def mistaking(position):
        """An input is read as ones, as an ignored scale is, and an output is written elsewhere."""

        def wrong(tensors, numbers):
            x = tensors[position]
            other = x.new_ones(x.untyped_storage().nbytes()).as_strided(x.shape, x.stride())
            program([*tensors[:position], other, *tensors[position + 1 :]], numbers)

        return wrong

    assert not any(check.passes(mistaking(position)) for position in range(count))
    if scratch.numbers:
        assert not check.passes(lambda tensors, numbers: program(tensors, numbers[::-1]))


@pytest.mark.parametrize("dim", [0, 1])
def test_a_wrong_partial_result_is_found(dim):
    call, *_ = reducing(lambda p: p.amax(dim), *halves((150, 64), (64, 200)))
    problem = sample.of(calls.problem_of(call))
    (program,) = loading.load(problem, estimates.ranked(problem)[:1]).values()

    def wrong(tensors, numbers):
        program(tensors, numbers)
        tensors[-1].neg_()

    check = Check(Scratch(problem))
    assert check.passes(program)
    assert not check.passes(wrong)


def test_one_unwritten_element_is_found():
    problem = sample.of(calls.problem_of(CALLS["saved"]()))
    (program,) = loading.load(problem, estimates.ranked(problem)[:1]).values()

    def wrong(tensors, numbers):
        before = tensors[-1][0, 1, 1].clone()
        program(tensors, numbers)
        tensors[-1][0, 1, 1] = before

    assert not Check(Scratch(problem)).passes(wrong)
