"""A trace holds only while what the function read does."""

import copy
import functools
import gc
import math
import pickle
import weakref
from contextvars import ContextVar
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests.formulas import functions
from tests.reference import randn
from tritongemm import epilogue

SETTINGS = SimpleNamespace(scale=np.float32(2), table={"shift": 1.0})
SHARED = SimpleNamespace()


def helper(x):
    return x * SETTINGS.scale + SETTINGS.table["shift"]


class Tail(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.cap, self.function = 2.0, torch.tanh
        self.last = torch.nn.Sequential(torch.nn.LeakyReLU(0.1))
        self.fused = epilogue(self.forward)

    def capped(self, x):
        return self.function(x / self.cap)

    def forward(self, product):
        return self.last(helper(self.capped(product)) * (3 if self.training else -1))


def test_changes_anywhere_that_it_reads(monkeypatch):
    a, b, tail = randn(4, 4), randn(4, 4), Tail()
    for change in [
        lambda: None,
        lambda: setattr(tail, "cap", 5.0),
        lambda: setattr(tail, "function", torch.sin),
        tail.eval,
        lambda: setattr(tail.last[0], "negative_slope", 0.5),
        lambda: monkeypatch.setattr(SETTINGS, "scale", np.float32(3)),
        lambda: monkeypatch.setitem(SETTINGS.table, "shift", -1.0),
    ]:
        change()
        assert_close(tail.fused(a, b), tail(a @ b))


def test_an_unchanged_function_is_traced_once_and_its_owner_can_be_freed(monkeypatch):
    a, tail = randn(4, 4), Tail()
    tail.fused(a, a)
    monkeypatch.setattr("tritongemm.formulas.tracing.trace", None)
    tail.fused(a, a)
    reference = weakref.ref(tail)
    del tail
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_its_owner_reads_the_copy(copied):
    a, tail = randn(4, 4), Tail()
    before = tail.fused(a, a)
    twin = copied(tail)
    twin.cap = 7.0
    assert_close(twin.fused(a, a), twin(a @ a))
    assert_close(tail.fused(a, a), before)


def times(x, settings):
    return x * settings.scale


class Base(torch.nn.Module):
    def forward(self, product):
        return product * self.scale


class Child(Base):
    def forward(self, product):
        return super().forward(product)


class Computed:
    @property
    def twice(self):
        return 2 * self.scale


class Endless(dict):
    """As some libraries' configs are: whatever is missing is another of its kind."""

    def __getattr__(self, name):
        return self.get(name, Endless())


class Aliased:
    """As transformers' configs are."""

    def __getattribute__(self, name):
        return super().__getattribute__({"alias": "scale"}.get(name, name))


def with_a_global(product):
    return product * SHARED.scale


def with_an_import(product):
    from tests.formulas.test_recording import SHARED as shared

    return product * shared.scale


def with_an_inner_function(product):
    return product * (lambda: SHARED.scale)()


def with_a_default(product, settings=SHARED):
    return product * settings.scale


def ways_to_read_a_value():
    """By name: a function of the product, and one that sets the value."""
    settings, child, computed = SimpleNamespace(), Child(), Computed()
    layers = torch.nn.ModuleList([torch.nn.LeakyReLU()])
    table, array, members = dict.fromkeys(range(100)), np.ones(2), set()
    config, variable = Endless(), ContextVar("variable", default=0)
    aliased, hooked = Aliased(), torch.nn.Identity()
    cached = functools.cache(lambda: settings)

    def scale_of(x):
        return lambda value: setattr(x, "scale", value)

    def with_a_keyword(product, *, given=settings):
        return product * given.scale

    def through_a_list(product):
        values = [product]
        values.append(values[0] * settings.scale)
        return sum(values)

    return {
        "global": (with_a_global, scale_of(SHARED)),
        "import": (with_an_import, scale_of(SHARED)),
        "inner function": (with_an_inner_function, scale_of(SHARED)),
        "default": (with_a_default, scale_of(SHARED)),
        "local list": (through_a_list, scale_of(settings)),
        "alias": (lambda p: p * aliased.alias, scale_of(aliased)),
        "cached getter": (lambda p: p * cached().scale, scale_of(settings)),
        "forward hook": (
            hooked,
            lambda value: hooked.register_forward_hook(lambda _, __, y: y * value),
        ),
        "argument of a helper": (lambda p: times(p, settings), scale_of(settings)),
        "result of a helper": (lambda p: p * (lambda: settings)().scale, scale_of(settings)),
        "keyword default": (with_a_keyword, scale_of(settings)),
        "parent class": (child, scale_of(child)),
        "property": (lambda p: p * computed.twice, scale_of(computed)),
        "module in a list": (
            lambda p: layers[0](p),
            lambda value: setattr(layers[0], "negative_slope", value),
        ),
        "module replaced": (
            lambda p: layers[0](p),
            lambda value: layers.__setitem__(0, torch.nn.LeakyReLU(value)),
        ),
        "attribute as item": (lambda p: p * config.scale, lambda value: config.update(scale=value)),
        "large dict": (lambda p: p * table[99], lambda value: table.update({99: value})),
        "array": (lambda p: p * array[0], array.fill),
        "set": (lambda p: -p if 3.0 in members else p, members.add),
        "context variable": (lambda p: p * variable.get(), variable.set),
    }


@pytest.mark.parametrize("name", ways_to_read_a_value())
def test_each_way_to_read_a_value(name, monkeypatch):
    function, set_value = ways_to_read_a_value()[name]
    a, fused = randn(4, 4), epilogue(function)
    for value in 2.0, 3.0:
        set_value(value)
        assert_close(fused(a, a), function(a @ a))
    monkeypatch.setattr("tritongemm.formulas.tracing.trace", None)
    fused(a, a)


def test_the_callers_modes_cause_no_new_trace(monkeypatch):
    def function(product):
        with torch.no_grad():
            gate = helper(product)
        return gate * product

    a, fused = randn(4, 4), epilogue(function)
    fused(a, a)
    monkeypatch.setattr("tritongemm.formulas.tracing.trace", None)
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            assert_close(fused(a, a), function(a @ a))


def test_a_function_of_its_arguments_alone_is_not_run_again(monkeypatch):
    a, bias, fused = randn(4, 4), randn(4), epilogue(functions.capped)
    monkeypatch.setattr("tritongemm.formulas.tracing.recording.Recording.is_repeated_by", None)
    for cap in 2.0, 3.0:
        assert_close(fused(a, a, bias, cap), functions.capped(a @ a, bias, cap))


class Holder:
    @epilogue
    def doubled(product):
        return 2 * product


def test_one_in_a_class_body_is_pickled_by_name():
    assert pickle.loads(pickle.dumps(Holder.doubled)) is Holder.doubled


def with_a_graph_break(product, value):
    torch._dynamo.graph_break()
    return product * value


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize(
    ("function", "kind"),
    [
        (torch.mul, int),
        (lambda p, value: value - p, float),
        (lambda p, value: F.leaky_relu(p, negative_slope=math.sqrt(value)), int),
        (lambda p, value: p * torch.tensor(value), float),
        (torch.mul, np.float32),
        (lambda p, value: p * float(value), np.float32),
        (with_a_graph_break, int),
    ],
)
def test_compiled_closures_never_share_a_value(function, kind, backend, launches):
    """From its second value on, Dynamo would rather not guard a number."""

    def closure(value):
        return lambda product: function(product, value)

    torch.compiler.reset()
    a, is_whole = randn(4, 4), function is not with_a_graph_break and kind is not np.float32
    for value in map(kind, (2, 3, 4)):
        launches.clear()
        compiled = torch.compile(epilogue(closure(value)), backend=backend, fullgraph=is_whole)
        assert_close(compiled(a, a), function(a @ a, value))
        assert launches


@pytest.mark.parametrize("name", ["global", "module replaced", "large dict", "parent class"])
def test_compiled_code_that_writes_what_it_reads(name, launches):
    function, set_value = ways_to_read_a_value()[name]
    a, fused = randn(4, 4), epilogue(function)

    @torch.compile(backend="aot_eager")
    def model(a, value):
        set_value(value)
        return fused(a, a)

    torch.compiler.reset()
    set_value(1.0)
    for value in 2.0, 3.0, 3.0, 2.0:
        launches.clear()
        assert_close(model(a, value), function(a @ a))
        assert launches


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_other_writes_keep_the_graph_whole(mode, launches):
    @epilogue
    def fused(product, bias, *, scale):
        with torch.no_grad():
            gate = product.sigmoid()
        return gate * product.add_(bias) * torch.tensor(scale, device=product.device), product > 0

    @torch.compile(backend="aot_eager", fullgraph=True)
    def model(a, bias):
        cache.append(a)
        return fused(a, a, bias, scale=2.0)

    torch.compiler.reset()
    a, bias, cache = randn(4, 4), randn(4), []
    with mode():
        assert_close(model(a, bias), fused.__wrapped__(a @ a, bias, scale=2.0))
    assert len(launches) == len(cache) == 1


def test_compiled_inside_a_checkpoint():
    settings = SimpleNamespace()

    def function(product, bias):
        return times(product.sin(), settings) + bias

    torch.compiler.reset()
    a, bias, fused = randn(4, 4, grad=True), randn(4), epilogue(function)

    @torch.compile(backend="aot_eager", fullgraph=True)
    def model(a):
        return checkpoint(fused, a, a, bias, use_reentrant=False)

    for settings.scale in 2, 3, 4:
        results = model(a), function(a @ a, bias)
        assert_close(*((y, torch.autograd.grad(y.sum(), a)) for y in results))
