"""What a replacement takes for granted about a module. Each call checks them again.

That is how hooks, adapters and settings that come later keep working: the original runs.
"""

from collections.abc import Callable, Iterable
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module

from tritongemm.compat import dispatcher, modules

Path = tuple[str, ...]  # The names of children, from a module down to one inside it.
_MISSING = object()


class Assumption(NamedTuple):
    """A test that must hold of the module at the end of `path`."""

    holds: Callable[[Module], bool]
    otherwise: str  # If it fails, the report says this after the module's name.
    path: Path = ()


Skippable = Callable[[Module], Assumption]  # It gives `only_runs` for a module, once accelerated.


def first_broken(module: Module, assumptions: Iterable[Assumption]) -> Assumption | None:
    """Return the first assumption that no longer holds of the module, or None."""
    path: Path = ()
    owner = module
    for assumption in assumptions:
        if assumption.path != path:  # Neighbours are mostly about one module.
            path = assumption.path
            owner = modules.inside(module, path)
        if owner is None or not assumption.holds(owner):
            return assumption
    return None


def under(path: Path, assumptions: Iterable[Assumption]) -> list[Assumption]:
    """Restate a child's assumptions for the parent from which `path` leads to it."""
    return [x._replace(path=path + x.path) for x in assumptions]


def attribute(name: str, value: Any) -> Assumption:
    """Assume that an attribute still has this value."""
    is_compared = isinstance(value, int | float | str)

    def holds(module: Module) -> bool:
        now = getattr(module, name, _MISSING)
        return (type(now) is type(value) and now == value) if is_compared else now is value

    return Assumption(holds, f"has another `{name}`")


def method(name: str, function: Any) -> Assumption:
    return Assumption(lambda x: _is_bound(getattr(x, name), function), f"has another `{name}`")


def _is_bound(method: Any, function: Any) -> bool:
    """Compare a method's function. Dynamo answers `getattr(method, "__func__", None)` with None."""
    return isinstance(method, MethodType) and method.__func__ is function


def child(name: str) -> Assumption:
    return Assumption(lambda x: modules.children(x).get(name) is not None, f"has no `{name}`")


def children(names: Path) -> Assumption:
    return Assumption(lambda x: tuple(modules.children(x)) == names, "has other children")


def tensor(name: str) -> Assumption:
    return Assumption(
        lambda x: isinstance(modules.stored(x, name), Tensor), f"has no `{name}` of its own"
    )


def no_parameter(name: str) -> Assumption:
    return Assumption(lambda x: modules.parameters(x).get(name, _MISSING) is None, f"has a {name}")


def plain_weight() -> Assumption:
    return Assumption(
        lambda x: type(modules.stored(x, "weight")) in dispatcher.PLAIN_TYPES,
        "has a quantised, sharded or parametrised weight",
    )


def no_hooks() -> Assumption:
    return Assumption(lambda x: not modules.has_hooks(x), "has hooks")


def only_runs(original: Any, ours: Any = None) -> Assumption:
    """Assume that a call runs just `original`, or our forward for it, and so may be skipped.

    Our forward is known by its code, which is the same for every module, so that like modules can
    share this assumption. Its precision must stay too.
    """
    code, precision = (ours.__code__, ours.precision) if ours else (None, None)

    def holds(module: Module) -> bool:
        kind, forward = type(module), module.forward
        return (
            kind.forward is original
            and kind.__call__ is Module.__call__
            and isinstance(forward, MethodType)
            and (
                forward.__func__ is original if code is None else _is_ours(forward, code, precision)
            )
            and forward.__self__ is module
            and not modules.has_hooks(module)
        )

    return Assumption(holds, "has hooks, an adapter or another forward")


def _is_ours(method: MethodType, code: CodeType, precision: str | None) -> bool:
    function: Any = method.__func__
    is_ours = isinstance(function, FunctionType) and function.__code__ is code
    return is_ours and function.precision == precision
