"""Gradients that can be differentiated again, for a layer whose fused backward cannot."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def recomputed_gradients(
    unfused: Callable[[Any], Tensor], arguments: Any, wanted: Sequence[str], grad: Tensor
) -> dict[str, Tensor]:
    """Run a layer's unfused form under autograd, and return the wanted gradients by name.

    `arguments` is the named tuple that `unfused` takes, and `wanted` names some of its fields.
    """
    creates_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # One argument may be computed from another. Views keep autograd from following that too.
        views = {name: x.view_as(x) for name, x in arguments._asdict().items() if name in wanted}
        result = unfused(arguments._replace(**views))
    found = torch.autograd.grad(result, list(views.values()), grad, create_graph=creates_graph)
    return dict(zip(views, found, strict=True))
