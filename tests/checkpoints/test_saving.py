"""`save_pretrained` of a quantised model. test_oracles.py has other packages read the result."""

import copy
import json
import pickle
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.distributed.fsdp import FSDPModule

import tritongemm
from tests.checkpoints import packing
from tests.checkpoints.packing import awq, fp8, gptq, nf4, nvfp4
from tests.reference import DEVICE
from tests.weights.making import FORMATS

transformers = pytest.importorskip("transformers")

from tests.checkpoints.checkpoint import Checkpoint  # noqa: E402
from tests.checkpoints.models import assert_same_bits, small_model  # noqa: E402
from tests.checkpoints.oracles import config_in, tensors_in  # noqa: E402

EXPERT_MATRICES = "w1", "w2", "w3", "gate_proj", "up_proj", "down_proj"


def quantized(kind="llama", weights="int4", settings=None, **options):
    model = small_model(kind, **settings or {}).to(DEVICE)
    tritongemm.accelerate(model, weights=weights, **options)
    return model


def reloaded(model, folder, **options):
    """Save it, check that it comes back with the same bits, and return the config's scheme."""
    model.save_pretrained(folder, **options)
    loaded, report = tritongemm.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert_same_bits(loaded, model)
    return config_in(folder)["quantization_config"]


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
@pytest.mark.parametrize("format", FORMATS)
def test_each_format(format, kind, tmp_path):
    model = quantized(kind, format)
    scheme = reloaded(model, tmp_path)
    others = {"nf4": "bitsandbytes"} | ({"nvfp4": "modelopt"} if kind == "mixtral" else {})
    assert scheme["quant_method"] == others.get(format, "compressed-tensors")
    assert not hasattr(model.config, "quantization_config")
    if kind == "mixtral":  # As its published checkpoints name them.
        assert any(".block_sparse_moe.experts.2.w3." in key for key in tensors_in(tmp_path))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gpt2", {"weights": "nf4"}),
        ("gpt_oss", {"weights": "mxfp4", "skip": "self_attn"}),
        ("qwen3_moe", {"weights": "int8", "group_size": 32, "skip": "*.down_proj"}),
        ("deepseek_v3", {"weights": "int4"}),
        ("llama", {"weights": "fp8", "activations": "fp8"}),
        ("llama", {"weights": "fp8", "group_size": 64}),
        ("llama", {"weights": "int4", "group_size": -1}),
        ("llama", {"settings": {"intermediate_size": 96, "tie_word_embeddings": True}}),
    ],
    ids=str,
)
def test_other_models_and_recipes(kind, options, tmp_path):
    reloaded(quantized(kind, **options), tmp_path)


def test_layers_of_several_formats(tmp_path):
    model = quantized("qwen3_moe", "fp8", activations="fp8", skip=["experts", "o_proj"])
    tritongemm.accelerate(model, weights="int4", skip="o_proj")
    tritongemm.accelerate(model, weights="mxfp4")
    scheme = reloaded(model, tmp_path, save_original_format=False)
    assert (scheme["format"], len(scheme["config_groups"])) == ("mixed-precision", 3)


@pytest.mark.parametrize(
    ("layout", "kind", "method"),
    [
        (awq, "mixtral", "compressed-tensors"),
        (partial(gptq, bits=8), "llama", "compressed-tensors"),
        (fp8, "qwen3_moe", "compressed-tensors"),
        (nf4, "gpt2", "bitsandbytes"),
        (packing.mxfp4, "gpt_oss", "mxfp4"),
        (nvfp4, "qwen3_moe", "modelopt"),  # These experts are separate.
    ],
)
def test_after_from_pretrained(layout, kind, method, tmp_path):
    ends = {"ends": EXPERT_MATRICES} if kind == "gpt_oss" else {}
    checkpoint = Checkpoint(tmp_path, layout, kind, **ends)
    model = checkpoint.load(shards=2)
    assert reloaded(model, checkpoint.folder / "quantized")["quant_method"] == method


def test_partial_blocks_of_fp8(tmp_path):
    model = Checkpoint(tmp_path, fp8, intermediate_size=160).load()
    groups = reloaded(model, tmp_path / "saved")["config_groups"].values()
    assert [128, 128] in [group["weights"].get("block_structure") for group in groups]


def test_a_new_checkpoint_replaces_the_old_and_nothing_else(tmp_path):
    small_model("llama").save_pretrained(tmp_path)
    (tmp_path / "tokenizer.json").write_text("{}")
    model = quantized()
    with pytest.raises(ValueError, match=r"model\.safetensors is not quantised as this model is"):
        model.save_pretrained(tmp_path, variant="other")
    reloaded(model, tmp_path, max_shard_size="40KB")
    assert "model.safetensors" not in contents(tmp_path)
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 2
    model.save_pretrained(tmp_path, variant="other")
    reloaded(model, tmp_path)
    settings = {"config.json", "generation_config.json", "tokenizer.json"}
    assert contents(tmp_path).keys() == settings | {"model.safetensors", "model.other.safetensors"}
    before = contents(tmp_path)
    model.save_pretrained(tmp_path, is_main_process=False)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("step", ["writing", "moving"])
def test_a_failure_halfway_leaves_the_earlier_checkpoint(step, tmp_path, monkeypatch):
    quantized(weights="int8").save_pretrained(tmp_path, max_shard_size="100KB")
    before, calls = contents(tmp_path), []
    owner, name, count = {
        "writing": (transformers.modeling_utils, "safe_save_file", 2),
        "moving": (Path, "rename", len(before) + 2),
    }[step]
    original = getattr(owner, name)

    def failing(*args, **kwargs):
        calls.append(args)
        if len(calls) == count:
            raise OSError("No space left on device")
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, failing)
    with pytest.raises(OSError, match="No space left"):
        quantized().save_pretrained(tmp_path, max_shard_size="40KB")
    assert contents(tmp_path) == before


def int4_beside(format, kind, layers):
    model = quantized(kind, skip=layers)
    tritongemm.accelerate(model, weights=format)
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda _: int4_beside("nf4", "llama", "mlp"), "q_proj.*int4 together with nf4"),
        (lambda _: int4_beside("nvfp4", "mixtral", "experts"), "gate_up_proj: .* global scales"),
        (lambda _: int4_beside("int8", "mixtral", "down_proj"), "down_proj: .* experts differ"),
        (lambda _: quantized("gpt2"), "c_attn.weight: .* only as nf4"),
        (lambda _: quantized("granitemoe"), "gate_up_proj: .* only from a dense stack"),
        (lambda _: quantized("llama4_text"), "experts: transformers cannot load it"),
        (lambda _: quantized(weights="nf4", group_size=16), "a multiple of 32, not 16"),
        (lambda _: quantized("gpt_oss"), "gate_up_proj: .* only as mxfp4"),
        (lambda _: quantized().to("meta"), "offloaded, or on the meta device"),
        (lambda x: Checkpoint(x, partial(gptq, desc_act=True)).load(), "q_proj.*act-order"),
    ],
)
def test_what_no_layout_holds_is_refused_before_any_writing(make, message, tmp_path):
    with pytest.raises(ValueError, match=f"{message}.*Nothing was written"):
        make(tmp_path).save_pretrained(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


def test_a_given_state_dict_is_what_is_saved(tmp_path):
    model, other = quantized(), quantized(weights="int8")
    model.save_pretrained(str(tmp_path), True, other.state_dict())
    assert_same_bits(tritongemm.from_pretrained(tmp_path), other)


def test_a_copy_saves_its_own_weights(tmp_path):
    original = quantized()
    for model in copy.deepcopy(original), pickle.loads(pickle.dumps(original)):
        model.model.norm.weight.data.normal_()
        reloaded(model, tmp_path)


def test_a_sharded_model_saves_the_whole_tensors_that_it_is_given(tmp_path):
    model = quantized()
    dense = tritongemm.dequantize(copy.deepcopy(model))
    # `fully_shard` gives a model this class. Its tensors, once gathered, are dense.
    model.__class__ = type("FSDPLlamaForCausalLM", (FSDPModule, type(model)), {})
    model.save_pretrained(tmp_path, state_dict=dense.state_dict())
    assert_same_bits(type(dense).from_pretrained(tmp_path), dense)


def test_the_base_model_saves_too(tmp_path):
    reloaded(quantized().model, tmp_path)


def test_a_model_inside_pefts_is_refused(tmp_path):
    peft = pytest.importorskip("peft")
    model = quantized()
    peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"]))
    with pytest.raises(ValueError, match="q_proj has an adapter"):
        model.save_pretrained(tmp_path)
    assert not contents(tmp_path)


def test_an_adapter_of_transformers_own_is_saved_alone(tmp_path):
    peft = pytest.importorskip("peft")
    model = quantized()
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj"]))
    model.save_pretrained(tmp_path)
    assert len(tensors_in(tmp_path)) == 2
    assert json.loads((tmp_path / "adapter_config.json").read_text())["r"] == 2


def test_trainer_saves_and_resumes(tmp_path):
    pytest.importorskip("accelerate")
    small = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 16}
    model = quantized(weights="nf4", settings=small)
    before = model.lm_head.weight.clone()
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=1, learning_rate=0.01, report_to=[], use_cpu=DEVICE == "cpu"
    )
    tokens = torch.tensor([5, 17, 90, 3])
    data = [{"input_ids": tokens, "labels": tokens}]
    transformers.Trainer(model, arguments, train_dataset=data).train()
    assert not model.lm_head.weight.equal(before)
    assert_same_bits(tritongemm.from_pretrained(tmp_path / "checkpoint-1"), model)
    resumed = quantized(weights="nf4", settings=small)
    trainer = transformers.Trainer(resumed, arguments, train_dataset=data)
    trainer.train(resume_from_checkpoint=True)
    assert_same_bits(resumed, model)
