"""transformers' experts through `moe`'s path, with their biases, layouts and gates."""

import copy
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tritongemm
from tests.models.accelerate.tools import assert_same, changed, gradients, left, tiny, twins
from tests.ops.moe_reference import assert_near
from tests.reference import DEVICE, ON_GPU, randn

WIDTH, INNER, EXPERTS = 32, 32, 2


def gpt_oss(dtype=torch.float32):
    """Its weights are transposed and interleaved, and it has biases and a gate with two clamps."""
    sizes = {"hidden_size": WIDTH, "intermediate_size": INNER, "num_local_experts": EXPERTS}
    experts = tiny("gpt_oss", dtype=dtype, swiglu_limit=0.5, **sizes).model.layers[0].mlp.experts
    for bias in experts.gate_up_proj_bias, experts.down_proj_bias:
        nn.init.normal_(bias)
    return experts


def custom(gate=None, **declared):
    """Return experts that follow transformers' interface, and run its batched forward."""
    interface = pytest.importorskip("transformers.integrations.moe")

    class Experts(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.act_fn = EXPERTS, nn.GELU()
            has_gate = declared.get("has_gate", True)
            up = "gate_up_proj" if has_gate else "up_proj"
            for name, size in (up, ((1 + has_gate) * INNER, WIDTH)), ("down_proj", (WIDTH, INNER)):
                shape = size[::-1] if declared.get("is_transposed") else size
                setattr(self, name, nn.Parameter(randn(EXPERTS, *shape) / 4))
                if declared.get("has_bias"):
                    setattr(self, f"{name}_bias", nn.Parameter(randn(EXPERTS, size[0])))

        def forward(self, hidden_states, top_k_index, top_k_weights):
            raise NotImplementedError

    if gate:
        Experts._apply_gate = gate
    config = SimpleNamespace(_experts_implementation="batched_mm")
    return interface.use_experts_implementation(Experts, **declared)(config)


def inputs(dtype=torch.float32):
    chosen = torch.randint(EXPERTS, (5, 2), device=DEVICE)
    return randn(5, WIDTH, dtype=dtype), chosen, randn(5, 2, dtype=dtype)


def step(experts, x, chosen, shares):
    """Return the result, and every gradient."""
    experts.zero_grad()
    x, shares = (y.detach().requires_grad_() for y in (x, shares))
    result = experts(x, chosen, shares)
    result.sin().sum().backward()
    return result, x.grad, shares.grad, gradients(experts)


def is_fused(launches):
    return launches[:1] == ["sort_few_choices"] and launches[3] == "sum_choices"


def with_relu_squared(self, both):
    return F.relu(both[..., 0::2]).square() * torch.tanh(both[..., 1::2])


def with_a_norm(self, both):
    gate, up = both.chunk(2, -1)
    return F.silu(gate) * up / (1 + up.square().mean(-1, keepdim=True))


def with_its_width(self, both):
    gate, up = both.chunk(2, -1)
    return F.silu(gate) * up * gate.shape[-1] ** -0.5


@pytest.mark.parametrize(
    ("build", "fuses"),
    [
        (gpt_oss, True),
        (lambda: custom(has_gate=False, has_bias=True), True),
        (lambda: custom(is_transposed=True, has_bias=True), True),
        (lambda: custom(with_relu_squared, is_concatenated=False), True),
        (lambda: custom(with_a_norm, has_bias=True), False),
        (lambda: custom(with_relu_squared), False),  # Its layout is not what it declares.
    ],
    ids=["gpt-oss", "no gate", "transposed", "interleaved", "reducing", "undeclared"],
)
def test_results_and_gradients(build, fuses, launches):
    original, experts, handle = twins(build())
    arguments = inputs()
    assert_same(step(experts, *arguments), step(original, *arguments))
    assert "experts" in changed(handle) and launches and is_fused(launches) == fuses


def test_the_gate_is_read_again_on_each_call(launches):
    original, experts, _ = twins(gpt_oss())
    arguments = inputs()
    with torch.inference_mode():
        for limit in 0.5, 2.0:
            original.limit = experts.limit = limit
            assert_same(experts(*arguments), original(*arguments))
    assert is_fused(launches) and is_fused(launches[4:])


def test_a_hook_on_the_activation_sees_the_real_values():
    original, experts, _ = twins(custom())
    arguments, seen = inputs(), []
    for module in original, experts:
        module.act_fn.register_forward_hook(lambda _, __, x: seen.append(x.shape) or 2 * x)
    assert_same(experts(*arguments), original(*arguments))
    assert seen == [(10, INNER)] * 2


@pytest.mark.parametrize(
    ("build", "fuses"),
    [
        (gpt_oss, True),
        (custom, True),
        (lambda: custom(with_a_norm), False),
        (lambda: custom(with_relu_squared), False),
        (lambda: custom(with_its_width), True),
    ],
    ids=["gpt-oss", "usual", "reducing", "undeclared", "sized"],
)
def test_compiled(build, fuses, launches):
    original, experts, _ = twins(build())
    torch.compiler.reset()
    backend = "tritongemm" if ON_GPU else "aot_eager"
    compiled, arguments = torch.compile(experts, backend=backend, fullgraph=True), inputs()
    for limit in (0.5, 2.0) if build is gpt_oss else (None,):
        original.limit = experts.limit = limit
        launches.clear()
        ours = step(compiled, *arguments)[:3], gradients(experts)
        assert_same(ours, (step(original, *arguments)[:3], gradients(original)))
        assert is_fused(launches) == fuses


def test_a_gate_that_reads_a_tensor_is_left():
    """Dynamo could not trace it on stand-ins, so `torch.compile` of the model would fail."""
    experts = custom(lambda self, both: both.chunk(2, -1)[0] * self.factors)
    experts.factors = torch.ones((), device=DEVICE)
    assert "other tensors" in left(tritongemm.accelerate(experts))


def as_loaded(experts):
    """Return a twin that runs the forward which `from_pretrained` gives to quantised experts."""
    from tritongemm.models.pretrained.experts import IMPLEMENTATION

    twin = copy.deepcopy(experts.to(DEVICE))
    twin.config._experts_implementation = IMPLEMENTATION
    return twin


def test_a_norm_after_each_expert():
    experts = custom()
    if not hasattr(experts, "has_post_expert_norm"):
        pytest.skip("this transformers has no such experts")
    experts.has_post_expert_norm, factors = True, randn(EXPERTS, WIDTH)
    experts._apply_post_expert_norm = lambda x, chosen: F.rms_norm(x, (WIDTH,)) * factors[chosen]
    loaded, arguments = as_loaded(experts), inputs()
    assert_same(step(loaded, *arguments), step(experts, *arguments))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_loaded_gate_that_asks_what_its_input_is(is_compiled):
    def gate(self, both):
        first, second = both.chunk(2, -1)
        return F.silu(first) * second if isinstance(both, torch.Tensor) else first

    gate.__module__ = "transformers.integrations.moe"  # As a wrapper of the usual gate would say.
    experts, arguments = custom(gate), inputs()
    loaded = as_loaded(experts)
    torch.compiler.reset()
    run = torch.compile(loaded, backend="aot_eager", fullgraph=True) if is_compiled else loaded
    with torch.no_grad():
        assert_same([run(*arguments)], [experts(*arguments)])


@pytest.mark.parametrize("build", [gpt_oss, custom])
def test_a_loaded_stock_gate_is_fused_when_compiled(build, launches):
    experts, arguments = build(), inputs()
    torch.compiler.reset()
    compiled = torch.compile(as_loaded(experts), backend="aot_eager", fullgraph=True)
    with torch.no_grad():
        assert_same([compiled(*arguments)], [experts(*arguments)])
    assert is_fused(launches)


def test_a_compiled_activation_with_a_parameter():
    experts = custom()
    experts.act_fn = nn.PReLU(INNER)
    loaded, arguments = as_loaded(experts), inputs()
    torch.compiler.reset()
    with torch.no_grad():
        compiled = torch.compile(loaded, backend="aot_eager", fullgraph=True)
        assert_same([compiled(*arguments), loaded(*arguments)], [experts(*arguments)] * 2)


@pytest.mark.parametrize("absent", [-1, EXPERTS])
def test_separate_experts_skip_those_of_another_rank(absent):
    stacked = as_loaded(custom())
    from tritongemm.models.pretrained.experts import SeparateExperts

    separate = copy.deepcopy(stacked)
    weights = separate.gate_up_proj.detach()
    del separate.gate_up_proj
    separate.gate_up_proj = SeparateExperts(nn.ParameterList(x.chunk(2)) for x in weights)
    x, chosen, shares = inputs()
    chosen[0, 0] = chosen[1] = absent
    assert_same(step(separate, x, chosen, shares)[:3], step(stacked, x, chosen, shares)[:3])
    with torch.no_grad():
        assert_same(separate(x, chosen, shares), stacked(x, chosen, shares))
        assert not separate(x, chosen.fill_(absent), shares).any()


def test_quantised_gpt_oss(launches):
    experts = gpt_oss(torch.bfloat16)
    original = copy.deepcopy(experts).float()
    tritongemm.accelerate(experts, weights="mxfp4")
    for name in "gate_up_proj", "down_proj":
        getattr(original, name).data = getattr(experts, name).dequantize().float()
    # A clamp's slope jumps, so a rounded head could fall on the other side of a low limit.
    original.limit = experts.limit = 100.0
    x, chosen, shares = inputs(torch.bfloat16)
    ours = step(experts, x, chosen, shares)
    assert_near(ours[:3], step(original, x.float(), chosen, shares.float())[:3], 2**-4)
    assert launches[:4] == ["sort_few_choices", "packed", "packed", "sum_choices"]


def test_experts_that_are_shared_out_between_two_ranks(launches):
    """As transformers does it: a rank keeps its own experts, and gives the others the index E."""
    original, experts, _ = twins(gpt_oss())
    x, chosen, shares = inputs()
    parts = []
    for rank in range(EXPERTS):
        for name, whole in original.named_parameters():
            setattr(experts, name, nn.Parameter(whole.detach()[rank : rank + 1]))
        experts.num_experts, experts._is_expert_parallel = 1, True
        parts.append(experts(x, (chosen != rank).long(), shares))
    assert_same(sum(parts), original(x, chosen, shares))
    assert is_fused(launches) and is_fused(launches[4:])
