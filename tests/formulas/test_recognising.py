"""The shorter forms of functions that a compiler has taken apart."""

import math

import pytest
import torch
from torch.testing import assert_close

from tritongemm.formulas.evaluation import evaluate
from tritongemm.formulas.expression import apply, formula, tensor
from tritongemm.formulas.recognising import shortened

X = tensor("x")
VALUES = torch.cat([torch.linspace(-12, 12, 9601), torch.tensor([1e4, 3e38, math.inf, math.nan])])


def before_and_after(expression, is_16_bit=False):
    original = formula(expression)
    short = shortened(original, is_16_bit=is_16_bit)
    inputs = {"x": torch.cat([VALUES, -VALUES]).double()}
    results = (evaluate(steps, inputs, ())[0] for steps in (original, short))
    return *results, {step.operator for step in short.steps}


@pytest.mark.parametrize(
    "expression",
    [X / (apply("exp", -X) + 1.0), 1.0 / (1.0 + apply("exp", -X)), apply("tanh", X * 0.5) + 1.0],
)
def test_sigmoids(expression):
    before, after, operators = before_and_after(expression)
    assert_close(after, before, equal_nan=True)
    assert not operators & {"exp", "tanh", "div"}


def test_one_plus_erf_is_fitted_only_for_16_bits():
    assert "erf" in before_and_after(apply("erf", X) + 1.0)[-1]
    before, after, operators = before_and_after(apply("erf", X) + 1.0, is_16_bit=True)
    assert_close(after, before, rtol=2**-14, atol=2**-24, equal_nan=True)
    assert "erf" not in operators


def test_other_sums_are_left_as_they_are():
    before, after, operators = before_and_after(X / (apply("exp", -X) + 2.0) + apply("tanh", X))
    assert_close(after, before, equal_nan=True)
    assert {"exp", "tanh"} <= operators
