"""Giving a module another `forward`. Its class, children and parameters stay as they are."""

import copyreg
import functools
import inspect
import weakref
from collections.abc import Callable, Sequence
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module

from tritongemm.compat import modules
from tritongemm.models.accelerate import sharing
from tritongemm.models.accelerate.assumptions import Assumption, first_broken

Takes = Callable[[tuple[Any, ...], dict[str, Any]], bool]  # It tests a call's arguments.

ACCELERATED_ALREADY = "it is accelerated already"

# The functions that we have made, each with its replacements.
_ours: weakref.WeakKeyDictionary[Any, list["Replacement"]] = weakref.WeakKeyDictionary()


class UnprovenError(Exception):
    """The module is left alone. The message says why, for the report."""


class Replacement(NamedTuple):
    """Another way to compute a module's forward, for some calls and under some assumptions."""

    what: str  # The report calls it this.
    run: Callable[..., Any]  # It is given the module, and then the call's arguments.
    takes: Takes
    assumptions: Sequence[Assumption] = ()
    why_unused: Callable[[], str | None] | None = None  # It reports what only calls can show.
    precision: str | None = None  # A parent that fuses this layer must keep its precision.


class Forward:
    """A forward that runs the first of its replacements that applies, or else the class's own."""

    def __init__(self, module: Module, replacements: list[Replacement]) -> None:
        self.module, self.original = module, type(module).forward
        shared = sharing.share(self.original, replacements)
        self.replacements: list[Replacement] = shared.replacements

        @functools.wraps(self.original)  # transformers reads the signature.
        def forward(self: Module, /, *args: Any, **kwargs: Any) -> Any:
            if type(self).forward is shared.original:
                for _, run, takes, assumed, _, _ in shared.replacements:
                    if takes(args, kwargs) and not (assumed and first_broken(self, assumed)):
                        return run(self, *args, **kwargs)
            return type(self).forward(self, *args, **kwargs)

        def retire() -> None:
            nonlocal shared
            shared = sharing.share(shared.original, [])

        # If another library keeps the method, a pickle looks this name up in the class.
        forward.__name__ = "forward"
        precisions = (x.precision for x in replacements if x.precision)
        forward.precision = next(precisions, None)  # type: ignore[attr-defined]
        self.function, self._retire = forward, retire
        _ours[forward] = self.replacements

    def install(self) -> None:
        self.module.forward = MethodType(self.function, self.module)
        _bind(self.module, _COPYING)

    def remove(self) -> None:
        """Give the module its own forward back."""
        if installed(self.module) is self.function:
            del self.module.forward
        elif "forward" in vars(self.module):  # Another library has wrapped it, and still calls it.
            self._retire()
            _ours.pop(self.function, None)
        if not installed(self.module):
            for name in _COPYING:
                vars(self.module).pop(name, None)


def _reduce_ex(module: Module, protocol: int) -> Any:
    """Tell `copy` and `pickle` how to rebuild the module, without the methods bound to it.

    Both are given a function that makes the empty object, and ours also binds the methods to that
    object. `pickle` never stores a function named `__newobj__` (PEP 307), so what it loads is the
    plain module.
    """
    recipe: Any = type(module).__reduce_ex__(module, protocol)
    if len(recipe) < 3 or not isinstance(recipe[2], dict):  # The class has a way of its own.
        return recipe
    make, arguments, state, *rest = recipe
    methods = _methods(module)

    def __newobj__(*arguments: Any) -> Module:
        return _bind(make(*arguments), methods)

    is_usual = make is copyreg.__newobj__  # type: ignore[attr-defined]
    state = {name: x for name, x in state.items() if name not in methods}
    return __newobj__ if is_usual else make, arguments, state, *rest


def _replicate(module: Module) -> Module:
    """Make one of `DataParallel`'s replicas."""
    return _bind(getattr(type(module), modules.REPLICATE)(module), _methods(module))


# A forward that is set on a module is bound to it. A shallow copy would take it along, and compute
# with the first module's weights. So the module also gets these methods, by which it is copied.
_COPYING: dict[str, Callable[..., Any]] = {
    "__reduce_ex__": _reduce_ex,
    modules.REPLICATE: _replicate,
}


def _methods(module: Module) -> dict[str, Callable[..., Any]]:
    """Return the functions of ours that are bound to the module, by name."""
    return _COPYING | {"forward": function} if (function := installed(module)) else _COPYING


def _bind(module: Module, functions: dict[str, Callable[..., Any]]) -> Module:
    vars(module).update({name: MethodType(x, module) for name, x in functions.items()})
    return module


def installed(module: Module) -> Any:
    """Return the forward that an earlier `accelerate()` gave the module, if it still has that."""
    function = getattr(vars(module).get("forward"), "__func__", None)
    return function if function in _ours else None


def under_wrappers(module: Module) -> Any:
    """Return our forward even if another library has wrapped it, as `functools.wraps` does."""

    def ours(method: Any) -> Any:
        function = getattr(method, "__func__", method)
        return function if isinstance(function, FunctionType) and function in _ours else None

    return ours(inspect.unwrap(module.forward, stop=ours))


def installed_replacements(module: Module) -> list[Replacement]:
    return _ours[function] if (function := installed(module)) else []


def require_usual_call(module: Module) -> None:
    """Raise unless its forward is that of its class, or ours."""
    if not isinstance(inspect.getattr_static(type(module), "forward"), FunctionType):
        raise UnprovenError("its forward is not a Python method")
    is_own = getattr(module.forward, "__self__", None) is module
    function = getattr(module.forward, "__func__", None)
    if not is_own or (function is not type(module).forward and not installed(module)):
        if under_wrappers(module) and not installed(module):
            raise UnprovenError(ACCELERATED_ALREADY)
        raise UnprovenError("another library has replaced its forward")
    if hasattr(type(module), "__copy__"):  # It could hand a copy the forward of the original.
        raise UnprovenError("its class makes its own shallow copies")


def parameter_names(module: Module, *, required: bool = False) -> list[str]:
    """Name the parameters of the module's forward that can be given by position."""
    _, *parameters = inspect.signature(type(module).forward).parameters.values()
    return [
        x.name
        for x in parameters
        if x.kind <= x.POSITIONAL_OR_KEYWORD and not (required and x.default is not x.empty)
    ]


def exactly_tensors(names: list[str]) -> Takes:
    """Accept the calls that give a tensor for each of `names`, in that order, and nothing else."""

    def takes(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if kwargs:
            if list(kwargs) != names[len(args) :]:
                return False
            args = *args, *kwargs.values()
        for x in args:
            if not isinstance(x, Tensor):
                return False
        return len(args) == len(names)

    return takes
