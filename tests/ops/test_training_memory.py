"""Training takes no memory that it would not take in torch."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import tritongemm
from tests.reference import DEVICE, randn

WIDTH = 16
# Each takes an input of two rows, and two square weights.
STEPS = {
    "linear": lambda x, w, up: tritongemm.linear(x, w),
    "fused": lambda x, w, up: tritongemm.linear(x, w, activation="gelu", residual=x),
    "gated_linear": tritongemm.gated_linear,
    "matmul": lambda x, w, up: tritongemm.matmul(x, w),
    "matmul, on the left": lambda x, w, up: tritongemm.matmul(w, x.T).T,
    "addmm": lambda x, w, up: tritongemm.addmm(x, x, w),
}


@pytest.mark.parametrize("name", STEPS)
def test_autocast_casts_a_weight_once(name):
    x, weights = randn(2, WIDTH, grad=True), [randn(WIDTH, WIDTH, grad=True) for _ in range(2)]
    saved = []  # Held, so that no address is used twice.
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t)
    with torch.autocast(DEVICE, torch.bfloat16), hooks:
        for _ in range(4):
            STEPS[name](x, *weights)
    storages = {t.untyped_storage().data_ptr() for t in saved if t.numel() >= WIDTH**2}
    assert len(storages) == (2 if name == "gated_linear" else 1)


def test_autocast_sums_the_gradients_of_a_shared_cast():
    x, weight = randn(2, WIDTH), randn(WIDTH, WIDTH, grad=True)

    def gradient(linear):
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = sum(linear(x * scale, weight).float().sum() for scale in (1, 2, 4))
        return torch.autograd.grad(loss, weight)

    assert_close(gradient(tritongemm.linear), gradient(F.linear), atol=0, rtol=2**-6)


def test_autocast_keeps_no_cast_beyond_its_block():
    x, weight = randn(2, WIDTH), randn(WIDTH, WIDTH, grad=True)
    for dtype in torch.bfloat16, torch.bfloat16, torch.float16:
        with torch.autocast(DEVICE, dtype):
            assert_close(tritongemm.linear(x, weight), F.linear(x, weight))
        weight.data.neg_()  # As some optimizers do, which no version counter sees.


def test_autocast_without_its_cache():
    x, weight = randn(2, WIDTH), randn(WIDTH, WIDTH, grad=True)
    with torch.autocast(DEVICE, torch.bfloat16, cache_enabled=False):
        first = tritongemm.linear(x, weight)
        weight.data.neg_()
        assert torch.equal(tritongemm.linear(x, weight), -first)


def test_the_two_gradients_of_a_gated_input_are_added_in_a_product():
    inputs = randn(2, 3, WIDTH, grad=True), *(randn(8, WIDTH, grad=True) for _ in range(2))
    result, operators = tritongemm.gated_linear(*inputs), []

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            operators.append(function)
            return function(*args, **(kwargs or {}))

    grad = torch.randn_like(result)
    with Operators():
        gradients = torch.autograd.grad(result, inputs, grad)
    x, gate, up = inputs
    expected = torch.autograd.grad(F.silu(x @ gate.T) * (x @ up.T), inputs, grad)
    assert_close(gradients, expected, rtol=1e-4, atol=1e-4)
    products = [i for i, op in enumerate(operators) if op is torch.ops.tritongemm.product.default]
    assert len(products) == 4
    assert torch.ops.aten.add.Tensor not in operators[products[0] :]


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_checkpoint_may_repeat_a_gated_product_by_another_route(is_frozen):
    x, gate = randn(2, WIDTH, grad=True), randn(8, WIDTH, grad=True)
    up = randn(8, WIDTH, grad=not is_frozen)
    with Largest():  # Under a mode, the call goes through the operator.
        result = checkpoint(tritongemm.gated_linear, x, gate, up, use_reentrant=False)
    expected = F.silu(x @ gate.T) * (x @ up.T)
    gradients = (torch.autograd.grad(y.sum(), (x, gate)) for y in (result, expected))
    assert_close(*gradients, rtol=1e-4, atol=1e-4)


class Largest(TorchDispatchMode):
    """The bytes of the largest storage that any operator returns."""

    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for x in tree_leaves(result):
            if isinstance(x, torch.Tensor):
                self.size = max(self.size, x.untyped_storage().nbytes())
        return result


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((6, 2, 1, 16), (2, 16, 16)),
        ((6, 1, 16), (1, 16, 16)),
        ((2, 6, 1, 16), (2, 1, 16, 16)),
        ((2, 16, 16), (6, 2, 16, 1)),
        ((1, 16, 16), (6, 16, 1)),
        ((3, 2, 2, 1, 16), (2, 1, 16, 16)),
        ((4, 1, 2, 16), (1, 4, 16, 2)),
    ],
    ids=str,
)
def test_broadcast_gradient_is_summed_as_it_is_made(a, b):
    inputs = randn(*a, grad=True), randn(*b, grad=True)
    result = tritongemm.matmul(*inputs)
    grad = torch.randn_like(result)
    with Largest() as largest:
        gradients = torch.autograd.grad(result, inputs, grad)
    assert_close(gradients, torch.autograd.grad(torch.matmul(*inputs), inputs, grad))
    assert largest.size <= 2 * max(x.nbytes for x in (*inputs, result))
