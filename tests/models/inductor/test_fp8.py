"""fp8 layers under the backend."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import tritongemm
from tests.models.inductor.tools import compiled, error, fused, with_gradients
from tests.reference import DEVICE, randn

linear = partial(tritongemm.linear, precision="fp8")
# A cast that computes its input may differ in float32's last bit, which changes a rare code.
ANOTHER_ROUNDING = 0.01


def block(x, norm, gate, up, down):
    y = F.rms_norm(x, x.shape[-1:], norm, eps=1e-6)
    return x + linear(F.silu(linear(y, gate)) * linear(y, up), down)


def arguments(tokens=19):
    shapes = (2, tokens, 24), (24,), (40, 24), (40, 24), (24, 40)
    return [randn(*shape).mul_(0.3).requires_grad_() for shape in shapes]


def assert_alike(ours, function, args, bound=ANOTHER_ROUNDING):
    pairs = zip(with_gradients(ours, *args), with_gradients(function, *args), strict=True)
    for result, eager in pairs:
        assert (result.dtype, result.stride()) == (eager.dtype, eager.stride())
        assert error(result, eager.double()) <= bound


def test_casts_are_shared_and_take_in_the_steps_before_them(quick, launches):
    args, ours = arguments(), compiled(block)
    with_gradients(ours, *args)
    # Two inputs, three weights for backward, the last gradient, and the gate's two as one.
    assert (launches.count("fp8_codes"), launches.count("fp8_rows")) == (2 + 3 + 1 + 1, 3)
    assert fused().count("with ") >= 3 and ("sigmoid" in fused() or "exp" in fused())
    assert_alike(ours, block, args)


def test_only_the_inputs_are_saved_in_fp8(quick):
    saved, (x, *weights) = [], arguments()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        compiled(block)(x, *map(torch.nn.Parameter, weights))
    assert sorted(x.numel() for x in saved if x.itemsize == 1) == [24 * 128, 40 * 128]
    assert sum(x.shape[-1] == 40 and x.numel() == 38 * 40 for x in saved) == 2  # The gate and up.


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode, quick, launches):
    args = arguments()
    with mode():
        result = compiled(block)(*args)
        assert "fp8_codes" not in launches
        assert mode is torch.inference_mode or launches.count("fp8_rows") == 2 + 3
        assert error(result, block(*args).double()) <= ANOTHER_ROUNDING


def test_lengths_share_a_graph(quick):
    ours = compiled(block, dynamic=True)
    assert_alike(ours, block, arguments(19))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_alike(ours, block, arguments(70))
    assert "fp8 cast" in "".join(row.problem for row in tritongemm.stats())


def test_autocast_and_a_checkpoint(quick):
    def function(*args):
        with torch.autocast(DEVICE, torch.bfloat16):
            return checkpoint(block, *args, use_reentrant=False)

    # Eager code rounds to bf16 before each cast, so many of the codes differ.
    assert_alike(compiled(function), function, arguments(), bound=0.1)


def test_a_cast_sees_a_change_in_place(quick):
    def function(x, weight):
        first = linear(x * 2, weight)
        x.relu_()
        return first, linear(x * 2, weight), linear(x, weight)

    x, weight = randn(19, 24), randn(40, 24)
    torch.testing.assert_close(compiled(function)(x.clone(), weight), function(x, weight))


def test_a_result_that_is_changed_in_place(quick):
    def function(x, weight):
        return linear(x, weight, activation="gelu").mul_(2)

    assert_alike(compiled(function), function, [randn(19, 24, grad=True), randn(40, 24, grad=True)])


def test_one_token(quick):
    def function(x, factors, weight):
        return linear(x.sin() * factors, weight)

    assert_alike(compiled(function), function, [randn(1, 24), randn(24), randn(40, 24)])
    assert "sin" in fused()


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_a_size_that_depends_on_data(quick):
    def function(x, mask, weight):
        return linear(x[mask].sin(), weight)

    ours, x, weight = compiled(function), randn(19, 24), randn(40, 24)
    for mask in x[:, 0] > 0, x[:, 0] > 100:
        torch.testing.assert_close(ours(x, mask, weight), function(x, mask, weight))


def test_other_backends_take_them_too():
    assert_alike(torch.compile(block, backend="aot_eager", fullgraph=True), block, arguments())
