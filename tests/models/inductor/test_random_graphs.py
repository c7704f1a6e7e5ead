"""Seeded graphs of products, views, elementwise steps and reductions, against eager torch."""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import tritongemm
from tests.models.inductor import tools
from tests.reference import randn

GRAPHS = int(os.environ.get("TRITONGEMM_TEST_GRAPHS", "24"))
SIDE = 8  # Every dimension has it, so that a mix-up of two gives wrong values and no error.

# Each takes two values of SIDE³ elements, a matrix and a vector, and gives another such value.
PRODUCTS = [
    lambda x, y, w, v: F.linear(x, w),
    lambda x, y, w, v: F.linear(x, w, v),
    lambda x, y, w, v: x @ w,
    lambda x, y, w, v: x @ y.mT / SIDE,
    lambda x, y, w, v: F.silu(F.linear(x, w)) * F.linear(x, w.flip(0), v),
    lambda x, y, w, v: torch.addmm(y.flatten(0, 1), x.flatten(0, 1), w).view(x.shape),
    lambda x, y, w, v: tritongemm.linear(x, w, v, activation="silu", residual=y),
]
OTHERS = [
    lambda x, y, w, v: x + y,
    lambda x, y, w, v: y * x.tanh(),
    lambda x, y, w, v: F.gelu(x),
    lambda x, y, w, v: F.softplus(x) - 0.5,
    lambda x, y, w, v: torch.where(v > 0, x, y * 0.25),
    lambda x, y, w, v: x * v,
    lambda x, y, w, v: x + v[:, None],
    lambda x, y, w, v: x * (1 + v.sigmoid())[:, None, None],
    lambda x, y, w, v: x + w,
    lambda x, y, w, v: x * w[:, None],
    lambda x, y, w, v: x + w[..., None].expand_as(x),
    lambda x, y, w, v: x + y.mT,
    lambda x, y, w, v: x.transpose(0, 1) - y,
    lambda x, y, w, v: (x.reshape(-1, SIDE) * w.reshape(-1, 1)).view(x.shape),
    lambda x, y, w, v: (x.reshape(SIDE, -1) + w.flatten()).view(x.shape),
    lambda x, y, w, v: (x.reshape(4, -1, SIDE) * v[:4, None, None]).view(x.shape),
    lambda x, y, w, v: x + y.mean(-1, keepdim=True),
    lambda x, y, w, v: x + y.sum((0, 1)) / SIDE**2,
    lambda x, y, w, v: x - y.square().mean(1, keepdim=True),
    lambda x, y, w, v: x.softmax(-1) + y,
    lambda x, y, w, v: torch.cat([x[..., 4:], -y[..., :4]], -1),
    lambda x, y, w, v: x.clone().mul_(y),
    lambda x, y, w, v: x * y.detach(),
]


def draw(seed):
    chance = random.Random(seed)
    kinds = [PRODUCTS, *chance.choices([PRODUCTS, OTHERS, OTHERS], k=7)]
    steps = [
        (chance.choice(kind), chance.choice([-1, -1, -2]), chance.randrange(position + 2))
        for position, kind in enumerate(kinds)
    ]
    kept = chance.sample(range(2, len(steps) + 1), chance.randrange(3))

    def function(x, y, weights, vector):
        values = [x, y]
        for position, (step, first, second) in enumerate(steps):
            values.append(step(values[first], values[second], weights[position % 2], vector))
        return values[-1], [values[position] for position in kept]

    return function


@pytest.mark.usefixtures("quick", "ieee")
@pytest.mark.parametrize("seed", range(GRAPHS))
def test_values_and_gradients(seed, free_epilogues):
    function, grad = draw(seed), seed % 2 == 0
    x, y = (randn(SIDE, SIDE, SIDE, grad=grad) for _ in range(2))
    weights = [(randn(SIDE, SIDE) / 3).requires_grad_(grad) for _ in range(2)]
    args = x, y, weights, randn(SIDE, grad=grad)
    ours = tools.compiled(function, dynamic=seed % 3 == 0)
    exact = tools.with_gradients(function, *tools.in_float64(args))
    for result, expected in zip(tools.with_gradients(ours, *args), exact, strict=True):
        assert_close(result.double(), expected, rtol=0, atol=1e-4 * expected.abs().max().item())
