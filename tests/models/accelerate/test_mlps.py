"""Plain torch modules: what is fused, and what only looks as if it could be."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tritongemm
from tests.models.accelerate.tools import assert_same, changed, left, mlp, step, twins
from tests.reference import DEVICE, randn

SCALE = 1.0
SEEN = []
ACT = F.silu


def swiglu(self, x):
    return self.down(self.act(self.gate(x)) * self.up(x))


def up_first(self, x):
    up = self.up(x)
    gate = self.gate(x)
    return self.down(up * (gate * F.sigmoid(gate)))


def packed(self, x):
    up, gate = self.both(x).chunk(2, dim=-1)
    return self.down(F.gelu(gate) * up)


def spelt_out(self, x):
    h = self.gate(x)
    return self.down(0.5 * h * (1 + torch.erf(h / math.sqrt(2))))


def with_dropout(self, x):
    return self.down(F.dropout(F.relu(self.gate(x)), 0.5, self.training, inplace=False))


def clamped_after(self, x):
    return self.down((self.act(self.gate(x)) * self.up(x)).clamp(max=self.limit))


def switched(self, x):
    gate = self.gate(x)
    if self.is_clamped:
        gate = gate.clamp(max=self.limit)
    return self.down(self.act(gate) * self.up(x))


FUSED = {
    swiglu: "gated layers with silu",
    up_first: "gated layers with silu",
    packed: "gated layers with gelu",
    spelt_out: "layer with gelu",
    with_dropout: "layer with relu",
    clamped_after: "gated layers with silu",
    switched: "gated layers with silu",
}


def clamped(self, x):
    return self.down(self.act(self.gate(x).clamp(max=1e4)) * self.up(x))


def clamped_by_relu(self, x):
    h = self.gate(x)
    return self.down(F.silu(h - F.relu(h - 1e4)))


def nearly_silu(self, x):
    h = self.gate(x)
    return self.down(h * torch.sigmoid(1.001 * h))


def used_twice(self, x):
    h = self.gate(x)
    return self.down(F.silu(h) + h)


def other_gradient(self, x):
    h = self.gate(x)
    return self.down(h * torch.sigmoid(h.detach()))


def split_by_position(self, x):
    gate, up = self.both(x).chunk(2, dim=1)
    return F.silu(gate) * up


def reads_a_global(self, x):
    return self.down(F.silu(SCALE * self.gate(x)))


def keeps_a_value(self, x):
    self.last = F.silu(self.gate(x))
    return self.down(self.last)


def logs_a_value(self, x):
    SEEN.append(1)
    return self.down(F.silu(self.gate(x)))


def reads_a_flag(self, x):
    h = self.down(F.silu(self.gate(x)))
    return h if torch.is_grad_enabled() else -h


def reads_the_dtype(self, x):
    h = self.down(F.silu(self.gate(x)))
    return h if x.dtype is torch.float32 else -h


def reads_the_rank(self, x):
    return self.down(F.silu(self.gate(x))) if x.dim() == 3 else x


def without_gradient(self, x):
    with torch.no_grad():
        h = F.silu(self.gate(x))
    return self.down(h) + x


def draws_a_number(self, x):
    return self.down(F.silu(self.gate(x))) * torch.rand(()).item()


def sliced(self, x):
    return F.relu(self.both(x)[..., :30])


def first_rows(self, x):
    return F.silu(self.gate(x)[:64])


def rounded_by_a_sum(self, x):
    return F.relu((self.gate(x) + 1e4) - 1e4)


def looks_up_the_rank(self, x):
    return F.relu(self.gate(x)) * (2 if x.dim() in {2, 3} else 1)


def compares_children(self, x):
    return F.relu(self.gate(x)) * (2 if self.up == self.up else 1)


def reads_its_class(self, x):
    return F.relu(self.gate(x)) * (2 if self.__class__.__name__ == "MLP" else 1)


def fills_a_default(self, x, seen=SEEN):
    seen.append(1)
    return F.relu(self.gate(x))


def calls_a_global(self, x):
    return ACT(self.gate(x))


LEFT = [
    *(clamped, clamped_by_relu, nearly_silu, used_twice, other_gradient, split_by_position),
    *(sliced, first_rows, rounded_by_a_sum),
    *(reads_a_global, keeps_a_value, logs_a_value, reads_a_flag, reads_the_dtype, reads_the_rank),
    *(without_gradient, draws_a_number, looks_up_the_rank, compares_children, reads_its_class),
    *(fills_a_default, calls_a_global),
]


@pytest.mark.parametrize("forward", FUSED, ids=lambda x: x.__name__)
def test_fused(forward, launches):
    original, model, handle = twins(mlp(forward))
    assert f"  {FUSED[forward]}\n" in changed(handle)
    x = 3 * randn(2, 4, 8)
    assert_same(step(model, x), step(original, x))
    launches.clear()
    assert_same(model.eval()(x), original.eval()(x))
    assert len(launches) == 2


@pytest.mark.parametrize("forward", LEFT, ids=lambda x: x.__name__)
def test_left_alone(forward):
    original, model, handle = twins(mlp(forward))
    assert "its layers are not fused" in left(handle)
    assert "layer with" not in changed(handle) and "gated" not in changed(handle)
    x = 3 * randn(2, 4, 8)
    torch.manual_seed(1)
    ours = model(x)
    torch.manual_seed(1)
    assert_same(ours, original(x))


@pytest.mark.parametrize("settings", [{"bias": True}, {"up_outputs": 1}], ids=str)
def test_a_pair_that_has_no_gated_kernel_still_fuses_its_activation(settings):
    original, model, handle = twins(mlp(swiglu, **settings))
    assert "layer with silu" in changed(handle)
    x = randn(4, 8)
    assert_same(step(model, x), step(original, x))


def test_sequential(launches):
    layers = nn.Linear(8, 16), nn.ReLU(inplace=True), nn.Linear(16, 16), nn.GELU()
    original, model, _ = twins(nn.Sequential(*layers, nn.Dropout(inplace=True), nn.BatchNorm1d(16)))
    x = randn(6, 8)
    assert_same(step(model, x), step(original, x))
    assert_same(model.state_dict(), original.state_dict())
    for sequence in model, original:
        sequence.insert(1, nn.Softplus())
    assert_same(step(model, x), step(original, x))
    assert launches


def test_a_list_of_layers():
    class Stack(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))

        def forward(self, x, mask=None):
            for layer in self.layers[:-1]:
                x = layer(x).relu()
            return self.layers[-1](x if mask is None else x * mask)

    original, model, handle = twins(Stack())
    assert "layer with relu" in changed(handle)
    x, mask = randn(4, 8), randn(4, 8)
    assert_same(model(x=x), original(x))
    assert_same(model(x, mask), original(x, mask))


class Negated(nn.Module):
    def forward(self, x):
        return -x


class NegatedCall(nn.SiLU):
    def __call__(self, x):
        return -super().__call__(x)


class NegatedWeight(nn.Linear):
    weight = property(lambda self: -self._parameters["weight"])


CHANGES = {
    "attribute": lambda x: setattr(x, "is_clamped", True),
    "activation": lambda x: setattr(x, "act", nn.Tanh()),
    "bias": lambda x: setattr(x.up, "bias", nn.Parameter(torch.ones(16, device=DEVICE))),
    "forward hook": lambda x: x.gate.register_forward_hook(lambda _, __, y: y + 1),
    "pre-hook": lambda x: x.act.register_forward_pre_hook(lambda _, args: 2 * args[0]),
    "backward hook": lambda x: x.up.register_full_backward_hook(lambda _, g, __: (2 * g[0],)),
    "parametrisation": lambda x: nn.utils.parametrize.register_parametrization(
        x.gate, "weight", Negated()
    ),
    "pruning": lambda x: pytest.importorskip("torch.nn.utils.prune").l1_unstructured(
        x.up, "weight", 0.5
    ),
    "own call": lambda x: setattr(x, "act", NegatedCall()),
    "weight property": lambda x: setattr(x.down, "__class__", NegatedWeight),
    "borrowed forward": lambda x: setattr(x.up, "forward", x.gate.forward),
    "wrapped forward": lambda x: setattr(x.up, "forward", lambda y, f=x.up.forward: -f(y)),
}


@pytest.mark.parametrize("is_first", [True, False], ids=["before", "after"])
@pytest.mark.parametrize("change", CHANGES)
def test_changes_to_the_module_take_effect(change, is_first):
    original, model = mlp(switched).to(DEVICE), mlp(switched).to(DEVICE)
    model.load_state_dict(original.state_dict())
    x = 3 * randn(4, 8)
    before = step(original, x)[1]
    CHANGES[change](original)
    for action in [CHANGES[change], tritongemm.accelerate][:: 1 if is_first else -1]:
        action(model)
    assert_same(step(model, x), step(original, x))
    assert not torch.allclose(step(original, x)[1], before)


def test_a_global_hook_sees_every_call():
    _, model, _ = twins(mlp(swiglu))
    called = []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: called.append(module)):
        model(randn(4, 8))
    assert called == [model.gate, model.act, model.up, model.down, model]


def test_spectral_norm_iterates_once_in_each_call():
    model = mlp(swiglu)
    nn.utils.parametrizations.spectral_norm(model.gate, n_power_iterations=1)
    model.gate.parametrizations.weight[0]._v.normal_()
    original, model, _ = twins(model)
    x = randn(4, 8)
    assert_same(model(x), original(x))
    assert_same(model.state_dict(), original.state_dict())


def changes_its_input(self, x):
    first = self.gate(x)
    x.relu_()
    return first, self.up(x)


def has_a_child_change_its_input(self, x):
    first = self.gate(x)
    self.act(x)
    return first, self.up(x)


@pytest.mark.parametrize("forward", [changes_its_input, has_a_child_change_its_input])
def test_an_input_that_changes_between_two_layers(forward, launches):
    """Inference mode counts no versions, so nothing could notice the change afterwards."""
    model = mlp(forward)
    model.act = nn.ReLU(inplace=True)
    original, model, _ = twins(model)
    with torch.inference_mode():
        x = randn(32, 8)
        assert_same(model(x.clone()), original(x.clone()))
    assert len(launches) == 2


def test_a_child_that_fills_a_list_for_the_forward():
    class Recorded(nn.Module):
        def forward(self, x, seen):
            seen.append(x)

    def forward(self, x):
        seen = []
        self.act(F.relu(self.gate(x)), seen)
        return seen

    model = mlp(forward)
    model.act = Recorded()
    original, model, _ = twins(model)
    x = randn(4, 8)
    assert_same(model(x), original(x))


@pytest.mark.gpu
def test_autocast_widens_a_formula_with_a_power():
    def forward(self, x):
        h = self.gate(x)
        return 0.5 * h * (1 + torch.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * h**3)))

    original, model, handle = twins(mlp(forward))
    x = randn(4, 8)
    with torch.autocast("cuda", torch.float16):
        torch.testing.assert_close(model(x), original(x), rtol=2**-8, atol=2**-8)
    assert "layer with gelu_tanh" in changed(handle)


@pytest.mark.parametrize("training", [True, False])
def test_torchs_encoder(training):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).train(training)
    original, model, handle = twins(layer)
    x = randn(2, 3, 8)
    assert_same(step(model, x), step(original, x))
    assert "self_attn" in left(handle)
    assert "out_proj" not in changed(handle)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_scripted_and_lazy_modules_are_left():
    scripted = torch.jit.script(nn.Sequential(nn.Linear(8, 8), nn.ReLU()))
    model = nn.Sequential(nn.Linear(8, 8), scripted, nn.LazyLinear(4)).to(DEVICE)
    handle = tritongemm.accelerate(model)
    assert "not a Python method" in left(handle) and "not been initialised" in left(handle)
    assert model(randn(3, 8)).shape == (3, 4)
