"""Keeping torch from reading a layer's weight in place of calling the layer.

`TransformerEncoderLayer` takes any `torch.nn.Linear` for a plain product, and so would lose the
activation of ours. It offers no way to opt out, except that it calls a layer which has a hook.
"""

import copy
from collections import OrderedDict
from typing import Any, Self

from torch.nn import Module

_IDLE_HOOK_ID = -1  # torch numbers its own hooks from 0.


def _idle_hook(module: Module, args: Any) -> None:
    """Do nothing. `insist_on_being_called` only needs a hook to be there."""


class _HooksWithAnIdleOne(OrderedDict[int, Any]):
    """A module's hooks, which count as none while only the idle hook is among them.

    Calls of the module then keep to torch's quick path.
    """

    def __bool__(self) -> bool:
        return len(self) > (_IDLE_HOOK_ID in self)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        copied = memo[id(self)] = type(self)()
        copied.update(copy.deepcopy(dict(self), memo))
        return copied

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the other hooks, so that a pickle names nothing in this file."""
        others = (item for item in self.items() if item[0] != _IDLE_HOOK_ID)
        return OrderedDict, (), None, None, others


def insist_on_being_called(module: Module) -> None:
    """Give a layer an idle hook, so that `TransformerEncoderLayer` does call it.

    Without a hook, that module hands its layers' weights to a fused kernel of its own.
    """
    if _IDLE_HOOK_ID not in (hooks := module._forward_pre_hooks):
        module._forward_pre_hooks = _HooksWithAnIdleOne({_IDLE_HOOK_ID: _idle_hook, **hooks})
