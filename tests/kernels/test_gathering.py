"""Grouped products that gather rows of a, and pair columns of b, in each kernel that takes them."""

import pytest
import torch
import torch.nn.functional as F

import tritongemm
from tests import calls
from tests.kernels.compile_moe import first_product
from tests.reference import DEVICE, ON_GPU, Guarded, randn
from tests.weights.making import call_of
from tritongemm.dispatch import routing
from tritongemm.dispatch.description import HALVES, INTERLEAVED, paired_columns
from tritongemm.kernels import KERNELS
from tritongemm.rewrites import unpack
from tritongemm.runtime import loading
from tritongemm.tuning import candidates

TOKENS, ROWS, WIDTH, INNER = (301, 700, 520, 328) if ON_GPU else (7, 20, 72, 24)


def draw(pairing, format=None, is_transposed=False, inner=INNER):
    """Return a call, with an empty group and rows after the last, and the rows that it writes."""
    x = Guarded(TOKENS, WIDTH, dtype=torch.bfloat16).tensor
    weight, bias = randn(3, 2 * inner, WIDTH, dtype=x.dtype) * WIDTH**-0.5, randn(3, 2 * inner)
    stored = tritongemm.quantize(weight, format) if format else weight
    weight = stored.dequantize() if format else weight
    index = torch.randint(TOKENS, (ROWS,), dtype=torch.int32, device=DEVICE)
    index[1], index[2] = -1, TOKENS  # These read zeros.
    ends = torch.tensor([3, 3, ROWS - 2], dtype=torch.int32, device=DEVICE)

    rows = F.pad(x.double(), (0, 0, 0, 1))[index]
    groups = (0, rows[:3]), (2, rows[3:-2])
    both = torch.cat([part @ weight[group].double().T + bias[group] for group, part in groups])
    gate, up = (both[:, columns] for columns in paired_columns(pairing, 2 * inner))
    stored = stored.mT.contiguous() if is_transposed else stored
    call = first_product(x, stored, (index, ends), pairing, bias, is_transposed)
    return call_of(routing.run, call) if format else call, F.silu(gate) * up


def assert_right(result, right):
    torch.testing.assert_close(result[: len(right)].double(), right, rtol=2**-7, atol=2**-8)


@pytest.mark.parametrize("pairing", [HALVES, INTERLEAVED])
@pytest.mark.parametrize("weights", ["dense", "transposed", "int8"])
def test_each_config(pairing, weights):
    """The interpreter takes one for each kernel, with a copy and without, and the short tiles."""
    call, right = draw(pairing, "int8" if weights == "int8" else None, weights == "transposed")
    configs = candidates.candidates(calls.problem_of(call))
    kinds = {(x.kernel, x.repack): x for x in configs}
    assert len(kinds) >= 2
    short = KERNELS["general"].listed("short groups") * (weights == "dense")
    configs = configs if ON_GPU else [*kinds.values(), *short]
    # It compiles them side by side. An epilogue can take more shared memory than was expected.
    fitting = loading.load(calls.problem_of(call), configs)
    assert len(fitting) >= 0.9 * len(set(configs))
    for config in fitting:
        assert_right(calls.run(call, config=config), right)


def test_interleaved_columns_are_decoded_in_strips(monkeypatch, launches, cold):
    monkeypatch.setattr(unpack, "MAX_BYTES", 1)
    call, right = draw(INTERLEAVED, "int8", inner=136)
    config = next(x for x in candidates.candidates(calls.problem_of(call)) if x.repack)
    assert_right(calls.run(call, config=config), right)
    assert launches.count("unpack") == 2


@pytest.mark.parametrize(("pairing", "format"), [(HALVES, None), (INTERLEAVED, "int8")])
def test_tuning_accepts_its_configs(pairing, format, timings, caplog):
    call, right = draw(pairing, format)
    assert_right(calls.run(call), right)
    assert len(timings) == 1 and "wrong result" not in caplog.text
