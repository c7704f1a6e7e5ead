"""The source of Triton functions: making one from text, and finding all that one depends on."""

import functools
import hashlib
import inspect
import linecache
import re
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import triton
import triton.language as tl
from triton.runtime.jit import KernelInterface

_DOTTED_NAME = re.compile(r"(?<![\w.])[A-Za-z_][\w.]*")


def is_function(value: Any) -> bool:
    return isinstance(value, KernelInterface)


@functools.cache
def from_text(source: str, scope: ModuleType) -> Any:
    """The Triton function that `source` defines, with the globals of the module `scope`."""
    file = f"<{scope.__name__} {hashlib.sha256(source.encode()).hexdigest()}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    defined: dict[str, Any] = {}
    exec(compile(source, file, "exec"), dict(vars(scope)), defined)
    (function,) = defined.values()
    return triton.jit(function)


def digest(function: Any) -> str:
    """Of its source, and that of every function and constant that it names, however deep.

    Triton's own `cache_key` depends on which kernel was compiled first.
    """
    return _digest(function.fn)


@functools.cache
def _digest(function: Any) -> str:
    texts = _dependencies(function, seen=set())
    return hashlib.sha256("\n".join(texts).encode()).hexdigest()


def _dependencies(function: Any, seen: set[Any]) -> Iterator[str]:
    if function in seen or function.__module__.partition(".")[0] == "triton":
        return
    seen.add(function)
    # `inspect.getsource` would tokenise the file again for each kernel that shares a helper.
    source = _source(function)
    yield source
    for name in sorted(set(_DOTTED_NAME.findall(source))):
        value = _look_up(name, function.__globals__)
        if is_function(value):
            yield from _dependencies(value.fn, seen)
        elif isinstance(value, tl.constexpr):
            yield f"{name} = {value.value!r}"
        elif hasattr(value, "_fields"):
            yield f"{name}{value._fields}"


_source = functools.cache(inspect.getsource)


def _look_up(name: str, scope: dict[str, Any]) -> Any:
    first, *rest = name.split(".")
    value = scope.get(first)
    for attribute in rest:
        if isinstance(value, ModuleType):
            value = vars(value).get(attribute)
    return value
