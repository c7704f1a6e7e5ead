"""`tritongemm.nn.Linear` under code that takes it for a plain product, as PEFT's adapters do."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import tritongemm
from tests.reference import DEVICE, randn

peft = pytest.importorskip("peft")


def with_lora(*layers, **settings):
    """The first layer gets an adapter, which does not start at zero."""
    config = peft.LoraConfig(
        r=2, lora_alpha=2, target_modules=["0"], init_lora_weights=False, **settings
    )
    return peft.get_peft_model(torch.nn.Sequential(*layers).to(DEVICE), config)


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("Lora", {}),
        ("Lora", {"use_dora": True}),
        ("LoHa", {}),
        ("IA3", {"feedforward_modules": []}),
        ("Vera", {}),
    ],
)
def test_layer_with_an_activation_is_refused(method, settings):
    model = torch.nn.Sequential(tritongemm.nn.Linear(8, 4, activation="relu"))
    config = getattr(peft, f"{method}Config")(target_modules=["0"], **settings)
    with pytest.raises(ValueError, match=r"PEFT adapter.*activation, relu"):
        peft.get_peft_model(model, config)
    assert type(model[0]) is tritongemm.nn.Linear


@pytest.mark.parametrize("bias", [False, True])
def test_layer_without_one_trains_and_merges(bias, launches):
    layer, x = tritongemm.nn.Linear(8, 4, bias), randn(3, 8)
    model = with_lora(layer)
    down, up = trained = [p for p in model.parameters() if p.requires_grad]
    result, expected = model(x), F.linear(x, layer.weight + up @ down, layer.bias)
    assert launches
    assert_close(result, expected)
    assert_close(torch.compile(model, backend="eager", fullgraph=True)(x), expected)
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


def given_its_activation_later(layer):
    plain = tritongemm.nn.Linear(layer.in_features, layer.out_features)
    plain.activation = layer.activation
    return plain


@pytest.mark.parametrize(
    "made",
    [
        given_its_activation_later,
        lambda x: x,
        copy.deepcopy,
        lambda x: pickle.loads(pickle.dumps(x)),
    ],
)
def test_an_encoder_layer_does_not_lose_the_activation_on_its_fast_path(made, launches):
    encoder = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    encoder.linear2 = made(tritongemm.nn.Linear(16, 8, activation="relu"))
    encoder, x = encoder.to(DEVICE), randn(2, 3, 8)
    expected = encoder(x)  # In training it calls its layers.
    launches.clear()
    with torch.no_grad():
        assert_close(encoder.eval()(x), expected)
        assert launches
        assert_close(torch.compile(encoder, backend="eager", fullgraph=True)(x), expected)


def test_hooks_of_the_user_run_and_are_copied():
    layer, x = tritongemm.nn.Linear(8, 4, device=DEVICE, activation="relu"), randn(3, 8)
    expected = layer(-x)
    layer.handle = layer.register_forward_pre_hook(lambda _, args: -args[0])
    for each in copy.deepcopy(layer), layer:
        assert_close(each(x), expected)
        each.handle.remove()
        assert_close(each(-x), expected)


def test_a_batch_norm_is_folded_only_into_a_layer_with_no_activation():
    norm, x = torch.nn.BatchNorm1d(4, device=DEVICE).eval(), randn(3, 8)
    norm.running_mean.normal_()
    layer = tritongemm.nn.Linear(8, 4, device=DEVICE).eval()
    assert_close(torch.nn.utils.fuse_linear_bn_eval(layer, norm)(x), norm(layer(x)))
    layer = tritongemm.nn.Linear(8, 4, device=DEVICE, activation="relu").eval()
    with pytest.raises(ValueError, match=r"batch norm.*activation, relu"):
        torch.nn.utils.fuse_linear_bn_eval(layer, norm)
