"""`moe`, against a loop over the experts."""

import random
from functools import partial

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import tritongemm
from tests.ops.moe_reference import (
    TOLERANCES,
    assert_near,
    check,
    draw,
    exact,
    in_a_loop,
    waves,
    with_gradients,
)
from tests.reference import ACTIVATIONS, DEVICE, DTYPES, ON_GPU, Guarded, randn
from tritongemm import moe
from tritongemm.dispatch.description import HALVES
from tritongemm.kernels.mixture import sorting
from tritongemm.mixture import routing, steps
from tritongemm.mixture.layer import Gate, Layer
from tritongemm.ops.moe import FORMULAS
from tritongemm.runtime import cache, devices
from tritongemm.weights.formats import FORMATS

BF16 = TOLERANCES[torch.bfloat16]
SMALL = {"tokens": 5, "experts": 2}  # The interpreter's time goes with the number of tiles.


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_result_and_gradients(dtype):
    arguments = draw(dtype=dtype, **SMALL)
    results = check(arguments)
    assert [x.dtype for x in results] == [dtype] * 4 + [arguments[4].dtype]


def test_it_takes_four_launches_and_no_product_of_torchs(launches):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        moe(*draw())
    assert (len(launches), launches[0], launches[-1]) == (4, "sort_few_choices", "sum_choices")
    assert not [x.name for x in profile.events() if x.name.endswith(("mm", "sort", "index"))]


@pytest.mark.parametrize("name", ["relu", "gelu", "gelu_tanh"])
def test_activations(name):
    arguments = draw(dtype=torch.float32, **SMALL)
    rights = exact(arguments, (0,), partial(in_a_loop, activation=ACTIVATIONS[name]))
    assert_near(with_gradients(partial(moe, activation=name), arguments, (0,)), rights, 1e-5)


@pytest.mark.parametrize("seed", range(12 if ON_GPU else 3))
def test_any_sizes_and_strides(seed):
    """The operands lie inside buffers of NaN, so a read out of bounds shows."""
    rng = random.Random(seed)
    most = 300 if ON_GPU else 20
    tokens, width, inner = (
        rng.choice([1, 8 * rng.randint(1, most // 8), rng.randint(9, most)]) for _ in "THI"
    )
    experts, k = rng.randint(1, most // 7), rng.randint(1, 10)
    torch.manual_seed(seed)
    arguments = draw(tokens + 8, width + 8, inner + 8, experts, k, rng.choice(DTYPES))
    for position in 0, 1, 2, 4:
        x, layout = (
            arguments[position],
            {"transposed": rng.random() < 0.3, "shift": rng.choice([0, 0, 1])},
        )
        arguments[position] = Guarded(*x.shape, dtype=x.dtype, **layout).tensor.copy_(x)
    arguments[3] = arguments[3].T.contiguous().T.to(rng.choice([torch.int32, torch.int64]))
    check(arguments)


@pytest.mark.parametrize("expert", [1, -1, 3, 2**40])
def test_all_choices_name_one_expert_or_none(expert):
    arguments = draw(tokens=5)
    arguments[3].fill_(expert)
    result, _, of_gate_up, of_down, _ = check(arguments)
    assert result.any() == (expert == 1) and not of_gate_up[0].any() and not of_down[2].any()


def test_the_score_of_an_absent_choice_is_not_used():
    arguments = draw(**SMALL)
    arguments[3][0, 0], arguments[3][1, 1] = -1, 2
    arguments[4][0, 0], arguments[4][1, 1] = torch.nan, torch.inf
    check(arguments)


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("wanted", [(5, 6), (0, 1, 2, 4, 5, 6)], ids=["biases", "all"])
def test_an_infinite_gradient_reaches_only_its_tokens_experts(wanted, create_graph):
    arguments = [*draw(tokens=5), *(randn(3, x, dtype=torch.bfloat16) for x in (32, 24))]
    arguments[3] = torch.tensor([[0, 2], [2, 2], [1, -1], [0, 3], [-1, -1]], device=DEVICE)
    leaves = [arguments[position].requires_grad_() for position in wanted]
    result = routing.run(Layer(*arguments), Gate(FORMULAS["silu"], (), HALVES))
    finite, spoilt = waves(result), waves(result)
    spoilt[2], spoilt[4] = torch.inf, torch.nan
    gradients = partial(torch.autograd.grad, retain_graph=True, create_graph=create_graph)
    pairs = zip(gradients(result, leaves, spoilt), gradients(result, leaves, finite), strict=True)
    for x, right in pairs:
        own, others = (2, [0, 1, 3, 4]) if len(x) == len(result) else (1, [0, 2])
        assert torch.equal(x[others], right[others]) and not x[own].isfinite().all()


def test_scores_that_are_negated_lazily():
    arguments = draw(**SMALL)
    arguments[4] = torch._neg_view(arguments[4])
    check(arguments, wanted=())


@pytest.mark.parametrize("size", ["tokens", "width", "inner", "k"])
def test_nothing_to_do(size):
    check(draw(**SMALL | {size: 0}))


@pytest.mark.parametrize("shape", [(2, 3), ()])
def test_leading_dimensions(shape):
    arguments = draw(tokens=torch.Size(shape).numel(), experts=2, dtype=torch.float32)
    for position in 0, 3, 4:
        arguments[position] = arguments[position].view(*shape, -1)
    check(arguments, wanted=(4,))


@pytest.mark.parametrize("position", [1, 2])
def test_one_weights_gradient_alone(position):
    check(draw(**SMALL), wanted=(position,))


@pytest.mark.parametrize(("tokens", "experts"), [(1, 1), (5, 130), (42, 3), (43, 1), (333, 8)])
def test_the_sort_is_stable(tokens, experts, monkeypatch, launches, cold):
    monkeypatch.setattr(sorting, "COUNTS_AT_ONCE", 32)
    monkeypatch.setattr(sorting, "MAX_SPANS", 4)
    chosen = torch.randint(-2, experts + 2, (tokens, 3), device=DEVICE)
    rights = steps.sorted_in_torch(chosen, experts)
    assert all(map(torch.equal, steps.sort(chosen, experts), rights))
    assert launches == (["count_choices", "sort_choices"] if tokens > 42 else ["sort_few_choices"])
    cache.clear()


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "experts"), [(8191, 128), (70001, 5), (999, 4096)])
def test_sorting_many(tokens, experts):
    chosen = torch.randint(-1, experts + 1, (tokens, 6), device=DEVICE)
    assert all(
        map(torch.equal, steps.sort(chosen, experts), steps.sorted_in_torch(chosen, experts))
    )


def test_it_saves_no_copy_of_the_tokens():
    arguments, saved = [x.requires_grad_(x.is_floating_point()) for x in draw(width=40)], []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        moe(*arguments)
    given = {x.data_ptr() for x in arguments}
    floats = [x.shape for x in saved if x.is_floating_point() and x.data_ptr() not in given]
    assert floats == [(22, 16)] * 2


@pytest.mark.parametrize("format", FORMATS)
def test_quantised_weights(format, launches):
    arguments = draw(width=64, inner=64, **SMALL)
    arguments[1:3] = [
        tritongemm.quantize(x, format, group_size=32 if format == "int4" else None)
        for x in arguments[1:3]
    ]
    check(arguments, wanted=(0, 4) if ON_GPU or format in ("int4", "nvfp4") else ())
    assert launches[1:3] == ["packed"] * 2


def test_a_quantised_gate_that_ends_inside_a_band(launches):
    arguments = draw(width=32, inner=12, **SMALL)
    arguments[1] = tritongemm.quantize(arguments[1], "int8")
    check(arguments, wanted=(0,))
    assert launches[1] == "packed"


def test_fp8_activations(launches):
    arguments = draw(width=32, inner=32, **SMALL)
    arguments[1:3] = [tritongemm.quantize(x, "fp8", activations="fp8") for x in arguments[1:3]]
    assert_near(with_gradients(moe, arguments, (0,)), exact(arguments, (0,)), 2**-3)
    assert launches.count("fp8_rows") == 2


def test_the_bits_repeat_and_do_not_depend_on_the_batch():
    sizes = {"tokens": 700, "width": 520, "inner": 264} if ON_GPU else {"tokens": 20}
    input, gate_up, down, index, scores = draw(**sizes)
    with tritongemm.options(batch_invariant=True):
        whole = moe(input, gate_up, down, index, scores)
        for rows in slice(None), slice(3, 4), slice(2, 17):
            assert moe(input[rows], gate_up, down, index[rows], scores[rows]).equal(whole[rows])


def test_autocast():
    arguments = [x.bfloat16().float() if x.is_floating_point() else x for x in draw(**SMALL)]
    results = check(arguments, torch.autocast(DEVICE, torch.bfloat16)(moe))
    assert [x.dtype for x in results] == [torch.bfloat16] + [torch.float32] * 4


def test_second_derivatives_and_transforms():
    input, *rest = draw(tokens=3, width=8, inner=8, experts=2, dtype=torch.float64)

    def derivatives(function):
        def of_input(x):
            return function(x, *rest[:3], rest[3] * x[:, :2])  # The scores depend on the input.

        x = input.detach().requires_grad_()
        (first,) = torch.autograd.grad(of_input(x).square().sum(), x, create_graph=True)
        return [
            first,
            *torch.autograd.grad(first.sum(), x),
            torch.func.jvp(of_input, (input,), (input.cos(),))[1],
            torch.vmap(of_input)(torch.stack([input, -input])),
        ]

    assert_near(derivatives(moe), derivatives(in_a_loop), 1e-12)


@pytest.mark.parametrize("backend", ["inductor", "tritongemm"] if ON_GPU else ["aot_eager"])
@pytest.mark.parametrize("format", [None, "int8"])
def test_compiled(backend, format, launches):
    torch.compiler.reset()
    compiled = torch.compile(moe, backend=backend, fullgraph=True, dynamic=not format)
    for tokens in (5,) if format else (5, 9):
        arguments = draw(tokens=tokens, width=32, experts=2)
        if format:
            arguments[1:3] = [tritongemm.quantize(x, format) for x in arguments[1:3]]
        check(arguments, compiled, wanted=(0, 4) if format else (0, 1, 2, 4))
    assert {"sort_few_choices", "sum_choices", "gate_gradients"} <= set(launches)
    with torch.inference_mode():
        assert compiled(*arguments).equal(moe(*arguments))


def test_an_exported_program(tmp_path):
    class Model(torch.nn.Module):
        def forward(self, *arguments):
            return moe(*arguments)

    arguments = draw(**SMALL)
    torch.export.save(torch.export.export(Model(), tuple(arguments)), tmp_path / "moe.pt2")
    program = torch.export.load(tmp_path / "moe.pt2")
    result, _ = check(arguments, program.module(), wanted=(0,))
    assert program.run_decompositions().module()(*arguments).equal(result)


def test_its_operations_are_counted():
    with FlopCounterMode(display=False) as counter:
        moe(*draw(**SMALL))
    assert counter.get_total_flops() == 2 * (5 * 2) * 24 * (3 * 16)


@pytest.mark.gpu
def test_a_graph_is_captured_cold_and_follows_new_choices(cold):
    arguments, graph = draw(tokens=16, width=256, inner=128, experts=32), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = with_gradients(moe, arguments)
    arguments[3].random_(0, 32)
    graph.replay()
    assert_near(results, exact(arguments), BF16)


def test_torch_stands_in_where_no_kernel_runs(monkeypatch, launches, cold):
    monkeypatch.setattr(devices, "why_unsupported", lambda _: "this device")
    with pytest.raises(RuntimeError, match="moe: no kernel for this device"):
        moe(*draw())
    with tritongemm.options(strict=False):
        check(draw())
    assert not launches


@pytest.mark.parametrize(
    ("position", "change", "message"),
    [
        (0, lambda x: x[:, :8], r"input must have the shape \(11, 24\).*\(11, 8\)"),
        (0, lambda x: x.float(), "input is torch.float32, but gate_up_weight is torch.bfloat16"),
        (0, lambda x: x.to_sparse(), "input cannot be sparse"),
        (0, lambda x: x[0, 0], "at least 1-D"),
        (1, lambda x: x[:, 1:], r"gate_up_weight must have the shape \(3, 32, 24\)"),
        (1, lambda x: x[0], "gate_up_weight must be 3-D"),
        (2, lambda x: x.half(), "down_weight is torch.float16"),
        (2, lambda x: x.to("meta"), "down_weight on meta"),
        (3, lambda x: x.float(), "top_k_index must be one of .* not torch.float32"),
        (3, lambda x: x[1:], r"top_k_index must have the shape \(11, 2\)"),
        (4, lambda x: x[:, :1], r"top_k_weights must have the shape \(11, 2\)"),
        (4, lambda x: x.long(), "top_k_weights must be one of"),
        (4, lambda x: None, "top_k_weights must be a Tensor, not NoneType"),
    ],
)
def test_bad_arguments(position, change, message):
    arguments = draw()
    arguments[position] = change(arguments[position])
    with pytest.raises(TypeError if "Tensor" in message else RuntimeError, match=message):
        moe(*arguments)


def test_an_unknown_activation():
    with pytest.raises(ValueError, match=r"moe: activation must be one of .* not 'swish'"):
        moe(*draw(), activation="swish")
