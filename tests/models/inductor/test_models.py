"""Models from transformers, timm and diffusers, and the tools that they are trained with."""

import copy
from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_leaves

import tritongemm
from tests.models.accelerate.test_families import FAMILIES
from tests.models.accelerate.tools import assert_same, tiny, tokens
from tests.models.inductor import tools
from tests.models.inductor.tools import compiled, fused
from tests.reference import DEVICE, ON_GPU, python, randn

pytestmark = pytest.mark.usefixtures("quick", "ieee", "free_epilogues")


def language(family):
    return tiny(family, **FAMILIES[family][0]), {"input_ids": (x := tokens()), "labels": x}


def vision(module, name, **settings):
    model = getattr(pytest.importorskip(f"timm.models.{module}"), name)(num_classes=8, **settings)
    return model, {"x": randn(2, 3, 8, 8)}


def dit():
    sizes = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 1, "sample_size": 4}
    model = pytest.importorskip("diffusers").DiTTransformer2DModel(**sizes, num_embeds_ada_norm=8)
    steps = torch.tensor([1, 5], device=DEVICE)
    return model, {"hidden_states": randn(2, 4, 4, 4), "timestep": steps, "class_labels": steps}


def flux():
    sizes = {"in_channels": 8, "joint_attention_dim": 16, "pooled_projection_dim": 16}
    sizes |= {"num_attention_heads": 2, "attention_head_dim": 8, "axes_dims_rope": (2, 2, 4)}
    diffusers = pytest.importorskip("diffusers")
    return diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1, **sizes), {
        "hidden_states": randn(2, 6, 8),
        "encoder_hidden_states": randn(2, 3, 16),
        "pooled_projections": randn(2, 16),
        "timestep": randn(2).abs() / 1000,
        "img_ids": randn(6, 3),
        "txt_ids": randn(3, 3),
    }


PATCHES = {"img_size": 8, "patch_size": 2, "embed_dim": 16}
MODELS = {
    **{x: partial(language, x) for x in ("llama", "qwen2", "gemma2", "phi3", "gpt2", "bert", "t5")},
    "vit": partial(
        vision, "vision_transformer", "VisionTransformer", **PATCHES, depth=1, num_heads=2
    ),
    "mixer": partial(vision, "mlp_mixer", "MlpMixer", **PATCHES, num_blocks=1),
    "swin": partial(
        vision,
        "swin_transformer",
        "SwinTransformer",
        **PATCHES,
        depths=(2,),
        num_heads=(2,),
        window_size=2,
    ),
    "dit": dit,
    "flux": flux,
}


def step(model, inputs):
    """The float outputs, and the gradients of a mix of them."""
    leaves = tree_leaves(model(**inputs))
    outputs = [x for x in leaves if torch.is_tensor(x) and x.is_floating_point()]
    total = sum(x.float().sin().sum() for x in outputs)
    trained = [x for x in model.parameters() if x.requires_grad]
    return [*outputs, *torch.autograd.grad(total, trained, materialize_grads=True)]


def assert_steps_agree(model, inputs):
    expected = step(model, inputs)
    scale = max(x.abs().max().item() for x in expected)
    results = step(compiled(model, fullgraph=False), inputs)
    torch.testing.assert_close(results, expected, rtol=1e-3, atol=1e-5 * scale)
    assert fused()


@pytest.mark.parametrize("name", MODELS)
def test_outputs_and_gradients(name):
    model, inputs = MODELS[name]()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_steps_agree(model.to(DEVICE).eval(), inputs)


def test_an_accelerated_model():
    model, inputs = language("qwen2")
    tritongemm.accelerate(model, loss=False)
    assert_steps_agree(model.eval(), inputs)


def test_lora_with_checkpointing():
    peft = pytest.importorskip("peft")
    model, inputs = language("llama")
    model.gradient_checkpointing_enable({"use_reentrant": False})
    settings = peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
    adapted = peft.get_peft_model(model, settings).train()
    expected = step(adapted, inputs)
    model.model.layers[0].mlp.compile(backend="tritongemm")
    assert_same(step(adapted, inputs), expected)
    assert fused()


@pytest.mark.parametrize("weights", [None, "int4"])
def test_generate_with_a_static_cache(weights):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 32, "initializer_range": 0.1}
    model = tiny("llama", dtype=torch.float16, **sizes).eval()
    if weights:
        tritongemm.accelerate(model, weights=weights)
    compiling = transformers.CompileConfig(backend="tritongemm")
    compiling._compile_all_devices = True
    text = tokens(1, 8)

    def logits(**options):
        result = model.generate(
            text[:, :4],
            max_new_tokens=4,
            prefix_allowed_tokens_fn=lambda _, so_far: [text[0, len(so_far)].item()],
            output_logits=True,
            return_dict_in_generate=True,
            **options,
        )
        return torch.cat(result.logits)

    ours = logits(cache_implementation="static", compile_config=compiling)
    assert tools.error(ours, logits()) < 0.01
    assert "add" in fused()


def test_trainer(tmp_path):
    pytest.importorskip("accelerate")
    transformers = pytest.importorskip("transformers")
    original, data = tiny("llama"), [{"input_ids": x, "labels": x} for x in tokens(2, 6).cpu()]

    def train(model, is_compiled):
        options = {"max_steps": 2, "optim": "sgd", "learning_rate": 0.5, "save_strategy": "no"}
        arguments = transformers.TrainingArguments(tmp_path, **options, use_cpu=not ON_GPU)
        if is_compiled:
            model.compile(backend="tritongemm")
        loss = transformers.Trainer(model, arguments, train_dataset=data).train().training_loss
        return loss, model.state_dict()

    assert_same(train(copy.deepcopy(original), True), train(original, False))
    assert fused()


def test_ddp_and_fsdp2(tmp_path):
    on_cpu = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    on_cpu["TRITONGEMM_PRECISION"] = "ieee"
    done = python("-m", "tests.models.inductor.two_ranks", tmp_path / "rendezvous", **on_cpu)
    assert done.stdout.count("passed") == 2 * 2
