"""Any operator, shape, layout, dtype, epilogue and config agrees with float64, in both runners.

An example is one structure. Its cases are SIZES sets of sizes, which mostly share their binaries.
TRITONGEMM_TEST_EXAMPLES is the number of examples in each test. A run ends with what it launched.
"""

import itertools
import os
import random
from unittest.mock import patch

import pytest
import torch
from hypothesis import HealthCheck, given, note, seed, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from tests.kernels.properties import epilogues, fp8, loss, moe, products, reductions, weights
from tests.kernels.properties.drawing import Configs, cases
from tests.kernels.properties.tally import Tally
from tests.reference import ON_GPU, Guarded
from tests.runtime import cpp_runner
from tritongemm.runtime import cache
from tritongemm.runtime.call import Call
from tritongemm.runtime.launching import native
from tritongemm.tuning.cost import estimates

# A GPU takes its time compiling an example, and the interpreter running a case.
SIZES = 32 if ON_GPU else 1
EXAMPLES = int(os.environ.get("TRITONGEMM_TEST_EXAMPLES", 2 if ON_GPU else 5))
MAX_GROWTH = 40 if ON_GPU else 2
VECTOR = 16  # Growing by so many elements keeps any alignment, and so the specialisation.

TESTS = {
    f"{operator.make.__name__}-{option}-{value}": (operator, {option: st.just(value)})
    for module in (products, epilogues, reductions, weights, loss, fp8, moe)
    for operator in module.OPERATORS
    for option, values in operator.each.items()
    for value in values
}
# xdist deals neighbours to one process, and all the loss's tests are slow.
SHUFFLED = random.Random(0).sample(list(TESTS), len(TESTS))


def grown(sizes, generator):
    """As often by a few vectors as by many. A size of 1 stays 1."""
    growths = [int((MAX_GROWTH + 2) ** generator.random()) - 1 for _ in sizes]
    return [x + VECTOR * more * (x > 1) for x, more in zip(sizes, growths, strict=True)]


def run_call(call, configs, out_layout, is_repeated):
    """Its results from Python, and then from C++. A lone result lies in a buffer of NaN."""
    (shape, dtype), *others = call.operation.results(call.tensors)

    def guarded():
        return None if others else Guarded(*shape, dtype=dtype, fill=False, **out_layout)

    out = guarded()
    call = call._replace(out=out and out.tensor)
    call = call._replace(config=configs.choose(cache.find(call, call.out).problem))
    # Not `cache.run`, for which the config must also be legal for a contiguous result.
    executable = cache.find(call, call.out)
    runs, outs = [executable(call, call.out)], [out]
    if is_repeated:
        native.remember(call, executable)
        out = guarded()
        # It declines a gated product whose two weights happen to lie far apart.
        if results := native.run_below_autograd(call._replace(out=out and out.tensor)):
            runs.append(results)
            outs.append(out)
    for out in filter(None, outs):
        out.assert_intact()
    return runs


def run_function(function, configs, is_repeated):
    """The same for a function of many calls. C++ repeats those that are products."""
    with patch.object(estimates, "ranked", lambda problem: [configs.choose(problem)]):
        return [function() for _ in range(1 + is_repeated)]


def check(name, make, case, tally):
    options, generator = dict(case.options), random.Random(f"{name} {case.seed}")
    dtype, is_repeated = options.pop("dtype"), case.is_repeated or ON_GPU
    configs = Configs(generator)
    torch.manual_seed(case.seed)
    for _ in range(SIZES):
        layouts, sizes = itertools.cycle(case.layouts), grown(case.sizes, generator)

        def matrix(*shape, layouts=layouts):
            return Guarded(*shape, dtype=dtype, **next(layouts)).tensor

        cache.clear()  # So that Python goes first.
        trial = make(matrix, *sizes, **options)
        try:
            with tally.case(make.__name__, trial.weights):
                if isinstance(trial.call, Call):
                    results, *repeats = run_call(trial.call, configs, next(layouts), is_repeated)
                else:
                    results, *repeats = run_function(trial.call, configs, is_repeated)
                trial.verify(*results)
                for repeat in repeats:
                    assert_close(repeat, results, rtol=0, atol=0)
        finally:
            note(f"M, N and K are {sizes}: {configs.last}")


@pytest.fixture
def tally(runner_library, monkeypatch):
    cpp_runner.turn_on_for_our_functions(runner_library, monkeypatch)
    yield Tally(monkeypatch)
    cache.clear()


@pytest.mark.parametrize("name", SHUFFLED)
def test_everything_agrees_with_float64(name, tally, record_property):
    operator, fixed = TESTS[name]

    @seed(name)
    @settings(
        max_examples=EXAMPLES, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )
    @given(cases(operator.options | fixed))
    def holds(case):
        check(name, operator.make, case, tally)

    holds()
    counts = tally.by_group()
    record_property("tally", counts)
    assert counts["runners"]["Python"] >= EXAMPLES * SIZES
    assert counts["runners"]["C++"] > 0
