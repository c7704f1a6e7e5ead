"""torch's tools for watching a function's operators, and for breaking them into simpler ones."""

from typing import Any

import torch
from torch._decomp import decomposition_table as DECOMPOSITIONS
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["DECOMPOSITIONS", "TorchDispatchMode", "is_composite"]


def is_composite(op: Any) -> bool:
    """Whether torch defines it in terms of other operators."""
    return op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
