"""The `moe` suite: a whole layer of experts, in training and in decoding.

A shape is tokens × inner width × width, and a case's batch is the number of experts.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import tritongemm
from perf.measuring import ceilings, checking, large, timing
from perf.measuring.cases import Case, Suite
from perf.measuring.device import DEVICE, ON_GPU
from perf.measuring.inputs import random
from perf.measuring.layers import Function, compiled, with_backward
from perf.measuring.rows import EAGER, OURS, Row, with_times
from perf.measuring.runner import Jobs, Run, for_each_case
from perf.suites.shapes import CHOICES

LIGER, PRODUCTS, LIMIT = "Liger", "our products alone", "bandwidth limit"
DENSE = "our bf16"  # A peer in the quantised cases.
GROUP_SIZE = 64  # Of int4. Every width here is a multiple of it, and 2880 is none of 128.
TOLERANCE = 2**-6  # Of each result's norm. The peers round to bf16 after every step.
ROUTINGS = 16  # Decoding takes so many in turn, so that a call finds none of its experts in L2.


class Inputs(NamedTuple):
    input: Tensor
    gate_up: Tensor
    down: Tensor
    chosen: Tensor
    scores: Tensor


def jobs(suite: Suite, run: Run) -> Jobs:
    if not run.finds("transformers", needed_by="moe"):
        return {}
    peers: dict[str, Function] = {}
    if run.finds("liger_kernel", needed_by=LIGER, package="liger-kernel") and ON_GPU:
        peers[LIGER] = _liger
    bandwidth = ceilings.measure().bandwidth

    def compare(case: Case) -> list[Row]:
        task, _, format = str(case.mode).partition(" ")
        if task == "decoding":
            return _decoding(suite, case, format, bandwidth)
        return _training(suite, case, peers, run)

    return for_each_case(suite, compare)


def draw(case: Case) -> Inputs:
    (tokens, inner, width), (experts,) = case.shape, case.batch
    gate_up = random(experts, 2 * inner, width, scale=width**-0.5)
    down = random(experts, width, inner, scale=inner**-0.5)
    return Inputs(random(tokens, width), gate_up, down, *_routing(case))


def _routing(case: Case) -> tuple[Tensor, Tensor]:
    """Draw each token's experts and scores. Uneven experts have log-normal popularities."""
    tokens, (experts,) = case.shape[0], case.batch
    popularity = torch.randn(experts, generator=torch.Generator().manual_seed(0)).exp()
    popularity = popularity if case.variant == "uneven" else torch.ones(experts)
    index = popularity.to(DEVICE).expand(tokens, -1).multinomial(CHOICES[experts])
    return index, random(*index.shape).softmax(-1)


def _in_a_loop(
    input: Tensor, gate_up: Tensor, down: Tensor, index: Tensor, scores: Tensor
) -> Tensor:
    result = torch.zeros_like(input)
    for expert, (first, second) in enumerate(zip(gate_up, down, strict=True)):
        tokens, choices = torch.where(index == expert)
        gate, up = F.linear(input[tokens], first).chunk(2, -1)
        values = F.linear(F.silu(gate) * up, second) * scores[tokens, choices, None]
        result = result.index_add(0, tokens, values)
    return result


def _in_float64(inputs: Inputs) -> list[Tensor]:
    return [x.double() if x.is_floating_point() else x for x in inputs]


def _of_transformers(case: Case) -> Function:
    """Return transformers' `grouped_mm` experts, as a function of `moe`'s arguments."""
    from transformers.models.mixtral.modeling_mixtral import MixtralConfig, MixtralExperts

    (_, inner, width), (experts,) = case.shape, case.batch
    sizes: Any = {"hidden_size": width, "intermediate_size": inner, "num_local_experts": experts}
    sizes["experts_implementation"] = "grouped_mm"
    with torch.device("meta"):
        module = MixtralExperts(MixtralConfig(**sizes))

    def forward(input: Tensor, gate_up: Tensor, down: Tensor, *routing: Tensor) -> Tensor:
        weights = {"gate_up_proj": gate_up, "down_proj": down}
        return torch.func.functional_call(module, weights, (input, *routing))

    return forward


def _liger(input: Tensor, gate_up: Tensor, down: Tensor, index: Tensor, scores: Tensor) -> Tensor:
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

    return LigerFusedMoEFunction.apply(input, gate_up, down, index.int(), scores)


def _bare_products(inputs: Inputs, has_backward: bool) -> Callable[[], None]:
    """Return a call of the layer's two or six grouped products, with nothing between them."""
    experts, width, inner = inputs.down.shape
    ends = inputs.chosen.flatten().bincount(minlength=experts).cumsum(0).int()
    wide, hidden, heads = (random(inputs.chosen.numel(), x) for x in (width, inner, 2 * inner))
    pairs = [(wide, inputs.gate_up.mT), (hidden, inputs.down.mT)]
    if has_backward:
        pairs += [(wide, inputs.down), (heads, inputs.gate_up), (wide.T, hidden), (heads.T, wide)]

    def call() -> None:
        for a, b in pairs:
            tritongemm.grouped_mm(a, b, offs=ends)

    call()  # It is tuned now, and not inside a graph's capture.
    return call


def _saved_megabytes(function: Function, inputs: Inputs) -> float:
    """Return the size of what a forward pass saves for backward, besides its arguments."""
    saved: dict[int, torch.UntypedStorage] = {}  # They are held, so that no address is reused.

    def note(x: Tensor) -> None:
        saved[x.untyped_storage().data_ptr()] = x.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda _: inputs.input):
        function(*(x.detach().requires_grad_(x.is_floating_point()) for x in inputs))
    given = {x.untyped_storage().data_ptr() for x in inputs}
    return sum(x.nbytes() for address, x in saved.items() if address not in given) / 1e6


def _training(suite: Suite, case: Case, peers: dict[str, Function], run: Run) -> list[Row]:
    inputs, eager, has_backward = draw(case), _of_transformers(case), case.mode == "with backward"
    grad = torch.randn_like(inputs.input)

    def step(function: Function, *tensors: Tensor) -> tuple[Tensor, ...]:
        if has_backward:
            return with_backward(function, grad.to(tensors[0].dtype), *tensors)
        return (function(*tensors),)

    rights = [x.float() for x in step(_in_a_loop, *_in_float64(inputs))]
    providers: dict[str, Function] = {EAGER: eager, **compiled(eager), **peers}
    providers[OURS] = tritongemm.moe
    workload = large.Workload(
        calls={name: partial(step, function, *inputs) for name, function in providers.items()},
        error=partial(checking.norm_error, rights=rights),
        tolerance=TOLERANCE,
        products=3 * inputs.chosen.shape[1] * (3 if has_backward else 1),
        bare={PRODUCTS: _bare_products(inputs, has_backward)},
        uncapturable=[LIGER],
    )
    rows = large.compare(suite, case, workload, run)
    for row in rows:
        if has_backward and row.get("check") == "pass":
            row["saved MB"] = _saved_megabytes(providers[row["provider"]], inputs)
    return rows


def _decoding(suite: Suite, case: Case, format: str, bandwidth: float) -> list[Row]:
    """Time a few tokens in a graph. The limit is the time to read the chosen experts once."""
    inputs = draw(case)
    routings = [_routing(case) for _ in range(ROUTINGS if ON_GPU else 1)]
    stored = dense = inputs.gate_up, inputs.down
    eager = _of_transformers(case)
    if format:
        size = GROUP_SIZE if format == "int4" else None
        gate_up, down = (tritongemm.quantize(x, format, group_size=size) for x in dense)
        stored, dense = (gate_up, down), (gate_up.dequantize(), down.dequantize())
        peers: dict[str, Function] = {DENSE: tritongemm.moe}
    else:
        peers = compiled(eager)

    right = _in_a_loop(*_in_float64(Inputs(inputs.input, *dense, *routings[0])))
    checks: dict[str, Row] = {}
    timers = {}
    for name, function in {EAGER: eager, **peers, OURS: tritongemm.moe}.items():
        weights = stored if name == OURS else dense
        calls = [partial(function, inputs.input, *weights, *routing) for routing in routings]
        checks[name] = checking.within(checking.norm_error([calls[0]()], [right]), TOLERANCE)
        if checks[name]["check"] == "pass":
            timers[name] = timing.graph(calls)

    chosen = sum(len(index.unique()) for index, _ in routings) / len(routings)
    moved = sum(x.nbytes for x in stored) * chosen / len(inputs.down)
    seconds = timing.interleave(timers) | {LIMIT: moved / bandwidth}
    flops = 6 * inputs.chosen.shape[1] * math.prod(case.shape)
    return with_times(suite, case, checks | {LIMIT: {}}, seconds, flops, moved)
