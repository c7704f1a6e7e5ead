import pytest
import torch

import tritongemm
from tritongemm.compat.tracing import TorchDispatchMode
from tritongemm.models.accelerate import logits


@pytest.fixture(autouse=True)
def _ieee():
    """In the interpreter, splitting float32 takes several times as long."""
    with tritongemm.options(precision="ieee"):
        yield


@pytest.fixture
def fused_losses(monkeypatch):
    """The keywords of each call of `linear_cross_entropy`."""
    calls, function = [], logits.linear_cross_entropy

    def record(*args, **kwargs):
        calls.append(kwargs)
        return function(*args, **kwargs)

    monkeypatch.setattr(logits, "linear_cross_entropy", record)
    return calls


@pytest.fixture
def torch_products():
    """A context manager that lists the products that torch's own operators compute."""

    class Products(TorchDispatchMode):
        def __enter__(self):
            super().__enter__()
            self.names = []
            return self.names

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            aten = torch.ops.aten
            if op.overloadpacket in (aten.mm, aten.addmm, aten._grouped_mm):
                self.names.append(str(op))
            return op(*args, **(kwargs or {}))

    return Products
