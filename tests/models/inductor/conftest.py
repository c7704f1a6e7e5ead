import pytest
import torch

from tests.models.inductor import tools


@pytest.fixture(autouse=True)
def _fresh_compiler():
    """The pass catches its own errors, so no test may end with one in the notes."""
    tools.forget()
    yield
    failures = [row for row in tools.notes() if row.why.startswith(tools.FAILED)]
    tools.forget()
    assert not failures


@pytest.fixture
def quick(monkeypatch):
    """Without a GPU, run the graphs as the pass leaves them. Inductor's C++ takes seconds each."""
    if not torch.cuda.is_available():
        with tools.without_code_generation(monkeypatch):
            yield
    else:
        yield
