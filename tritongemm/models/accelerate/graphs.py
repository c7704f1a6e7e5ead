"""A module's forward as an fx graph, with all that it read on the way.

torch's own tracer keeps whichever branch it happened to take, and drops side effects. This one
takes only a forward that depends on nothing but its arguments and the module's attributes, and
lists each attribute as an assumption. A call of a child is one node.
"""

import functools
import inspect
import math
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import fx, nn

from tritongemm.compat import bytecode, modules, proxies
from tritongemm.models.accelerate import assumptions, forwards
from tritongemm.models.accelerate.assumptions import Assumption, Path
from tritongemm.models.accelerate.forwards import UnprovenError

CONSTANTS = (bool, int, float, str, type(None), torch.dtype)
_LIST_INDEXING = nn.Sequential.__getitem__, nn.ModuleList.__getitem__


class Trace(NamedTuple):
    graph: fx.Graph
    arguments: list[str]  # The forward's required arguments. The others had their defaults.
    assumptions: dict[str, Assumption]  # By the dotted name of what was read.


def trace(module: nn.Module, training: bool | None = None) -> Trace:
    """Trace a module's forward, in its present mode unless `training` names one."""
    forwards.require_usual_call(module)
    recorder = _Recorder(module.training if training is None else training)
    arguments = forwards.parameter_names(module, required=True)
    _require_pure(type(module).forward)
    try:
        inputs = [recorder.create_proxy("placeholder", name, (), {}) for name in arguments]
        result = type(module).forward(_StandIn(module, (), recorder), *inputs)
        recorder.graph.output(recorder.create_arg(result))
    except UnprovenError:
        raise
    except proxies.UntraceableError:
        why = "its forward compares, looks up or prints something that a trace lacks"
        raise UnprovenError(why) from None
    except Exception:  # Whatever the forward makes of a tensor with no shape and no values.
        raise UnprovenError("what its forward does depends on its tensors") from None
    return Trace(recorder.graph, arguments, recorder.assumptions)


def as_function(graph: fx.Graph) -> Callable[..., Any]:
    """Make a forward of a graph. A `GraphModule` would hold on to today's children and weights."""
    with graph.inserting_before():
        module = graph.placeholder("self")
    for node in graph.nodes:  # fx would write `self.a.b`, which takes a microsecond for each dot.
        if node.op == "get_attr":
            *path, name = node.target.split(".")
            node.args = module, tuple(path), name
            node.op, node.target = "call_function", modules.tensor_inside
        elif node.op == "call_module":
            node.args = module, tuple(node.target.split(".")), *node.args
            node.op, node.target = "call_function", modules.call_inside
    code = graph.python_code(root_module="self")
    return _defined(code.src, tuple(code.globals.items()))


@functools.cache
def _defined(source: str, names: tuple[tuple[str, Any], ...]) -> Callable[..., Any]:
    """Define a forward once for all like layers, so that `torch.compile` gives them one graph."""
    namespace = dict(names)
    exec(source, namespace)
    return namespace["forward"]


def operation(node: fx.Node) -> str | None:
    """Name the function or method that a node calls, or the attribute it reads, as ".shape"."""
    if node.op == "call_function":
        return f".{node.args[1]}" if node.target is getattr else node.target.__name__  # type: ignore
    return str(node.target) if node.op == "call_method" else None


@functools.cache
def _pure_functions() -> set[Any]:
    """Return math's functions, and torch's of tensors, without its flags and random factories."""
    listed = *torch.overrides.get_testing_overrides(), F.sigmoid, F.tanh  # It omits these aliases.
    return {*listed, *filter(callable, vars(math).values())}


def _is_pure(value: Any) -> bool:
    if isinstance(value, functools.partial):
        bound = *value.args, *value.keywords.values()
        return _is_pure(value.func) and all(isinstance(x, CONSTANTS) for x in bound)
    return inspect.isroutine(value) and value in _pure_functions()


def _require_pure(function: Any) -> None:
    if not isinstance(function, FunctionType):
        raise UnprovenError("its forward is not a Python function")
    if what := bytecode.hidden_from_tracing(function):
        raise UnprovenError(f"its forward {what}")
    for name, value in bytecode.globals_read(function).items():
        if not _is_fixed(name, value):
            raise UnprovenError(f"its forward uses `{name}`")
    defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
    if not all(isinstance(x, CONSTANTS) or _is_pure(x) for x in defaults):
        raise UnprovenError("its forward has a default that may change")


def _is_fixed(name: str, value: Any) -> bool:
    """Whether a global is a part of torch or math. One such as `ACT = F.relu` may be set again."""
    if isinstance(value, torch.dtype):
        return name.startswith("torch.")
    has_own_name = name.rpartition(".")[-1] == getattr(value, "__name__", None)
    return name.startswith("math.") or (_is_pure(value) and (has_own_name or "." in name))


class _Recorder(proxies.Tracer):
    """Collects the graph of one trace, and what the forward read from its module."""

    def __init__(self, training: bool) -> None:
        super().__init__(fx.Graph())
        self.training = training
        self.assumptions: dict[str, Assumption] = {}

    def assume(self, path: Path, name: str, assumption: Assumption) -> None:
        self.assumptions[".".join((*path, name))] = assumption._replace(path=path)


def _has_container(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_has_container, value))
    return isinstance(value, list | dict)


class _StandIn:
    """Stands in for `self` in a traced forward, and for the modules inside it."""

    __eq__ = __hash__ = __str__ = proxies.refuse

    def __init__(self, module: nn.Module, path: Path, recorder: _Recorder) -> None:
        self.__module, self.__path, self.__recorder = module, path, recorder

    def __call__(self, *args: Any, **kwargs: Any) -> fx.Proxy:
        if _has_container((*args, *kwargs.values())):  # The child might fill it for the forward.
            raise UnprovenError("its forward hands a list or a dict to a module")
        return self.__recorder.create_proxy("call_module", ".".join(self.__path), args, kwargs)

    def __iter__(self) -> Iterator[Any]:
        if type(self.__module).__iter__ not in (nn.Sequential.__iter__, nn.ModuleList.__iter__):  # type: ignore[attr-defined]
            raise UnprovenError("its forward looks into a container other than a list")
        names = tuple(modules.children(self.__module))
        self.__recorder.assume(self.__path, "__iter__", assumptions.children(names))
        return (getattr(self, name) for name in names)

    def __getitem__(self, index: int | slice) -> Any:
        if type(self.__module).__getitem__ not in _LIST_INDEXING:  # type: ignore[index]
            raise UnprovenError("its forward looks into a container other than a list")
        return list(self)[index] if isinstance(index, int) else tuple(self)[index]

    def __bool__(self) -> bool:
        raise UnprovenError("its forward tests a module for truth")

    def __getattr__(self, name: str) -> Any:
        module, path, recorder = self.__module, self.__path, self.__recorder
        assume = functools.partial(recorder.assume, path, name)
        tensors = modules.parameters(module) | modules.buffers(module)
        if tensors.get(name) is not None:
            assume(assumptions.tensor(name))
            return recorder.create_proxy("get_attr", ".".join((*path, name)), (), {})
        if isinstance(inspect.getattr_static(module, name, None), property):
            raise UnprovenError(f"its forward reads the property `{name}`")
        if (child := modules.children(module).get(name)) is not None:
            assume(assumptions.child(name))
            return _StandIn(child, (*path, name), recorder)

        value = recorder.training if name == "training" else getattr(module, name)
        if isinstance(value, MethodType) and value.__self__ is module:
            _require_pure(value.__func__)
            assume(assumptions.method(name, value.__func__))
            return MethodType(value.__func__, self)
        if not (isinstance(value, CONSTANTS) or _is_pure(value)):
            raise UnprovenError(f"its forward uses `self.{name}`")
        assume(assumptions.attribute(name, value))
        return value
