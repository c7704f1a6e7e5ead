"""Small transformers models, and folders of their checkpoints."""

import json
from operator import attrgetter

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

VOCABULARY = 96
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "bos_token_id": 0,
    "eos_token_id": None,
}
LLAMA = {"intermediate_size": 256, "num_key_value_heads": 2, "head_dim": 64}
EXPERTS = LLAMA | {"num_experts_per_tok": 2}
FEW_EXPERTS = {"n_routed_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
ONE_GROUP = {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 0}
KINDS = {
    "deepseek_v3": FEW_EXPERTS
    | ONE_GROUP
    | {"num_key_value_heads": 2, "q_lora_rank": 32, "kv_lora_rank": 32},
    "deepseek_v4": FEW_EXPERTS
    | {"head_dim": 64, "q_lora_rank": 32, "o_lora_rank": 32, "o_groups": 2}
    | {"layer_types": ["sliding_attention"], "mlp_layer_types": ["moe"]},
    "falcon": {},
    "glm4_moe": LLAMA | FEW_EXPERTS | ONE_GROUP,
    "qwen3_next": EXPERTS
    | {"num_experts": 2, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
    | {"layer_types": ["full_attention"]},
    "gpt2": {},
    "granitemoe": EXPERTS | {"num_local_experts": 3},
    "llama": LLAMA,
    "llama4_text": LLAMA | {"num_local_experts": 2, "intermediate_size_mlp": 256},
    "mixtral": EXPERTS | {"num_local_experts": 3},
    "gpt_oss": EXPERTS | {"num_local_experts": 3},
    "qwen3_moe": EXPERTS | {"num_experts": 3, "moe_intermediate_size": 256},
}


def small_model(kind, **settings):
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **SIZES | KINDS[kind] | settings)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):  # They start as zeros, which would hide their loss.
            parameter.data.normal_(std=0.02)
    return model


def dense_checkpoint(kind, folder, **settings):
    """The config.json and the tensors, as transformers saves them."""
    small_model(kind, **settings).save_pretrained(folder)
    tensors = {key: x.clone() for key, x in load_file(folder / "model.safetensors").items()}
    return json.loads((folder / "config.json").read_text()), tensors


def save(folder, config, tensors, quantization_config=None, shards=1):
    """The keys are dealt out to the shards in turn, so that each layer spans several."""
    folder.mkdir(exist_ok=True)
    config = {key: value for key, value in config.items() if key != "quantization_config"}
    if quantization_config is not None:
        config["quantization_config"] = quantization_config
    (folder / "config.json").write_text(json.dumps(config))
    files = [f"model-{index}.safetensors" for index in range(shards)]
    files = files if shards > 1 else ["model.safetensors"]
    file_of = {key: files[index % shards] for index, key in enumerate(tensors)}
    for file in files:
        shard = {key: x.contiguous() for key, x in tensors.items() if file_of[key] == file}
        save_file(shard, folder / file, metadata={"format": "pt"})
    if shards > 1:
        index = {"metadata": {}, "weight_map": file_of}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def assert_same_bits(model, original):
    """Every tensor of two quantised models, as the kernels read it."""
    state, expected = model.state_dict(), original.state_dict()
    assert state.keys() == expected.keys()
    for name, x in expected.items():
        assert type(state[name]) is type(x), name
        if hasattr(x, "from_checkpoint"):
            assert state[name]._kind == x._kind, name
            assert state[name]._words.cpu().equal(x._words.cpu()), name
            assert state[name]._scales.cpu().equal(x._scales.cpu()), name
        else:
            assert state[name].cpu().equal(x.cpu()), name


def assert_same_weights(model, dense_model, tolerance=0):
    """Also that some are quantised, and that nothing of the loading is left in the model."""

    def dense(x):
        if isinstance(x, torch.Tensor):
            return x.dequantize() if hasattr(x, "from_checkpoint") else x
        return torch.stack([torch.cat([part.dequantize() for part in parts]) for parts in x])

    assert any(hasattr(x, "from_checkpoint") for x in model.parameters())
    assert dict(model.named_buffers()).keys() == dict(dense_model.named_buffers()).keys()
    for name, expected in dense_model.state_dict().items():
        found = dense(attrgetter(name)(model))
        torch.testing.assert_close(found, expected, rtol=tolerance, atol=0, msg=name)
