"""`from_pretrained(dense, weights=...)`, against `accelerate` on the loaded dense model."""

import copy
import weakref

import pytest
import torch

import tritongemm
from tests.reference import DEVICE
from tritongemm.models.accelerate import quantizing

transformers = pytest.importorskip("transformers")

from tests.checkpoints.checkpoint import TOKENS, assert_same_logits  # noqa: E402
from tests.checkpoints.models import (  # noqa: E402
    assert_same_bits,
    dense_checkpoint,
    save,
    small_model,
)


@pytest.mark.parametrize(
    ("kind", "settings", "recipe"),
    [
        ("llama", {"tie_word_embeddings": True}, {"weights": "int4"}),
        ("llama", {}, {"weights": "nf4", "group_size": 32, "skip": ["*.down_proj", "lm_head"]}),
        ("llama", {}, {"weights": "fp8", "activations": "fp8"}),
        ("gpt2", {}, {"weights": "nf4"}),
        ("mixtral", {}, {"weights": "nvfp4"}),
        ("gpt_oss", {}, {"weights": "mxfp4", "skip": "self_attn"}),
    ],
    ids=str,
)
def test_it_gives_what_accelerate_gives(kind, settings, recipe, tmp_path):
    dense = small_model(kind, **settings)
    dense.save_pretrained(tmp_path / "dense")
    model = tritongemm.from_pretrained(tmp_path / "dense", **recipe)
    tritongemm.accelerate(dense, **recipe)
    assert_same_bits(model, dense)
    is_tied = dense.lm_head.weight is dense.get_input_embeddings().weight
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == is_tied
    model.save_pretrained(tmp_path / "saved")
    assert_same_bits(tritongemm.from_pretrained(tmp_path / "saved"), dense)


def test_experts_generate_on_their_codes(tmp_path, launches):
    small_model("mixtral", intermediate_size=64).save_pretrained(tmp_path)
    model = tritongemm.from_pretrained(tmp_path, weights="int4", skip="self_attn").to(DEVICE)
    model.generate(TOKENS[:, :1], min_new_tokens=2, max_new_tokens=2, do_sample=False)
    assert sum("packed" in name for name in launches) >= 4
    assert_same_logits(model, tritongemm.dequantize(copy.deepcopy(model)))


def test_it_holds_one_dense_weight_at_a_time(tmp_path, monkeypatch):
    small_model("llama", num_hidden_layers=2).save_pretrained(tmp_path)
    dense, alive, quantize = [], [], quantizing.quantize

    def counting(weight, *args, **kwargs):
        dense.append(weakref.ref(weight))
        alive.append(sum(x() is not None for x in dense))
        return quantize(weight, *args, **kwargs)

    monkeypatch.setattr(quantizing, "quantize", counting)
    # The cast makes each a tensor in memory, where it would otherwise be mapped from the file.
    tritongemm.from_pretrained(tmp_path, weights="int4", dtype=torch.float16)
    assert alive == [1] * 14


def test_device_map_counts_the_quantised_size(tmp_path):
    pytest.importorskip("accelerate")
    dense = small_model("llama", num_hidden_layers=4)
    dense.save_pretrained(tmp_path)
    room = {"cpu" if DEVICE == "cpu" else 0: dense.get_memory_footprint() // 2}
    model = tritongemm.from_pretrained(tmp_path, weights="int4", device_map="auto", max_memory=room)
    assert {x.device.type for x in model.parameters()} == {DEVICE}


def test_errors(tmp_path):
    config, tensors = dense_checkpoint("llama", tmp_path)
    for recipe, message in [
        ({}, 'is not quantised.*weights="int4"'),
        ({"weights": "int3"}, "from_pretrained: weights must be one of"),
        ({"group_size": 64}, "only together with weights"),
        ({"weights": "int4", "skip": ["*.fc1"]}, r"'\*\.fc1' in skip matches nothing"),
        ({"weights": "int4", "skip": "*"}, "no layer of LlamaForCausalLM can be int4"),
        ({"weights": "int4", "group_size": 256}, "q_proj.weight: groups of 256 do not divide"),
    ]:
        with pytest.raises(ValueError, match=message):
            tritongemm.from_pretrained(tmp_path, **recipe)

    tritongemm.from_pretrained(tmp_path, weights="int4").save_pretrained(tmp_path / "int4")
    with pytest.raises(ValueError, match="is quantised already"):
        tritongemm.from_pretrained(tmp_path / "int4", weights="int8")
    with pytest.raises((ValueError, RuntimeError), match=r"its shape is|ignore_mismatched_sizes"):
        tritongemm.from_pretrained(tmp_path, weights="int4", intermediate_size=128)
    tensors["model.layers.0.mlp.up_proj.weight"][3, 3] = torch.nan
    with pytest.raises(ValueError, match=r"up_proj\.weight: .*NaN"):
        tritongemm.from_pretrained(save(tmp_path / "nan", config, tensors), weights="int4")
