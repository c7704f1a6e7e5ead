"""Modules that compute a linear layer from their own `weight`, and those that only seem to."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tritongemm
from tests.models.accelerate.tools import assert_same, changed, left, step, twins
from tests.reference import DEVICE, randn


def layer(forward, dtype=torch.float32):
    module = type("Layer", (nn.Module,), {"forward": forward})()
    module.weight = nn.Parameter(randn(8, 8, dtype=dtype))
    module.bias = nn.Parameter(torch.zeros(8, dtype=dtype, device=DEVICE))  # It hides nothing.
    return module


def added(self, x):
    return x @ self.weight.T + self.bias


LAYERS = {
    "transposed": lambda self, x: x @ self.weight + self.bias,
    "by keyword": lambda self, x: F.linear(x, self.weight, bias=self.bias),
    "flattened": lambda self, x: torch.addmm(
        self.bias, x.reshape(-1, x.shape[-1]), self.weight.t()
    ).view(x.size()[:-1] + (self.weight.size(0),)),  # noqa: RUF005 (A trace cannot unpack a size.)
}
OTHERS = {
    "twice the bias": lambda self, x: x @ self.weight + self.bias + self.bias,
    "masked": lambda self, x: F.linear(x, self.weight.tril(), self.bias),
    "first columns": lambda self, x: F.linear(x[:, :8], self.weight),
    "first rows": lambda self, x: F.linear(x, self.weight)[:8],
    "part of the weight": lambda self, x: F.linear(x[..., :6], self.weight[:, :6]),
    "scaled bias": lambda self, x: torch.add(x @ self.weight, self.bias, alpha=1 + 1e-9),
}


@pytest.mark.parametrize("name", LAYERS | OTHERS)
def test_a_layer_is_known_by_its_whole_graph(name, launches):
    original, model, _ = twins(nn.Sequential(layer((LAYERS | OTHERS)[name]), nn.ReLU()))
    x = randn(10, 12 if name == "first columns" else 8)
    assert_same(step(model, x), step(original, x))
    assert bool(launches) == (name in LAYERS)


def test_a_patched_linear_is_not_taken_for_torchs(monkeypatch):
    monkeypatch.setattr(nn.Linear, "forward", lambda self, x: -F.linear(x, self.weight))
    original, model, _ = twins(nn.Linear(8, 8))
    x = randn(4, 8)
    assert_same(model(x), original(x))


@pytest.mark.parametrize("is_first", [True, False], ids=["before", "after"])
@pytest.mark.parametrize(
    ("shape", "dtype"), [((1, 1, 8), torch.bfloat16), ((8,), torch.float32)], ids=["3-D", "float32"]
)
def test_an_unusual_bias(shape, dtype, is_first, launches):
    """The product is still ours. Small integers make it exact."""
    model = nn.Sequential(layer(added, torch.bfloat16), nn.ReLU())
    model[0].weight.data.round_()
    handle = None if is_first else tritongemm.accelerate(model)
    model[0].bias = nn.Parameter(randn(*shape, dtype=dtype))
    handle = handle or tritongemm.accelerate(model)
    x = randn(4, 8, dtype=torch.bfloat16).round()
    torch.testing.assert_close(model(x), added(model[0], x).relu(), rtol=0, atol=0)
    assert len(launches) == 1
    assert "linear layer" in changed(handle) and "a bias of an unusual" in left(handle)


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
def test_autocast_does_not_cast_an_added_bias(is_compiled, launches):
    model = nn.Sequential(layer(added), nn.ReLU())
    model[0].weight.data.round_()
    model[0].bias.data.normal_()
    original, model, _ = twins(model)
    torch.compiler.reset()
    model = torch.compile(model, backend="eager", fullgraph=True) if is_compiled else model
    x = randn(4, 8).round()
    with torch.autocast(DEVICE, torch.bfloat16):
        torch.testing.assert_close(model(x), original(x), rtol=0, atol=0)
    assert_same(model(x), original(x))
    assert len(launches) == 2
