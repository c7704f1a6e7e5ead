"""torch's tools for watching a function's operators, and for breaking them into simpler ones."""

from typing import Any

import torch
from torch._decomp import decomposition_table as DECOMPOSITIONS
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["DECOMPOSITIONS", "TorchDispatchMode"]

NO_TORCH_FUNCTION = torch._C._disabled_torch_function_impl


def is_in_autograd_function() -> bool:
    """Say whether an `autograd.Function` is running, as only that turns off both modes of AD."""
    return not (torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled())


def is_composite(op: Any) -> bool:
    """Say whether torch defines an operator in terms of other operators."""
    return op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def version(x: torch.Tensor) -> int | None:
    """Count a tensor's changes in place, or give None for an inference tensor."""
    return None if x.is_inference() else x._version
