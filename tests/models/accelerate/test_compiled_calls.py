"""A call of a compiled model does little on the host, and still sees what has changed in it."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import counters

import tritongemm
from tests.models.accelerate.tools import assert_same, mlp, twins
from tests.reference import DEVICE, randn
from tests.weights.making import BF16, shuffled, weight
from tritongemm import QuantizedWeight

WIDTH = 128  # One group of int4.


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (nn.Linear(WIDTH, WIDTH, x) for x in (False, False, True))
        self.act = nn.SiLU()

    def forward(self, x):
        return self.down(self.act(self.gate(x)) * self.up(x))


def stack(layers=1, **options):
    model = nn.Sequential(*(Gated() for _ in range(layers))).to(DEVICE, BF16)
    tritongemm.accelerate(model, **options)
    return model


class Backend:
    """It lists Dynamo's inputs, and those of the graph below that a CUDA graph would copy."""

    def __init__(self):
        self.inputs, self.copied = [], []

    def __call__(self, graph, inputs):
        self.inputs.append(inputs)
        return aot_autograd(fw_compiler=self.below)(graph, inputs)

    def below(self, graph, inputs):
        static = torch._guards.TracingContext.get().fw_metadata.static_input_indices
        self.copied += [x for i, x in enumerate(inputs) if i not in static]
        return torch._functorch.aot_autograd.make_boxed_func(graph)


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()


def guarded_parts_of_forwards(layers):
    seen = []

    def note(guards):
        seen.extend(x for x in guards if "cell_contents" in x.name or "closure" in x.name)
        return [True] * len(guards)

    torch.compiler.reset()
    compiled = torch.compile(stack(layers), backend="eager", options={"guard_filter_fn": note})
    with torch.no_grad():
        compiled(randn(2, WIDTH, dtype=BF16))
    return len(seen)


def test_a_further_like_layer_adds_one_guard_for_each_of_our_forwards_that_runs():
    one, three = guarded_parts_of_forwards(1), guarded_parts_of_forwards(3)
    assert one > 20
    assert three - one <= 2 * len(["the gated layers", "down"])


def test_modules_that_differ_in_one_constant_keep_their_own_forwards():
    def forward(self, x):
        return self.down(self.act(self.gate(x))) * self.limit

    model = nn.Sequential(*(mlp(forward) for _ in range(4)))
    model[2].limit, model[3].act = 2.0, nn.GELU()
    original, model, handle = twins(model)
    x = randn(2, 8)
    for ours in model, torch.compile(model, backend="eager", fullgraph=True):
        assert_same(ours(x), original(x))
    assert "has another" not in str(handle)


def test_undoing_a_wrapped_forward_leaves_a_like_module_alone(launches):
    undone, kept = (nn.Linear(8, 8, device=DEVICE) for _ in range(2))
    handle, _ = tritongemm.accelerate(undone), tritongemm.accelerate(kept)
    undone.forward = lambda x, inner=undone.forward: inner(x)
    compiled, x = torch.compile(undone, backend="eager", fullgraph=True), randn(2, 8)
    compiled(x)
    handle.undo()
    launches.clear()
    undone(x), compiled(x)
    assert not launches
    kept(x)
    assert launches


def test_sharing_keeps_no_module_alive():
    first, _second = stack(), stack()
    reference = weakref.ref(first[0].down)
    del first
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("activations", [None, "fp8"])
def test_a_graph_is_given_packed_tensors_that_stay_in_place(activations, mode):
    model = stack(weights=activations or "int4", activations=activations)
    backend, x = Backend(), randn(2, 3, WIDTH, dtype=BF16)
    with mode():
        assert torch.compile(model, backend=backend, fullgraph=True)(x).equal(model(x))
    assert QuantizedWeight not in map(type, backend.inputs[0])
    assert [y.shape for y in backend.copied] == [x.shape]


def test_a_parameter_outside_any_module_stays_in_place_too():
    w, x = nn.Parameter(weight(16, WIDTH), requires_grad=False), randn(2, WIDTH, dtype=BF16)
    backend = Backend()
    with torch.no_grad():
        compiled = torch.compile(lambda x: tritongemm.linear(x, w), backend=backend, fullgraph=True)
        assert compiled(x).equal(tritongemm.linear(x, w))
    assert [y.shape for y in backend.copied] == [x.shape]


def assign(layer, new):
    layer.weight = nn.Parameter(new, requires_grad=False)


# Each changes a model, given another like it, and has the number of graphs that there then are.
CHANGES = {
    "load": (lambda x, other: x.load_state_dict(other.state_dict()), 1),
    "assign": (lambda x, other: x.load_state_dict(other.state_dict(), assign=True), 1),
    "replace": (lambda x, other: setattr(x[0].up, "weight", other[0].up.weight), 1),
    "data": (lambda x, other: setattr(x[0].up.weight, "data", other[0].up.weight), 1),
    "format": (lambda x, _: assign(x[0].down, weight(WIDTH, WIDTH, format="nf4")), 2),
    "one of a pair": (lambda x, _: assign(x[0].up, weight(WIDTH, WIDTH, format="nf4")), 2),
    "order": (lambda x, _: assign(x[0].down, shuffled(WIDTH, WIDTH)), 2),
    "dense": (lambda x, other: assign(x[0].down, other[0].down.weight.dequantize()), 2),
    "dtype": (lambda x, _: x.half(), 2),
}


@pytest.mark.parametrize(("change", "graphs"), CHANGES.values(), ids=CHANGES)
@torch.no_grad()
def test_weights_may_change_after_compiling(change, graphs):
    model, x = stack(weights="int4"), randn(2, WIDTH, dtype=BF16)
    # After a backend with no name, torch keeps weak references that forbid moving a subclass.
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    earlier, before = counters["stats"]["unique_graphs"], compiled(x)
    change(model, stack(weights="int4"))
    x = x.to(model[0].down.bias.dtype)
    assert compiled(x).equal(model(x)) and not model(x).equal(before)
    assert counters["stats"]["unique_graphs"] - earlier == graphs


@torch.no_grad()
def test_a_weight_may_be_written_to_inside_compiled_code():
    model, other, x = stack(weights="int4"), stack(weights="int4"), randn(2, WIDTH, dtype=BF16)

    def around_a_copy(model):
        before = model(x)
        model[0].down.weight.copy_(other[0].down.weight)
        return torch.stack([before, model(x)])

    expected = around_a_copy(copy.deepcopy(model))
    assert torch.compile(around_a_copy, backend="aot_eager")(model).equal(expected)
    assert model(x).equal(expected[1])


def test_autocast_vectors_and_gradients_are_as_in_eager_code():
    model = stack(weights="int4")
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    x = randn(3, WIDTH, dtype=BF16, grad=True)
    with torch.no_grad():
        assert compiled(x[0]).equal(model(x[0]))
        with torch.autocast(DEVICE, torch.float16):
            assert compiled(x.float()).equal(model(x.float()))
    grads = [torch.autograd.grad(f(x).sum(), x) for f in (compiled, model)]
    torch.testing.assert_close(*grads, rtol=0.02, atol=0.002)


@torch.no_grad()
def test_forward_mode_needs_no_grad_mode():
    model, x = stack(weights="int4")[0].down, randn(2, WIDTH, dtype=BF16)

    def tangent(x):
        return torch.func.jvp(model, (x,), (x,))[1]

    assert torch.compile(tangent, backend="aot_eager", fullgraph=True)(x).equal(tangent(x))


@pytest.mark.parametrize("strict", [False, True])
@torch.no_grad()
def test_an_exported_inference_keeps_its_weights_whole(strict):
    model, x = stack(weights="int4"), randn(2, WIDTH, dtype=BF16)
    torch.compile(model, backend="eager")(x)
    program = torch.export.export(model, (x,), strict=strict)
    assert not program.constants
    assert program.module()(x).equal(model(x))


@pytest.mark.gpu
@torch.no_grad()
def test_cuda_graphs_follow_reloaded_replaced_and_moved_weights():
    model, x = stack(2, weights="int4"), randn(2, WIDTH, dtype=BF16)
    compiled, skips = torch.compile(model, mode="reduce-overhead"), counters["inductor"].copy()
    changes = [CHANGES[name][0] for name in ("load", "assign", "replace", "data")]
    for change in (lambda *_: None), *changes, (lambda x, _: x.cpu().cuda()):
        change(model, stack(2, weights="int4"))
        for _ in range(3):  # A warm-up, the recording and a replay.
            assert compiled(x).equal(model(x))
    assert counters["inductor"]["cudagraph_skips"] == skips["cudagraph_skips"]
