"""Derivatives, transforms and autocast, against torch's."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import func
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import tritongemm
from tests.reference import ACTIVATIONS, DEVICE, assert_right, randn, spread_groups


def doubles(*shapes, grad=True):
    return tuple(randn(*shape, dtype=torch.float64, grad=grad) for shape in shapes)


def addmm(library):
    return lambda c, a, b: library.addmm(c, a, b, alpha=0.5, beta=-2)


def fused(name, shapes):
    def ours(x, weight, bias, residual=None):
        return tritongemm.linear(x, weight, bias, activation=name, residual=residual)

    def theirs(x, weight, bias, residual=0):
        return ACTIVATIONS[name](F.linear(x, weight, bias)) + residual

    return ours, theirs, shapes


ENDS = torch.tensor([1, 4], dtype=torch.int32, device=DEVICE)
CASES = {
    "addmm": (addmm(tritongemm), addmm(torch), [(2,), (3, 4), (4, 2)]),
    "baddbmm": (tritongemm.baddbmm, torch.baddbmm, [(3, 1), (2, 3, 4), (2, 4, 2)]),
    "linear": (tritongemm.linear, F.linear, [(2, 3, 4), (5, 4), (5,)]),
    "broadcast": (tritongemm.matmul, torch.matmul, [(2, 1, 3, 4), (2, 4, 2)]),
    "shared left": (tritongemm.matmul, torch.matmul, [(3, 4), (2, 4, 2)]),
    "gelu": fused("gelu", [(2, 3, 4), (5, 4), (5,), (3, 5)]),
    "relu": fused("relu", [(3, 4), (5, 4), (5,)]),
    "residual": fused(None, [(4,), (5, 4), (5,), (5,)]),
    "gated": (
        tritongemm.gated_linear,
        lambda x, gate, up: F.silu(x @ gate.T) * (x @ up.T),
        [(2, 3, 4), (5, 4), (5, 4)],
    ),
    "grouped": (
        lambda a, b: tritongemm.grouped_mm(a, b, offs=ENDS),
        lambda a, b: torch.matmul(*spread_groups(a, b, ENDS)),
        [(5, 4), (2, 4, 3)],
    ),
    "vector": (tritongemm.matmul, torch.matmul, [(4,), (2, 4, 3)]),
}
EACH_CASE = pytest.mark.parametrize(("ours", "theirs", "shapes"), CASES.values(), ids=CASES)


@EACH_CASE
def test_first_and_second_derivatives(ours, theirs, shapes, launches):
    args = doubles(*shapes)

    def derivatives(function):
        first = torch.autograd.grad(function(*args).sin().sum(), args, create_graph=True)
        return first, torch.autograd.grad(sum(x.square().sum() for x in first), args)

    assert_close(derivatives(ours), derivatives(theirs))
    assert len(launches) >= 9


TRANSFORMS = {
    "grad": lambda f, args: func.grad(lambda xs: f(*xs).sin().sum())(args),
    "jvp": lambda f, args: func.jvp(f, args, tuple(x.cos() for x in args)),
    "jvp of one": lambda f, args: func.jvp(lambda x: f(x, *args[1:]), args[:1], args[:1]),
    "vmap": lambda f, args: func.vmap(f, -1)(*(torch.stack([x, x.cos()], -1) for x in args)),
    "vmap of first": lambda f, args: func.vmap(lambda x: f(x, *args[1:]))(
        torch.stack([args[0], args[0].cos()])
    ),
    "vmap of grad": lambda f, args: func.vmap(func.grad(lambda x: f(*args[:-1], x).sin().sum()))(
        torch.stack([args[-1], args[-1].cos()])
    ),
    "jvp of grad": lambda f, args: func.jvp(
        func.grad(lambda xs: f(*xs).sin().sum()), (args,), (args,)
    ),
    "jvp of jvp": lambda f, args: func.jvp(lambda *xs: func.jvp(f, xs, xs)[1], args, args),
    "grad of jvp": lambda f, args: func.grad(lambda xs: func.jvp(f, xs, xs)[1].sin().sum())(args),
}


@EACH_CASE
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_func_transforms(ours, theirs, shapes, transform, launches):
    args = doubles(*shapes, grad=False)
    assert_close(transform(ours, args), transform(theirs, args))
    assert launches


@pytest.mark.parametrize("name", ["grad", "jvp", "vmap"])
@pytest.mark.parametrize("case", ["linear", "gelu", "relu", "gated"])
def test_func_transforms_compiled(case, name, launches):
    torch.compiler.reset()
    ours, theirs, shapes = CASES[case]
    args, transform = doubles(*shapes, grad=False), TRANSFORMS[name]
    compiled = torch.compile(lambda xs: transform(ours, xs), backend="aot_eager", fullgraph=True)
    assert_close(compiled(args), transform(theirs, args))
    assert launches


@EACH_CASE
def test_forward_ad(ours, theirs, shapes):
    with forward_ad.dual_level():
        args = [forward_ad.make_dual(x, x.cos()) for x in doubles(*shapes, grad=False)]
        assert_close(*(forward_ad.unpack_dual(f(*args)).tangent for f in (ours, theirs)))


def test_forward_ad_compiled():
    ours, theirs, shapes = CASES["gelu"]

    def tangent(function, args):
        with forward_ad.dual_level():
            duals = [forward_ad.make_dual(x, x.cos()) for x in args]
            return forward_ad.unpack_dual(function(*duals)).tangent

    args = doubles(*shapes, grad=False)
    compiled = torch.compile(lambda xs: tangent(ours, xs), backend="aot_eager", fullgraph=True)
    assert_close(compiled(args), tangent(theirs, args))


@pytest.mark.parametrize("loss", [torch.sum, lambda y: torch.cat([y, y], 1).square().sum()])
@pytest.mark.parametrize("transposed", [False, True])
def test_gradients_have_torchs_layout(loss, transposed):
    a, b = doubles((6, 6), (6, 6))
    args = (a.T, b.T) if transposed else (a, b)
    ours, theirs = (torch.autograd.grad(loss(f(*args)), args) for f in (tritongemm.mm, torch.mm))
    assert_close(ours, theirs, check_stride=True)


def test_a_layer_is_three_launches_and_no_copy(launches):
    x, weight, grad = randn(2, 16, 32, grad=True), randn(48, 32, grad=True), randn(2, 16, 48)
    tritongemm.linear(x, weight).backward(grad)  # Plans, which also uses torch.
    x.grad = weight.grad = None
    launches.clear()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        tritongemm.linear(x, weight).backward(grad)
    assert launches == ["general"] * 3
    assert not {"aten::clone", "aten::mm"} & {event.name for event in profile.events()}


def test_only_what_is_needed_is_saved():
    x, frozen = randn(4, 8, grad=True), randn(8, 2)
    hidden = x * 2
    result, reference = tritongemm.matmul(hidden, frozen), weakref.ref(hidden)
    del hidden
    assert reference() is None
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        tritongemm.addmm(result, x, frozen)
    assert [t.data_ptr() for t in saved] == [frozen.data_ptr()]


def test_float32_output_gives_narrow_gradients():
    a, b = randn(8, 16, dtype=torch.bfloat16, grad=True), randn(16, 8, dtype=torch.bfloat16)
    grad = randn(8, 8, dtype=torch.bfloat16)
    tritongemm.mm(a, b, torch.float32).backward(grad.float())
    assert_right(a.grad, grad, b.T)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant, launches):
    args = doubles((4, 8), (6, 8))
    checkpoint(
        lambda *xs: tritongemm.linear(*xs).sin(), *args, use_reentrant=reentrant
    ).sum().backward()
    assert_close([x.grad for x in args], torch.autograd.grad(F.linear(*args).sin().sum(), args))
    assert len(launches) == 4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(dtype):
    x, weight, bias = randn(8, 16, dtype=dtype), randn(8, 16, grad=True), randn(8, grad=True)
    with torch.autocast(DEVICE, dtype):
        result = tritongemm.linear(x, weight, bias)
        direct = torch.ops.tritongemm.gemm(x, weight.T, bias, 1.0, 1.0, None, None, None)
        wide = tritongemm.mm(x.double(), x.double().T)
        out = tritongemm.mm(x.float(), x.float().T, out=randn(8, 8))
    assert (result.dtype, wide.dtype) == (dtype, torch.float64)
    assert torch.equal(result, direct)
    assert_right(result, x, weight.T.to(dtype), bias.to(dtype))
    assert_right(out, x.float(), x.float().T)
    result.sum().backward()
    assert weight.grad.dtype == torch.float32
    assert_right(weight.grad.to(dtype), torch.ones_like(result), x)


@EACH_CASE
def test_every_function_follows_autocast(ours, theirs, shapes):
    args = [randn(*shape, grad=True) for shape in shapes]
    with torch.autocast(DEVICE, torch.bfloat16):
        result, expected = ours(*args), theirs(*args)
    assert_close(result, expected, atol=0.1, rtol=0.03)
    grads = (torch.autograd.grad(x.sum(), args) for x in (result, expected))
    assert_close(*grads, atol=0.2, rtol=0.05)


def test_forward_ad_and_autocast_under_override(launches):
    x, weight = randn(8, 16), randn(4, 16, grad=True)

    def run():
        with torch.autocast(DEVICE, torch.bfloat16):
            result = F.linear(x, weight)
        return (
            result,
            torch.autograd.grad(result.sum(), weight),
            func.jvp(torch.mm, *[(x, x.T)] * 2),
        )

    with tritongemm.override():
        ours = run()
    assert len(launches) == 5
    assert_close(ours, run(), atol=1e-4, rtol=2**-7)
