"""The property that `accelerate()` never changes what a module computes."""

import os
from collections import Counter
from itertools import count, islice

import pytest
import torch
from torch.testing import assert_close

from tests.models.accelerate import generated
from tests.models.accelerate.tools import changed, gradients, twins
from tests.reference import randn
from tritongemm.runtime import cache

KINDS = "linear layer", "layer with", "gated layers with"
CASES = 300 * int(os.environ.get("TRITONGEMM_TEST_EXAMPLES", "1"))


def inferred(model, x):
    torch.manual_seed(1)
    with torch.inference_mode():
        return model(x)


def trained(model, x):
    torch.manual_seed(1)
    x = x.detach().requires_grad_()
    results = model(x)
    sum(y.sin().sum() for y in results).backward()
    return results, x.grad, gradients(model)


def compare(seed, calls):
    """The kinds of replacement that were made and ran. None if torch itself rejects the case."""
    module, shape, source = generated.case(seed)
    original, model, handle = twins(module)
    x, kinds = 2 * randn(*shape, dtype=torch.float64), None
    for run in inferred, trained:
        try:
            expected = run(original, x)
        except (RuntimeError, IndexError, ValueError):
            continue
        calls.clear()
        try:
            # In float64 a step that was lost stands out, even a cast to float32.
            assert_close(run(model, x), expected, rtol=1e-10, atol=1e-10)
        except Exception as error:
            pytest.fail(f"{error}\nSeed {seed}, {run.__name__} on {shape}:\n{source}{handle}")
        kinds = [kind for kind in KINDS if calls and f"  {kind}" in changed(handle)]
    return kinds


def is_fused(seed):
    return " with " in changed(twins(generated.case(seed).module)[2])


def test_generated_modules_on_our_kernels(launches):
    outcomes = [compare(seed, launches) for seed in islice(filter(is_fused, count()), 8)]
    assert {kind for kinds in outcomes if kinds for kind in kinds} == set(KINDS)


def test_many_more_with_torch_in_place_of_each_launch(monkeypatch):
    """The graphs, checks and derivatives are still ours, and a case takes a tenth of the time."""
    calls = []

    def run(call):
        calls.append(call)
        return [
            x.clone(memory_format=torch.contiguous_format) for x in call.operation.reference(call)
        ]

    monkeypatch.setattr(cache, "run", run)
    outcomes = [compare(seed, calls) for seed in range(CASES)]
    compared = [kinds for kinds in outcomes if kinds is not None]
    counts = Counter(kind for kinds in compared for kind in kinds)
    assert len(compared) >= 0.75 * CASES
    assert counts["linear layer"] >= 0.75 * len(compared), counts
    assert counts["layer with"] >= 0.15 * len(compared), counts
    assert counts["gated layers with"] >= 0.15 * len(compared), counts
