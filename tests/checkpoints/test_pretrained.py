"""`from_pretrained`, against transformers' dense model of the same weights."""

import copy
import sys
from functools import partial
from importlib.util import find_spec

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tritongemm
from tests.checkpoints import packing
from tests.checkpoints.packing import awq, fp8, gptq, nf4, nvfp4, pack_quantized
from tests.reference import DEVICE, python
from tritongemm import QuantizedWeight

transformers = pytest.importorskip("transformers")

from tests.checkpoints.checkpoint import TOKENS, Checkpoint, assert_same_logits  # noqa: E402
from tests.checkpoints.models import assert_same_weights  # noqa: E402

Q_PROJ = "model.layers.0.self_attn.q_proj"
needs_accelerate = pytest.mark.skipif(not find_spec("accelerate"), reason="device_map needs it")


@pytest.mark.parametrize(
    "layout", [partial(gptq, desc_act=True), awq, pack_quantized, nvfp4, nf4, fp8]
)
def test_sharded_model(layout, tmp_path, launches):
    checkpoint = Checkpoint(tmp_path, layout)
    model = checkpoint.load(shards=3)
    assert sum(isinstance(x, QuantizedWeight) for x in model.parameters()) == 7
    assert_same_weights(model, dense_model := checkpoint.dense_model())
    assert_same_logits(model, dense_model)
    assert len(launches) >= 7


@pytest.mark.parametrize(
    ("kind", "layout", "is_stacked"),
    [
        ("mixtral", awq, True),
        ("qwen3_moe", fp8, True),
        ("qwen3_moe", partial(nvfp4, global_scale=1e-4), True),
        ("gpt_oss", packing.mxfp4, True),
        ("mixtral", partial(gptq, desc_act=True), False),
        ("qwen3_moe", nvfp4, False),
    ],
)
def test_experts(kind, layout, is_stacked, tmp_path, launches):
    ends = "w1", "w2", "w3", "gate_proj", "up_proj", "down_proj"
    checkpoint = Checkpoint(tmp_path, layout, kind, ends)
    model = checkpoint.load(dtype=torch.float16)
    experts = model.model.layers[0].mlp.experts
    assert isinstance(experts.gate_up_proj, QuantizedWeight) == is_stacked
    assert_same_weights(model, dense_model := checkpoint.dense_model(torch.float16))
    assert_same_logits(model, dense_model)
    launches.clear()
    model.generate(TOKENS[:, :1], min_new_tokens=2, max_new_tokens=2, do_sample=False)
    assert len(launches) >= 4  # Two products for each token.


@pytest.mark.parametrize("layout", [packing.auto_round, packing.fp8_by_row])
def test_schemes_that_transformers_has_a_quantizer_for(layout, tmp_path):
    checkpoint = Checkpoint(tmp_path, layout)
    assert_same_weights(checkpoint.load(), checkpoint.dense_model())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_compiled_experts(dtype, tmp_path, launches):
    checkpoint = Checkpoint(tmp_path, awq, "mixtral", ("w1", "w2", "w3"), intermediate_size=64)
    compiled = torch.compile(checkpoint.load(dtype=dtype), backend="aot_eager", fullgraph=True)
    assert_same_logits(compiled, checkpoint.dense_model(dtype))
    assert len(launches) >= 2


def test_stacked_fp8_experts_and_a_quantised_router(tmp_path):
    checkpoint = Checkpoint(tmp_path, fp8, "qwen3_moe", ends=("mlp.gate",))
    experts = "model.layers.0.mlp.experts"
    checkpoint.remove(experts)
    checkpoint.dense = {key: x for key, x in checkpoint.dense.items() if experts not in key}
    for name, shape in {"gate_up_proj": (3, 512, 128), "down_proj": (3, 128, 256)}.items():
        parts, _, checkpoint.dense[f"{experts}.{name}"] = fp8(*shape)
        checkpoint.tensors[f"{experts}.{name}"] = parts["weight"]
        checkpoint.tensors[f"{experts}.{name}_scale_inv"] = parts["weight_scale_inv"]
    assert_same_weights(checkpoint.load(), checkpoint.dense_model())


def test_transposed_layers_with_biases(tmp_path, launches):
    checkpoint = Checkpoint(tmp_path, gptq, "gpt2")
    assert_same_weights(model := checkpoint.load(), dense_model := checkpoint.dense_model())
    assert_same_logits(model, dense_model)
    assert len(launches) >= 4


def test_tied_embeddings_and_dense_layers(tmp_path):
    checkpoint = Checkpoint(tmp_path, awq, ends=("q_proj",), tie_word_embeddings=True)
    assert_same_weights(model := checkpoint.load(), checkpoint.dense_model())
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert sum(isinstance(x, QuantizedWeight) for x in model.parameters()) == 1

    checkpoint.quantize("lm_head.weight", awq, model.lm_head.weight.shape)
    assert_same_weights(model := checkpoint.load(), checkpoint.dense_model())
    assert isinstance(model.lm_head.weight, QuantizedWeight)


def test_quantised_embedding(tmp_path):
    checkpoint = Checkpoint(tmp_path, pack_quantized, ends=("embed_tokens", "lm_head", "q_proj"))
    checkpoint.config["tie_word_embeddings"] = True
    assert_same_weights(model := checkpoint.load(), checkpoint.dense_model())
    assert not isinstance(model.model.embed_tokens.weight, QuantizedWeight)
    checkpoint.remove("lm_head")
    checkpoint.tensors["lm_head.weight"] = checkpoint.dense["lm_head.weight"]
    assert_same_weights(checkpoint.load(), checkpoint.dense_model())
    checkpoint.remove("lm_head")
    with pytest.raises(ValueError, match=r"embed_tokens\.weight: .* lm_head\.weight is tied"):
        checkpoint.load()


def test_a_group_of_its_own_for_the_embedding(tmp_path):
    checkpoint = Checkpoint(tmp_path, pack_quantized, ends=("q_proj",))
    linear = checkpoint.scheme["config_groups"]["group_0"]
    checkpoint.quantize("model.embed_tokens.weight", partial(pack_quantized, group=64), (96, 128))
    groups = checkpoint.scheme["config_groups"]
    groups |= {"group_0": linear, "group_1": groups["group_0"] | {"targets": ["Embedding"]}}
    assert_same_weights(checkpoint.load(), checkpoint.dense_model())


def test_stack_whose_sides_could_be_either_way_round(tmp_path):
    checkpoint = Checkpoint(tmp_path, fp8, "gpt_oss", ends=("down_proj",), intermediate_size=128)
    with pytest.raises(ValueError, match=r"experts\.down_proj: .*\(E, N, K\) or \(E, K, N\)"):
        checkpoint.load()


def test_biases_that_the_model_does_not_have(tmp_path):
    checkpoint = Checkpoint(tmp_path, gptq)
    checkpoint.tensors[f"{Q_PROJ}.bias"] = torch.zeros(128)
    assert checkpoint.load().get_submodule(Q_PROJ).bias is None
    checkpoint.tensors[f"{Q_PROJ}.bias"] += 1
    with pytest.raises(ValueError, match=f"{Q_PROJ}.bias: it is not zero"):
        checkpoint.load()


@needs_accelerate
def test_keywords(tmp_path, monkeypatch):
    checkpoint = Checkpoint(tmp_path, awq)
    folder = checkpoint.save()
    (folder / "generation_config.json").write_text('{"max_new_tokens": 7}')
    monkeypatch.setenv("HOME", str(tmp_path.parent))
    model = tritongemm.from_pretrained(
        f"~/{tmp_path.name}/",
        subfolder=folder.name,
        dtype="float16",
        device_map="auto",
        attn_implementation="eager",
        use_cache=False,
        local_files_only=True,
        trust_remote_code=False,
        low_cpu_mem_usage=True,
    )
    assert_same_weights(model, checkpoint.dense_model(torch.float16))
    assert (model.config._attn_implementation, model.config.use_cache) == ("eager", False)
    assert (model.generation_config.max_new_tokens, model.training) == (7, False)

    config = transformers.AutoConfig.from_pretrained(folder)
    model = tritongemm.from_pretrained(folder, config=config, dtype="auto")
    assert (model.dtype, model.device.type) == (torch.bfloat16, "cpu")
    assert config.quantization_config == checkpoint.scheme


@needs_accelerate
@pytest.mark.parametrize(
    "layout", [partial(gptq, desc_act=True), awq, pack_quantized, nvfp4, nf4, fp8]
)
def test_device_map(layout, tmp_path):
    checkpoint = Checkpoint(tmp_path, layout, "mixtral")
    assert_same_weights(checkpoint.load(device_map=DEVICE), checkpoint.dense_model())


@needs_accelerate
def test_device_map_counts_the_quantised_size(tmp_path):
    checkpoint = Checkpoint(tmp_path, awq, num_hidden_layers=4)
    dense_bytes = 2 * sum(x.numel() for x in checkpoint.dense.values())
    place = "cpu" if DEVICE == "cpu" else 0
    model = checkpoint.load(device_map="auto", max_memory={place: dense_bytes // 2})
    assert {x.device.type for x in model.parameters()} == {DEVICE}
    with pytest.raises(ValueError, match="cannot be offloaded"):
        checkpoint.load(device_map="auto", max_memory={place: dense_bytes // 5})


def test_no_dense_weight_is_made(tmp_path):
    class LargestFloats(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            x = operator(*args, **kwargs or {})
            if type(x) is torch.Tensor and x.is_floating_point() and not x.is_meta:
                self.elements = max(self.elements, x.numel())
            return x

    folder = Checkpoint(tmp_path, gptq).save()
    with LargestFloats() as largest:
        model = tritongemm.from_pretrained(folder)
    embedding, smallest = model.lm_head.weight, model.get_submodule(Q_PROJ).weight
    assert largest.elements == embedding.numel() < smallest.numel()


def test_state_dict_and_copies(tmp_path):
    checkpoint = Checkpoint(tmp_path, awq)
    model = checkpoint.load()
    torch.save(model.state_dict(), tmp_path / "state.pt")
    other = Checkpoint(tmp_path / "other", awq)
    other.quantize(f"{Q_PROJ}.weight", awq, (128, 128))
    (restored := other.load()).load_state_dict(torch.load(tmp_path / "state.pt"))
    for same in restored, copy.deepcopy(model):
        assert_same_weights(same, checkpoint.dense_model())


def test_lora_trains_and_saves(tmp_path, launches):
    peft = pytest.importorskip("peft")
    checkpoint, gradients = Checkpoint(tmp_path, awq, ends=("q_proj", "down_proj")), []
    for base in checkpoint.dense_model(), checkpoint.load():
        torch.manual_seed(0)
        model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj"]))
        model(TOKENS, labels=TOKENS).loss.backward()
        gradients.append(
            torch.cat([x.grad.flatten() for x in model.parameters() if x.requires_grad])
        )
    expected, found = gradients
    assert (found - expected).norm() < 0.05 * expected.norm()
    assert launches
    model.save_pretrained(tmp_path / "adapter")
    assert (tmp_path / "adapter" / "adapter_model.safetensors").exists()


@pytest.mark.parametrize(
    ("layout", "kind", "removed", "message"),
    [
        (gptq, "llama", f"{Q_PROJ}.qzeros", f"{Q_PROJ}: qzeros is missing"),
        (gptq, "llama", f"{Q_PROJ}.qweight", f"{Q_PROJ}: qweight is missing"),
        (fp8, "llama", f"{Q_PROJ}.weight_scale_inv", f"{Q_PROJ}: weight_scale_inv is missing"),
        (gptq, "llama", Q_PROJ, f"{Q_PROJ}.weight: the checkpoint has no tensor"),
        (gptq, "llama", "model.norm", "model.norm.weight: the checkpoint has no tensor"),
        (gptq, "llama", "model.layers", "none of its layers"),
        (awq, "qwen3_moe", "model.layers.0.mlp.experts.1.up", "experts.1.up_proj: it is missing"),
    ],
)
def test_missing_tensors(layout, kind, removed, message, tmp_path):
    checkpoint = Checkpoint(tmp_path, layout, kind)
    checkpoint.remove(removed)
    with pytest.raises(ValueError, match=message):
        checkpoint.load()


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("llama", {"intermediate_size": 512}, r"mlp.\w+_proj: its shape is .*256.*512"),
        ("llama", {"num_hidden_layers": 0}, "layers.0.*: LlamaForCausalLM has no weight"),
        ("mixtral", {"intermediate_size": 128}, r"experts.0.w\d: its shape is"),
        ("mixtral", {"num_local_experts": 2}, "experts.2.down_proj: .* 2 experts"),
    ],
)
def test_config_of_another_model(kind, changes, message, tmp_path):
    checkpoint = Checkpoint(tmp_path, awq, kind)
    checkpoint.config |= changes
    with pytest.raises(ValueError, match=message):
        checkpoint.load()


def test_dense_tensor_of_another_shape(tmp_path):
    checkpoint = Checkpoint(tmp_path, awq)
    checkpoint.tensors["model.norm.weight"] = torch.ones(1)
    ours_or_transformers = r"model\.norm\.weight: its shape is \(1,\)|ignore_mismatched_sizes"
    with pytest.raises((ValueError, RuntimeError), match=ours_or_transformers):
        checkpoint.load()


def test_what_is_not_supported(tmp_path):
    checkpoint = Checkpoint(tmp_path, gptq)
    with pytest.raises(ValueError, match="takes no tp_plan"):
        checkpoint.load(tp_plan="auto")
    checkpoint.scheme["bits"] = 3
    with pytest.raises(ValueError, match=r"model\.layers\.0\..*: bits = 3 is not supported"):
        checkpoint.load()
    checkpoint.scheme["rotation"] = "hadamard"
    with pytest.raises(ValueError, match=r"^the config's `rotation` is not supported"):
        checkpoint.load()
    checkpoint.scheme = {"quant_method": "aqlm"}
    with pytest.raises(ValueError, match="'aqlm' is not supported"):
        checkpoint.load()


def test_transformers_is_optional(monkeypatch):
    python(
        "-c", "import sys, tritongemm; assert not {'transformers', 'safetensors'} & {*sys.modules}"
    )
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match=r"tritongemm\[models\]"):
        tritongemm.from_pretrained("folder")
