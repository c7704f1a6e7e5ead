"""A head with its cross-entropy."""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch.testing import assert_close

import tritongemm
from tests.models.accelerate.tools import assert_same, changed, tiny, twins
from tests.models.inductor import tools
from tests.models.inductor.test_fusions import BF16, F32, tensors
from tests.models.inductor.tools import assert_like_eager, compiled, fused, left
from tests.reference import DEVICE
from tritongemm.loss import chunks

pytestmark = pytest.mark.usefixtures("quick")
WIDTH, CLASSES = 16, 264


@pytest.fixture(autouse=True)
def _small_logits_count_as_large(monkeypatch):
    monkeypatch.setattr(chunks, "SMALL_BYTES", 0)
    monkeypatch.setattr(chunks, "TILE", 16)


def arguments(dtype=BF16, length=64, grad=True):
    labels = torch.randint(CLASSES, (2, length), device=DEVICE)
    labels[0, :5] = -100
    return *tensors(
        (2, length, WIDTH), (CLASSES, WIDTH), (CLASSES,), dtype=dtype, grad=grad
    ), labels


def of_rows(logits, labels, **options):
    logits = logits.to(torch.promote_types(logits.dtype, F32))
    return F.cross_entropy(logits.reshape(-1, logits.size(-1)), labels.reshape(-1), **options)


def plain(x, weight, bias, labels):
    return of_rows(F.linear(x, weight, bias), labels)


FUSED = {
    "shifted": lambda x, w, b, y: of_rows(F.linear(x, w)[..., :-1, :].contiguous(), y[:, 1:]),
    "capped": lambda x, w, b, y: of_rows(torch.tanh(F.linear(x, w) / 3.0) * 3.0, y),
    "capped, with the cap first": lambda x, w, b, y: of_rows(3 * (F.linear(x, w) / 3).tanh(), y),
    "matmul": lambda x, w, b, y: of_rows(x @ w.T, y, reduction="sum", label_smoothing=0.1),
    "each token": lambda x, w, b, y: of_rows(F.linear(x, w), y, reduction="none"),
    "not widened": lambda x, w, b, y: F.cross_entropy(F.linear(x, w).flatten(0, 1), y.flatten()),
    "ours": lambda x, w, b, y: of_rows(tritongemm.linear(x, w, b), y),
}


@pytest.mark.parametrize("name", FUSED)
def test_it_becomes_the_fused_loss(name, monkeypatch):
    ran, accumulate = [], chunks.accumulate
    monkeypatch.setattr(chunks, "accumulate", lambda *x: ran.append(x) or accumulate(*x))
    assert_like_eager(FUSED[name], *arguments())
    assert not left()
    assert "with its head" in fused()
    assert ran


def changes_the_input(x, weight, bias, labels):
    x = x * 1
    logits = F.linear(x.detach(), weight.detach())
    x.mul_(2)
    return of_rows(logits, labels) + x.mean()


def without_a_gradient_for_the_head(x, weight, bias, labels):
    with torch.no_grad():
        logits = F.linear(x, weight)
    return of_rows(logits, labels) + x.mean()


def returns_the_logits(x, weight, bias, labels):
    logits = F.linear(x, weight)
    return of_rows(logits, labels), logits


LEFT = {
    "other work": changes_the_input,
    "comes between": without_a_gradient_for_the_head,
    "also returned": returns_the_logits,
    "straight from": lambda x, w, b, y: of_rows(F.linear(x, w)[..., 1:], y.clamp(max=9)),
    "a linear layer": lambda x, w, b, y: of_rows(F.linear(x, w).view(4, 32, -1)[:2], y[0]),
    # The gradient of a bias that all classes share is zero, so only rounding errors would be left.
    "a bias for each class": lambda x, w, b, y: of_rows(F.linear(x, w, b[:1].detach()), y),
    "label_smoothing=-0.5": lambda x, w, b, y: of_rows(F.linear(x, w), y, label_smoothing=-0.5),
    "weights for its classes": lambda x, w, b, y: F.cross_entropy(
        F.linear(x, w).flatten(0, 1), y.flatten(), weight=b.detach().abs()
    ),
}


@pytest.mark.parametrize("reason", LEFT)
def test_anything_else_is_left_with_its_reason(reason):
    assert_like_eager(LEFT[reason], *arguments(F32))
    assert "its head" not in fused()
    assert reason in left()


def test_it_is_left_where_it_would_take_more_memory():
    x, weight = tensors((160, 64), (CLASSES, 64), grad=True)
    compiled(plain)(x, weight, None, torch.zeros(160, dtype=torch.int64, device=DEVICE))
    assert "more memory" in left()


def test_evaluation():
    with torch.no_grad():
        args = arguments(F32)
        assert_close(compiled(plain)(*args), plain(*args))
    assert fused() == "with its head"


def test_other_lengths_run_on_the_same_graph():
    ours = compiled(plain, dynamic=True)
    for length in 65, 87:
        assert_like_eager(plain, *arguments(length=length), ours=ours)
    assert counters["stats"]["unique_graphs"] == 1
    assert fused() == "with its head"


def test_autocast():
    args = arguments(F32)
    with torch.autocast(DEVICE, BF16):
        ours, theirs = (tools.with_gradients(f, *args) for f in (compiled(plain), plain))
    assert max(map(tools.error, ours, theirs)) < 0.01
    assert "with its head" in fused()


def language_model(family="llama", **settings):
    model = tiny(family, vocab_size=CLASSES, max_position_embeddings=64, **settings)
    return model, arguments()[-1].abs()


@pytest.mark.parametrize("is_accelerated", [False, True])
def test_a_function_that_returns_only_a_models_loss(is_accelerated):
    model, tokens = language_model()

    def gradients(loss):
        return torch.autograd.grad(loss(model, tokens), list(model.parameters()))

    def loss(model, tokens):
        return model(tokens, labels=tokens, use_cache=False).loss

    expected = gradients(loss)
    if is_accelerated:
        tritongemm.accelerate(model)
    assert_same(gradients(compiled(loss)), expected)
    assert "with its head" in fused()


def test_after_accelerate_a_models_own_logits_wait_until_they_are_read():
    model, tokens = language_model("gemma2", final_logit_softcapping=2.0)
    original, model, handle = twins(model)

    def step(model, reads_logits):
        output = model(tokens, labels=tokens, use_cache=False)
        total = output.loss + (output.logits.square().mean() if reads_logits else 0)
        return output.logits, torch.autograd.grad(total, list(model.parameters()))

    logits, gradients = step(compiled(model), reads_logits=False)
    assert logits.product.why_computed is None
    assert_same((logits, gradients), step(original, reads_logits=False))
    assert_same(step(compiled(model), reads_logits=True), step(original, reads_logits=True))
    assert "with its head" in fused()
    assert "with its loss" in changed(handle)


def test_such_logits_may_be_widened_after_autocast():
    model, tokens = language_model()
    original, model, _ = twins(model)

    def forward(model):
        with torch.autocast(DEVICE, BF16):
            output = model(tokens, labels=tokens, use_cache=False)
        return output.loss, output.logits.float()

    ours, theirs = compiled(forward)(model), forward(original)
    assert ours[1].product.why_computed is None
    assert [x.dtype for x in ours] == [F32, F32]
    assert max(map(tools.error, ours, theirs)) < 0.02


@pytest.mark.parametrize("way", ["no accelerate", "loss=False", "declined later", "no_grad"])
def test_otherwise_returned_logits_are_computed(way):
    model, tokens = language_model()
    if way != "no accelerate":
        tritongemm.accelerate(model, loss=way != "loss=False")
    if way == "declined later":
        compiled(model)(tokens, labels=tokens, use_cache=False)
        tritongemm.accelerate(model, loss=False)
    with torch.set_grad_enabled(way != "no_grad"):
        assert type(compiled(model)(tokens, labels=tokens, use_cache=False).logits) is torch.Tensor
    assert "also returned" in left()
