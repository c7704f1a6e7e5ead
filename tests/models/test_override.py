"""`override()`, alone and under real models."""

import contextlib
import copy
import re

import pytest
import torch
from torch.testing import assert_close

import tritongemm
from tests.reference import DEVICE, ON_GPU, assert_right, randn
from tritongemm.models.override import aten
from tritongemm.runtime import cache

# The shapes of each operator's tensors. Its in-place form has the same.
SHAPES = {
    "mm": [(4, 8), (8, 16)],
    "bmm": [(2, 4, 8), (2, 8, 16)],
    "addmm": [(4, 16), (4, 8), (8, 16)],
    "baddbmm": [(2, 4, 16), (2, 4, 8), (2, 8, 16)],
    "addbmm": [(4, 16), (2, 4, 8), (2, 8, 16)],
    "mv": [(4, 8), (8,)],
    "addmv": [(4,), (4, 8), (8,)],
    "dot": [(8,), (8,)],
    "vdot": [(8,), (8,)],
    "_addmm_activation": [(16,), (4, 8), (8, 16)],
    "_grouped_mm": [(4, 8), (2, 8, 16)],
}
# Taken from torch, so that an overload that a new release adds is tested at once.
OVERLOADS = [
    getattr(getattr(torch.ops.aten, name), overload)
    for name in aten.OPERATORS
    for overload in getattr(torch.ops.aten, name).overloads()
]


@pytest.mark.parametrize("op", OVERLOADS, ids=str)
def test_every_overload(op, launches):
    """Small integers have exact products and sums, in any order and dtype."""
    name, overload = op.__name__.split(".")
    takes = {x.name for x in op._schema.arguments}
    tensors = [randn(*shape).mul(2).round().bfloat16() for shape in SHAPES[name.rstrip("_")]]
    keywords = {"alpha": 2, "beta": -1} if "alpha" in takes else {}
    if "offs" in takes:
        keywords["offs"] = torch.tensor([1, 4], dtype=torch.int32, device=DEVICE)
    expected = op.overloadpacket(*(x.float() for x in tensors), **keywords)
    if "dtype" in overload:
        keywords["out_dtype"] = torch.float32
    else:
        expected = expected.bfloat16()

    outs = [torch.full_like(expected, torch.nan), expected.new_empty(0)] if "out" in takes else []
    for out in [{"out": x} for x in outs] or [{}]:
        launches.clear()
        with tritongemm.override():
            result = op(*tensors, **keywords, **out)
        assert launches
        assert_close(result, expected, rtol=0, atol=0)
        assert result is (tensors[0] if name.endswith("_") else out.get("out", result))


def test_nests_and_undoes_itself(launches):
    x = randn(4, 4)

    def is_ours():
        launches.clear()
        torch.mm(x, x)
        return bool(launches)

    outer = tritongemm.override()
    with pytest.raises(KeyError), tritongemm.override():
        raise KeyError
    assert is_ours()
    with tritongemm.override():
        outer.undo()
        outer.undo()
        assert is_ours()
    assert not is_ours()


def test_what_has_no_kernel_goes_to_the_original(launches):
    x = torch.complex(randn(4, 4), randn(4, 4)).cdouble()
    expected = torch.addmm(x, x, x.mH, alpha=1j)
    with tritongemm.override():
        with pytest.raises(RuntimeError, match=r"no kernel for torch\.complex128"):
            torch.mm(x, x)
        with tritongemm.options(strict=False):
            assert torch.equal(torch.addmm(x, x, x.mH, alpha=1j), expected)
            assert torch.equal(tritongemm.addmm(x, x, x.mH, alpha=1j), expected)
    assert not launches


def test_bad_calls_still_raise():
    with tritongemm.override():
        with pytest.raises(RuntimeError, match="inner sizes 8 and 9"):
            torch.mm(randn(4, 8), randn(9, 2))
        with pytest.raises(RuntimeError, match=r"\(2,\) input, not of the product's shape"):
            randn(2).addmm_(randn(4, 8), randn(8, 2))


def test_tuning_does_not_recurse(timings):
    a, b = randn(16, 32), randn(32, 16)
    with tritongemm.override():
        result = a @ b
    assert_right(result, a, b)
    assert len(timings) == 1


def test_compiled_forward_and_backward(launches):
    layer, x = torch.nn.Linear(32, 48, device=DEVICE), randn(24, 32, grad=True)

    def step(model):
        result = model(x)
        return result, torch.autograd.grad(result.sin().sum(), (x, layer.weight))

    with tritongemm.override():
        results = step(torch.compile(layer, fullgraph=True))
    assert_close(results, step(layer))
    assert len(launches) == 3


def tiny_model(name):
    transformers = pytest.importorskip("transformers")
    common = {"vocab_size": 37, "bos_token_id": 0, "eos_token_id": 0, "hidden_size": 16}
    common |= {"num_hidden_layers": 2 if ON_GPU else 1, "num_attention_heads": 2}
    if name == "gpt2":
        config = transformers.GPT2Config(**common, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    elif name == "mixtral":
        experts = {"num_local_experts": 4, "experts_implementation": "grouped_mm"}
        config = transformers.MixtralConfig(
            **common, **experts, intermediate_size=32, num_key_value_heads=1
        )
    else:
        config = transformers.LlamaConfig(**common, intermediate_size=32, num_key_value_heads=1)
    # Eager attention is made of bmm, which is worth its time only on the GPU.
    attention = "eager" if ON_GPU else "sdpa"
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    return model.to(DEVICE), torch.randint(37, (2, 8), device=DEVICE)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_models_train_as_with_torch(name, launches):
    initial, tokens = tiny_model(name)
    steps = 50 if ON_GPU else 3  # A step takes the interpreter a quarter of a second.

    def train(context):
        model, losses = copy.deepcopy(initial), []
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
        with context():
            for step in range(steps):
                optimizer.zero_grad()
                output = model(tokens, labels=tokens)
                output.loss.backward()
                if step == 0:
                    first = output.logits, [p.grad.clone() for p in model.parameters()]
                optimizer.step()
                losses.append(output.loss.item())
        return first, losses

    first, losses = train(tritongemm.override)
    expected_first, expected_losses = train(contextlib.nullcontext)
    assert_close(first, expected_first)
    assert losses == pytest.approx(expected_losses, rel=1e-3)
    assert losses[-1] < (0.6 if ON_GPU else 1) * losses[0]
    assert len(launches) >= steps * 15


def test_mixtral_matches_torch(monkeypatch):
    model, tokens = tiny_model("mixtral")

    def step():
        output = model(tokens, labels=tokens)
        return output.logits, torch.autograd.grad(output.loss, list(model.parameters()))

    calls, run = [], cache.run
    monkeypatch.setattr(cache, "run", lambda call: calls.append(call.operation.name) or run(call))
    with tritongemm.override():
        results = step()
    assert_close(results, step())
    assert calls.count("grouped_mm") == 6 * model.config.num_hidden_layers


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gpt2", "llama", "mixtral"])
def test_no_cublas_kernel_runs(name):
    model, tokens = tiny_model(name)

    def gemms():
        with torch.profiler.profile() as profile, torch.autocast("cuda", torch.bfloat16):
            model(tokens, labels=tokens).loss.backward()
            torch.cuda.synchronize()
        names = {e.name for e in profile.events() if e.device_type.name == "CUDA"}
        return {x for x in names if re.search("gemm|gemv|nvjet|cublas|cutlass|xmma", x, re.I)}

    theirs = gemms()
    with tritongemm.override():
        ours = gemms()
    assert theirs
    assert ours
    assert all(x.startswith("tritongemm_") for x in ours)
    assert not ours & theirs
