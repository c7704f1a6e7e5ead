"""Whether a function still makes the torch calls that it made when it was traced.

A function may read any state, so the only sure check is to run it again. In that run nothing is
computed: each call is compared with the recorded one, and gets the recorded result.
"""

import dis
import inspect
import math
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tritongemm.compat import isolation

# The constants of `math` and `torch`. Any other number in a module may have been put there.
_CONSTANTS = "pi", "e", "tau", "inf", "nan"


class RecordedCall(NamedTuple):
    function: Any
    description: Any  # Of its arguments, as `_described` gives it.
    has_grad: bool  # Whether grad mode was on.
    arguments: Any  # Held so that no other tensor gets the id of one of these.
    result: Any


class Recording(NamedTuple):
    calls: list[RecordedCall]
    returned: Any

    def is_repeated_by(self, run: Callable[[], Any], replaced: Mapping[str, str]) -> bool:
        """`replaced` maps the `repr` of a recorded number to that of the one now in its place."""
        replay = _Replay(self.calls, replaced)
        try:
            with isolation.for_our_function_modes(), replay:
                returned = run()
        except Exception:  # If it is the function's own, a new trace will show it.
            return False
        is_alike = type(returned) is type(self.returned) and replay.is_complete()
        return is_alike and _described(returned) == _described(self.returned)


def record(run: Callable[[], Any]) -> Recording:
    with _Recorder() as recorder:
        return Recording(recorder.calls, run())


def reads_only_its_arguments(function: Any) -> bool:
    """Whether it plainly reads no state, and cannot tell a number from a tensor in its place.

    Most epilogues are so. They need no second run, which takes longer than a launch.
    """
    if not inspect.isfunction(function) or function.__closure__:
        return False
    if any(name.startswith("__") for name in function.__code__.co_names):
        return False
    instructions = [x for x in dis.get_instructions(function) if x.opname != "EXTENDED_ARG"]
    for position, instruction in enumerate(instructions):
        if instruction.opname in ("IMPORT_NAME", "MAKE_FUNCTION"):
            return False
        if instruction.opname == "LOAD_GLOBAL":
            module = function.__globals__.get(instruction.argval)
            if not _names_something_stateless(module, instructions[position + 1 :]):
                return False
    defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
    return all(type(x) in (bool, int, float, str, type(None)) for x in defaults)


def _names_something_stateless(module: Any, following: list[dis.Instruction]) -> bool:
    """Whether the attributes that are read next lead to such as `torch.tanh` or `math.pi`."""
    for instruction in following:
        if instruction.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
            break
        if not any(module is known for known in (torch, torch.nn, F, math)):
            break
        name = instruction.argval
        value = getattr(module, name, None)
        if not isinstance(value, ModuleType):
            # This leaves out `torch.is_grad_enabled` and the like, which are no tensor's methods.
            is_operation = inspect.isroutine(value) and (
                module is not torch or hasattr(Tensor, name)
            )
            return is_operation or isinstance(value, torch.dtype) or name in _CONSTANTS
        module = value
    return False


def _described(x: Any) -> Any:
    if isinstance(x, Tensor):
        return id(x)
    if isinstance(x, tuple | list):
        return [_described(item) for item in x]
    if isinstance(x, np.ndarray):  # Its own `repr` drops digits.
        return repr((x.dtype, x.tolist()))
    return repr(x)  # Unlike equality, it tells 1 from 1.0 and 0.0 from -0.0, and matches NaNs.


def _described_call(args: Any, kwargs: Any) -> Any:
    return _described((*args, *kwargs.items()) if kwargs else args)


def _with_replaced(description: Any, replaced: Mapping[str, str]) -> Any:
    if isinstance(description, list):
        return [_with_replaced(item, replaced) for item in description]
    return replaced.get(description, description)


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        self.calls: list[RecordedCall] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not isolation.sets_grad_mode(func):
            description, has_grad = _described_call(args, kwargs), torch.is_grad_enabled()
            self.calls.append(RecordedCall(func, description, has_grad, (args, kwargs), result))
        return result


class _Replay(TorchFunctionMode):
    def __init__(self, calls: list[RecordedCall], replaced: Mapping[str, str]) -> None:
        self._calls, self._replaced, self._has_strayed = iter(calls), replaced, False
        # If the caller wants no gradients, it does not matter where the function stops them.
        self._caller_has_grad = torch.is_grad_enabled()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isolation.sets_grad_mode(func):  # The function may go on to read it.
            with isolation.without_torch_function():
                return func(*args, **(kwargs or {}))
        recorded = next(self._calls, None)
        if recorded is None or not self._matches(recorded, func, _described_call(args, kwargs)):
            self._has_strayed = True  # The function might catch the error.
            raise LookupError("not the recorded call")
        return recorded.result

    def _matches(self, recorded: RecordedCall, function: Any, description: Any) -> bool:
        expected = recorded.description
        if self._replaced:
            expected = _with_replaced(expected, self._replaced)
        has_same_grad = not self._caller_has_grad or recorded.has_grad == torch.is_grad_enabled()
        return has_same_grad and (recorded.function, expected) == (function, description)

    def is_complete(self) -> bool:
        return not self._has_strayed and next(self._calls, None) is None
