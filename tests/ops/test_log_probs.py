"""`linear_log_probs`, against torch's steps in float64."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

from tests.memory import with_peak
from tests.ops.test_reductions import assert_near, widened
from tests.reference import DEVICE, DTYPES, ON_GPU, randn
from tests.weights.making import weight as quantized
from tritongemm import linear_cross_entropy, linear_log_probs
from tritongemm.dispatch.reducing import gradients

F16, BF16, F32, F64 = DTYPES


def in_torch(x, w, target, *, linear_bias=None, temperature=1, softcap=None, ignore_index=-100):
    logits = F.linear(x, w, linear_bias)
    logits = softcap * torch.tanh(logits / softcap) if softcap else logits
    logarithms, counts = (logits / temperature).log_softmax(-1), target != ignore_index
    entropy = -(logarithms.exp() * logarithms.clamp(min=-1e4)).sum(-1)
    return logarithms.gather(-1, (target * counts)[..., None])[..., 0] * counts, entropy * counts


def draw(*tokens, vocabulary=150, width=16, dtype=F32):
    x, w = randn(*tokens, width, dtype=dtype), randn(vocabulary, width, dtype=dtype) / 2
    target = torch.randint(vocabulary, tokens, device=DEVICE)
    return x.requires_grad_(), w.requires_grad_(), target


def check(x, w, target, bias=None, function=linear_log_probs, used=(0, 1), **options):
    changes = randn(2, *target.shape)

    def step(function, x, w, bias):
        results = function(x, w, target, linear_bias=bias, **options)
        total = sum((results[i] * changes[i]).sum() for i in used)
        leaves = [y for y in (x, w, bias) if y is not None and y.requires_grad]
        return *results, *torch.autograd.grad(total, leaves)

    results = step(function, x, w, bias)
    assert results[0].dtype == results[1].dtype == (F64 if x.dtype == F64 else F32)
    assert_near(results, step(in_torch, *map(widened, (x, w, bias))))


@pytest.mark.parametrize("dtype", DTYPES)
def test_dtypes_and_ignored_tokens(dtype, launches):
    x, w, target = draw(2, 5, dtype=dtype)
    target[0, :2] = -100
    check(x, w, target)
    assert launches


@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)], ids=str)
def test_options_in_chunks(used, monkeypatch):
    monkeypatch.setattr(gradients, "MAX_CHUNK_BYTES", 3000)
    x, w, target = draw(9)
    options = {"temperature": 0.7, "softcap": 3.0, "ignore_index": int(target[0])}
    check(x, w, target, randn(150, grad=True), used=used, **options)


def test_classes_that_are_ruled_out():
    x, w, target = draw(6)
    bias = torch.zeros(150, device=DEVICE)
    bias[:70], bias[149] = -math.inf, -math.inf
    check(x, w, target.clamp(70, 148), bias)


def test_an_ignored_tokens_input_spoils_nothing():
    x, w, target = draw(4)
    target[1], x.detach()[1] = -100, math.nan
    results = linear_log_probs(x, w, target)
    grads = torch.autograd.grad(sum(results).sum(), (x, w))
    assert all(y.isfinite().all() for y in (*results, *grads))
    assert not any(y[1].any() for y in (*results, grads[0]))


@pytest.mark.parametrize("tokens", [(), (0,), (1,)], ids=str)
def test_few_tokens(tokens):
    check(*draw(*tokens))


def test_it_agrees_with_the_loss_also_under_autocast():
    x, w, target = draw(7)
    with torch.autocast(DEVICE, BF16):
        log_probs, _ = linear_log_probs(x, w, target.int())
        assert_close(-log_probs, linear_cross_entropy(x, w, target, reduction="none"))


def test_a_quantised_head(launches):
    x, _, target = draw(5, width=128, dtype=BF16)
    check(x, quantized(150, 128), target)
    assert {"packed", "unpack"} & set(launches)


def test_compiled(launches):
    compiled = torch.compile(linear_log_probs, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens in 5, 9:
        check(*draw(2, tokens), function=compiled, temperature=0.5)
    assert launches


@pytest.mark.parametrize("kind", [float, torch.tensor])
def test_a_changing_temperature_needs_no_new_graph(kind):
    torch.compiler.reset()
    counter, (x, w, target) = CompileCounterWithBackend("aot_eager"), draw(4)
    compiled = torch.compile(linear_log_probs, backend=counter, fullgraph=True)
    for temperature in 0.5, 0.6, 0.7, 0.8:
        check(x, w, target, function=compiled, temperature=kind(temperature))
    assert counter.frame_count <= 2  # Dynamo takes the first float for a constant.


def test_vmap_over_the_targets():
    x, w, target = draw(3, 4)
    mapped = torch.vmap(lambda x, target: linear_log_probs(x, w, target))(x, target)
    assert_close(mapped, linear_log_probs(x, w, target))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"temperature": 0}, ValueError, "temperature must be positive"),
        ({"temperature": "1"}, TypeError, "temperature must be a number"),
        ({"temperature": torch.ones(3)}, ValueError, "must be 0-D"),
        ({"softcap": -1.0}, ValueError, "softcap must be positive"),
        ({"ignore_index": None}, TypeError, "ignore_index must be an integer"),
        ({"target": lambda x: x[:2]}, ValueError, "needs a target of shape"),
        ({"target": torch.Tensor.float}, RuntimeError, "must hold class indices"),
        ({"linear_weight": lambda x: x[:, :3]}, RuntimeError, "inner sizes 16 and 3 differ"),
        ({"linear_weight": lambda x: x[None]}, RuntimeError, "must be 2-D"),
        *[({"target": lambda x: x + 150}, IndexError, "out of bounds")] * (not ON_GPU),
    ],
)
def test_bad_calls(change, error, message):
    arguments = dict(zip(("input", "linear_weight", "target"), draw(3), strict=True))
    arguments |= {name: x(arguments[name]) if callable(x) else x for name, x in change.items()}
    with pytest.raises(error, match=f"linear_log_probs: .*{message}"):
        linear_log_probs(**arguments)


@pytest.mark.gpu
def test_a_real_vocabulary_in_little_memory():
    x, w, target = draw(4099, vocabulary=50257, width=64, dtype=BF16)
    _, peak = with_peak(lambda: sum(linear_log_probs(x, w, target)).sum().backward())
    assert peak < 1.2 * gradients.MAX_CHUNK_BYTES
    check(x, w, target, temperature=2.0)
