"""The C++ runner takes the operator's warm calls, and leaves Python those that need more."""

import contextlib

import pytest
import torch
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import tritongemm as tg
from tests.formulas.functions import capped
from tests.reference import DEVICE, assert_right, randn
from tests.runtime import cpp_runner
from tests.runtime.test_native import SIZE, operands, whole_rows
from tritongemm.dispatch import product_operator, serializing
from tritongemm.dispatch.product import PLAIN
from tritongemm.runtime import cache


@pytest.fixture(autouse=True)
def in_python(runner_library, monkeypatch, cold):
    """Lists the calls that reach one of the operator's Python kernels."""
    cpp_runner.turn_on(runner_library, monkeypatch)
    seen, read = [], product_operator.call_from
    monkeypatch.setattr(product_operator, "call_from", lambda *x: seen.append(x[-1]) or read(*x))
    torch.compiler.reset()
    yield seen
    cache.clear()


def product(a, b, others=()):
    return torch.ops.tritongemm.product.default(a, b, None, others, [], serializing.text(*PLAIN))[0]


FUNCTIONS = {
    "linear": tg.linear,
    "fused": lambda x, w, c: tg.linear(x, w, c, activation="gelu", residual=x),
    "factors": lambda x, w, c: tg.addmm(c, x[0], w, alpha=0.5, beta=-2),
    "formula": lambda x, w, c, written=tg.epilogue(capped): written(x, w, c, 3.0),  # noqa: B008
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, contextlib.nullcontext])
@pytest.mark.parametrize("name", [*FUNCTIONS, "int4"])
def test_a_compiled_graph_calls_no_python_kernel(name, mode, in_python):
    x, w, c = operands()
    args = x, whole_rows(w, "int4") if name == "int4" else w, c
    compiled = torch.compile(FUNCTIONS.get(name, tg.linear), backend="aot_eager", fullgraph=True)
    with mode():
        expected = compiled(*args)
        assert in_python
        in_python.clear()
        assert_close(compiled(*args), expected, rtol=0, atol=0, check_stride=True)
    assert not in_python


def test_nor_does_a_training_step_of_inductors(in_python):
    x, w, _ = (x.requires_grad_() for x in operands())
    compiled, grad = torch.compile(lambda x, w: tg.linear(x, w)), x.detach()
    expected = torch.autograd.grad(compiled(x, w), (x, w), grad)
    torch.autograd.grad(compiled(x, w), (x, w), grad)  # Autograd's thread has now had its first.
    in_python.clear()
    assert_close(torch.autograd.grad(compiled(x, w), (x, w), grad), expected, rtol=0, atol=0)
    assert not in_python


def test_the_numbers_are_each_calls_own(in_python):
    _, w, c = operands(torch.float32)
    text = serializing.text(*PLAIN._replace(has_factors=True))
    for alpha in 2.0, 3.0:
        in_python.clear()
        (result,) = torch.ops.tritongemm.product.default(w, w, c, [], [alpha, 0.5], text)
        assert_close(result, torch.addmm(c, w, w, alpha=alpha, beta=0.5), rtol=1e-3, atol=1e-3)
    assert not in_python


def test_what_only_looks_like_a_warm_call(in_python):
    (x, y), w, _ = operands()
    for _ in range(2):
        in_python.clear()
        product(x, w)
    assert not in_python
    assert product(x.clone().requires_grad_(), w).requires_grad
    assert_right(product(x._neg_view(), w), -x, w)
    assert_right(torch.func.jvp(lambda x: product(x, w), (x,), (y,))[1], y, w)
    with torch.autograd.forward_ad.dual_level():
        dual = product(torch.autograd.forward_ad.make_dual(x, y), w)
        assert_right(torch.autograd.forward_ad.unpack_dual(dual).tangent, y, w)
    with torch.autocast(DEVICE, torch.float16):
        assert product(x, w).dtype == torch.float16
    with FlopCounterMode(display=False) as counter:
        product(x, w)
    assert counter.get_total_flops() == 2 * SIZE**3
    with pytest.raises(ValueError, match="a product names"):
        product(x, w, others=[y])


def test_options_are_in_the_key(in_python):
    x, w = randn(8, 8), randn(8, 8)
    product(x, w)
    in_python.clear()
    with tg.options(batch_invariant=True):
        product(x, w)
    assert in_python
