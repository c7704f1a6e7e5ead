"""What `accelerate()` leaves as it was, its report, and undoing it."""

import copy
import inspect
import pickle
from types import MethodType

import pytest
import torch
from torch import nn

import tritongemm
from tests.models.accelerate.test_logits import Model, usual
from tests.models.accelerate.tools import assert_same, changed, left, step, tiny, tokens, twins
from tests.reference import DEVICE, python, randn


def small():
    return nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8)).to(DEVICE)


def snapshot(model):
    return [(x, type(x), dict(vars(x))) for x in model.modules()]


def test_parameters_names_and_tying_stay():
    model = tiny("llama", tie_word_embeddings=True)

    def described():
        parameters = model.named_parameters(remove_duplicate=False)
        return (
            [(name, id(x), x.data_ptr(), x.grad) for name, x in parameters],
            list(model.state_dict()),
            [type(x) for x in model.modules()],
            inspect.signature(model.forward),
        )

    before, values = described(), copy.deepcopy(model.state_dict())
    tritongemm.accelerate(model)
    assert described() == before
    torch.testing.assert_close(model.state_dict(), values, rtol=0, atol=0)


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.device("meta")]
)
def test_the_users_state_neither_matters_nor_changes(mode):
    model, called = tiny("mixtral"), []
    model.model.layers[0].mlp.experts.act_fn.register_forward_hook(lambda *_: called.append(1))
    model.lm_head.register_forward_hook(lambda *_: called.append(1))
    expected = str(tritongemm.accelerate(copy.deepcopy(model)))
    state, rows = torch.get_rng_state(), len(tritongemm.stats())
    with mode():
        assert str(tritongemm.accelerate(model)) == expected
    assert torch.get_rng_state().equal(state)
    assert len(tritongemm.stats()) == rows
    assert not called


def test_a_model_whose_weights_come_later(launches):
    original, model = small(), small().to("meta")
    assert "layer with gelu" in changed(tritongemm.accelerate(model))
    model.load_state_dict(original.state_dict(), assign=True)
    x = randn(4, 8)
    assert_same(step(model, x), step(original, x))
    assert launches


def test_report():
    model = tiny("llama", num_hidden_layers=3)
    handle = tritongemm.accelerate(model, loss=False)
    lines = [" ".join(line.split()) for line in str(handle).splitlines()]
    assert "model.layers.*.mlp (3) gated layers with silu" in lines
    assert lines[-1] == "lm_head its loss is not fused: loss=False"
    model.model.layers[1].mlp.up_proj.register_forward_hook(print)
    assert "model.layers.1.mlp" in left(handle)
    assert "up_proj has hooks" in left(handle)


def test_the_report_tells_what_became_of_the_loss(fused_losses):
    model, x = tiny("llama"), tokens(1, 2)
    handle = tritongemm.accelerate(model)

    def call(model=model, **inputs):
        with torch.no_grad():
            model(x, **inputs)
        return left(handle)

    assert "no call so far has had labels" in call()
    assert "with its loss" not in call(labels=x)
    with torch.inference_mode():
        assert "with its loss" not in call(copy.deepcopy(model), labels=x)
        assert "inference mode" in call(labels=x)

    # TRL's trainers wrap the forward, and take the loss themselves.
    ours = model.forward
    model.forward = lambda x, labels, own_loss=False: ours(x, labels=None if own_loss else labels)
    assert "another library has replaced its forward" in call(labels=x, own_loss=True)
    assert "with its loss" not in call(labels=x)
    assert len(fused_losses) == 2


def test_the_report_tells_of_compiling(fused_losses):
    _, model, handle = twins(Model(usual))
    x = tokens()
    torch.compiler.reset()
    torch.compile(model, backend="eager", fullgraph=True)(x, x)
    assert "torch.compile" in left(handle) and "with its loss" not in changed(handle)
    assert not fused_losses
    model(x, x)
    assert "torch.compile" in left(handle) and "with its loss" in changed(handle)


def unwrap(model):
    """As accelerate's `unwrap_model(keep_fp32_wrapper=False)` does."""
    model.forward = MethodType(inspect.unwrap(model.forward), model)


def renew_a_layer(model):
    model.model.layers[0].mlp.up_proj = nn.Linear(16, 32, bias=False, device=DEVICE)


@pytest.mark.parametrize(
    ("change", "lost", "reason"),
    [
        (unwrap, "with its loss", "its own forward was put back"),
        (lambda x: x.resize_token_embeddings(32), "with its loss", "lm_head was replaced"),
        (renew_a_layer, "gated layers", "up_proj was replaced"),
    ],
)
def test_a_second_call_restores_what_was_lost(change, lost, reason, fused_losses, torch_products):
    model, x = tiny("llama"), tokens(1, 2)
    first = tritongemm.accelerate(model)
    change(model)
    assert lost not in changed(first) and reason in left(first)
    second = tritongemm.accelerate(model)
    with torch.no_grad():
        model(x, labels=x)
        with torch_products() as by_torch:
            model(x)
    assert lost in changed(second) and "taken over" in left(first)
    assert fused_losses and not by_torch
    first.undo()
    second.undo()
    assert not any("forward" in vars(module) for module in model.modules())


def test_a_second_call_restores_the_loss_under_a_trainers_wrapper(fused_losses):
    _, model, first = twins(Model(usual))
    model.forward = torch.autocast(DEVICE, enabled=False)(model.forward)
    model.head = nn.Linear(16, 32, device=DEVICE)
    second = tritongemm.accelerate(model)
    x = tokens()
    model(x, x)
    assert fused_losses and "with its loss" in changed(first)
    assert "accelerated already" in left(second) and "another library" not in left(second)


def test_undo(launches):
    model = tiny("mixtral")
    before = snapshot(model)
    handle = tritongemm.accelerate(model)
    assert snapshot(model) != before
    handle.undo()
    handle.undo()
    assert snapshot(model) == before
    x = tokens()
    model(x, labels=x).loss.backward()
    assert not launches


def test_undo_under_another_librarys_wrapper(launches):
    _, model, handle = twins(nn.Linear(8, 8))
    model.forward = wrapper = lambda x, inner=model.forward: inner(x)
    handle.undo()
    model(randn(4, 8))
    assert model.forward is wrapper
    assert not launches


def test_a_second_call_does_no_harm(launches):
    model = small()
    before = snapshot(model)
    first = tritongemm.accelerate(model)
    once = snapshot(model)
    second = tritongemm.accelerate(model)
    assert "accelerated already" in left(second)
    second.undo()
    assert snapshot(model) == once
    first.undo()
    assert snapshot(model) == before


def test_a_failure_halfway_changes_nothing():
    class Frozen(nn.Linear):
        def __setattr__(self, name, value):
            if name == "forward":
                raise AttributeError("frozen")
            super().__setattr__(name, value)

    model = nn.Sequential(nn.Linear(8, 8), Frozen(8, 8))
    before = snapshot(model)
    with pytest.raises(AttributeError, match="frozen"):
        tritongemm.accelerate(model)
    assert snapshot(model) == before


def test_a_deep_copy_is_accelerated_and_has_its_own_weights(launches):
    original, model, handle = twins(small())
    twin = copy.deepcopy(model)
    handle.undo()
    nn.init.zeros_(model[0].weight)
    x = randn(4, 8)
    assert_same(twin(x), original(x))
    assert len(launches) == 2


def test_a_pickle_holds_the_plain_model(launches):
    original, model, _ = twins(small())
    data = pickle.dumps(model)
    assert b"tritongemm" not in data
    loaded, x = pickle.loads(data), randn(4, 8)
    assert_same(loaded(x), original(x))
    tritongemm.accelerate(loaded)
    assert_same(loaded(x), original(x))
    assert len(launches) == 2


def test_bad_arguments():
    with pytest.raises(TypeError, match="Module, not OrderedDict"):
        tritongemm.accelerate(small().state_dict())
    with pytest.raises(TypeError, match="loss must be True or False"):
        tritongemm.accelerate(small(), loss="no")


def test_a_bad_input_gets_the_usual_kind_of_error():
    _, model, _ = twins(small())
    with pytest.raises(RuntimeError, match="inner sizes"):
        model(randn(4, 7))
    with pytest.raises(TypeError):
        model[0](x=randn(4, 8))


def test_transformers_is_not_imported():
    code = "tritongemm.accelerate(torch.nn.Linear(2, 2)); assert 'transformers' not in sys.modules"
    python("-c", f"import sys, torch, tritongemm; {code}")
