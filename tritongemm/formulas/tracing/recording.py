"""Checks whether a function still makes the torch calls that it made when it was traced.

A function may read any state, so the only sure check is to run it again. That replay computes
nothing: each call is compared with the recorded one, and gets the recorded result.
"""

import dis
import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tritongemm.compat import isolation

# The attributes that lead to no state. Of torch's own functions only a tensor's methods are here,
# which leaves out `is_grad_enabled` and the like. Any other number may have been put in its module.
_STATELESS_NAMES = {
    *(name for name in dir(Tensor) if not name.startswith("__")),
    *(name for module in (F, math) for name, x in vars(module).items() if inspect.isroutine(x)),
    *(name for name, x in vars(torch).items() if type(x) is torch.dtype),
    *("nn", "functional", "pi", "e", "tau", "inf", "nan"),
}


def reads_only_its_arguments(function: Any) -> bool:
    """Say whether it plainly reads no state, and cannot tell a number from a tensor in its place.

    Most epilogues are so. They need no replay, which takes longer than a launch.
    """
    if not inspect.isfunction(function) or function.__closure__:
        return False
    for instruction in dis.get_instructions(function):
        opname, name = instruction.opname, instruction.argval
        if opname == "LOAD_GLOBAL":
            if not any(function.__globals__.get(name) is x for x in (torch, torch.nn, F, math)):
                return False
        elif opname in ("IMPORT_NAME", "MAKE_FUNCTION") or (
            instruction.opcode in dis.hasname and name not in _STATELESS_NAMES
        ):
            return False
    defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
    return all(type(x) in (bool, int, float, str, type(None)) for x in defaults)


def described(values: Iterable[Any]) -> list[Any]:
    """Describe some values as a flat list, which is equal only for the very same values."""
    items: list[Any] = []
    for x in values:
        if isinstance(x, Tensor):
            items.append(id(x))
        elif isinstance(x, tuple | list):
            items += type(x), *described(x), None
        else:  # Unlike equality, `repr` tells 1 from 1.0 and 0.0 from -0.0, and matches NaNs.
            items.append(repr((x.dtype, x.tolist()) if isinstance(x, np.ndarray) else x))
    return items


class RecordedCall(NamedTuple):
    function: Any
    description: list[Any]  # It describes the arguments as they were at the time.
    has_grad: bool  # Whether grad mode was on.
    arguments: Any  # They are held so that no other tensor gets the id of one of them.
    result: Any


class Recording(NamedTuple):
    """The torch calls that a function made while it was traced."""

    stand_ins: list[Tensor]  # What the function was given.
    calls: list[RecordedCall]
    returned: Any

    def is_repeated_by(self, run: Callable[..., Any], replaced: Mapping[str, str]) -> bool:
        """Replay `run(stand_ins)`. `replaced` maps a recorded number's `repr` to its new one's."""
        try:
            with isolation.for_our_function_modes(), _Replay(self.calls, replaced) as replay:
                returned = run(self.stand_ins)
        except Exception:  # If it is the function's own, a new trace will show it.
            return False
        is_complete = not replay.has_strayed and next(replay.calls, None) is None
        return is_complete and described([returned]) == described([self.returned])


class _Replay(TorchFunctionMode):
    """Answers each torch call with the recorded result, for as long as the calls are the same."""

    def __init__(self, calls: list[RecordedCall], replaced: Mapping[str, str]) -> None:
        self.calls, self.has_strayed, self._replaced = iter(calls), False, replaced
        # If the caller wants no gradients, it does not matter where the function stops them.
        self._caller_has_grad = torch.is_grad_enabled()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isolation.sets_grad_mode(func):  # The function may go on to read it.
            with isolation.without_torch_function():
                return func(*args, **(kwargs or {}))
        call = next(self.calls, None)
        if call and call.function == func:
            expected, new = call.description, self._replaced
            expected = [new.get(x, x) for x in expected] if new else expected
            has_same_grad = not self._caller_has_grad or call.has_grad == torch.is_grad_enabled()
            if has_same_grad and expected == described(
                (*args, *kwargs.items()) if kwargs else args
            ):
                return call.result
        self.has_strayed = True  # The function might catch the error.
        raise LookupError("not the recorded call")
