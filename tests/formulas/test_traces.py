"""In a trace, numbers keep Python's meaning and gradients keep torch's."""

import contextlib
import enum
import math
import threading
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from tests.reference import DEVICE, randn
from tritongemm import epilogue


class Kind(enum.IntEnum):
    PLAIN, NEGATED = 0, 1


class OtherKind(enum.IntEnum):
    FIRST, SECOND = 0, 1


class Mode(enum.StrEnum):
    NEGATED = "negated"


@dataclass
class Scale:
    factor: float

    def __call__(self, product, number):
        return product * self.factor * number


@pytest.mark.parametrize(
    ("function", "numbers"),
    [
        (lambda p, n: p * 2**-n, [3, 4]),
        (lambda p, n: p * 1.0 * 10**n, [2, 18]),
        (lambda p, beta: p / (1 - beta), [1 - 1e-8, 0.999999]),
        (lambda p, s: p * s if isinstance(s, float) else -p, [2.0, 3]),
        (lambda p, s: p * {1: 7}.get(s, 2), [1, 3]),
        (lambda p, s: -p if s is Kind.NEGATED else p, list(Kind)),
        (lambda p, n: p * (p.new_ones((), dtype=torch.int64) < n), [2**63 - 1, 0]),
        (lambda p, d: p.abs() ** d / math.sqrt(d), [2, 0.5, 1.7]),
        (lambda p, s: -p if s else p, [np.True_, np.False_]),
        (lambda p, d: p / torch.tensor(d).sqrt(), [4.0, 9.0]),
        (lambda p, s: -p if s is Kind.NEGATED else p, [OtherKind.SECOND, Kind.NEGATED, True]),
        (lambda p, s: -p if isinstance(s, Mode) else p, ["negated", Mode.NEGATED]),
        (lambda p, s: p * math.copysign(2, s), [0.0, -0.0]),
        (lambda p, s: p * s if isinstance(s, np.float32) else p, [2.0, np.float32(2)]),
        (lambda p, s: p if not torch.is_tensor(s) and s == 0 else p * s, [2.0, 0.0, 3.0]),
        (lambda p, s, t=1: s * p - t, [np.float16(0.1), np.int8(3), 1, Fraction(1, 4)]),
        (Scale(2), [3, np.float32(1.5)]),
    ],
)
def test_numbers_mean_what_they_do_in_python(function, numbers):
    a, b, fused = randn(4, 4), randn(4, 4), epilogue(function)
    for number in numbers:
        expected = function(a @ b, float(number) if isinstance(number, Fraction) else number)
        assert_close(fused(a, b, number), expected, rtol=1e-4, atol=1e-5)


LOCAL = threading.local()


@contextlib.contextmanager
def with_a_local():
    LOCAL.is_set = True
    yield
    del LOCAL.is_set


@contextlib.contextmanager
def in_float64():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def inside_no_grad(p):
    with torch.no_grad():
        return -p if torch.is_grad_enabled() or torch.is_inference_mode_enabled() else p + 0


@pytest.mark.parametrize(
    ("function", "state"),
    [
        (lambda p: p if torch.is_grad_enabled() else -p, torch.no_grad),
        (inside_no_grad, torch.inference_mode),
        (
            lambda p: p if torch.is_autocast_enabled(p.device.type) else -p,
            lambda: torch.autocast(DEVICE, torch.bfloat16),
        ),
        (lambda p: (p > 0) * 0.5, in_float64),
        (lambda p: p if hasattr(LOCAL, "is_set") else -p, with_a_local),
    ],
)
def test_it_sees_the_callers_state(function, state):
    a, fused = randn(4, 4, dtype=torch.float64), epilogue(function)
    for context in contextlib.nullcontext, state, contextlib.nullcontext, state:
        with context():
            assert_close(fused(a, a), function(a @ a))


def test_compiled_it_sees_the_callers_grad_mode(launches):
    torch.compiler.reset()
    a, fused = randn(4, 4), epilogue(lambda p: p if torch.is_grad_enabled() else -p)
    compiled = torch.compile(fused, backend="eager", fullgraph=True)
    assert_close(compiled(a, a), a @ a)
    with torch.no_grad():
        assert_close(compiled(a, a), -a @ a)
    assert len(launches) == 2


def test_it_sees_what_its_tensors_are():
    @epilogue
    def fused(p, x, y):
        return p * (1 + (x is y) + 2 * isinstance(x, torch.nn.Parameter)), p.bool() & p.is_meta

    a, x, weight = randn(4, 4), randn(4), torch.nn.Parameter(randn(4))
    for args in (x, weight), (x, x), (weight, x):
        assert_close(fused(a, a, *args), fused.__wrapped__(a @ a, *args))
    on_meta = a.to("meta")
    assert epilogue(lambda p: p.half() if p.is_meta else p)(on_meta, on_meta).dtype == torch.half


def test_a_graph_that_was_traced_without_gradients_stops_them_where_the_function_does():
    def function(p):
        with torch.no_grad():
            gate = p.sigmoid()
        return gate * p * torch.tensor(2.0)

    a, fused = randn(4, 4, grad=True), epilogue(function)
    with torch.no_grad():
        traced = make_fx(lambda x: fused(x, x), tracing_mode="fake")(a)
    assert "aten." not in traced.code  # It has seen nothing of the stand-ins.
    assert_close(*(torch.autograd.grad(y.sum(), a) for y in (traced(a), function(a @ a))))


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated", "ignore::torch.jit.TracerWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_inside_and_around_torchscript(launches):
    @torch.jit.script
    def scripted(x):
        return x * x.sigmoid()

    a, b, fused = randn(4, 4), randn(4, 4), epilogue(lambda p: scripted(p) + 1)
    traced = torch.jit.trace(lambda x: fused(x, x), (a,), check_trace=False)
    launches.clear()
    assert_close((traced(b), fused(b, b)), (F.silu(b @ b) + 1,) * 2)
    assert len(launches) == 2


def test_gradients_stop_where_torchs_do():
    def function(p):
        with torch.no_grad():
            gate = p.sigmoid()
        return p * gate

    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: -grad)

    a, b = randn(4, 4, grad=True), randn(4, 4)
    results = epilogue(function)(a, b), function(a @ b)
    assert_close(*(torch.autograd.grad(y.sum(), a) for y in results))
    # Forward mode goes on under no_grad.
    ways = (lambda x: epilogue(function)(x, b), lambda x: function(x @ b))
    assert_close(*(torch.func.jvp(way, (a.detach(),), (b,)) for way in ways))
    with pytest.raises(NotImplementedError, match=r"autograd\.Function"):
        epilogue(lambda p: Reversed.apply(p))(a, b)


def clamped_behind_autograds_back(p):
    with torch.no_grad():
        p.clamp_(-1, 1)
    return p


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (clamped_behind_autograds_back, "clamp_ under no_grad"),
        (lambda p: p * (2 * p).detach_(), "detach_"),
        (lambda p: -p if p.requires_grad else p, "requires_grad"),
        (lambda p: p.register_hook(torch.neg) and p, "register_hook"),
        (torch.inference_mode()(torch.neg), "inference_mode"),
    ],
)
def test_other_ways_to_shape_a_gradient_are_refused(function, named):
    with pytest.raises(NotImplementedError, match=named):
        epilogue(function)(randn(4, 4, grad=True), randn(4, 4))


def test_compiled_with_numbers_as_options_and_in_place():
    def function(p, bias, slope):
        return F.leaky_relu(p.add_(bias), slope) / math.sqrt(slope)

    torch.compiler.reset()
    a, b, bias = randn(4, 4), randn(4, 4), randn(4)
    compiled = torch.compile(epilogue(function), backend="aot_eager", fullgraph=True)
    for slope in 0.1, 0.2, 0.3:
        assert_close(compiled(a, b, bias, slope), function(a @ b, bias, slope))


def test_integer_epilogues_are_tuned(timings, caplog):
    a, ids = randn(64, 16), torch.arange(64, device=randn().device)
    epilogue(lambda p, i, j, n: p * (i // n == j // n))(a, a.T, ids[:, None], ids, 4)
    epilogue(lambda p: (p * 0 - 258).short())(a, a.T)
    assert len(timings) == 2
    assert "wrong" not in caplog.text
