"""Whether a function still makes the torch calls that it made when it was traced.

A function may read any state, so the only sure check is to run it again. In that run nothing is
computed: each call is compared with the recorded one, and gets the recorded result.
"""

import dis
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_STATELESS_MODULES = "torch", "torch.nn.functional", "math"


class RecordedCall(NamedTuple):
    description: Any  # As `_described_call` gives it.
    arguments: Any  # Held so that no other tensor gets the id of one of these.
    result: Any


class Recording(NamedTuple):
    run: Callable[[], Any]  # The function, with its stand-ins.
    calls: list[RecordedCall]
    returned: Any

    def still_holds(self) -> bool:
        replay = _Replay(self.calls)
        try:
            with torch.enable_grad(), replay:  # Gradients were on when it was recorded.
                returned = self.run()
        except Exception:  # If it is the function's own, a new trace will show it.
            return False
        return replay.is_complete() and _described(returned) == _described(self.returned)


def record(run: Callable[[], Any]) -> Recording:
    with _Recorder() as recorder:
        return Recording(run, recorder.calls, run())


def reads_only_its_arguments(function: Any) -> bool:
    """Most epilogues plainly do. They need no second run, which takes longer than a launch."""
    if not inspect.isfunction(function) or function.__closure__:
        return False
    defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
    for instruction in dis.get_instructions(function):
        if instruction.opname in ("IMPORT_NAME", "MAKE_FUNCTION"):
            return False
        if instruction.opname == "LOAD_GLOBAL":
            value = function.__globals__.get(instruction.argval)
            if not (inspect.ismodule(value) and value.__name__ in _STATELESS_MODULES):
                return False
    return all(isinstance(x, int | float | str | None) for x in defaults)


def _described(x: Any) -> Any:
    if isinstance(x, Tensor):
        return id(x), x.dtype
    if isinstance(x, tuple | list):
        return [_described(item) for item in x]
    return repr(x)  # Unlike equality, it tells 1 from 1.0 and 0.0 from -0.0, and matches NaNs.


def _described_call(function: Any, args: Any, kwargs: Any) -> Any:
    return function, _described(args), _described(list(kwargs.items())) if kwargs else None


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        self.calls: list[RecordedCall] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.calls.append(RecordedCall(_described_call(func, args, kwargs), (args, kwargs), result))
        return result


class _Replay(TorchFunctionMode):
    def __init__(self, calls: list[RecordedCall]) -> None:
        self._calls, self._has_strayed = iter(calls), False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorded = next(self._calls, None)
        if recorded is None or recorded.description != _described_call(func, args, kwargs):
            self._has_strayed = True  # The function might catch the error.
            raise LookupError("not the recorded call")
        return recorded.result

    def is_complete(self) -> bool:
        return not self._has_strayed and next(self._calls, None) is None
