"""What a function reads besides its arguments, so that its trace can be redone when that changes.

The names in its code are followed through globals, closures, attributes, containers and the
functions that it calls. Libraries are taken not to change.
"""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from numbers import Number
from operator import getitem
from types import CodeType
from typing import Any

import torch

MAX_ITEMS = 64  # Of a container. A larger one is data, which an epilogue cannot use.
_LIBRARIES = {"torch", "numpy", "tritongemm", *sys.stdlib_module_names}
_MISSING = object()


class Captures:
    def __init__(self, function: Any) -> None:
        self._reads: list[tuple[Callable[[], Any], Any]] = []
        self._seen: dict[tuple[int, frozenset[str]], Any] = {}  # It keeps each id its own.
        self._visit(function, frozenset())

    def are_unchanged(self) -> bool:
        return all(_is_same(_attempt(read), value) for read, value in self._reads)

    def _watch(self, read: Callable[[], Any], names: frozenset[str]) -> None:
        value = _attempt(read)
        self._reads.append((read, value))
        self._visit(value, names)

    def _visit(self, x: Any, names: frozenset[str]) -> None:
        """`names` are those that the code which holds x uses."""
        if x is None or isinstance(x, Number | str | torch.Tensor) or (id(x), names) in self._seen:
            return
        self._seen[id(x), names] = x
        if isinstance(x, partial):
            for part in x.func, x.args, x.keywords:
                self._visit(part, _names(x.func))
        elif inspect.ismethod(x):
            self._visit(x.__func__, names)
            self._visit(x.__self__, names | _names(x.__func__))
        elif inspect.isfunction(x):
            self._visit_function(x)
        elif isinstance(x, dict | list | tuple):
            self._watch(partial(len, x), names)
            keys = x if isinstance(x, dict) else range(len(x))
            for key in list(keys) if len(x) <= MAX_ITEMS else ():
                self._watch(partial(getitem, x, key), names)
        elif not (inspect.isbuiltin(x) or (inspect.ismodule(x) and _is_library(x.__name__))):
            self._visit_object(x, names)

    def _visit_function(self, function: Any) -> None:
        if _is_library(function.__module__):
            return
        for name in _names(function) & function.__globals__.keys():
            self._watch(partial(getitem, function.__globals__, name), _names(function))
        for cell in function.__closure__ or ():
            self._watch(partial(getattr, cell, "cell_contents"), _names(function))
        self._visit(function.__defaults__, _names(function))

    def _visit_object(self, x: Any, names: frozenset[str]) -> None:
        if isinstance(x, torch.nn.Module):
            names |= _names(x.forward) | {"forward", "training"}
            if isinstance(x, torch.nn.Sequential):
                names |= {name for name, _ in x.named_children()}
        elif callable(x) and not inspect.isclass(x):
            names |= _names(type(x).__call__) | {"__call__"}
        for name in names:
            value = _attempt(partial(getattr, x, name))
            if inspect.ismethod(value):  # Its own code's names join ours.
                self._visit(value.__func__, names)
                if not _is_library(value.__module__) and not _names(value) <= names:
                    self._visit(x, names | _names(value))
            elif value is not _MISSING and getattr(value, "__self__", None) is not x:
                self._watch(partial(getattr, x, name), names)  # Not a built-in method of x's.


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def _names(function: Any) -> frozenset[str]:
    """Of the globals and attributes in its code, nested functions included."""
    code = function if isinstance(function, CodeType) else getattr(function, "__code__", None)
    if code is None:
        return frozenset()
    nested = (_names(x) for x in code.co_consts if isinstance(x, CodeType))
    return frozenset(code.co_names).union(*nested)


def _attempt(read: Callable[[], Any]) -> Any:
    try:
        return read()
    except (AttributeError, LookupError, ValueError):  # The last is an empty cell's.
        return _MISSING


def _is_same(x: Any, y: Any) -> bool:
    return x is y or (type(x) is type(y) and isinstance(x, Number | str) and bool(x == y))
