"""The C++ runner repeats what Python did, with its bits, and leaves Python all that is new."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tritongemm as tg
from tests.formulas.functions import capped
from tests.ops.test_complex import assert_product
from tests.ops.test_scaled import quantized
from tests.reference import DEVICE, ON_GPU, assert_right, ones, randn
from tests.runtime import cpp_runner
from tests.weights.making import shuffled, weight
from tritongemm.runtime import cache

BF16 = torch.bfloat16
SIZE = 512 if ON_GPU else 16  # On a GPU, enough for TMA.


@pytest.fixture(autouse=True)
def planned(runner_library, monkeypatch, cold):
    """Lists the calls that reach Python's planner."""
    cpp_runner.turn_on(runner_library, monkeypatch)
    seen, find = [], cache.find
    monkeypatch.setattr(cache, "find", lambda *args: seen.append(args[0]) or find(*args))
    yield seen
    cache.clear()


def overridden(function):
    return tg.override()(function)


def with_gradients(function):
    def both(*args):
        args = [x.detach().requires_grad_() for x in args]
        result = function(*args)
        return result, *torch.autograd.grad(result, args, result.detach(), allow_unused=True)

    return both


def autocast(function):
    return lambda *args: torch.autocast(DEVICE, torch.float16)(function)(*(x.float() for x in args))


def as_complex(x):
    return torch.complex(x.float(), x.flip(-1).float())


def whole_rows(w, format):
    return tg.quantize(w, format, group_size=-1)


PRODUCTS = {
    "matmul": (lambda x, w, c: tg.matmul(x, w.T), lambda x, w, c: x @ w.T),
    "batches": (lambda x, w, c: tg.matmul(x.mT, x), lambda x, w, c: x.mT @ x),
    "bmm": (lambda x, w, c: tg.bmm(x, x.mT), lambda x, w, c: x @ x.mT),
    "addmm": (lambda x, w, c: tg.addmm(c, x[0], w.T), lambda x, w, c: torch.addmm(c, x[0], w.T)),
    "linear": (tg.linear, F.linear),
    "transposed weight": (lambda x, w, c: tg.linear(x, w.T), lambda x, w, c: x @ w),
}
CALLS = {
    **{name: ours for name, (ours, _) in PRODUCTS.items()},
    **{f"{name}, gradients": with_gradients(ours) for name, (ours, _) in PRODUCTS.items()},
    **{f"{x}, override": overridden(with_gradients(theirs)) for x, (_, theirs) in PRODUCTS.items()},
    "autocast": with_gradients(autocast(tg.linear)),
    "alpha": lambda x, w, c: tg.addmm(c, x[0], w, alpha=0.5, beta=-2),
    "out": lambda x, w, c: tg.matmul(x, w, out=torch.empty_like(x).mT),
    "out, override": overridden(lambda x, w, c: torch.addmm(c, w, w, out=torch.empty_like(w))),
    "in place, override": overridden(lambda x, w, c: w.clone().addmm_(w, w, alpha=2)),
    "unaligned": lambda x, w, c: tg.matmul(x[..., 1:], w[1:, 3:]),
    "long": lambda x, w, c: tg.matmul(w.view(2, -1), w.view(-1, 2)),
    "vectors, override": overridden(lambda x, w, c: torch.addmv(c, w, w @ c) @ c),
    "complex": with_gradients(lambda x, w, c: tg.matmul(as_complex(x), as_complex(w).mH)),
    "fused": with_gradients(lambda x, w, c: tg.linear(x, w, c, activation="gelu", residual=x)),
    "gated": lambda x, w, c: tg.gated_linear(x, w, x[1]),
    "grouped": lambda x, w, c: tg.grouped_mm(w, x, offs=torch.tensor([3, 9], device=DEVICE)),
    "written": lambda x, w, c: tg.epilogue(capped)(x, w, c, 3.0),
    "int4": lambda x, w, c: F.linear(x, whole_rows(w, "int4"), c),
    "int4, gradients": lambda x, w, c: with_gradients(lambda x: x @ whole_rows(w, "int4").T)(x),
    "nf4, gated": lambda x, w, c: tg.gated_linear(x, whole_rows(w, "nf4"), whole_rows(x[1], "nf4")),
    "fp8 input": lambda x, w, c: tg.linear(x, tg.quantize(w, "fp8", activations="fp8"), c),
    "inference": torch.inference_mode()(tg.linear),
}


def operands(dtype=BF16):
    return [randn(*shape, dtype=dtype) for shape in ((2, SIZE, SIZE), (SIZE, SIZE), (SIZE,))]


@pytest.mark.parametrize("function", CALLS.values(), ids=CALLS)
def test_a_warm_call_has_the_same_bits_and_no_planning(function, planned):
    args = operands()
    expected = function(*args)
    assert planned
    function(*operands())  # C++ may ask for a gradient in other terms than Python did.
    planned.clear()
    assert_close(function(*args), expected, rtol=0, atol=0, check_stride=True)
    assert not planned


def test_operands_that_differ_only_in_sharing_memory_or_in_conjugation():
    (x, y), z = operands(torch.float32)[0], as_complex(operands()[1])
    for _ in range(2):
        for a, b in (x, x.T), (x, y.T):
            assert_right(tg.mm(a, b), a, b)
        for a in z, z.conj():
            assert_product(tg.mm(a, z), a, z)


def test_scaled_and_planned(planned):
    args, (_, w, _) = quantized(16, 32, 256, "blocks"), operands()
    plan = tg.plan(w, w)
    expected = tg.scaled_mm(*args), plan(w, w)
    planned.clear()
    assert_close((tg.scaled_mm(*args), plan(w, w)), expected, rtol=0, atol=0)
    assert not planned


@pytest.mark.parametrize("name", PRODUCTS)
def test_gradients_of_every_order_are_torchs(name):
    shapes = (2, 4, 4), (4, 4), (4,)
    args = [randn(*shape, dtype=torch.float64, grad=True) for shape in shapes]
    ours, theirs = PRODUCTS[name]
    ours(*args)
    assert "CppNode" in ours(*args).grad_fn.name()

    def orders(function):
        first = torch.autograd.grad(
            function(*args).sin().sum(), args, create_graph=True, materialize_grads=True
        )
        return first, torch.autograd.grad(first[0].square().sum(), args, materialize_grads=True)

    assert_close(orders(ours), orders(theirs))
    assert torch.autograd.gradcheck(
        ours, args, fast_mode=True, check_forward_ad=True, check_batched_grad=True
    )


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.parametrize("warm", [False, True])
def test_a_checkpoint_may_change_runner_before_its_backward(name, warm):
    args, (ours, theirs) = [x.requires_grad_() for x in operands(torch.float64)], PRODUCTS[name]
    if warm:
        ours(*args)
    results = checkpoint(ours, *args, use_reentrant=False), theirs(*args)
    if warm:
        cache.clear()
    assert_close(*(torch.autograd.grad(y.sin().sum(), args, allow_unused=True) for y in results))


def test_compiled_autograd():
    args = [x.requires_grad_() for x in operands(torch.float32)]
    expected = torch.autograd.grad(tg.linear(*args).sum(), args)
    loss = tg.linear(*args).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        loss.backward()
    assert_close([x.grad for x in args], expected, rtol=1e-4, atol=1e-3)


def test_a_saved_operand_that_changes_is_an_error():
    x, w, _ = operands()
    for _ in range(2):
        result = tg.linear(x, w.requires_grad_())
    x.neg_()
    with pytest.raises(RuntimeError, match="inplace"):
        result.sum().backward()


@contextlib.contextmanager
def flag(get, set, value):
    before = get()
    set(value)
    try:
        yield
    finally:
        set(before)


CHANGES = {
    "tf32": lambda: flag(
        torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "high"
    ),
    "deterministic": lambda: flag(
        torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms, True
    ),
    "precision": lambda: tg.options(precision="tf32"),
    "invariant": lambda: tg.options(batch_invariant=True),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_flags_and_options_are_in_the_key(change, planned):
    _, w, _ = operands(torch.float32)
    before = tg.mm(w, w)
    with change():
        first = tg.mm(w, w)
        assert torch.equal(tg.mm(w, w), first)
    assert torch.equal(tg.mm(w, w), before)
    assert len(planned) == 2


def test_what_only_looks_like_a_warm_call():
    x, w, c = operands()
    for _ in range(2):
        tg.mm(w, w), tg.linear(x, w.clone().requires_grad_(), c), tg.mm(w, w, out=w.clone())
        tg.matmul(x, w.clone().requires_grad_())
    shifted = randn(w.numel() + 1, dtype=BF16)[1:].view_as(w)
    assert_right(tg.mm(shifted, w), shifted, w)
    assert_right(tg.mm(w._neg_view(), w), -w, w)
    aliased = w.clone()
    assert_right(tg.mm(aliased, w, out=aliased), w, w)
    with FlopCounterMode(display=False) as counter:
        tg.mm(w, w)
    assert counter.get_total_flops() == 2 * SIZE**3
    assert_right(torch.func.jvp(lambda y: tg.mm(y, w), (w,), (x[0],))[1], x[0], w)
    with torch.autograd.forward_ad.dual_level():
        dual = tg.mm(torch.autograd.forward_ad.make_dual(w, x[0]), w)
        assert_right(torch.autograd.forward_ad.unpack_dual(dual).tangent, x[0], w)

    freed, out = w.clone(), w.clone()
    freed.untyped_storage().resize_(0)
    with torch.inference_mode():
        inference = w.clone()
    for message, call in [
        ("storage", lambda: tg.mm(freed, w)),
        ("inference", lambda: tg.mm(w, w, out=inference)),
        ("both must be 2-D", lambda: tg.mm(x, w.clone().requires_grad_())),
        ("automatic differentiation", lambda: tg.mm(w.clone().requires_grad_(), w, out=out)),
    ]:
        with pytest.raises(RuntimeError, match=message):
            call()
    version = out._version
    assert tg.mm(w, w, out=out) is out
    assert out._version > version


def test_an_undone_override_passes_calls_on(planned):
    x = ones(4, 4, dtype=torch.complex128)
    with tg.override(), pytest.raises(RuntimeError, match="strict"):
        torch.mm(x, x)
    planned.clear()
    assert (torch.mm(x, x) == 4).all()
    assert not planned


def test_torch_keeps_float64_in_the_background_without_python(planned):
    x = randn(8, 8, dtype=torch.float64)
    with tg.override(tuning="background", strict=False):
        results = [torch.mm(x, x) for _ in range(3)]
    assert len(planned) == 1
    assert all(torch.equal(result, x @ x) for result in results)


def test_threads(planned):
    x, w, c = operands()
    expected = tg.linear(x, w, c)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: tg.linear(x, w, c), range(16)))
    assert all(torch.equal(result, expected) for result in results)


@pytest.mark.gpu
def test_streams_and_graphs(planned):
    a, b = randn(64, 16384, dtype=BF16), randn(16384, 64, dtype=BF16)
    expected, stream, graph = tg.mm(a, b), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)
        on_the_side = tg.mm(a.neg_(), b)
    stream.synchronize()
    with torch.cuda.graph(graph):
        captured = tg.mm(a, b)
    a.neg_()
    graph.replay()
    assert torch.equal(on_the_side, -expected)
    assert torch.equal(captured, expected)
    assert len(planned) == 1


def test_a_warm_quantised_call_still_sees_what_is_unusual():
    x, w = randn(3, 128, dtype=BF16), weight(8, 128, group_size=32)
    for _ in range(2):
        tg.gated_linear(x, w, w)
        F.linear(x, w)
    for other in shuffled(8, 128), weight(8, 128, format="nf4", group_size=32):
        assert_right(F.linear(x, other), x, other.dequantize().T)
        assert_close(tg.gated_linear(x, w, other), F.silu(F.linear(x, w)) * F.linear(x, other))
    assert F.linear(x.clone().requires_grad_(), w).requires_grad
    assert not F.linear(x, w.clone().requires_grad_()).requires_grad  # It stays frozen.
    with torch.autocast(DEVICE, torch.float16):
        assert F.linear(x, w).dtype == torch.float16
