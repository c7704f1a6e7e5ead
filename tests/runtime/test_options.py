"""Options that overlap in time, and the switches that torch and CUDA have."""

import json

import pytest
import torch

import tritongemm
from tests.reference import DEVICE, python
from tritongemm.runtime import settings

# In a process of its own, where an option that stays on reaches no other test.
TWO_THREADS = """
import json, sys, torch, tritongemm
from concurrent.futures import ThreadPoolExecutor
from tests.reference import ones

def strict():
    x = ones(2, 2, dtype=torch.complex128)
    try:
        tritongemm.mm(x, x)
    except RuntimeError:
        return True
    return False

def batch_invariant():  # It rules out slicing K.
    plan = tritongemm.plan(ones(16, 16384), ones(16384, 16))
    return all(config.splits == 1 for config in plan.candidates)

def history(first, second):
    threads = [ThreadPoolExecutor(1) for _ in range(2)]
    blocks = [tritongemm.options(**first), tritongemm.options(**second)]
    seen = []
    for step in [("__enter__",), ("__exit__", None, None, None)]:
        for thread, block in zip(threads, blocks):
            thread.submit(getattr(block, step[0]), *step[1:]).result()
            seen.append([f.__name__ for f in (batch_invariant, strict) if f()])
    return seen

print(json.dumps(history(*map(json.loads, sys.argv[1:]))))
"""
INVARIANT, STRICT = "batch_invariant", "strict"


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ({INVARIANT: True}, {INVARIANT: True}, [[INVARIANT]] * 3),
        ({STRICT: True}, {STRICT: False}, [[STRICT], [], []]),
        (
            {INVARIANT: True, STRICT: True},
            {STRICT: True},
            [[INVARIANT, STRICT], [INVARIANT, STRICT], [STRICT]],
        ),
    ],
    ids=["same", "opposite", "overlapping"],
)
def test_left_out_of_order(first, second, expected):
    """What is on after A enters, B enters and A leaves. Once B has left too, nothing is."""
    done = python("-c", TWO_THREADS, json.dumps(first), json.dumps(second), TRITONGEMM_STRICT=None)
    assert json.loads(done.stdout) == [*expected, []]


WHO_ROUNDS = """
import json, torch, tritongemm
from tests.reference import DEVICE

torch.backends.cuda.matmul.fp32_precision = "tf32"
eye, x = torch.eye(16, device=DEVICE), torch.full((16, 16), 2049.0, device=DEVICE)
results = {
    "matmul": tritongemm.matmul(eye, x),
    "with grad": tritongemm.matmul(eye, x.clone().requires_grad_()),
    "linear": tritongemm.linear(eye, x, activation="relu"),
    "grouped_mm": tritongemm.grouped_mm(eye[None], x[None]),
    "plan": tritongemm.plan(eye, x)(eye, x),
    "asked": tritongemm.matmul(eye, x, precision="tf32"),
}
with tritongemm.override():
    results["override"] = eye @ x
print(json.dumps({name: bool((y != 2049).any()) for name, y in results.items()}))
"""


@pytest.mark.parametrize("value", ["0", "1", None])
def test_nvidia_tf32_override(value):
    """As in cuBLAS, only 0 means anything. It overrules torch's flag, and not the call's word."""
    rounds = json.loads(python("-c", WHO_ROUNDS, NVIDIA_TF32_OVERRIDE=value).stdout)
    assert rounds.pop("asked")
    assert rounds == dict.fromkeys(rounds, value != "0")


def test_options_nest_and_are_restored():
    before = settings.current
    with pytest.raises(KeyError), tritongemm.options(tuning="auto"):
        with tritongemm.options(strict=False):
            assert settings.current == before._replace(tuning="auto", strict=False)
        raise KeyError
    assert settings.current == before
    with pytest.raises(ValueError, match=r"'auto'.* not 'on'"):
        tritongemm.options(tuning="on").__enter__()
    with pytest.raises(TypeError, match="True or False, not 'no'"):
        tritongemm.options(strict="no").__enter__()


def test_environment_values(monkeypatch):
    monkeypatch.setenv("FLAG", " True ")
    assert settings._from_environment("FLAG", settings._FLAG, False) is True
    monkeypatch.setenv("FLAG", "maybe")
    with pytest.raises(ValueError, match=r"FLAG must be one of 0, 1, .* not 'maybe'"):
        settings._from_environment("FLAG", settings._FLAG, False)


def test_precision_as_an_option_and_in_an_override():
    eye, x = torch.eye(16, device=DEVICE), torch.full((16, 16), 2049.0, device=DEVICE)
    with tritongemm.options(precision="tf32"):
        assert (tritongemm.mm(eye, x) == 2048).all()
        assert (tritongemm.mm(eye, x, precision="ieee") == 2049).all()
    before, handle = settings.current, tritongemm.override(precision="tf32")
    assert (eye @ x == 2048).all()
    handle.undo()
    assert settings.current == before
    assert (tritongemm.override(precision="tf32")(torch.mm)(eye, x) == 2048).all()
    assert settings.current == before


def test_an_override_with_bad_options_is_not_left_on(launches):
    for error, options in (ValueError, {"precision": "high"}), (TypeError, {"tunning": "off"}):
        with pytest.raises(error, match=next(iter(options))):
            tritongemm.override(**options)
    torch.mm(*torch.ones(2, 4, 4, device=DEVICE))
    assert not launches
