"""PEFT's adapters on `tritongemm.nn.Linear`. They add to a layer's result, after any activation."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import tritongemm
from tests.reference import ACTIVATIONS, DEVICE, randn

peft = pytest.importorskip("peft")


def with_lora(*layers, **settings):
    """The first layer gets an adapter, which does not start at zero."""
    config = peft.LoraConfig(
        r=2, lora_alpha=2, target_modules=["0"], init_lora_weights=False, **settings
    )
    return peft.get_peft_model(torch.nn.Sequential(*layers).to(DEVICE), config)


@pytest.mark.parametrize("use_dora", [False, True], ids=["lora", "dora"])
@pytest.mark.parametrize("activation", [name for name in ACTIVATIONS if name])
def test_layer_with_an_activation_is_refused(activation, use_dora):
    layer = tritongemm.nn.Linear(8, 4, activation=activation)
    with pytest.raises(ValueError, match="activation"):
        with_lora(layer, use_dora=use_dora)(randn(3, 8))


@pytest.mark.parametrize("bias", [False, True])
def test_layer_without_one_trains_and_merges(bias, launches):
    layer, x = tritongemm.nn.Linear(8, 4, bias), randn(3, 8)
    model = with_lora(layer)
    down, up = trained = [p for p in model.parameters() if p.requires_grad]
    result, expected = model(x), F.linear(x, layer.weight + up @ down, layer.bias)
    assert launches
    assert_close(result, expected)
    assert_close(*(torch.autograd.grad(y.sin().sum(), trained) for y in (result, expected)))
    assert_close(model.merge_and_unload()(x), expected)


def test_activation_on_a_layer_that_is_not_adapted():
    first, last = tritongemm.nn.Linear(8, 4), tritongemm.nn.Linear(4, 4, activation="gelu")
    model, x = with_lora(first, last), randn(3, 8)
    result = model(x)
    assert_close(model.merge_and_unload()(x), result)
    assert_close(result, F.gelu(F.linear(first(x), last.weight, last.bias)))


def test_a_module_of_the_users_own_may_have_a_base_layer():
    model, x = torch.nn.Module(), randn(3, 8)
    model.base_layer = layer = tritongemm.nn.Linear(8, 4, device=DEVICE, activation="relu")
    assert_close(model.base_layer(x), F.linear(x, layer.weight, layer.bias).relu())
