"""The head with its loss: whatever a forward does with the logits, it gets torch's result."""

import copy
import io
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.dlpack import to_dlpack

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
        logits = self.head(self.embed(x).mul_(4))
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


class ReversedInPlace(Reversed):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x


def with_other_data(logits, targets):
    logits.data = torch.arange(logits.numel()).to(logits).view(logits.shape).sin()
    return usual(logits, targets)


def capped(logits, targets):
    return usual(torch.tanh(logits * 0.7) * 2.5, targets, reduction="sum")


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
    "capped": capped,
    "weighted tokens": lambda z, y: (usual(z, y, reduction="none") * y.flatten()).mean(),
    "ignored": lambda z, y: usual(z, y, ignore_index=int(y[0, 0])),
    "then z-loss": lambda z, y: usual(z, y) + z.logsumexp(-1).square().mean(),
}
COMPUTED = {
    "z-loss first": lambda z, y: z.logsumexp(-1).square().mean() + usual(z, y),
    "a tensor as ignore_index": lambda z, y: usual(z, y, ignore_index=y[0, 0].cpu()),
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
    "other gradient, in place": lambda z, y: usual(ReversedInPlace.apply(z), y),
    "detached in place": lambda z, y: usual(z.clone().detach_(), y) + z.mean(),
    "in place": in_place,
    "reshaped in place": lambda z, y: usual((1 * z).unsqueeze_(0).transpose_(1, 2), y.T),
    "other data": with_other_data,
    "scaled out of range": lambda z, y: usual(z * 1e-6 * 1e-6, y),
    "checkpointed": partial(checkpoint, capped, use_reentrant=False),
    "checkpointed, reentrant": partial(checkpoint, capped, use_reentrant=True),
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
    _, model, _ = twins(Model(capped))
    x = tokens()
    logits, loss = model(x, x)
    loss.backward()
    assert "softmax" in launches and not logits.product.family.wants_gradient()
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


def as_data_of_another(logits):
    other = torch.empty(0, device=DEVICE)
    other.data = logits
    return other.clone()


def test_ways_to_read_them():
    original, model, _ = twins(Model(usual))
    x = tokens()
    for read in (
        lambda z: z.tolist(),
        lambda z: z.detach().cpu().numpy(),
        lambda z: torch.cat([z, z]),
        lambda z: z.data.clone(),
        lambda z: torch.tensor(len(repr(z).split(",")) >= z.numel()),
        lambda z: z.new_empty(0).set_(z.untyped_storage()),
        lambda z: z.transpose_(0, 1).clone(),
        lambda z: z.is_shared(),
        torch.from_dlpack,
        as_data_of_another,
        saved_and_loaded,
        copy.deepcopy,
    ):
        with torch.no_grad():
            assert_same(read(model(x, x)[0]), read(original(x, x)[0]))


def test_raw_memory_has_the_values_or_is_refused():
    """No hook of a subclass sees this read, which would find a null pointer."""

    def read(logits):
        return torch.from_dlpack(to_dlpack(logits))

    original, model, _ = twins(Model(usual))
    x = tokens()
    with torch.no_grad():
        logits, expected = model(x, x)[0], original(x, x)[0]
    with pytest.raises(RuntimeError, match=r"logits.detach.*loss=False"):
        read(logits)
    assert_same((read(logits.detach()), read(logits)), (expected, expected))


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


def by_backward(logits, loss):
    loss.backward(inputs=[logits])
    return logits.grad


def by_retaining(logits, loss):
    logits.retain_grad()
    loss.backward()
    return logits.grad


def by_a_hook(logits, loss):
    logits.register_hook(torch.neg)
    loss.backward()


def by_an_edge(logits, loss):
    return torch.autograd.grad(loss, torch.autograd.graph.get_gradient_edge(logits))


def by_compiled_autograd(logits, loss):
    torch.compiler.reset()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()


def to_second_order(logits, loss):
    (grad,) = torch.autograd.grad(loss, logits, create_graph=True)
    return torch.autograd.grad(grad.square().sum(), logits)


@pytest.mark.parametrize(
    "ask", [by_backward, by_retaining, by_a_hook, by_an_edge, by_compiled_autograd, to_second_order]
)
def test_the_logits_get_their_gradient_after_a_fused_loss(ask, fused_losses):
    original, model, _ = twins(Model(lambda z, y: capped(z[:, 1:], y[:, :-1])))
    x = tokens()
    assert_same(ask(*model(x, x)), ask(*original(x, x)))
    assert_same(gradients(model), gradients(original))
    assert fused_losses


@pytest.mark.parametrize("factor", [1e4, 1e-6])
def test_float16_logits_that_are_scaled_in_float32(factor):
    """Scaling the head's input in their place would overflow, or flush it to zero."""
    model = Model(lambda z, y: usual(z.float() * factor, y) / factor).half()
    original, model, handle = twins(model)
    x = tokens()
    torch.testing.assert_close(run(model, x), run(original, x), rtol=0.01, atol=0.01)
    assert "float16's range" in left(handle)


class Checkpointed(Model):
    def forward(self, x, targets):
        def head_and_loss(hidden):
            return self.loss(self.head(hidden), targets)

        return None, checkpoint(head_and_loss, self.embed(x), use_reentrant=False)


def test_a_checkpoint_around_the_head_and_its_loss():
    original, model, handle = twins(Checkpointed(capped))
    x = tokens()
    assert_same(run(model, x), run(original, x))
    assert "in a checkpoint" in left(handle)


def test_a_checkpoint_around_the_whole_model(fused_losses):
    original, model, _ = twins(Model(capped))
    x = tokens()

    def both_gradients(model):
        logits, loss = checkpoint(model, x, x, use_reentrant=False)
        loss.backward(retain_graph=True)
        return torch.autograd.grad(loss, logits), gradients(model)

    assert_same(both_gradients(model), both_gradients(original))
    assert len(fused_losses) == 3  # Each backward repeats the forward.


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
