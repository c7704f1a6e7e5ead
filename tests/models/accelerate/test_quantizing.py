"""`accelerate(weights=...)`, against the same model with the dequantised weights in torch."""

import copy
import weakref

import pytest
import torch
from torch import nn

import tritongemm
from tests.models.accelerate.tools import changed, left, tiny, tokens, twins
from tests.reference import DEVICE, randn
from tritongemm import QuantizedWeight

HALF = {"dtype": torch.float16, "hidden_size": 32, "head_dim": 8, "initializer_range": 0.05}


def quantized_names(model):
    return {name for name, x in model.named_parameters() if isinstance(x, QuantizedWeight)}


def dequantize_into(original, model):
    for name in quantized_names(model):
        original.get_parameter(name).data.copy_(model.get_parameter(name).dequantize())
    return original


def assert_near(result, expected, bound=0.01):
    """fp16's roundings. A weight that was not rounded alike would give ten times this."""
    assert (result - expected).float().norm() <= bound * expected.float().norm()


def layers(*sizes, dtype=torch.float16):
    return nn.Sequential(*(nn.Linear(*size) for size in sizes)).to(DEVICE, dtype)


@pytest.mark.parametrize(
    ("family", "format", "count"),
    [
        ("llama", "int4", 7),
        ("phi3", "nf4", 4),
        ("gpt2", "int8", 4),
        ("mixtral", "mxfp4", 6),
        ("gpt_oss", "nvfp4", 6),
    ],
)
def test_everything_but_the_head(family, format, count, launches):
    original, model, handle = twins(tiny(family, **HALF).eval(), weights=format)
    assert len(quantized_names(model)) == count
    assert type(model.lm_head.weight) is nn.Parameter
    assert list(model.state_dict()) == list(original.state_dict())
    assert f"{format} weights" in changed(handle)
    x = tokens()
    with torch.no_grad():
        assert_near(model(x).logits, dequantize_into(original, model)(x).logits)
    assert any("packed" in name for name in launches)


def test_fp8_activations():
    original, model, handle = twins(layers((64, 32)), weights="fp8", activations="fp8")
    assert model[0].weight.activations == "fp8"
    assert "fp8 activations" in changed(handle)
    x = randn(4, 64, dtype=torch.float16)
    assert_near(model(x), dequantize_into(original, model)(x), bound=2**-4)  # e4m3's rounding.


@pytest.mark.parametrize("is_first", [True, False], ids=["before", "after"])
def test_lora_trains_on_them(is_first):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=16, target_modules=["v_proj"], init_lora_weights=False)
    model = tiny("llama", **HALF)
    original = peft.get_peft_model(copy.deepcopy(model), config)
    model = peft.get_peft_model(model, config) if is_first else model
    tritongemm.accelerate(model, weights="int4")
    model = model if is_first else peft.get_peft_model(model, config)
    trained = {name: x for name, x in original.named_parameters() if x.requires_grad}
    model.load_state_dict(trained, strict=False)
    assert len(quantized_names(model)) == 7
    x = tokens()
    for module in model, dequantize_into(original, model):
        (256 * module(x, labels=x).loss).backward()
    for name, parameter in trained.items():
        assert_near(model.get_parameter(name).grad, parameter.grad)


def test_groups_shrink_to_fit_or_the_layer_stays_dense():
    _, model, handle = twins(layers((256, 96), (96, 24), (24, 8)), weights="int4")
    assert [model[0].weight.group_size, model[1].weight.group_size] == [128, 32]
    assert quantized_names(model) == {"0.weight", "1.weight"}
    assert "groups of 16 do not divide its 24 inputs" in left(handle)


def test_a_given_group_size_holds_for_every_layer_or_is_refused():
    model = layers((128, 96), (96, 8))
    with pytest.raises(ValueError, match=r"1\.weight: groups of 64 do not divide its 96 inputs"):
        tritongemm.accelerate(model, weights="int4", group_size=64)
    assert not quantized_names(model)
    tritongemm.accelerate(model, weights="int4", group_size=64, skip="1")
    tritongemm.accelerate(model, weights="INT8", group_size=-1)
    assert [x.weight.group_size for x in model] == [64, 96]


@pytest.mark.parametrize(
    ("skip", "dense"),
    [
        (["*.down_proj"], {"down_proj"}),
        ("down_proj", {"down_proj"}),
        ((" mlp", "lm_head"), {"gate_proj", "up_proj", "down_proj"}),
        (["model.layers.0.self_attn.[qk]_proj.weight"], {"q_proj", "k_proj"}),
    ],
)
def test_skip(skip, dense):
    original, model, handle = twins(tiny("llama", **HALF), weights="int8", skip=skip)
    every = {name.split(".")[-2] for name in original.state_dict() if "_proj" in name}
    assert {name.split(".")[-2] for name in quantized_names(model)} == every - dense
    assert "not quantised: skip names it" in left(handle)


def test_tied_and_parametrised_weights():
    model = layers(*[(32, 32)] * 4)
    model[1].weight = model[0].weight
    model.table = nn.Embedding.from_pretrained(randn(7, 32))
    model.table.weight = model[2].weight
    nn.utils.parametrizations.weight_norm(model[3])
    handle = tritongemm.accelerate(model, weights="int8")
    assert quantized_names(model) == {"0.weight"}
    assert model[1].weight is model[0].weight and model.table.weight is model[2].weight
    assert "tied" in left(handle) and "computed from other tensors" in left(handle)


def test_after_a_first_call_and_only_once():
    model = layers((32, 32))
    model.append(tritongemm.nn.Linear(32, 8, device=DEVICE, activation="relu"))
    dense = weakref.ref(model[0].weight)
    tritongemm.accelerate(model)
    handle = tritongemm.accelerate(model, weights="int8")
    assert len(quantized_names(model)) == 2
    assert dense() is None
    assert "int8 already" in left(tritongemm.accelerate(model, weights="int4"))
    with pytest.raises(RuntimeError, match="quantised weights cannot be restored"):
        handle.undo()


def test_a_classifiers_head_stays_dense():
    _, model, handle = twins(tiny("llama", "SequenceClassification", **HALF), weights="int4")
    assert len(quantized_names(model)) == 7 and model.score.weight.requires_grad
    assert "not quantised: it belongs to a head" in left(handle)


def test_weights_that_are_not_loaded_yet_stay_dense():
    model = layers((32, 32)).to("meta")
    assert "not been loaded yet" in left(tritongemm.accelerate(model, weights="int4"))
    assert not quantized_names(model)


def test_quantised_in_inference_mode_and_trained_outside_it():
    with torch.inference_mode():
        original, model, _ = twins(layers((32, 32)).requires_grad_(False), weights="int8")
        weight = dequantize_into(original, model)[0].weight
    x = randn(4, 32, dtype=torch.float16, grad=True)
    model(x).sum().backward()
    assert_near(x.grad, weight.float().sum(0).expand(4, 32))


def test_a_bad_weight_is_named_and_nothing_changes():
    model = layers((32, 32), (32, 32))
    model[1].weight.data[3, 3] = torch.nan
    with pytest.raises(ValueError, match=r"1\.weight.*NaN"):
        tritongemm.accelerate(model, weights="int4")
    assert not quantized_names(model)
    assert not any("forward" in vars(x) for x in model.modules())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "int3"}, "weights must be one of.*int3"),
        ({"weights": "fp8", "activations": "int8"}, "activations must be"),
        ({"activations": "fp8"}, 'needs weights="fp8"'),
        ({"weights": "int4", "skip": ["0", "proj"]}, "'proj' in skip matches nothing"),
        ({"weights": "int4", "group_size": 0}, "multiple of 16"),
        ({"weights": "nvfp4", "group_size": 32}, "nvfp4 has groups of 16"),
        ({"skip": ["0"]}, "only together with weights"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        tritongemm.accelerate(layers((32, 32)), **options)


def test_a_timm_classifier_stays_dense():
    timm = pytest.importorskip("timm")
    sizes = {"img_size": 16, "embed_dim": 32, "depth": 1, "num_heads": 2, "num_classes": 16}
    for name in "vit_tiny_patch16_224", "deit_tiny_distilled_patch16_224":
        model = timm.create_model(name, **sizes)
        tritongemm.accelerate(model, weights="int8")
        assert len(quantized_names(model)) == 4
        assert all(name.startswith("blocks.") for name in quantized_names(model))


def test_a_weight_that_the_model_slices_stays_dense():
    class Slicing(nn.Sequential):
        def forward(self, x):
            return self.first(x) @ self.second.weight[:8].T

    model = Slicing()
    model.first, model.second = layers((32, 32), (32, 32))
    assert "slices its weight" in left(tritongemm.accelerate(model, weights="int8"))
    assert quantized_names(model) == {"first.weight"}
