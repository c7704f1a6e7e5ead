"""What a function reads besides its arguments, so that its trace can be redone when that changes.

Each piece of the user's code that runs gives its variables, and the names that it uses. Those names
are watched on every object that the variables lead to. Libraries are taken not to change.
"""

import inspect
import sys
from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from functools import cached_property, partial
from numbers import Number
from types import FrameType, MethodType
from typing import Any

import numpy as np
import torch

_LIBRARIES = {"torch", "numpy", "tritongemm", *sys.stdlib_module_names}
_CONTAINERS = dict, list, tuple, set, deque
_MODULE_CONTAINERS = torch.nn.Sequential, torch.nn.ModuleList, torch.nn.ModuleDict
_MISSING = object()


class Captures:
    def __init__(self, function: Any) -> None:
        self._reads: list[tuple[Callable[[], Any], Any]] = []  # Each with what it first gave.
        self._seen: dict[int, Any] = {}  # By id, which each then keeps for itself.
        self._objects: list[Any] = []  # Those of them that have attributes to watch.
        self._names: set[str] = set()
        self._visit(function)

    def are_unchanged(self) -> bool:
        return all(_is_same(_attempt(read), value) for read, value in self._reads)

    def on_event(self, frame: FrameType, event: str, _: Any) -> None:
        """For `sys.setprofile`, while the function runs."""
        if event != "call" or not _is_users(frame):
            return
        names = set(frame.f_code.co_names)
        if not _is_library(frame.f_globals.get("__name__")):
            for name in names & frame.f_globals.keys():
                self._watch(partial(frame.f_globals.get, name))
        for value in list(frame.f_locals.values()):
            self._visit(value)
        new = names - self._names
        self._names |= new
        for x in list(self._objects):
            self._watch_attributes(x, new)

    def _watch(self, read: Callable[[], Any]) -> None:
        value = _attempt(read)
        self._reads.append((read, value))
        self._visit(value)

    def _watch_attributes(self, x: Any, names: set[str]) -> None:
        """Those that are stored. The code of a property or a `__getattr__` is seen as it runs."""
        children = vars(x).get("_modules", {}) if isinstance(x, torch.nn.Module) else {}
        for name in names:
            stored = inspect.getattr_static(x, name, children.get(name, _MISSING))
            if not (stored is _MISSING or isinstance(stored, property | cached_property)):
                self._watch(partial(getattr, x, name))

    def _visit(self, x: Any) -> None:
        if x is None or isinstance(x, Number | str | bytes | torch.Tensor) or id(x) in self._seen:
            return
        self._seen[id(x)] = x
        if isinstance(x, MethodType):
            self._visit(x.__func__)
        elif inspect.isfunction(x):
            for cell in () if _is_library(x.__module__) else x.__closure__ or ():
                self._watch(partial(getattr, cell, "cell_contents"))
        elif isinstance(x, ContextVar):
            self._watch(x.get)
        elif isinstance(x, np.ndarray):
            self._watch(x.tobytes)
        elif not (inspect.isbuiltin(x) or (inspect.ismodule(x) and _is_library(x.__name__))):
            if isinstance(x, _CONTAINERS + _MODULE_CONTAINERS):
                self._reads.append((partial(_items, x), items := _items(x)))
                for item in items:
                    self._visit(item)
            self._objects.append(x)
            self._watch_attributes(x, self._names.copy())


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def _is_users(frame: FrameType) -> bool:
    """The `forward` of torch's modules counts too, since it reads the user's settings."""
    if _is_library(frame.f_globals.get("__name__")) and frame.f_code.co_name != "forward":
        return False
    caller: FrameType | None = frame
    while caller and caller.f_code.co_name not in ("<module>", "__torch_dispatch__"):
        caller = caller.f_back
    return caller is None  # Otherwise it runs for an import, or for the tracer.


def _items(x: Any) -> tuple[Any, ...]:
    if isinstance(x, _MODULE_CONTAINERS):
        return tuple(x.children())
    return (*x, *x.values()) if isinstance(x, dict) else tuple(x)


def _attempt(read: Callable[[], Any]) -> Any:
    try:
        return read()
    except (AttributeError, LookupError, ValueError):  # The last is an empty cell's.
        return _MISSING


def _is_same(x: Any, y: Any) -> bool:
    if x is y or type(x) is not type(y):
        return x is y
    if isinstance(x, tuple):
        return len(x) == len(y) and all(map(_is_same, x, y))
    return (isinstance(x, Number | str | bytes) or inspect.isroutine(x)) and bool(x == y)
