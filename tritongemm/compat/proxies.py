"""fx's stand-ins for tensors, made to refuse what a graph cannot record."""

import inspect
from typing import Any, NoReturn

from torch import Tensor, fx
from torch.fx.proxy import Attribute, GraphAppendingTracer


class UntraceableError(Exception):
    """The traced code compared, hashed or printed a stand-in."""


def refuse(*_: Any) -> NoReturn:
    raise UntraceableError


class _Value(fx.Proxy):
    """Stands in for a tensor. fx's own proxy would answer `x.dim() in {2, 3}` by its identity."""

    __hash__ = __str__ = refuse

    def __getattr__(self, name: str) -> Any:
        # fx would read `x.shape` where it is first used, which may be after `x.squeeze_()`.
        if inspect.isdatadescriptor(getattr(Tensor, name, None)) and name[0] != "_":
            return self.tracer.create_proxy("call_function", getattr, (self, name), {})
        return _Method(self, name)


class _Method(_Value, Attribute):
    """Stands in for a tensor's attribute that is probably about to be called."""


class Tracer(GraphAppendingTracer):
    """Adds a node to its graph for each thing that is done to one of its stand-ins."""

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Value(node, self)
