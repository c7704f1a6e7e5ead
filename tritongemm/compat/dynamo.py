"""Steering Dynamo, the front end of `torch.compile`, without the seconds it takes to import it."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])


def run_while_tracing(function: F) -> F:
    """`torch.compiler.assume_constant_result`."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def graph_break(reason: str) -> None:
    """Only while Dynamo traces, and so has been imported."""
    torch._dynamo.graph_break(reason)


def guarded(number: Any) -> Any:
    """While Dynamo traces: the value of a number that may be a symbol. The graph is tied to it."""
    return torch.fx.experimental.symbolic_shapes.guard_scalar(number)


def shapes_differ(x: Sequence[int], y: Sequence[int]) -> bool:
    """While tracing, sizes that depend on the data are checked when the graph runs."""
    if not torch.compiler.is_compiling() or len(x) != len(y):
        return x != y
    for size, other in zip(x, y, strict=True):
        if torch.fx.experimental.symbolic_shapes.guard_or_false(size != other):
            return True
        torch._check(size == other)
    return False


def never_a_frame(function: F) -> F:
    """Dynamo may inline it. But when it is called eagerly, it and all that it calls run eagerly.

    Dynamo would otherwise try to compile them, even from inside the dispatcher. Unlike
    `torch.compiler.disable`, this adds nothing to a call.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function
