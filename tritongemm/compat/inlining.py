"""Has Dynamo guard all that an epilogue reads, and gives back the epilogue as Dynamo saw it.

Dynamo holds back a compiled function's writes to Python objects until its end. So a function that
is run for real meanwhile reads the old values, and one that Dynamo inlines reads the new.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast
from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_leaves, tree_map_only

_inlined: list[GraphModule] = []  # Dynamo compiles one frame at a time.


def inline(
    function: Any, shape: Any, dtype: torch.dtype, args: Any, kwargs: Any, *, needs_sizes: bool
) -> None:
    """Have Dynamo trace a call on stand-ins, which ties its graph to all that the function reads.

    `shape` and `dtype` are the product's. A stand-in has one element, unless `needs_sizes`.
    """

    def stand_in(shape: Any, dtype: torch.dtype) -> Tensor:
        if needs_sizes:
            return torch.empty(shape, dtype=dtype, device="meta")
        return torch.empty((1,) * len(shape), dtype=dtype, device="cpu")

    args, kwargs = tree_map_only(Tensor, lambda x: stand_in(x.shape, x.dtype), (args, kwargs))
    first = stand_in(shape, dtype)
    tensors = [first, *_tensors(args, kwargs)]  # noqa: F841
    returned = function(first, *args, **kwargs)  # noqa: F841  The compiler drops it.
    torch._dynamo.comptime.comptime(_keep_nodes)


def last_inlined() -> Callable[..., Any]:
    """Give a function of the same arguments that repeats that call, with its numbers constant."""
    module = _inlined.pop()
    return lambda *args, **kwargs: module(*_tensors(args, kwargs))


def _tensors(args: Any, kwargs: Any) -> list[Tensor]:
    return [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]


def _keep_nodes(context: Any) -> None:
    """Copy the nodes that `inline` has just added. Dynamo calls this, with that frame's locals."""
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, guard_scalar

    graph, tensors = Graph(), context.get_local("tensors").as_proxy()
    copies: dict[Node, Node] = {x.node: graph.placeholder(x.node.name) for x in tensors}

    def copy_of(node: Node) -> Any:
        if node in copies:
            return copies[node]
        # Dynamo makes a symbol of a number that has changed, and a tensor of one of NumPy's.
        value: Any = node.meta.get("example_value")
        if not isinstance(value, torch.SymInt | torch.SymFloat) or free_unbacked_symbols(value):
            context.graph_break("it reads a tensor or a NumPy number that is not an argument")
        return guard_scalar(value)

    nodes = list(tensors[0].node.graph.nodes)
    for node in nodes[nodes.index(tensors[0].node) + 1 :]:
        if node.op != "placeholder" and node.target != "item":
            copies[node] = graph.node_copy(node, copy_of)
        if node.target is torch._refs.tensor:  # What `torch.tensor` of a symbol becomes.
            copies[node].target = torch.tensor
    outputs = tree_leaves(context.get_local("returned").as_proxy())
    graph.output([copy_of(x.node) for x in outputs if isinstance(x, torch.fx.Proxy)])
    _inlined[:] = [GraphModule({}, graph)]

    # Nothing reads the result of an `autocast` block here, and torch cannot load such a block from
    # an exported program.
    for node in reversed(copies):
        if node.target in (_enter_autocast, _exit_autocast):
            node.graph.erase_node(node)
