"""Steers Dynamo, the front end of `torch.compile`, without the seconds it takes to import it."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])


def run_while_tracing(function: F) -> F:
    """Have Dynamo run a function and keep its result, as `assume_constant_result` does."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def graph_break(reason: str) -> None:
    """End the graph here. Call it only while Dynamo traces, and so has been imported."""
    torch._dynamo.graph_break(reason)


def guarded(number: Any) -> Any:
    """Give the value of a number that Dynamo may hold as a symbol, and tie the graph to it."""
    return torch.fx.experimental.symbolic_shapes.guard_scalar(number)


def decided(condition: Any) -> bool:
    """Return a condition as a constant. Dynamo keeps `bool` of a symbol symbolic, but not this."""
    return True if condition else False  # noqa: SIM210


def shapes_differ(x: Sequence[int], y: Sequence[int]) -> bool:
    """Compare two shapes. In a graph, sizes that depend on the data are checked when it runs."""
    if not torch.compiler.is_compiling() or len(x) != len(y):
        return x != y
    for size, other in zip(x, y, strict=True):
        if torch.fx.experimental.symbolic_shapes.guard_or_false(size != other):
            return True
        torch._check(size == other)
    return False


def never_a_frame(function: F) -> F:
    """Let Dynamo inline a function, but keep an eager call of it, and all that it calls, eager.

    Dynamo would otherwise try to compile them, even from inside the dispatcher. Unlike
    `torch.compiler.disable`, this adds nothing to a call.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function
