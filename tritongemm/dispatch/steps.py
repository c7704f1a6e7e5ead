"""Launches that are not products, such as a sort or a cast, and their operators.

A step is an operation like any other: it describes its results and its launch, and has a reference
by which torch can stand in. It has no derivative, since the layer that it is part of has one.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from tritongemm.compat import dispatcher
from tritongemm.dispatch import checks, operators
from tritongemm.runtime.call import Call


class Step:
    """A step's operator, which is what compilers see of it. Calling this runs the step.

    `call_from` turns the operator's arguments into a call. It checks them too, since they may come
    from a file.
    """

    def __init__(self, schema: str, call_from: Callable[..., Call]) -> None:
        self.name, self.call_from = schema.partition("(")[0], call_from
        self.operator = operators.define(
            f"{schema} -> Tensor[]",
            kernel=lambda *args: _compute(call_from(*args)),
            fake=lambda *args: operators.uninitialised(call_from(*args)),
            derivative=self._without_derivative,
            flops=lambda *_, **__: 0,  # torch counts only those of products.
        )

    def __call__(self, *args: Any) -> list[Tensor]:
        """Take the operator's arguments. Eager code goes round the dispatcher, to save time."""
        if dispatcher.is_eager():
            call = self.call_from(*args)
            if _are_ordinary(call.tensors):
                return _compute(call)
        return self.operator(*args)

    def _without_derivative(self, below: Callable[..., Any], *args: Any) -> Any:
        checks.no_derivative(self.name, self.call_from(*args).tensors)
        return below(*args)


def is_unobserved(tensors: Iterable[Tensor | None]) -> bool:
    """Whether no tracer, mode or tensor subclass would see an operator on these tensors."""
    return dispatcher.is_eager() and _are_ordinary(tensors)


def _are_ordinary(tensors: Iterable[Tensor | None]) -> bool:
    return all(x is None or dispatcher.is_ordinary(x) for x in tensors)


def broadcast_shape(tensors: Sequence[Any]) -> tuple[int, ...]:
    """Return the shape to which these tensors or layouts broadcast."""
    return tuple(torch.broadcast_shapes(*(x.shape for x in tensors)))


def _compute(call: Call) -> list[Tensor]:
    """Run a step on real tensors. An empty one is torch's, since a launch needs a block."""
    if all(x is None or x.numel() for x in call.tensors):
        return operators.below_autograd(call)
    return call.operation.reference(call)
