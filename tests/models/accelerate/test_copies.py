"""A shallow copy of an accelerated model computes with its own weights and children."""

import copy
import pickle

import pytest
import torch
from torch import nn

from tests.models.accelerate.tools import assert_same, left, mlp, step, tiny, tokens, twins
from tests.reference import randn


def swiglu(self, x):
    return self.down(self.act(self.gate(x)) * self.up(x))


def copied(module):
    """`copy.copy` at every depth, with each weight negated."""
    twin = copy.copy(module)
    twin._parameters = {name: x if x is None else -x for name, x in module._parameters.items()}
    twin._modules = {name: copied(x) for name, x in module.named_children()}
    return twin


def replicated(module):
    """As `torch.nn.parallel.replicate` does, which needs GPUs, but with each weight negated."""
    twin = module._replicate_for_data_parallel()
    for name, x in module.named_children():
        setattr(twin, name, replicated(x))
    for name, x in module._parameters.items():
        if x is None:
            twin._parameters[name] = None
        else:
            setattr(twin, name, -x)
    return twin


@pytest.mark.parametrize("make", [copied, replicated])
def test_a_shallow_copy_has_its_own_weights_and_children(make, launches):
    original, model, _ = twins(mlp(swiglu))
    x = randn(3, 8)
    ours, theirs = (make(make(make(y))) for y in (model, original))  # Copies of copies too.
    assert_same(ours(x), theirs(x))
    assert len(launches) == 2
    ours.act = theirs.act = nn.Tanh()
    assert_same(ours(x), theirs(x))
    assert_same(model(x), original(x))


@pytest.mark.parametrize("family", ["gpt2", "mixtral"])
def test_a_replica_of_a_language_model(family, fused_losses):
    original, model, _ = twins(tiny(family).eval())
    x = tokens(1, 4)
    assert_same(replicated(model)(x, labels=x).loss, replicated(original)(x, labels=x).loss)
    assert len(fused_losses) == 1


@pytest.mark.gpu
def test_data_parallel(launches):
    original, model, _ = twins(mlp(swiglu))
    x = randn(6, 8)
    ours, theirs = (
        nn.DataParallel(y, [0, torch.cuda.device_count() - 1]) for y in (model, original)
    )
    assert_same(step(ours, x), step(theirs, x))
    assert launches


@pytest.mark.parametrize("protocol", [0, 2, pickle.HIGHEST_PROTOCOL])
def test_no_pickle_holds_the_methods_that_copy(protocol):
    _, model, _ = twins(nn.Linear(8, 8))
    assert vars(pickle.loads(pickle.dumps(model, protocol))).keys() == vars(nn.Linear(8, 8)).keys()


def test_a_class_that_copies_itself_is_left():
    class Copies(nn.Linear):
        def __copy__(self):
            twin = object.__new__(Copies)
            vars(twin).update(vars(self))
            return twin

    original, model, handle = twins(Copies(8, 8))
    x = randn(3, 8)
    assert_same(copied(model)(x), copied(original)(x))
    assert "its own shallow copies" in left(handle)
