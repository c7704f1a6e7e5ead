"""`accelerate(model, precision="fp8")`."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import tritongemm
from tests.models.accelerate.tools import (
    changed,
    gradients,
    left,
    step,
    tiny,
    tokens,
    train_step,
    twins,
)
from tests.ops.fp8_reference import error
from tests.reference import DEVICE, randn
from tritongemm.models.accelerate import fp8_layers

MODEL_ERROR = 0.35  # Of a gradient, after a dozen tiny products. A wrong one gives about 1.


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(fp8_layers, "MIN_WORK_FOR_A_CAST", 1)


@pytest.mark.parametrize("family", ["llama", "phi3", "gpt2"])
def test_a_language_model(family, any_size, launches):
    original, model, handle = twins(tiny(family), precision="fp8")
    assert "gated layers with silu, in fp8" in changed(handle) or family == "gpt2"
    assert "lm_head  " in left(handle) and "not in fp8: it belongs to a head" in left(handle)
    assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=0)
    x = tokens()
    (loss, _, ours), (right_loss, _, theirs) = train_step(model, x), train_step(original, x)
    assert error(loss, right_loss) < 0.02
    assert 0.01 < max(error(ours[name], theirs[name]) for name in theirs) < MODEL_ERROR
    weights = 4 if family == "gpt2" else 5 if family == "phi3" else 7
    assert launches.count("fp8_codes") >= 2 * weights
    handle.undo()
    assert torch.equal(model.eval()(x).logits, original.eval()(x).logits)


def test_the_report_says_what_is_too_small():
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(896, 4864), nn.Tanh(), nn.Linear(4864, 1024))
    handle = tritongemm.accelerate(model, precision="fp8")
    assert "2  linear layer, in fp8" in changed(handle)
    assert "not in fp8: 4864×896 is too small to gain" in left(handle)


def test_routers_experts_and_skipped_layers_are_left(any_size):
    class Mixture(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.experts = nn.Linear(8, 2), nn.ModuleList([nn.Linear(8, 8)] * 2)

    handle = tritongemm.accelerate(Mixture(), precision="fp8")
    assert "experts.0  linear layer, in fp8" in changed(handle) and "a router" in left(handle)
    handle = tritongemm.accelerate(tiny("mixtral"), precision="fp8", skip="o_proj")
    assert "experts keep their precision" in left(handle) and "skip names it" in left(handle)


def test_a_second_call_and_our_own_layers(any_size, launches):
    own = tritongemm.nn.Linear(8, 8, activation="gelu")
    original, model, _ = twins(nn.Sequential(own, nn.Linear(8, 8), nn.ReLU()))
    handle = tritongemm.accelerate(model, precision="fp8")
    assert "layer with relu, in fp8" in changed(handle) and "already" not in left(handle)
    x = randn(5, 8)
    assert error(step(model, x)[0], step(original, x)[0]) < MODEL_ERROR
    assert launches.count("fp8_rows") == 2


FP8 = {"precision": "fp8"}


@pytest.mark.parametrize(
    ("calls", "count"),
    [
        ([("", {}), ("0", FP8)], 1),
        ([("0", FP8), ("", {})], 1),
        ([("", FP8), ("", {"loss": False})], 3),
        ([("", FP8), ("", FP8 | {"skip": ["0", "2"]})], 1),
        ([("", FP8 | {"skip": "3"})], 2),
        ([("", FP8), ("", {"weights": "int8"})], 0),
    ],
    ids=str,
)
def test_calls_in_any_order(calls, count, any_size, launches):
    """The layers are one that is fused, one of ours, and one with a parametrised weight."""
    normed = nn.utils.parametrizations.weight_norm(nn.Linear(16, 16))
    model = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), tritongemm.nn.Linear(16, 16), normed)
    for name, options in calls:
        tritongemm.accelerate(model.to(DEVICE).get_submodule(name), **options)
    with torch.no_grad():
        model(randn(5, 16))
    assert launches.count("fp8_rows") == 2 * count  # The input and the weight of each.


def test_accumulation_with_checkpoints_under_autocast(any_size):
    plain = tiny("llama").train()
    model, batches = copy.deepcopy(plain), [tokens(1), tokens(1)]
    model.gradient_checkpointing_enable()
    for each in plain, model:
        tritongemm.accelerate(each, precision="fp8")
        for x in batches:
            with torch.autocast(DEVICE, torch.bfloat16):
                each(x, labels=x, use_cache=False).loss.backward()
    assert_close(gradients(model), gradients(plain))


@pytest.mark.parametrize("is_first", [False, True])
def test_adapters_on_frozen_weights(is_first, any_size, launches):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    model = tiny("llama")
    original = copy.deepcopy(model)
    torch.manual_seed(0)
    original = peft.get_peft_model(original, copy.copy(config))
    if is_first:
        tritongemm.accelerate(model, precision="fp8")
    torch.manual_seed(0)
    model = peft.get_peft_model(model, config)
    if not is_first:
        handle = tritongemm.accelerate(model, precision="fp8")
        assert not [x for x in changed(handle).splitlines() if "lora_" in x and "fp8" in x]
    x = tokens()
    ours, theirs = train_step(model, x)[2], train_step(original, x)[2]
    assert "fp8_rows" in launches
    assert max(error(ours[k], x) for k, x in theirs.items() if x is not None) < MODEL_ERROR


def test_refusals():
    model = nn.Linear(8, 8)
    with pytest.raises(ValueError, match="not 'tf32'"):
        tritongemm.accelerate(model, precision="tf32")
    with pytest.raises(ValueError, match="needs dense weights"):
        tritongemm.accelerate(model, precision="fp8", weights="int8")
    assert "forward" not in vars(model)
