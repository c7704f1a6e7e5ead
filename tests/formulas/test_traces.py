"""In a trace, numbers keep Python's meaning and gradients keep torch's."""

import enum
import math
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tests.reference import randn
from tritongemm import epilogue


class Kind(enum.IntEnum):
    PLAIN, NEGATED = 0, 1


@dataclass
class Scale:
    factor: float

    def __call__(self, product, number):
        return product * self.factor * number


@pytest.mark.parametrize(
    ("function", "numbers"),
    [
        (lambda p, n: p * 2**-n, [3, 4]),
        (lambda p, n: p * 1.0 * 10**n, [2, 18]),
        (lambda p, beta: p / (1 - beta), [1 - 1e-8, 0.999999]),
        (lambda p, s: p * s if isinstance(s, float) else -p, [2.0, 3]),
        (lambda p, s: p * {1: 7}.get(s, 2), [1, 3]),
        (lambda p, s: -p if s is Kind.NEGATED else p, list(Kind)),
        (lambda p, n: p * (p.new_ones((), dtype=torch.int64) < n), [2**63 - 1, 0]),
        (lambda p, d: p.abs() ** d / math.sqrt(d), [2, 0.5, 1.7]),
        (lambda p, s: -p if s else p, [np.True_, np.False_]),
        (lambda p, d: p / torch.tensor(d).sqrt(), [4.0, 9.0]),
        (Scale(2), [3, np.float32(1.5)]),
    ],
)
def test_numbers_mean_what_they_do_in_python(function, numbers):
    a, b, fused = randn(4, 4), randn(4, 4), epilogue(function)
    for number in numbers:
        assert_close(fused(a, b, number), function(a @ b, number), rtol=1e-4, atol=1e-5)


def test_gradients_stop_where_torchs_do():
    def function(p):
        with torch.no_grad():
            gate = p.sigmoid()
        return p * gate

    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: -grad)

    a, b = randn(4, 4, grad=True), randn(4, 4)
    results = epilogue(function)(a, b), function(a @ b)
    assert_close(*(torch.autograd.grad(y.sum(), a) for y in results))
    with pytest.raises(NotImplementedError, match=r"autograd\.Function"):
        epilogue(lambda p: Reversed.apply(p))(a, b)


def clamped_behind_autograds_back(p):
    with torch.no_grad():
        p.clamp_(-1, 1)
    return p


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (clamped_behind_autograds_back, "clamp_ under no_grad"),
        (lambda p: p * (2 * p).detach_(), "detach_"),
        (lambda p: -p if p.requires_grad else p, "requires_grad"),
        (lambda p: p.register_hook(torch.neg) and p, "register_hook"),
        (torch.inference_mode()(torch.neg), "inference_mode"),
    ],
)
def test_other_ways_to_shape_a_gradient_are_refused(function, named):
    with pytest.raises(NotImplementedError, match=named):
        epilogue(function)(randn(4, 4, grad=True), randn(4, 4))


def test_compiled_with_numbers_as_options_and_in_place():
    def function(p, bias, slope):
        return F.leaky_relu(p.add_(bias), slope) / math.sqrt(slope)

    torch.compiler.reset()
    a, b, bias = randn(4, 4), randn(4, 4), randn(4)
    compiled = torch.compile(epilogue(function), backend="aot_eager", fullgraph=True)
    for slope in 0.1, 0.2, 0.3:
        assert_close(compiled(a, b, bias, slope), function(a @ b, bias, slope))


def test_integer_epilogues_are_tuned(timings, caplog):
    a, ids = randn(64, 16), torch.arange(64, device=randn().device)
    epilogue(lambda p, i, j, n: p * (i // n == j // n))(a, a.T, ids[:, None], ids, 4)
    epilogue(lambda p: (p * 0 - 258).short())(a, a.T)
    assert len(timings) == 2
    assert "wrong" not in caplog.text
