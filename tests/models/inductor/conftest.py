import pytest
import torch

import tritongemm
from tests.models.inductor import tools
from tritongemm.models.inductor import estimates


@pytest.fixture(autouse=True)
def _fresh_compiler():
    """The pass catches its own errors, so no test may end with one in the notes."""
    tools.forget()
    yield
    failures = [row for row in tools.notes() if row.why.startswith(tools.FAILED)]
    tools.forget()
    assert not failures


@pytest.fixture
def ieee():
    """In the interpreter, splitting float32 takes several times as long."""
    with tritongemm.options(precision="ieee"):
        yield


@pytest.fixture
def quick(monkeypatch):
    """Without a GPU, run the graphs as the pass leaves them. Inductor's C++ takes seconds each."""
    if not torch.cuda.is_available():
        with tools.without_code_generation(monkeypatch):
            yield
    else:  # A graph from the cache would not show what a test has patched.
        with (
            torch._inductor.config.patch(fx_graph_cache=False),
            torch._functorch.config.patch(enable_autograd_cache=False),
        ):
            yield


@pytest.fixture
def free_epilogues(monkeypatch):
    """Fuse whatever saves a byte. With tensors so small, only saving a launch would pay."""
    monkeypatch.setattr(estimates, "seconds", lambda _: 0.0)
