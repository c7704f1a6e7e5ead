"""The head with its loss: whatever a forward does with the logits, it gets torch's result."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tritongemm
from tests.memory import with_peak
from tests.models.accelerate.tools import (
    VOCABULARY,
    assert_same,
    gradients,
    left,
    tiny,
    tokens,
    twins,
)
from tests.reference import DEVICE


class Model(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, 16), nn.Linear(16, VOCABULARY)
        self.loss = loss

    def forward(self, x, targets=None):
        logits = self.head(4 * self.embed(x))
        return logits, None if targets is None else self.loss(logits, targets)


def usual(logits, targets, **options):
    return F.cross_entropy(logits.reshape(-1, logits.shape[-1]), targets.flatten(), **options)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


def in_place(logits, targets):
    doubled = logits * 2
    logits[1:][:, 2].mul_(3)
    return usual(logits, targets) + usual(doubled, targets)


def hooked(logits, targets):
    logits.register_hook(torch.neg)
    return usual(logits, targets)


FUSED = {
    "usual": usual,
    "shifted": lambda z, y: usual(z[:, :-1].contiguous(), y[:, 1:]),
    "last": lambda z, y: F.cross_entropy(z[:, -1], y[:, -1]),
    "scaled": lambda z, y: usual(z / 3, y, label_smoothing=0.1),
    "capped": lambda z, y: usual(torch.tanh(z * 0.7) * 2.5, y, reduction="sum"),
    "weighted tokens": lambda z, y: (usual(z, y, reduction="none") * y.flatten()).mean(),
    "ignored": lambda z, y: usual(z, y, ignore_index=int(y[0, 0])),
    "then z-loss": lambda z, y: usual(z, y) + z.logsumexp(-1).square().mean(),
}
COMPUTED = {
    "z-loss first": lambda z, y: z.logsumexp(-1).square().mean() + usual(z, y),
    "clamped": lambda z, y: usual(z.clamp(max=1), y),
    "capped twice": lambda z, y: usual(z.tanh().tanh(), y),
    "negated": lambda z, y: usual(z * -1, y),
    "some classes": lambda z, y: usual(z[..., :-1], y // 2),
    "weighted classes": lambda z, y: usual(z, y, weight=torch.arange(VOCABULARY).to(z)),
    "soft targets": lambda z, y: F.cross_entropy(z[0], F.one_hot(y[0], VOCABULARY).to(z) * 0.9),
    "classes in the middle": lambda z, y: F.cross_entropy(z.transpose(1, 2), y),
    "rounded": lambda z, y: usual(z.half().float(), y),
    "detached": lambda z, y: usual(z.detach(), y) + z.mean(),
    "other gradient": lambda z, y: usual(Reversed.apply(z), y),
    "in place": in_place,
    "hooked": hooked,
}


def run(model, x):
    logits, loss = model(x, x)
    (3 * loss).backward()
    return loss, logits, gradients(model)


@pytest.mark.parametrize("name", [*FUSED, *COMPUTED])
def test_any_loss_is_right(name, fused_losses):
    model = Model((FUSED | COMPUTED)[name])
    if name == "rounded":  # Logits that fp16 rounds alike, however they were summed.
        for parameter in model.parameters():
            parameter.data = (parameter.data * 64).round() / 64
    original, model, handle = twins(model)
    x = tokens()
    assert_same(run(model, x), run(original, x))
    assert len(fused_losses) == (name in FUSED)
    assert ("with its loss" in left(handle)) == (name in COMPUTED or name == "then z-loss")


def test_the_logits_are_not_computed_unless_they_are_read(launches):
    _, model, _ = twins(Model(usual))
    x = tokens()
    logits, loss = model(x, x)
    loss.backward()
    launches.clear()
    assert (logits.shape, logits.float().dtype) == ((2, 5, VOCABULARY), torch.float32)
    assert not launches
    logits.argmax(-1), logits.sum()
    assert len(launches) == 1


def test_without_labels_they_are_a_plain_tensor():
    assert type(twins(Model(usual))[1](tokens())[0]) is torch.Tensor


def saved_and_loaded(x):
    file = io.BytesIO()
    torch.save(x, file)
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    "read",
    [
        lambda z: z.tolist(),
        lambda z: z.detach().cpu().numpy(),
        lambda z: torch.cat([z, z]),
        lambda z: z.data.clone(),
        lambda z: torch.tensor(len(repr(z).split(",")) >= z.numel()),
        saved_and_loaded,
        copy.deepcopy,
    ],
)
def test_ways_to_read_them(read):
    original, model, _ = twins(Model(usual))
    x = tokens()
    with torch.no_grad():
        assert_same(read(model(x, x)[0]), read(original(x, x)[0]))


def test_a_second_loss_after_the_forward():
    original, model, _ = twins(Model(usual))
    x = tokens()
    for module in model, original:
        logits, loss = module(x, x)
        (loss + usual(logits, x.flip(1))).backward()
    assert_same(gradients(model), gradients(original))


def test_second_derivatives():
    original, model, _ = twins(Model(usual))
    x = tokens()
    for module in model, original:
        (grad,) = torch.autograd.grad(module(x, x)[1], module.head.weight, create_graph=True)
        grad.square().sum().backward()
    assert_same(gradients(model), gradients(original))


UPDATES = {
    "optimiser": lambda model: torch.optim.AdamW(model.parameters(), fused=True).step(),
    "data": lambda model: model.head.weight.data.mul_(2),
    "bias": lambda model: model.head.bias.data.add_(1),
    "one element": lambda model: model.head.weight.detach()[3, 5].zero_(),
    "freed": lambda model: model.head.weight.untyped_storage().resize_(0),
}


@pytest.mark.parametrize("update", UPDATES)
def test_logits_are_never_those_of_newer_weights(update):
    original, model, _ = twins(Model(usual))
    x = tokens()
    kept = model(x, x)[0].detach()
    logits, loss = model(x, x)
    loss.backward()
    UPDATES[update](model)
    with pytest.raises(RuntimeError, match="loss=False"):
        logits.argmax(-1)
    assert_same(kept, original(x)[0])


@pytest.mark.parametrize(
    "ask", [lambda z: z.retain_grad(), lambda z: z.register_hook(print), lambda z: z.squeeze_()]
)
def test_what_fused_logits_cannot_give(ask):
    x = tokens()
    with pytest.raises(RuntimeError, match="loss=False"):
        ask(twins(Model(usual))[1](x, x)[0])
    ask(twins(Model(usual), loss=False)[1](x, x)[0])


def test_a_second_call_can_take_that_advice(launches):
    _, model, first = twins(Model(usual))
    second = tritongemm.accelerate(model, loss=False)
    x = tokens()
    assert type(model(x, x)[0]) is torch.Tensor
    assert launches
    first.undo()
    second.undo()
    assert not any("forward" in vars(module) for module in model.modules())


def test_autocast(fused_losses):
    original, model, _ = twins(Model(usual))
    x = tokens()
    with torch.autocast(DEVICE, torch.bfloat16):
        ours, theirs = model(x, x), original(x, x)
    ours[1].backward(), theirs[1].backward()
    torch.testing.assert_close(
        (ours, gradients(model)), (theirs, gradients(original)), rtol=0.02, atol=0.02
    )
    assert fused_losses


def test_a_hook_on_the_head_sees_plain_logits(fused_losses):
    original, model, handle = twins(Model(usual))
    for module in model, original:
        module.head.register_forward_hook(lambda _, __, z: z.flip(-1))
    x = tokens()
    assert_same(run(model, x), run(original, x))
    assert not fused_losses
    assert "head has hooks" in left(handle)


def test_a_loss_function_that_is_set_afterwards():
    original, model, _ = twins(tiny("llama"))
    x = tokens()
    for module in model, original:
        module.loss_function = lambda logits, labels, **_: logits.softmax(-1)[..., 0].mean()
        module(x, labels=x).loss.backward()
    assert_same(gradients(model), gradients(original))


@pytest.mark.gpu
def test_a_step_never_holds_all_the_logits():
    _, model, _ = twins(tiny("llama", dtype=torch.bfloat16, vocab_size=2**16))
    x = tokens(1024, 32)
    for _ in range(2):
        _, peak = with_peak(lambda: model(x, labels=x).loss.backward())
    logits_bytes = x.numel() * model.config.vocab_size * model.dtype.itemsize
    assert peak < logits_bytes
