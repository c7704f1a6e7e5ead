"""What other code does to a quantised model: moving, reloading, offloading and sharding it."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tritongemm
from tests.memory import with_peak
from tests.models.accelerate.tools import assert_same, tiny, tokens, train_step
from tests.reference import DEVICE, assert_right, python, randn
from tests.weights.making import shuffled, weight
from tritongemm import QuantizedWeight
from tritongemm.quantized import strips

SIZES = {"dtype": torch.float16, "hidden_size": 32, "head_dim": 8}


def loaded(family, folder, **settings):
    """A quantised model that runs its own forwards."""
    tiny(family, **SIZES | settings).save_pretrained(folder)
    return tritongemm.from_pretrained(folder, weights="int4").to(DEVICE)


def quantized_weights(model):
    return [x for x in model.parameters() if isinstance(x, QuantizedWeight)]


def test_two_ranks_match_one_process(tmp_path):
    on_cpu = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    done = python("-m", "tests.quantized.two_ranks", tmp_path / "rendezvous", **on_cpu)
    assert done.stdout.count("passed") == 2 * 6


def test_only_sharding_gets_quantised_pieces():
    w = weight(16, 128)
    assert type(w.new_zeros(8, 128)) is type(torch.empty_like(w)) is torch.Tensor
    for view in lambda: w.chunk(2), lambda: w[:8], lambda: w.view(-1):
        with pytest.raises(RuntimeError, match="viewed in this way"):
            view()


@pytest.mark.parametrize("is_accelerated", [False, True])
@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral"])
def test_it_moves_while_an_output_is_alive(family, is_accelerated, tmp_path):
    model = loaded(family, tmp_path)
    if is_accelerated:
        tritongemm.accelerate(model)
    output = model(tokens(1, 2))
    model.to("cpu", torch.bfloat16)
    assert {(x.dtype, x.device.type) for x in model.parameters()} == {(torch.bfloat16, "cpu")}
    assert output.logits.requires_grad


def test_a_graph_keeps_the_weight_that_it_multiplied_by():
    layer = nn.Linear(128, 8, bias=False)
    layer.weight = nn.Parameter(weight(8, 128), requires_grad=False)
    x, dense = randn(2, 128, dtype=torch.bfloat16, grad=True), layer.weight.dequantize()
    result = layer(x)
    layer.to("meta")
    result.sum().backward()
    assert_right(x.grad, torch.ones_like(result), dense)


def test_assigned_into_a_dense_model_it_is_frozen_and_tied():
    original = tiny("llama", tie_word_embeddings=True, **SIZES)
    model = copy.deepcopy(original)
    tritongemm.accelerate(original, weights="int4")
    torch.save(original.state_dict(), file := io.BytesIO())
    model.load_state_dict(torch.load(io.BytesIO(file.getvalue())), assign=True)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.lm_head.weight.requires_grad
    assert [x.requires_grad for x in quantized_weights(model.requires_grad_())] == [False] * 7
    x, before = tokens(), model.lm_head.weight.clone()
    model(x, labels=x).loss.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    assert not model.lm_head.weight.equal(before)


def test_weights_that_were_put_in_by_hand_save_after_accelerate(tmp_path):
    model = tiny("llama", **SIZES)
    layer = model.model.layers[0].mlp.up_proj
    layer.weight = nn.Parameter(tritongemm.quantize(layer.weight, "int8"))
    with pytest.raises(RuntimeError, match=r"call tritongemm\.accelerate"):
        model.save_pretrained(tmp_path)
    tritongemm.accelerate(model)
    model.save_pretrained(tmp_path)
    assert len(quantized_weights(tritongemm.from_pretrained(tmp_path))) == 1


@pytest.mark.parametrize("is_accelerated", [False, True])
def test_offloading(is_accelerated, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model, x = loaded("llama", tmp_path), tokens(1, 2)
    with torch.no_grad():
        expected = model(x).logits
        if is_accelerated:
            tritongemm.accelerate(model)
        accelerate.cpu_offload(model, torch.device(DEVICE))
        for _ in range(2):
            torch.testing.assert_close(model(x).logits, expected, rtol=0.01, atol=0.01)
    assert [x.is_meta for x in quantized_weights(model)] == [True] * 7


def test_after_pefts_preparation(tmp_path):
    peft = pytest.importorskip("peft")
    model = peft.prepare_model_for_kbit_training(loaded("llama", tmp_path))
    assert {x.dtype for x in model.parameters()} == {torch.float16}
    layer, calls = model.train().model.layers[0].mlp.up_proj, []
    layer.register_forward_pre_hook(lambda module, _: calls.append(module))
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"]))
    x, twin = tokens(1, 3), tritongemm.dequantize(copy.deepcopy(model))
    for module in model, twin:
        module(x, labels=x).loss.backward()
    grads = [[x.grad for x in m.parameters() if x.requires_grad] for m in (model, twin)]
    torch.testing.assert_close(*grads, rtol=0.02, atol=1e-3)
    assert calls.count(layer) == 2  # Checkpointing ran it again for the backward pass.


def test_peft_cannot_train_a_quantised_layer_whole(tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, modules_to_save=["down_proj"])
    with pytest.raises(ValueError, match="modules_to_save must be dense"):
        peft.get_peft_model(loaded("llama", tmp_path), config)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_wide_input_meets_a_strip_at_a_time(dtype, monkeypatch):
    monkeypatch.setattr(strips, "FEWEST_VALUES", 24 * 64)
    decoded, dense_of = [], strips.dense_of
    monkeypatch.setattr(strips, "dense_of", lambda *x: decoded.append(x[0].numel()) or dense_of(*x))
    for w in weight(52, 64, format="nvfp4"), shuffled(52, 64):
        x, bias = randn(3, 64, dtype=dtype, grad=True), randn(52, dtype=dtype)
        result = F.linear(x, w, bias)
        assert_right(result, x, w.dequantize(dtype).T, bias)
        upstream = randn(3, 52, dtype=dtype)
        assert_right(torch.autograd.grad(result, x, upstream)[0], upstream, w.dequantize(dtype))
    assert decoded == [24 * 64, 24 * 64, 4 * 64] * 4


def test_strips_under_each_kind_of_product(monkeypatch):
    monkeypatch.setattr(strips, "FEWEST_VALUES", 16 * 64)
    gate, up, stack = (
        weight(*x, 24, 64, format="int8", dtype=torch.float32) for x in ((), (), (2,))
    )
    x, ends = randn(4, 64), torch.tensor([1, 4], dtype=torch.int32, device=DEVICE)
    column, row = randn(4, 1), randn(64)

    def products(gate, up, stack):
        return [
            tritongemm.gated_linear(x, gate, up),
            tritongemm.linear(x, gate, activation="relu"),
            tritongemm.grouped_mm(x, stack.mT, offs=ends),
            torch.addmm(column, x, gate.T, alpha=2, beta=3),
            torch.addmm(row, x[:, :24], gate, alpha=2, beta=3),
        ]

    with tritongemm.options(precision="ieee"):
        expected = products(*(w.dequantize() for w in (gate, up, stack)))
        torch.testing.assert_close(products(gate, up, stack), expected, rtol=1e-4, atol=1e-4)


def test_strips_of_experts_with_biases(monkeypatch):
    monkeypatch.setattr(strips, "FEWEST_VALUES", 2048)
    model, x = tiny("gpt_oss", hidden_size=32, head_dim=8), tokens(1, 3)
    for name, bias in model.named_parameters():
        if name.endswith("proj_bias"):
            bias.data.normal_()
    tritongemm.accelerate(model, weights="int8", skip="self_attn")
    twin = tritongemm.dequantize(copy.deepcopy(model))
    with tritongemm.options(precision="ieee"):
        assert_same(train_step(model, x), train_step(twin, x))


@pytest.mark.gpu
def test_a_float32_input_takes_less_memory_than_a_dense_weight():
    w, x = weight(8192, 4096), randn(16, 4096, grad=True)
    F.linear(x, w).sum().backward()
    _, peak = with_peak(lambda: F.linear(x, w).sum().backward())
    assert peak < 0.75 * 4 * w.numel()


@pytest.mark.gpu
def test_it_can_be_pinned():
    w = weight(8, 128).cpu()
    pinned = w.pin_memory()
    assert pinned.is_pinned() and not w.is_pinned()
    assert pinned.dequantize().equal(w.dequantize())
