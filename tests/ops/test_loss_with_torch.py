"""`linear_cross_entropy` under torch's transforms and compilers, with bad input, and at scale."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import tritongemm
from tests.memory import with_peak
from tests.ops.loss_reference import assert_as_good_as_torch, draw, in_torch, step
from tests.ops.test_loss import in_eights
from tests.reference import DEVICE, DTYPES, ON_GPU, python, randn
from tritongemm import linear_cross_entropy
from tritongemm.loss import chunks, steps
from tritongemm.runtime import cache
from tritongemm.runtime.call import StandInError
from tritongemm.runtime.compiling import binaries

F16, BF16, F32, F64 = DTYPES


def test_backward_twice():
    input, weight, target = draw(9)
    loss = linear_cross_entropy(input.requires_grad_(), weight.requires_grad_(), target)
    first = torch.autograd.grad(loss, (input, weight), retain_graph=True)
    second = torch.autograd.grad(loss * 2, (input, weight))
    assert_close([2 * x for x in first], list(second), rtol=0, atol=0)


def test_forward_needs_no_memory_for_rehearsing_backward(monkeypatch):
    """The last step's gradients may still be there, and be freed only before backward."""
    input, weight, target = draw(9)
    expected = linear_cross_entropy(input, weight.requires_grad_(), target)
    tried = []

    def finish(parts, factor):
        tried.append(parts)
        raise torch.OutOfMemoryError

    monkeypatch.setattr(chunks, "rehearsal", lambda: nullcontext({"a step that was left out"}))
    monkeypatch.setattr(chunks, "finish", finish)
    assert torch.equal(linear_cross_entropy(input, weight, target), expected) and tried


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_autocast(dtype):
    input, weight, target = draw(9, dtype=F32)
    with torch.autocast(DEVICE, dtype):
        results = step(linear_cross_entropy, input, weight, target)
    narrow = step(linear_cross_entropy, input.to(dtype), weight.to(dtype), target)
    assert_close(results, [x.float() for x in narrow], rtol=0, atol=0)


def test_other_derivatives():
    input, weight, target = draw(3, vocabulary=5, width=4, dtype=F64)

    def derivatives(function):
        def loss(input, weight):
            return function(input, weight, target, softcap=2.0)

        leaf = weight.clone().requires_grad_()
        (first,) = torch.autograd.grad(loss(input * leaf[0], leaf), leaf, create_graph=True)
        losses = function(input, leaf, target, reduction="none")
        basis = torch.eye(3, dtype=F64, device=DEVICE)
        with torch.autograd.forward_ad.dual_level():
            dual = torch.autograd.forward_ad.make_dual(input, input.cos())
            tangent = torch.autograd.forward_ad.unpack_dual(loss(dual, weight)).tangent
        return (
            tangent,
            torch.autograd.grad(first.square().sum(), leaf),
            torch.autograd.grad(losses, leaf, basis, is_grads_batched=True),
            torch.func.jvp(loss, (input, weight), (input.cos(), weight.sin())),
            torch.func.vmap(loss, (0, None))(torch.stack([input, 2 * input]), weight),
            torch.func.vmap(torch.func.grad(loss, 1), (0, None))(input.expand(2, 3, 4), weight),
        )

    assert_close(derivatives(linear_cross_entropy), derivatives(in_torch))


@pytest.mark.parametrize("reduction", ["mean", pytest.param("none", marks=pytest.mark.gpu)])
def test_compiled_graphs_serve_many_numbers_of_tokens(reduction, monkeypatch):
    monkeypatch.setattr(chunks, "TILE", 8)
    monkeypatch.setattr(chunks, "SMALL_BYTES", 0)
    torch.compiler.reset()
    backend = "inductor" if ON_GPU else "aot_eager"
    compiled = torch.compile(linear_cross_entropy, fullgraph=True, dynamic=True, backend=backend)
    for tokens, is_new in (11, True), (18, True), (21, False):  # One chunk, and then two.
        with torch._dynamo.config.patch(error_on_recompile=not is_new):
            arguments = *draw(tokens, vocabulary=21, width=8), randn(21, dtype=BF16)
            ours, eager = (
                step(x, *arguments, reduction=reduction, softcap=5.0)
                for x in (compiled, linear_cross_entropy)
            )
            assert_close(ours, eager)


def test_compiled_transforms_and_compiled_autograd():
    input, weight, target = draw(5, vocabulary=8, width=8, dtype=F32)
    _, *expected = step(in_torch, input, weight, target)
    torch.compiler.reset()
    compile = partial(torch.compile, backend="aot_eager")
    gradients = torch.func.grad(partial(linear_cross_entropy, target=target), argnums=(0, 1))
    assert_close(list(compile(gradients, fullgraph=True)(input, weight)), expected)
    loss = linear_cross_entropy(input.requires_grad_(), weight.requires_grad_(), target)
    with torch._dynamo.compiled_autograd._enable(compile):
        loss.backward()
    assert_close([input.grad, weight.grad], expected)


def test_a_weight_that_only_knows_linear():
    class Doubled(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            with torch._C.DisableTorchFunctionSubclass():
                result = function(*args, **kwargs or {})
                return 2 * result if function is F.linear else result

    input, weight, target = draw(5, dtype=F32)
    with tritongemm.options(strict=False):
        result = linear_cross_entropy(input, weight.as_subclass(Doubled), target)
    assert_close(result, in_torch(input, 2 * weight, target))


def test_the_operators_pass_torchs_checks(monkeypatch):
    in_eights(monkeypatch.setattr)
    input, weight, target = draw(9, vocabulary=21, width=8)
    ops, head = torch.ops.tritongemm, (input, weight, None, target, -100, 0.0, None)
    checks = "test_schema", "test_faketensor"
    arguments = *head, [True, True, False], None
    torch.library.opcheck(ops.cross_entropy.default, (*head, True), test_utils=checks)
    torch.library.opcheck(ops.cross_entropy_accumulate.default, arguments, test_utils=checks)
    _, *parts = ops.cross_entropy_accumulate(*arguments)
    torch.library.opcheck(ops.cross_entropy_finish.default, (*parts, randn()), test_utils=checks)


def test_export_and_flops():
    class Model(torch.nn.Linear):
        def forward(self, input, target):
            return linear_cross_entropy(input, self.weight, target, linear_bias=self.bias)

    model, (input, _, target) = Model(16, 24, device=DEVICE), draw(5, vocabulary=24, dtype=F32)
    tokens = {0: torch.export.Dim("tokens")}
    exported = torch.export.export(model, (input, target), dynamic_shapes=(tokens, tokens))
    assert_close(exported.module()(input[:3], target[:3]), model(input[:3], target[:3]))
    assert "tritongemm.cross_entropy" in exported.run_decompositions().graph_module.code
    with torch.utils.flop_counter.FlopCounterMode(display=False) as counter:
        model(input.requires_grad_(), target).backward()
    assert counter.get_total_flops() == 3 * 2 * 5 * 24 * 16


@pytest.mark.parametrize("dtype", [BF16, F32])
@pytest.mark.parametrize("is_in_chunks", [False, True])
def test_without_kernels_torch_does_each_step(dtype, is_in_chunks, launches, monkeypatch):
    if is_in_chunks:
        in_eights(monkeypatch.setattr)
    monkeypatch.setattr("tritongemm.runtime.devices.why_unsupported", lambda _: "this device")
    cache.clear()
    input, weight, target = draw(12, vocabulary=37, dtype=dtype)
    target[0] = -100
    with pytest.raises(RuntimeError, match="this device, and strict=True"):
        linear_cross_entropy(input, weight, target)
    with tritongemm.options(strict=False):
        bias = randn(37, dtype=dtype)
        assert_as_good_as_torch(input, weight, target, bias, softcap=3.0, label_smoothing=0.1)
    assert not launches


def test_torch_can_stand_in_for_the_targets_terms_alone(monkeypatch, launches):
    def not_ready(*_, **__):
        raise StandInError

    in_eights(monkeypatch.setattr)
    monkeypatch.setattr(steps, "_TARGET_TERMS", steps._TARGET_TERMS._replace(describe=not_ready))
    input, weight, target = draw(12)
    target[0], target[5:] = -100, 3
    assert_as_good_as_torch(input, weight, target)
    assert "normalise" in launches


def test_a_quantised_weight():
    input, weight, target = draw(4, vocabulary=64, width=128)
    quantised = tritongemm.quantize(weight, "int8")
    ours = step(linear_cross_entropy, input, quantised, target, frozen=["weight"])
    theirs = step(in_torch, input, quantised.dequantize(), target, frozen=["weight"])
    assert_close(ours, theirs, rtol=0.02, atol=1e-3)


@pytest.mark.parametrize("wrong", [24, -1, 2**32])
def test_a_target_out_of_range(wrong):
    input, weight, target = (x.cpu() for x in draw(3, vocabulary=24))
    target[1] = wrong
    with pytest.raises(IndexError, match=f"Target {wrong} is out of bounds"):
        linear_cross_entropy(input, weight, target)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"input": [1.0]}, TypeError, "expected a Tensor, not list"),
        ({"target": None}, TypeError, "expected a Tensor, not NoneType"),
        ({"input": randn(3, 9)}, RuntimeError, "inner sizes 9 and 8 differ"),
        ({"input": randn()}, RuntimeError, "at least 1-D"),
        ({"input": randn(3, 8, dtype=F16)}, RuntimeError, "float16 and torch.float32 differ"),
        ({"linear_weight": randn(8)}, RuntimeError, r"must be 2-D or more, not \(8,\)"),
        ({"linear_weight": randn(0, 8)}, RuntimeError, "no classes"),
        ({"linear_weight": randn(5, 8).to("meta")}, RuntimeError, "same device"),
        ({"linear_bias": randn(4)}, RuntimeError, r"linear_bias must be \(5,\)"),
        ({"target": randn(3)}, RuntimeError, r"not class indices.*shape \(3, 5\)"),
        ({"target": randn(3).bool()}, RuntimeError, "class indices in int64"),
        ({"weight": randn(5, 8)}, RuntimeError, r"weight must be \(5,\) of floats"),
        ({"weight": randn(5, grad=True)}, RuntimeError, "weight has no gradient"),
        ({"options": {}}, TypeError, "options must be LinearCrossEntropyOptions"),
        ({"target": randn(4).long()}, ValueError, r"target of shape \(3,\), not \(4,\)"),
        ({"reduction": "average"}, ValueError, "not 'average'"),
        ({"ignore_index": 0.5}, TypeError, "ignore_index must be an integer"),
        ({"label_smoothing": 1.5}, RuntimeError, "from 0 to 1, not 1.5"),
        ({"softcap": 0}, ValueError, "positive and finite, not 0"),
        ({"softcap": randn()}, TypeError, "softcap must be a number"),
    ],
)
def test_bad_calls(changes, error, message):
    input, weight, target = draw(3, vocabulary=5, width=8, dtype=F32)
    with pytest.raises(error, match=f"linear_cross_entropy: .*{message}"):
        linear_cross_entropy(
            **{"input": input, "linear_weight": weight, "target": target} | changes
        )


def test_a_freed_weight():
    input, weight, target = draw(3, vocabulary=24)
    weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage"):
        linear_cross_entropy(input, weight, target)


@pytest.mark.parametrize("tokens", [0, 1, 8192, 8193, 10**6 + 1])
@pytest.mark.parametrize(("vocabulary", "width"), [(151936, 896), (128256, 4096), (50257, 768)])
def test_chunks_cover_the_tokens_in_bounded_memory(tokens, vocabulary, width):
    input, weight = (torch.empty(x, width, dtype=BF16, device="meta") for x in (tokens, vocabulary))
    head = chunks.Head(input, weight, None, None, -100, 0.0, None)
    size, count, _ = chunks.divide(head, chunks.Wanted(input=True, weight=True))
    assert (count - 1) * size < max(tokens, 1) <= count * size
    # In bytes for each class, the logits take 2 * tokens, and the float32 sum 4 * width.
    assert (count == 1) == (2 * tokens <= 4 * width)
    assert 2 * (size - chunks.TILE) <= max(chunks.MAX_CHUNK_BYTES / vocabulary, 4 * width)


def test_two_ranks_match_one_process(tmp_path):
    on_cpu = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    done = python("-m", "tests.ops.loss_on_two_ranks", tmp_path / "rendezvous", **on_cpu)
    assert done.stdout.count("matched") == 2


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "vocabulary", "width", "dtype", "options"),
    [
        (4096, 32000, 256, BF16, {"spread": 0.1}),
        (4096, 32000, 256, BF16, {"spread": 30}),
        (3001, 50257, 264, BF16, {"softcap": 5.0}),
        (1000, 32008, 1024, BF16, {}),
        (3001, 32000, 256, BF16, {"label_smoothing": 0.1}),
        (3001, 32000, 256, F16, {}),
        (3001, 8191, 256, F32, {}),
    ],
    ids=str,
)
def test_no_worse_than_torch_on_a_large_sample(tokens, vocabulary, width, dtype, options):
    """The targets are as uneven as words are, so that many tokens share one."""
    options = dict(options)
    sizes = {"vocabulary": vocabulary, "width": width, "spread": options.pop("spread", 2)}
    input, weight, target = draw(tokens, dtype=dtype, **sizes)
    target = (vocabulary ** (target / vocabulary)).long() - 1
    assert_as_good_as_torch(input, weight, target, slack=1.02, **options)
    runs = [step(linear_cross_entropy, input, weight, target, **options) for _ in range(2)]
    assert_close(*runs, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_graph_replays_on_new_data_and_nothing_waits_for_the_gpu(reduction, cold):
    tensors, graph = draw(3001, vocabulary=32000, width=256), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # A capture fails if the host waits.
        replayed = step(linear_cross_entropy, *tensors, reduction=reduction)
    for x, new in zip(tensors, draw(3001, vocabulary=32000, width=256), strict=True):
        x.copy_(new)
    graph.replay()
    eager = step(linear_cross_entropy, *tensors, reduction=reduction)
    assert_close(replayed, eager, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_memory_stays_under_the_logits_past_two_billion_of_them(reduction):
    tokens, vocabulary = 2**16, 2**16
    input, weight, target = draw(tokens, vocabulary=vocabulary, width=64)
    (_, grad_input, _), peak = with_peak(
        lambda: step(linear_cross_entropy, input, weight, target, reduction=reduction)
    )
    assert peak < 1.1 * chunks.MAX_CHUNK_BYTES
    _, last, _ = step(in_torch, input[-64:].float(), weight.float(), target[-64:], reduction="sum")
    last = last / tokens if reduction == "mean" else last
    assert (grad_input[-64:] - last).norm() < 2**-8 * last.norm()


@pytest.mark.gpu
def test_a_target_out_of_range_is_a_device_side_assertion():
    code = """
import torch, tritongemm
x = torch.ones(8, 8, device="cuda", dtype=torch.bfloat16)
tritongemm.linear_cross_entropy(x, x, torch.full((8,), 2**30, device="cuda")).item()
"""
    errors = python("-c", code, check=False).stderr
    assert "device-side assert" in errors
    assert "a target is out of bounds" in errors


@pytest.mark.gpu
def test_torch_stands_in_until_the_kernels_are_ready(cold, launches, monkeypatch):
    monkeypatch.setattr(binaries, "_binaries", {})
    tensors = draw(3001, vocabulary=32000, width=256)
    with tritongemm.options(tuning="background", strict=False):
        assert_as_good_as_torch(*tensors)
        assert launches.count("normalise") < 2  # The first of two chunks is torch's.
        for _ in range(2):  # The fused step leads to other products than its stand-in does.
            tritongemm.wait()
            assert_as_good_as_torch(*tensors)
        tritongemm.wait()
        monkeypatch.setattr(steps.Product, "reference", lambda *_: pytest.fail("torch stood in"))
        assert_as_good_as_torch(*tensors)
    assert "normalise" in launches
