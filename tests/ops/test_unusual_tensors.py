"""Freed storage, subclasses, inference tensors and the like: what torch takes, or refuses."""

import json

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import tritongemm
from tests.reference import DEVICE, DTYPES, ones, python, randn

# A launch on a null pointer takes the process, or its CUDA context, with it.
FREE_EACH_OPERAND = """
import itertools, json, sys, torch, tritongemm as tg
from tests.reference import DEVICE, ones

def overridden(c, a, b):
    with tg.override():
        return torch.addmm(c, a, b)

def operands(*shapes, dtype=torch.float32):
    return [ones(*shape, dtype=dtype) for shape in shapes]

M, B = (16, 16), (2, 16, 16)
plan = tg.plan(*operands(M, M))
calls = {
    "matmul": (lambda a, b, c: tg.matmul(a, b, out=c), lambda: operands(B, M, B)),
    "addmm": (lambda c, a, b: tg.addmm(c, a, b), lambda: operands(M, M, M)),
    "baddbmm": (lambda c, a, b, d: tg.baddbmm(c, a, b, out=d), lambda: operands(B, B, B, B)),
    "linear": (
        lambda x, w, b, r: tg.linear(x, w, b, activation="relu", residual=r),
        lambda: operands(M, M, (16,), M),
    ),
    "linear with grad": (tg.linear, lambda: [x.requires_grad_() for x in operands(M, M)]),
    "linear of views": (tg.linear, lambda: [x[1] for x in operands(B, B)]),
    "gated_linear": (tg.gated_linear, lambda: operands(M, M, M)),
    "grouped_mm": (
        lambda a, b, ends: tg.grouped_mm(a, b, offs=ends),
        lambda: operands(M, B) + operands((2,), dtype=torch.int32),
    ),
    "scaled_mm": (
        tg.scaled_mm,
        lambda: operands(M, M, dtype=torch.int8) + operands((16, 1), (1, 16)),
    ),
    "plan": (plan, lambda: operands(M, M, M)),
    "override": (overridden, lambda: operands(M, M, M)),
}
outcomes = {}
for state, (name, (call, make)) in itertools.product(["cold", "warm"], calls.items()):
    if state == "warm":
        call(*make())
    for index in range(len(make())):
        case = f"{state} {name} {index}"
        print(case, file=sys.stderr, flush=True)
        args = make()
        args[index].untyped_storage().resize_(0)
        try:
            call(*args)
            outcomes[case] = "no error"
        except RuntimeError as error:
            outcomes[case] = str(error)
    call(*make()).cpu()
print(json.dumps(outcomes))
"""


def test_freed_storage_is_an_error():
    outcomes = json.loads(python("-c", FREE_EACH_OPERAND).stdout)
    assert outcomes
    assert not {case: text for case, text in outcomes.items() if "storage" not in text}


class OnlyLinear(torch.Tensor):
    """A weight that holds its values elsewhere and multiplies only in `F.linear`, as torchao's."""

    def __new__(cls, inner):
        return cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)

    def __init__(self, inner):
        self.inner = inner

    def __repr__(self):
        return "OnlyLinear()"

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is F.linear:
            args = [x.inner if isinstance(x, cls) else x for x in args]
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.detach.default:  # To be a parameter.
            return cls(args[0].inner)
        raise NotImplementedError(f"OnlyLinear has no {function}")


@pytest.mark.parametrize("error", [RuntimeError, AssertionError, KeyError])
def test_a_subclass_may_refuse_our_operators_with_any_error(error):
    class OnlyMm(OnlyLinear):
        __torch_function__ = torch._C._disabled_torch_function_impl

        @classmethod
        def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
            if function is not torch.ops.aten.mm.default:
                raise error(f"unsupported: {function}")
            return args[0] @ args[1].inner

    a = randn(4, 4)
    with pytest.raises(RuntimeError, match="no kernel for the tensor subclass OnlyMm"):
        tritongemm.mm(a, OnlyMm(a))
    with tritongemm.options(strict=False):
        assert torch.equal(tritongemm.mm(a, OnlyMm(a)), a @ a)


def in_a_layer(x, weight, bias):
    layer = tritongemm.nn.Linear(8, 4, activation="gelu")
    layer.weight, layer.bias = (torch.nn.Parameter(p, requires_grad=False) for p in (weight, bias))
    return layer(x)


# Ours, and the same in torch, of an input, a weight and a bias.
LAYERS = {
    "linear": (tritongemm.linear, F.linear),
    "no bias": (lambda x, w, b: tritongemm.linear(x, w), lambda x, w, b: F.linear(x, w)),
    "fused": (
        lambda x, w, b: tritongemm.linear(x, w, b, activation="silu", residual=x[..., :4]),
        lambda x, w, b: F.silu(F.linear(x, w, b)) + x[..., :4],
    ),
    "gated": (
        lambda x, w, b: tritongemm.gated_linear(x, w, w),
        lambda x, w, b: F.silu(F.linear(x, w)) * F.linear(x, w),
    ),
    "gated, plain gate": (
        lambda x, w, b: tritongemm.gated_linear(x, b[:, None].repeat(1, 8), w),
        lambda x, w, b: F.silu(F.linear(x, b[:, None].repeat(1, 8))) * F.linear(x, w),
    ),
    "module": (in_a_layer, lambda x, w, b: F.gelu(F.linear(x, w, b))),
}


@pytest.mark.parametrize("name", LAYERS)
def test_weight_that_knows_only_linear(name):
    ours, theirs = LAYERS[name]
    x, weight, bias = randn(2, 3, 8, grad=True), OnlyLinear(randn(4, 8)), randn(4)
    expected = theirs(x, weight, bias)
    with tritongemm.options(strict=False):
        result = ours(x, weight, bias)
    assert_close(result, expected)
    assert_close(*(torch.autograd.grad(y.sum(), x) for y in (result, expected)))
    with pytest.raises(RuntimeError, match="strict"):
        ours(x, weight, bias)


def test_subclass_that_changes_nothing_still_gets_our_kernels(launches):
    class Tagged(torch.Tensor):
        pass

    x, weight = randn(3, 8), randn(4, 8)
    result = tritongemm.linear(x, weight.as_subclass(Tagged))
    assert_close(result.as_subclass(torch.Tensor), F.linear(x, weight))
    assert launches


ADDING = pytest.mark.parametrize(
    ("function", "batch"),
    [(tritongemm.addmm, ()), (tritongemm.baddbmm, (2,))],
    ids=["addmm", "baddbmm"],
)


@ADDING
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_alpha_zero_does_not_read_the_matrices(function, batch, dtype):
    c = randn(*batch, 4, 6, dtype=dtype)
    a, b = ones(*batch, 4, 8, dtype=dtype), ones(*batch, 8, 6, dtype=dtype)
    assert function(c, a, b, alpha=2).isfinite().all()  # A warm call must not hide the next.
    assert torch.equal(function(c, a * torch.nan, b, alpha=0), c)
    assert torch.equal(function(c, a, b * torch.inf, alpha=0.0, beta=2), 2 * c)
    assert not function(c * torch.nan, a * torch.nan, b, alpha=0, beta=0).any()
    out = c.clone()
    function(out, a * torch.nan, b, alpha=0, beta=2, out=out)
    assert torch.equal(out, 2 * c)
    assert torch.equal(function(c * 0, a, b, alpha=2), torch.full_like(c, 16))


@ADDING
def test_alpha_zero_with_gradients(function, batch):
    c, a = randn(6, grad=True), ones(*batch, 4, 8, dtype=torch.float32) * torch.nan
    result = function(c, a, randn(*batch, 8, 6), alpha=0, beta=2)
    assert torch.equal(result, 2 * c.expand(*batch, 4, 6))
    result.sum().backward()
    assert torch.equal(c.grad, torch.full_like(c, 2 * result.numel() / 6))


# Each takes a batch of square matrices, and writes one like it or like its first.
WRITING = {
    "matmul": lambda x, out: tritongemm.matmul(x, x, out=out),
    "mm": lambda x, out: tritongemm.mm(x[0], x[0], out=out),
    "bmm": lambda x, out: tritongemm.bmm(x, x, out=out),
    "addmm": lambda x, out: tritongemm.addmm(x[0], x[0], x[0], beta=0, out=out),
    "baddbmm": lambda x, out: tritongemm.baddbmm(x, x, x, beta=0, out=out),
    "plan": lambda x, out: tritongemm.plan(x, x)(x, x, out=out),
}


@pytest.mark.parametrize("call", WRITING.values(), ids=WRITING)
def test_inference_tensor_as_out(call):
    x = ones(2, 4, 4)
    expected = call(x, None)
    with torch.inference_mode():
        out = torch.zeros_like(expected)
        assert call(x, out) is out
    assert torch.equal(out, expected)
    with pytest.raises(RuntimeError, match=r"[Ii]nference"):
        call(2 * x, out)
    assert torch.equal(out, expected)


@pytest.mark.parametrize("autocast", [False, True], ids=["plain", "autocast"])
@pytest.mark.parametrize("name", WRITING)
def test_resize_warning_points_at_the_caller(name, autocast):
    with (
        torch.autocast(DEVICE, enabled=autocast and name != "plan"),
        pytest.warns(UserWarning, match="resized") as caught,
    ):
        WRITING[name](ones(2, 4, 4), ones(3))
    assert [warning.filename for warning in caught] == [__file__]


def test_resize_warning_points_at_the_caller_under_override():
    with tritongemm.override(), pytest.warns(UserWarning, match="resized") as caught:
        torch.mm(ones(4, 4), ones(4, 4), out=ones(3))
    assert [warning.filename for warning in caught] == [__file__]


TRAINED = {
    "linear": LAYERS["linear"],
    "fused": LAYERS["fused"],
    "relu": (
        lambda x, w, b: tritongemm.linear(x, w, b, activation="relu"),
        lambda x, w, b: F.relu(F.linear(x, w, b)),
    ),
    "gated": LAYERS["gated, plain gate"],
    "matmul": (lambda x, w, b: tritongemm.matmul(x, w.T) + b, F.linear),
}


# "aot_eager" traces all that "eager" does, and then traces it again.
@pytest.mark.parametrize(
    ("name", "backend"), [("linear", "eager"), *((name, "aot_eager") for name in TRAINED)]
)
def test_compiled_autograd_of_an_eager_forward(name, backend, launches):
    ours, theirs = TRAINED[name]
    torch._dynamo.reset()
    for _ in range(2):  # The second finds the graph of the first.
        inputs = randn(2, 3, 8, grad=True), randn(4, 8, grad=True), randn(4, grad=True)
        loss = ours(*inputs).sum()
        launches.clear()
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend=backend)):
            loss.backward()
        expected = torch.autograd.grad(theirs(*inputs).sum(), inputs)
        assert_close([x.grad for x in inputs], expected, atol=1e-4, rtol=1e-4)
        assert launches
