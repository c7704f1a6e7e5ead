"""How gradients flow around deferred logits, and through them when they must.

    input, weight, bias ── Head ──> logits ── ... ── _Anchor ──┐
             └──────── linear_cross_entropy ───────────────── _Junction ──> loss

The loss is joined to both paths. Its gradient normally takes the lower, fused one. If someone wants
the logits' gradient, it takes the upper one, which is the graph that torch would have built.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tritongemm.compat import deferring
from tritongemm.ops.linear import linear


class Head(torch.autograd.Function):
    """The derivative of `linear`, for logits that `make` returns without computing them."""

    @staticmethod
    def forward(
        ctx: Any, make: Callable[[], Tensor], input: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        _, needs_input, needs_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(input if needs_weight else None, weight if needs_input else None)
        ctx.set_materialize_grads(False)
        return make()

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
        input, weight = ctx.saved_tensors
        _, needs_input, needs_weight, needs_bias = ctx.needs_input_grad
        rows = grad.reshape(-1, grad.shape[-1])
        return (
            None,
            linear(grad, weight.T) if needs_input else None,
            linear(rows.T, input.reshape(-1, input.shape[-1]).T) if needs_weight else None,
            rows.sum(0) if needs_bias else None,
        )


class Family:
    """The deferred tensors that stem from one call of the head.

    The loss's graph holds this, and may be kept for long, so this holds no tensor.
    """

    def __init__(self) -> None:
        self._members: list[weakref.ref[Any]] = []
        self.is_watched = False  # A member has a hook, or was given to `autograd.grad`.

    def add(self, member: Tensor) -> None:
        self._members.append(weakref.ref(member))

    def members(self) -> list[Any]:
        """Return those that are still alive, each after the one that it was made from."""
        return [x for reference in self._members if (x := reference()) is not None]

    def wants_gradient(self) -> bool:
        """Whether a member is watched, or retains its gradient as `backward(inputs=...)` has it."""
        return self.is_watched or any(x.retains_grad for x in self.members())


def join(
    fused_loss: Tensor,
    logits: Tensor,
    family: Family,
    unfused_loss: Callable[..., Tensor],
    operands: Sequence[Tensor | None],
) -> Tensor:
    """Return the loss, joined to the logits that it was not computed from.

    `unfused_loss(anchor, *operands)` must compute the logits, add `anchor`, and take their loss.
    """
    if not (logits.requires_grad and torch.is_grad_enabled()):
        return fused_loss
    constants = [x if x is None else x.detach() for x in operands]
    return _Junction.apply(fused_loss, _Anchor.apply(logits), family, unfused_loss, *constants)


class _Anchor(torch.autograd.Function):
    """Zeros that take no memory, and that hand their gradient to the logits."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return torch.zeros((), dtype=logits.dtype, device=logits.device).expand(logits.shape)

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Tensor | None:
        return grad


class _Junction(torch.autograd.Function):
    """Sends the loss's gradient down one of the two paths."""

    @staticmethod
    def forward(
        ctx: Any, loss: Tensor, anchor: Tensor, family: Family, unfused_loss: Any, *operands: Any
    ) -> Tensor:
        # A hook that offloads saved tensors would write out all of the anchor's zeros.
        ctx.anchor, ctx.family, ctx.unfused_loss = anchor, family, unfused_loss
        ctx.save_for_backward(*operands)
        return loss.clone()  # A view could not be changed in place, as in `loss /= steps`.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        others = [None] * (len(ctx.needs_input_grad) - 2)
        create_graph = torch.is_grad_enabled()  # A later backward may then ask about the logits.
        # Compiled autograd takes both paths, and cannot add None to a gradient.
        is_compiled = deferring.is_in_compiled_autograd()
        if not (create_graph or is_compiled or ctx.family.wants_gradient()):
            return grad, None, *others
        with torch.enable_grad(), torch.autocast(grad.device.type, enabled=False):
            anchor = ctx.anchor.view_as(ctx.anchor)
            loss = ctx.unfused_loss(anchor, *ctx.saved_tensors)
        (grad_logits,) = torch.autograd.grad(loss, anchor, grad, create_graph=create_graph)
        return torch.zeros_like(grad) if is_compiled else None, grad_logits, *others
