"""One set of replacements for all the modules that are alike, so that compiled code stays cheap.

Before each call of a compiled graph, Dynamo checks every function and constant that it read on its
way through a replacement. For an object that it has met before, it checks only that it is the same.
"""

import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any


@dataclass(eq=False)
class Shared:
    """A class's own forward, and the replacements for it. Neither may be changed."""

    original: Any
    replacements: list[Any]


# An entry keeps alive the objects whose ids are in its key, so no other object can take those ids.
_in_use: weakref.WeakValueDictionary[Hashable, Shared] = weakref.WeakValueDictionary()


def share(original: Any, replacements: list[Any]) -> Shared:
    """Return these replacements, or those of another module if they are made of the same parts."""
    key = id(original), _parts(replacements)
    return _in_use.setdefault(key, Shared(original, replacements))


def _parts(x: Any) -> object:
    """Describe constants, sequences and this folder's closures by value, and the rest by identity.

    So a replacement that has a state of its own must keep it in something other than a list.
    """
    if isinstance(x, str | int | float):
        return type(x), repr(x)  # The text tells 0.0 from -0.0.
    if isinstance(x, tuple | list):
        return type(x), *map(_parts, x)
    if isinstance(x, MethodType):
        return MethodType, _parts(x.__func__), _parts(x.__self__)
    if isinstance(x, FunctionType) and x.__globals__.get("__package__") == __package__:
        captured = [cell.cell_contents for cell in x.__closure__ or ()]
        return id(x.__code__), _parts([captured, x.__defaults__, x.__kwdefaults__])
    return id(x)
