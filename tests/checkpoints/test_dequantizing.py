"""`dequantize(model)`: the way back to a model that transformers alone can load."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

import tritongemm
from tests.checkpoints.packing import awq, gptq
from tests.reference import DEVICE
from tritongemm import QuantizedWeight

transformers = pytest.importorskip("transformers")

from tests.checkpoints.checkpoint import Checkpoint, assert_same_logits  # noqa: E402
from tests.checkpoints.models import assert_same_bits, small_model  # noqa: E402
from tests.checkpoints.oracles import config_in  # noqa: E402


def through_transformers(model, folder):
    model.save_pretrained(folder)
    assert "quantization_config" not in config_in(folder)
    loaded, report = type(model).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return loaded.to(DEVICE)


@pytest.mark.parametrize(
    ("layout", "kind"), [(awq, "gpt2"), (awq, "mixtral"), (partial(gptq, desc_act=True), "mixtral")]
)
def test_a_loaded_model(layout, kind, tmp_path):
    checkpoint = Checkpoint(tmp_path, layout, kind)
    model = checkpoint.load()
    assert tritongemm.dequantize(model) is model
    assert not {"hf_quantizer", "is_quantized", "save_pretrained"} & vars(model).keys()
    assert model.config._experts_implementation != "tritongemm"
    assert all(type(x) is nn.Parameter and x.is_contiguous() for x in model.parameters())
    assert_same_bits(through_transformers(model, tmp_path / "saved"), checkpoint.dense_model())


def test_awq_scales_on_an_activation_join_the_next_layer(tmp_path):
    checkpoint = Checkpoint(tmp_path, awq, "falcon", ends=("h_to_4h", "4h_to_h"))
    mlp, scales = "transformer.h.0.mlp", 2.0 ** torch.randint(-2, 3, (512,))
    checkpoint.tensors[f"{mlp}.act.scales"] = scales.half()
    checkpoint.dense[f"{mlp}.dense_4h_to_h.weight"] /= scales
    model = checkpoint.load()
    with pytest.raises(ValueError, match="only AWQ's layout"):
        model.save_pretrained(tmp_path / "saved")
    model.dequantize()
    assert_same_bits(through_transformers(model, tmp_path / "saved"), checkpoint.dense_model())


def test_an_adapter_merges_afterwards(tmp_path):
    peft = pytest.importorskip("peft")
    small_model("llama").save_pretrained(tmp_path)
    base = tritongemm.from_pretrained(tmp_path, weights="int4", dtype=torch.float16).to(DEVICE)
    config = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(base, config)
    unmerged = copy.deepcopy(model)
    with pytest.raises(RuntimeError, match=r"tritongemm\.dequantize\(model\)"):
        model.merge_and_unload()
    merged = tritongemm.dequantize(model).merge_and_unload()
    assert_same_logits(through_transformers(merged, tmp_path / "merged"), unmerged)


def test_the_method_takes_a_dtype_and_the_model_can_be_quantised_again(tmp_path):
    model = small_model("llama", tie_word_embeddings=True).to(DEVICE)
    tritongemm.accelerate(model, weights="int4")
    layer = model.model.layers[0].mlp.up_proj
    expected = layer.weight.dequantize(torch.float32)
    assert model.dequantize(torch.float32) is model
    assert layer.weight.equal(expected)
    assert type(model.state_dict()["lm_head.weight"]) is torch.Tensor
    tritongemm.accelerate(model.bfloat16(), weights="nf4")
    model.save_pretrained(tmp_path)
    assert_same_bits(tritongemm.from_pretrained(tmp_path), model)


def test_any_module_with_tied_weights():
    model = nn.Sequential(*(nn.Linear(32, 32, device=DEVICE) for _ in range(2)))
    model[1].weight = model[0].weight
    tritongemm.accelerate(model, weights="int8")
    expected = model[0].weight.dequantize()
    with torch.inference_mode():
        tritongemm.dequantize(model)
    assert model[1].weight is model[0].weight and model[0].weight.equal(expected)
    assert not model[0].weight.requires_grad
    assert model.requires_grad_()[0].weight.requires_grad


def test_errors_change_nothing():
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(2)))
    tritongemm.accelerate(model, weights="int8")
    with pytest.raises(TypeError, match="not QuantizedWeight; a weight has the method"):
        tritongemm.dequantize(model[0].weight)
    model[0].to("meta")
    with pytest.raises(ValueError, match=r"0\.weight is offloaded"):
        tritongemm.dequantize(model)
    assert isinstance(model[1].weight, QuantizedWeight)
