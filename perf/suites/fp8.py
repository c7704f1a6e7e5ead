"""The `fp8` and `fp8-eager` suites: training in fp8 against bf16, from a layer to a step."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import tritongemm
from perf.measuring import layers
from perf.measuring.cases import Case, Suite
from perf.measuring.device import ON_GPU
from perf.measuring.inputs import random
from perf.measuring.layers import Workload, with_backward
from perf.measuring.rows import COMPILED, EAGER, OURS
from perf.measuring.runner import Jobs, Run
from perf.suites.compiled import cases, comparing, fp8
from tritongemm.models.inductor.backend import backend

TOLERANCE = 2**-3  # Of the largest element. Each is off by about 4% of a typical one.
QUERIES_FOR_A_KEY = 4  # The heads of Llama-3-8B that share one head of keys and values.


def jobs(suite: Suite, run: Run, baseline: str = COMPILED) -> Jobs:
    found = layers.jobs(suite, partial(_products, baseline=baseline))
    recipes = {case: x for case, x in cases.FP8_CASES.items() if x.baseline == baseline}
    for case, recipe in recipes.items():
        if run.finds(recipe.needs, needed_by=f"fp8, {case}"):
            peers = [x for x in recipe.peers if x not in fp8.TORCHAO or _has_torchao(run)]
            found[case] = partial(comparing.compare, case, peers)
    return found


def eager_jobs(suite: Suite, run: Run) -> Jobs:
    return jobs(suite, run, baseline=EAGER)


def _has_torchao(run: Run) -> bool:
    return ON_GPU and run.finds("torchao", needed_by="torchao")


def _layer(linear: Callable[..., Tensor], *tensors: Tensor) -> tuple[Tensor, ...]:
    """Compute a decoder layer's seven products, with nothing between them."""
    before_attention, attended, before_mlp, gated, *weights = tensors
    inputs = *[before_attention] * 3, attended, *[before_mlp] * 2, gated
    return tuple(map(linear, inputs, weights))


def _products(case: Case, baseline: str) -> Workload:
    """The case's shape is the tokens, the MLP's width and the model's."""
    tokens, inner, width = case.shape
    narrow = width // QUERIES_FOR_A_KEY
    weights = [(x, width) for x in (width, narrow, narrow, width, inner, inner)] + [(width, inner)]

    def inputs() -> tuple[Tensor, ...]:
        gradients = [random(tokens, n) for n, _ in weights]
        activations = [random(tokens, k) for k in (width, width, width, inner)]
        return *gradients, *activations, *(random(n, k, scale=k**-0.5) for n, k in weights)

    def step(layer: Callable[..., tuple[Tensor, ...]], *tensors: Tensor) -> tuple[Tensor, ...]:
        return with_backward(layer, tensors[: len(weights)], *tensors[len(weights) :])

    theirs = partial(_layer, F.linear)
    ours = partial(_layer, partial(tritongemm.linear, precision="fp8"))
    providers: dict[str, Callable[..., tuple[Tensor, ...]]] = {baseline: theirs, OURS: ours}
    if baseline == COMPILED and ON_GPU:
        torch.compiler.reset()
        providers[baseline] = torch.compile(theirs, dynamic=False)
        providers[OURS] = torch.compile(ours, dynamic=False, backend=backend)
    return Workload(
        inputs,
        exact=partial(step, theirs),
        providers={name: partial(step, layer) for name, layer in providers.items()},
        products=3 * sum(n * k for n, k in weights) / (inner * width),
        tolerance=TOLERANCE,
    )
