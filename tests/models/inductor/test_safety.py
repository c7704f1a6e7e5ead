"""What a fusion must not cross, or change."""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import tritongemm
from tests.models.inductor import tools
from tests.models.inductor.test_fusions import BF16, F32, MLP, gated, tensors
from tests.models.inductor.tools import assert_like_eager, compiled, fused, left
from tests.reference import DEVICE
from tritongemm.models.inductor import launches as building

pytestmark = pytest.mark.usefixtures("quick")


def test_an_input_that_changes_after_the_product():
    def function(x, weight, other):
        product = x @ weight
        x.mul_(2)
        other.add_(1)
        return product * other + x

    ours, theirs = (tensors((16, 16), (16, 16), (16, 16), dtype=F32) for _ in range(2))
    for x, y in zip(ours, theirs, strict=True):
        y.copy_(x)
    assert_close(compiled(function)(*ours), function(*theirs))
    assert_close(ours, theirs)


def test_a_result_that_is_written_into_an_operand():
    x, weight = tensors((16, 16), (16, 16), dtype=F32)
    expected = x + (x @ weight).relu()
    compiled(lambda x, weight: x.add_((x @ weight).relu()))(x, weight)
    assert_close(x, expected)


def test_results_that_share_memory_still_do_and_no_others():
    def function(x, weight):
        y = (x @ weight).relu()
        return y, y.view(4, 4, 16), y.clone()

    y, view, copy = compiled(function)(*tensors((16, 16), (16, 16)))
    assert y.data_ptr() == view.data_ptr() != copy.data_ptr()
    assert y.equal(copy)
    assert "relu" in fused()


def test_a_result_keeps_its_strides():
    def function(x, weight, other):
        return other.T + x @ weight

    args = tensors((16, 8), (8, 24), (24, 16), dtype=F32)
    assert_close(compiled(function)(*args), function(*args), check_stride=True)


def test_dropout_draws_one_mask_for_both_directions():
    def function(x, weight, stream):
        return stream + F.dropout(x @ weight, 0.5)

    x, weight = torch.eye(32, device=DEVICE), torch.ones(32, 32, device=DEVICE, requires_grad=True)
    result = compiled(function)(x, weight, torch.zeros_like(x))
    result.sum().backward()
    assert set(result.unique().tolist()) == {0, 2}
    assert weight.grad.equal(result)


def test_a_maximum_is_of_the_values_that_backward_compares_it_with(free_epilogues):
    args = tensors((16, 32), (32, 48), grad=True)
    _, *gradients = tools.with_gradients(compiled(lambda a, b: (a @ b).float().amax(1)), *args)
    assert all(x.isfinite().all() and x.any() for x in gradients)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_a_cast_that_rounds_is_kept(dtype):
    x, weight = (torch.randint(4, (16, 16), device=DEVICE).float() for _ in range(2))

    def function(x, weight):
        return (x @ weight / 4).to(dtype).float() * 2

    assert compiled(function)(x, weight).equal(function(x, weight))


def test_nothing_is_fused_if_every_cast_is_asked_for():
    compiled(gated, options={"emulate_precision_casts": True})(*tensors(*MLP))
    assert not fused()


def test_inference_at_any_length_runs_on_one_graph():
    def block(x, gate, up, down, factors):
        return gated(x, gate, up, down) * factors

    ours = compiled(block, dynamic=True)
    for batch, length in (2, 20), (3, 7), (5, 33):
        args = tensors((batch, length, 32), *MLP[1:], (batch, 1, 32))
        assert_like_eager(block, *args, ours=ours)
    assert counters["stats"]["unique_graphs"] == 1
    assert "the next product" in fused()


def test_a_size_that_depends_on_data_is_left_alone():
    def function(x, weight):
        return (x[x[:, 0] > 0] @ weight).relu()

    args = tensors((16, 16), (16, 16), dtype=F32)
    with tritongemm.options(strict=False):
        assert_close(compiled(function)(*args), function(*args))
    assert "depends on data" in left()


def test_empty_products_and_factors_are_left_alone():
    def function(x, weight, bias):
        return (x[:0] @ weight).relu(), torch.addmm(bias, x, weight, beta=0, alpha=2)

    x, weight, bias = tensors((16, 16), (16, 16), (16,), dtype=F32)
    bias.fill_(torch.nan)
    assert_close(compiled(function)(x, weight, bias), function(x, weight, bias))


def test_a_factor_that_is_dynamic():
    def scores(q, k, mask):
        return torch.baddbmm(mask, q, k.mT, alpha=q.shape[-1] ** -0.5)

    args = tensors((2, 5, 8), (2, 7, 8), (2, 5, 7), dtype=F32)
    assert_close(compiled(scores, dynamic=True)(*args), scores(*args))


def test_a_value_that_is_needed_much_later_is_not_stored_early(free_epilogues):
    def function(x, weight):
        y = x @ weight
        return (y @ y.T) @ y.relu()

    assert_like_eager(function, *tensors((16, 8), (8, 24)))
    assert "relu" not in fused()


@pytest.mark.parametrize("steps", [30, 400])
def test_long_chains_beside_a_product(steps):
    """Followed along each path, the first would take 2³⁰ visits."""

    def function(x, weight, z):
        product = x @ weight
        for _ in range(steps):
            z = (z + z.sin()) / 2 if steps == 30 else z.sin()
        return product + z

    args = tensors((16, 8), (8, 24), (16, 24), dtype=F32)
    assert_close(compiled(function)(*args), function(*args))


def test_two_products_of_one_input_that_both_reduce(free_epilogues):
    def function(x, first, second):
        return (x @ first).amax(1), (x @ second).amax(1)

    assert_like_eager(function, *tensors((16, 8), (8, 24), (8, 24)))
    assert "amax" in fused()


def test_autocast():
    def function(*args):
        with torch.autocast(DEVICE, BF16):
            return gated(*args)

    args = tensors(*MLP, dtype=F32, grad=True)
    ours, theirs = (tools.with_gradients(f, *args) for f in (compiled(function), function))
    assert [x.dtype for x in ours] == [F32] * 5
    assert max(map(tools.error, ours, theirs)) < 0.02
    assert "the next product" in fused()


def test_checkpointing():
    def function(*args):
        return checkpoint(gated, *args, use_reentrant=False)

    assert_like_eager(function, *tensors(*MLP, grad=True))
    assert "the next product" in fused()


def test_a_fault_in_the_pass_leaves_the_graph_as_it_was(monkeypatch):
    def fail(*_):
        raise KeyError("a fault")

    monkeypatch.setattr(building, "_fake_reshape", fail)
    assert_like_eager(gated, *tensors(*MLP))
    assert "a fault" in left()
    tools.forget()


def test_an_unsupported_device_is_left_alone_unless_strict(monkeypatch):
    monkeypatch.setattr("tritongemm.runtime.devices.why_unsupported", lambda _: "this device")
    with tritongemm.options(strict=False):
        assert_like_eager(gated, *tensors(*MLP))
    assert "no kernel for this device" in left()
    with pytest.raises(Exception, match="strict=True forbids"):
        compiled(F.linear)(*tensors(*MLP[:2]))
