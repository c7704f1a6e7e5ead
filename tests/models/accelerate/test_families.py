"""Models from transformers, against themselves in torch."""

import re

import pytest
import torch

from tests.models.accelerate.tools import (
    assert_same,
    changed,
    gradients,
    left,
    tiny,
    tokens,
    train_step,
    twins,
)
from tests.reference import DEVICE, randn

T5 = {"d_ff": 32, "d_kv": 4, "num_decoder_layers": 1, "decoder_start_token_id": 0}
DEEPSEEK = {
    **{"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 0},
    **{"q_lora_rank": 8, "kv_lora_rank": 8, "num_key_value_heads": 4},
    **{"qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 4},
}

# Each family's settings, and something that must be found in it besides its head.
FAMILIES = {
    "llama": ({"tie_word_embeddings": True}, "gated layers with silu"),
    "qwen2": ({}, "gated layers with silu"),
    "gemma": ({}, "gated layers with gelu_tanh"),
    "gemma2": ({"final_logit_softcapping": 2.0}, "gated layers with gelu_tanh"),
    "phi": ({}, "layer with gelu_tanh"),
    "phi3": ({}, "gated layers with silu"),
    "gpt2": ({}, "layer with gelu_tanh"),
    "bert": ({"kind": "MaskedLM"}, "layer with gelu"),
    "mixtral": ({"output_router_logits": True}, "  experts"),
    "qwen3_moe": ({}, "  experts"),
    "deepseek_v3": (DEEPSEEK, "  experts"),
    "granite": ({"logits_scaling": 3.0}, "gated layers with silu"),
    "cohere": ({"logit_scale": 0.3}, "gated layers with silu"),
    "gpt_oss": ({"swiglu_limit": 0.5}, "  experts"),
    "t5": ({"kind": "Seq2SeqLM", **T5}, "linear layer"),
}
MORE = "mistral", "qwen3", "gemma3_text", "olmo2", "gpt_neox", "falcon", "qwen2_moe", "olmoe"


def build(family):
    return twins(tiny(family, **FAMILIES.get(family, [{}])[0]))


@pytest.mark.parametrize(
    "family", [*FAMILIES, *(pytest.param(x, marks=pytest.mark.gpu) for x in MORE)]
)
def test_loss_logits_and_gradients(family, fused_losses):
    original, model, handle = build(family)
    x = tokens()
    assert_same(train_step(model.train(), x), train_step(original.train(), x))
    assert len(fused_losses) == 1
    assert FAMILIES.get(family, (0, "linear layer"))[1] in changed(handle)


@pytest.mark.parametrize("family", ["qwen2", "phi3", "gpt2", "bert", "mixtral"])
def test_inference(family):
    original, model, _ = build(family)
    x = tokens()
    with torch.inference_mode():
        assert_same(model.eval()(x).logits, original.eval()(x).logits)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_no_layer_is_left_to_torch(family, torch_products):
    original, model, _ = build(family)
    with torch_products() as ours:
        train_step(model, tokens())
    with torch_products() as theirs:
        train_step(original, tokens())
    assert theirs and not ours


def test_a_decoder_layer_takes_six_launches_for_its_seven_products(launches):
    _, model, _ = twins(tiny("qwen2", dtype=torch.bfloat16))
    assert not launches  # The checks compile nothing.
    with torch.no_grad():
        model.model(tokens())
    assert len(launches) == 6


def test_experts_take_four_launches(launches):
    original, model, _ = twins(tiny("mixtral"))
    x, shares = randn(6, 16), randn(6, 2)
    chosen = torch.tensor([[0, 3]] * 5 + [[3, 1]], device=DEVICE)  # One expert gets nothing.
    ours, theirs = (y.model.layers[0].mlp.experts(x, chosen, shares) for y in (model, original))
    assert_same(ours, theirs)
    assert len(launches) == 4


def test_experts_that_do_more_are_left():
    model = tiny("mixtral")
    experts = model.model.layers[0].mlp.experts

    class Doubled(type(experts)):
        def forward(self, *args):
            return 2 * super().forward(*args)

    experts.__class__ = Doubled
    original, model, handle = twins(model)
    x = tokens()
    assert_same(model(x).logits, original(x).logits)
    assert "experts" in left(handle)


@pytest.mark.parametrize("is_first", [True, False], ids=["before", "after"])
def test_experts_with_a_limit_that_no_sample_reaches(is_first, monkeypatch, launches):
    moe = pytest.importorskip("transformers.integrations.moe")

    def limited(experts, x, chosen, shares):
        is_kept = torch.arange(len(x), device=x.device)[:, None] < 32
        return moe.batched_mm_experts_forward(experts, x, chosen, shares * is_kept)

    monkeypatch.setitem(moe.ALL_EXPERTS_FUNCTIONS._global_mapping, "limited", limited)
    experts = tiny("mixtral").model.layers[0].mlp.experts
    if is_first:
        experts.config._experts_implementation = "limited"
    original, experts, handle = twins(experts)
    for module in original, experts:
        module.config._experts_implementation = "limited"
    inputs = randn(40, 16), torch.randint(4, (40, 2), device=DEVICE), randn(40, 2)
    assert_same(experts(*inputs), original(*inputs))
    assert "experts" in left(handle) and not launches


def test_experts_in_their_own_loop_need_the_gate_that_it_has_written_out(launches):
    experts = tiny("mixtral").model.layers[0].mlp.experts
    experts.config._experts_implementation = "eager"
    original, experts, _ = twins(experts)
    inputs = randn(6, 16), torch.randint(4, (6, 2), device=DEVICE), randn(6, 2)
    assert_same(experts(*inputs), original(*inputs))
    assert len(launches) == 4
    experts._apply_gate = lambda rows: rows.chunk(2, -1)[0]  # The loop never calls it.
    assert_same(experts(*inputs), original(*inputs))


def test_the_report_names_gated_t5s_mlp():
    handle = twins(tiny("t5", "Seq2SeqLM", feed_forward_proj="gated-gelu", **T5))[2]
    assert re.search(r"DenseReluDense.* its layers are not fused", left(handle))


def test_the_report_names_llama_4s_dense_experts():
    handle = twins(tiny("llama4_text", intermediate_size_mlp=32), weights="int8")[2]
    assert re.search(r"experts +not quantised: gate_up_proj and down_proj stay dense", left(handle))


def test_vision():
    model = tiny("vit", "ImageClassification", image_size=8, patch_size=4)
    original, model, handle = twins(model)
    images, labels = randn(2, 3, 8, 8), torch.tensor([0, 1], device=DEVICE)
    for x in model, original:
        x(images, labels=labels).loss.backward()
    assert_same(gradients(model), gradients(original))
    assert "layer with gelu" in changed(handle)


@pytest.mark.parametrize(
    ("family", "dtype", "steps"),
    [
        ("llama", torch.float32, 6),
        *(
            pytest.param(family, torch.bfloat16, 40, marks=pytest.mark.gpu)
            for family in ("llama", "qwen2", "gemma2", "phi", "gpt2", "bert", "mixtral")
        ),
    ],
)
def test_loss_curve(family, dtype, steps, fused_losses):
    settings = FAMILIES[family][0] | {"dtype": dtype, "initializer_range": 0.05}
    original, model, _ = twins(tiny(family, **settings))
    x = tokens(2, 6) if dtype == torch.float32 else tokens(8, 32)

    def curve(model):
        torch.manual_seed(1)
        optimizer, losses = torch.optim.AdamW(model.parameters(), lr=5e-3), []
        for _ in range(steps):
            optimizer.zero_grad()
            losses.append(model(x, labels=x).loss)
            losses[-1].backward()
            optimizer.step()
        return torch.stack(losses).detach().float()

    ours, theirs = curve(model), curve(original)
    # In bf16 the two runs round differently, and drift apart by a few roundings of the loss.
    bound = 1e-3 if dtype == torch.float32 else 0.08
    assert (ours - theirs).abs().max() <= bound
    assert theirs[0] - theirs[-1] > 5 * bound
    assert len(fused_losses) == steps
