"""No config that may be chosen for a quantised weight takes more than its 128 MB."""

from dataclasses import replace
from unittest.mock import patch

import pytest

import tritongemm
from tests.calls import described, meta
from tests.weights.making import call_of
from tritongemm import rewrites
from tritongemm.compat import dispatcher
from tritongemm.runtime.launching.interpreted import InterpretedProgram
from tritongemm.tuning.candidates import candidates
from tritongemm.tuning.cost import estimates

H100_SMS = 132  # These shapes leave its last wave mostly empty.


def problem_on_h100(function, *args):
    def is_plain(tensors):  # Meta tensors are not.
        return not any(isinstance(x, tritongemm.QuantizedWeight) for x in tensors)

    with patch.object(dispatcher, "is_plain", is_plain):
        problem = described(90, call_of(function, *args))
    return replace(problem, device=replace(problem.device, sms=H100_SMS))


def workspace_bytes(problem, config):
    program = rewrites.program(problem, config, estimates.for_strip)
    return InterpretedProgram(program)._places.workspace_bytes


@pytest.mark.parametrize(
    ("m", "n", "k"), [(2304, 8192, 28672), (1280, 4096, 14336), (4352, 4096, 26624)]
)
@pytest.mark.parametrize("activations", [None, "fp8"])
def test_peeled_strips_count_too(m, n, k, activations):
    weight = tritongemm.quantize(meta(n, k), "fp8", activations=activations)
    problem = problem_on_h100(tritongemm.linear, meta(m, k), weight)
    configs = [config for config in candidates(problem) if config.peel]
    assert configs
    for config in configs:
        assert 0 < workspace_bytes(problem, config) <= 128_000_000, config
