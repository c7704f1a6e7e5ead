"""Logits that wait while the head's weight changes are the old ones, or an error with advice."""

from functools import partial

import pytest
import torch

import tritongemm
from tests.models.accelerate.test_logits import Model, usual
from tests.models.accelerate.tools import assert_same, left, tokens, twins


def swap(x, first, second):
    x[first], x[second] = x[second].clone(), x[first].clone()


UPDATES = {
    "optimiser": lambda weight: torch.optim.AdamW([weight], fused=True).step(),
    "counted": lambda weight: weight.detach()[3, 5].zero_(),
    "last bit": lambda weight: weight.data.view(torch.int32)[3, 5].add_(1),
    "two rows": lambda weight: swap(weight.data[:, 1:], 2, 7),
    "along a row": lambda weight: swap(weight.data[3], 1, 5),
    "signs": lambda weight: weight.data[:, 1::2].neg_(),
    "freed": lambda weight: weight.untyped_storage().resize_(0),
}


@pytest.mark.parametrize("update", UPDATES)
def test_logits_are_never_those_of_a_newer_weight(update):
    _, model, _ = twins(Model(usual))
    x = tokens()
    with torch.no_grad():
        logits, _ = model(x, x)
    model.head.weight.grad = torch.ones_like(model.head.weight)
    UPDATES[update](model.head.weight)
    with pytest.raises(RuntimeError, match="loss=False"):
        logits.argmax(-1)


def test_other_changes_leave_the_logits_as_they_were():
    original, model, _ = twins(Model(usual))
    x, inputs = tokens(), []
    model.embed.register_forward_hook(lambda _, __, y: inputs.append(y))
    logits, _ = model(x, x)
    kept = model(x, x)[0].detach()
    model.head.bias.data.add_(1)
    inputs[0].data.zero_()
    old, model.head.weight.data = model.head.weight.data, 2 * model.head.weight.data
    assert_same(logits, original(x)[0])
    old.zero_()
    assert_same(kept, original(x)[0])


def test_a_forward_that_changes_the_weight_before_its_loss():
    """On a GPU too it is an ordinary error, after which the advice can be taken."""

    def loss(logits, targets):
        if model.training:
            model.head.weight.data.mul_(2)
        return usual(logits, targets)

    _, model, _ = twins(Model(loss))
    x = tokens()
    model.eval()(x, x)
    with pytest.raises(RuntimeError, match="loss=False"):
        model.train()(x, x)
    tritongemm.accelerate(model, loss=False)
    logits, result = model(x, x)
    assert_same(result, usual(logits, x))


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_second_call_can_take_that_advice(is_wrapped, launches):
    _, model, first = twins(Model(usual))
    if is_wrapped:  # As `Trainer` leaves it, with mixed precision.
        model.forward = partial(model.forward)
    second = tritongemm.accelerate(model, loss=False)
    x = tokens()
    assert type(model(x, x)[0]) is torch.Tensor
    assert launches
    assert "with its loss" in left(first)
    third = tritongemm.accelerate(model)
    assert type(model(x, x)[0]) is not torch.Tensor
    for handle in first, second, third:
        handle.undo()
    assert [x for x in model.modules() if "forward" in vars(x)] == [model] * is_wrapped
