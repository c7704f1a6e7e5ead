"""The source of Triton functions: making one from text, and finding all that one depends on."""

import functools
import hashlib
import importlib
import inspect
import io
import linecache
import pickle
import pkgutil
import re
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import triton
import triton.language as tl
from triton.runtime.jit import KernelInterface

from tritongemm.compat.interpreter import INTERPRETING

_DOTTED_NAME = re.compile(r"(?<![\w.])[A-Za-z_][\w.]*")


def is_function(value: Any) -> bool:
    return isinstance(value, KernelInterface)


@functools.lru_cache(1024)
def from_text(source: str, scope: str) -> Any:
    """Return the Triton function that `source` defines, with the globals of the module `scope`."""
    file = f"<{scope} {hashlib.sha256(source.encode()).hexdigest()}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    defined: dict[str, Any] = {}
    exec(compile(source, file, "exec"), dict(vars(importlib.import_module(scope))), defined)
    (function,) = defined.values()
    function = triton.jit(function)
    function.from_text = source, scope
    return function


class _Pickler(pickle.Pickler):
    def reducer_override(self, x: Any) -> Any:
        if not is_function(x):
            return NotImplemented
        if hasattr(x, "from_text"):
            return from_text, x.from_text
        return pkgutil.resolve_name, (f"{x.fn.__module__}:{x.fn.__qualname__}",)


def pickled(value: Any) -> bytes:
    """Pickle a value for another process. A Triton function goes by its name, or by its text."""
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()


def digest(function: Any) -> str:
    """Hash a function's source, with every function and constant that it names, however deep.

    Triton's own `cache_key` will not do, since it depends on which kernel was compiled first.
    """
    if not hasattr(function, "digest"):
        texts = _dependencies(function, seen=set())
        function.digest = hashlib.sha256("\n".join(texts).encode()).hexdigest()
    return function.digest


def _dependencies(function: Any, seen: set[Any]) -> Iterator[str]:
    python = function.fn
    if python in seen or python.__module__.partition(".")[0] == "triton":
        return
    seen.add(python)
    source = inspect.getsource(python) if INTERPRETING else function.src
    yield source
    for name in sorted(set(_DOTTED_NAME.findall(source))):
        value = _look_up(name, python.__globals__)
        if is_function(value):
            yield from _dependencies(value, seen)
        elif isinstance(value, tl.constexpr):
            yield f"{name} = {value.value!r}"
        elif hasattr(value, "_fields"):
            yield f"{name}{value._fields}"


def _look_up(name: str, scope: dict[str, Any]) -> Any:
    first, *rest = name.split(".")
    value = scope.get(first)
    for attribute in rest:
        if isinstance(value, ModuleType):
            value = vars(value).get(attribute)
    return value
