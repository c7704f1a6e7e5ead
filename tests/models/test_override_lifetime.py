"""When an override is on: among threads, as a decorator, and beside another library's."""

import inspect

import pytest
import torch

import tritongemm
from tests.reference import python, randn

# What follows may crash, or leave kernels registered, so it gets a process of its own.
PREAMBLE = """
import sys, threading, time, torch, tritongemm
from tests.reference import DEVICE

a, c = torch.ones(2, 4, 4, device=DEVICE)
"""

UNDONE_IN_USE = """
calls = [
    (lambda: torch.addmm(c, a, a), 5),
    (lambda: torch.addmm(c, a, a, beta=2, out=torch.empty_like(c)), 6),
    (lambda: torch.baddbmm(c, a[None], a[None]), 5),
    (lambda: torch.mm(a, a), 4),
    (lambda: c.clone().addmm_(a, a), 5),
    # With nothing to compute, these enter often even in the interpreter.
    *[(lambda: torch.addmm(c[:0], a[:0], a), 5)] * 4,
]
with tritongemm.override():
    for call, _ in calls:
        call()
faults, stop = [], threading.Event()

def work(call, expected):
    try:
        while not stop.is_set():
            assert (call() == expected).all()
    except Exception as error:
        faults.append(error)

threads = [threading.Thread(target=work, args=pair) for pair in calls]
for thread in threads:
    thread.start()
try:
    deadline = time.monotonic() + 5
    while time.monotonic() < deadline:
        with tritongemm.override():
            time.sleep(1e-3)
        time.sleep(1e-3)
finally:
    stop.set()
for thread in threads:
    thread.join()
assert not faults, faults
assert (a == 1).all() and (c == 1).all()
"""

ANOTHER_LIBRARY = """
def register(**flags):
    library = torch.library.Library("aten", "IMPL")
    library.impl("mm", lambda a, b: torch.full_like(a, -1), DEVICE.upper(), **flags)
    return library

def who(function=torch.mm, x=a):
    if function(x, x).min() == -1:
        return "theirs"
    assert (function(x, x) == 4).all()
    try:  # Under strict, ours refuse what torch's take.
        function(x.cdouble(), x.cdouble())
    except RuntimeError as error:
        assert "strict" in str(error), error
        return "ours"
    return "torch"
"""

IN_EACH_ORDER = """
# Theirs are registered before ours have ever been.
library = register()
for _ in range(2):
    with tritongemm.override():
        assert (who(), who(torch.bmm, a[None])) == ("ours", "ours")
        with tritongemm.options(strict=False):
            assert (torch.mm(a.cdouble(), a.cdouble()) == -1).all()
    assert (who(), who(torch.bmm, a[None])) == ("theirs", "torch")
library._destroy()
assert who() == "torch"

# During an override.
with tritongemm.override():
    library = register()
    assert (who(), who(torch.bmm, a[None])) == ("ours", "ours")
assert (who(), who(torch.bmm, a[None])) == ("theirs", "torch")
library._destroy()
assert who() == "torch"

# Between two overrides.
library = register()
assert who() == "theirs"
with tritongemm.override():
    assert who() == "ours"
assert who() == "theirs"
"""


def test_undoing_while_other_threads_are_inside():
    python("-c", PREAMBLE + UNDONE_IN_USE)


def test_another_library_registers():
    python("-c", PREAMBLE + ANOTHER_LIBRARY + IN_EACH_ORDER)


@pytest.fixture
def is_ours(launches):
    def check():
        launches.clear()
        torch.mm(randn(4, 4), randn(4, 4))
        return bool(launches)

    return check


def test_decorator_is_on_during_each_call_and_only_then(is_ours):
    @tritongemm.override()
    def function(x, *, y):
        """Its own words."""
        return is_ours(), x, y

    for _ in range(2):
        assert not is_ours()
        assert function(1, y=2) == (True, 1, 2)
    assert not is_ours()
    assert (function.__name__, function.__doc__) == ("function", "Its own words.")


def test_decorator_is_off_after_an_exception(is_ours):
    @tritongemm.override()
    def function():
        raise KeyError(is_ours())

    with pytest.raises(KeyError, match="True"):
        function()
    assert not is_ours()


def test_decorator_nests(is_ours):
    class Model:
        @tritongemm.override()
        def descend(self, depth):
            return [*(self.descend(depth - 1) if depth else []), is_ours()]

    with tritongemm.override():
        assert Model().descend(0) == [True]
        assert is_ours()
    assert Model().descend(2) == [True] * 3
    assert not is_ours()


def test_decorated_generator_is_on_only_while_it_runs(is_ours):
    """As with `torch.no_grad()`."""

    @tritongemm.override()
    def generate():
        sent = yield is_ours()
        yield sent, is_ours()

    assert inspect.isgeneratorfunction(generate)
    steps = generate()
    assert not is_ours()
    assert next(steps) is True
    assert not is_ours()
    assert steps.send(7) == (7, True)
    steps.close()
    assert not is_ours()


def test_one_override_can_be_entered_again(is_ours):
    override = tritongemm.override()
    for _ in range(2):
        with override:
            assert is_ours()
        assert not is_ours()
    with pytest.raises(TypeError, match="cannot decorate"):
        tritongemm.override()(dict)
    assert not is_ours()


def within_an_override(a):
    with tritongemm.override():
        return a @ a


@pytest.mark.parametrize("is_undone", [False, True])
@pytest.mark.parametrize(
    "square",
    [
        lambda a, b: a @ b,
        lambda a, _: within_an_override(a),
        lambda a, b: torch.nn.functional.linear(a, b.T),
        lambda a, b: torch.ops.tritongemm.gemm(a, b, None, 1.0, 1.0, None, None, None),
        tritongemm.matmul,
    ],
    ids=["mm", "nested", "linear", "operator", "ours"],
)
def test_compiled_code_that_dynamo_leaves_to_run_eagerly(square, is_undone, launches):
    """A graph break in a loop makes it skip the frame, and try every frame that this calls."""

    def program(a):
        y = a
        for _ in range(2):
            y = square(y, y)
            torch._dynamo.graph_break()
        return y, torch.autograd.grad(y.sum(), a)

    torch.compiler.reset()
    a = randn(4, 4, grad=True)
    expected = program(a)
    with tritongemm.override(batch_invariant=True) as handle:
        if is_undone:
            handle.undo()
        launches.clear()
        torch.testing.assert_close(torch.compile(program, backend="aot_eager")(a), expected)
    assert launches or is_undone
