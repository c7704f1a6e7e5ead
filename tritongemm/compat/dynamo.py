"""Steering Dynamo, the front end of `torch.compile`, without the seconds it takes to import it."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

F = TypeVar("F", bound=Callable[..., Any])


def run_while_tracing(function: F) -> F:
    """`torch.compiler.assume_constant_result`."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def never_a_frame(function: F) -> F:
    """Dynamo may inline it. But when it is called eagerly, it and all that it calls run eagerly.

    Dynamo would otherwise try to compile them, even from inside the dispatcher. Unlike
    `torch.compiler.disable`, this adds nothing to a call.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def guard_what_it_reads(function: Any, first: Tensor, args: Any, kwargs: Any) -> None:
    """While Dynamo traces: tie the graph to all that this call reads, but for its tensors' data."""
    args, kwargs = torch.utils._pytree.tree_map_only(Tensor, torch.empty_like, (args, kwargs))
    start = torch.empty_like(first)
    function(start, *args, **kwargs)  # Its result is unused, so the compiler drops it.
    torch._dynamo.comptime.comptime(_guard_numbers_since_start)


def _guard_numbers_since_start(context: Any) -> None:
    """Dynamo makes a symbol of a number that has changed, and a tensor of one of NumPy's."""
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, guard_scalar

    start = context.get_local("start").as_proxy().node
    nodes = list(start.graph.nodes)
    for node in nodes[nodes.index(start) + 1 :]:
        for source in node.all_input_nodes:
            value = source.meta.get("example_value")
            is_number = isinstance(value, torch.SymInt | torch.SymFloat)
            if is_number and not free_unbacked_symbols(value):
                guard_scalar(value)
            elif is_number or (source.op == "placeholder" and node.target != "item"):
                context.graph_break("it reads a tensor or a NumPy number that is not an argument")
