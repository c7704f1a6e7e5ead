"""Steers Dynamo, the front end of `torch.compile`, without the seconds it takes to import it."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])


def run_while_tracing(function: F) -> F:
    """Have Dynamo run a function and keep its result, as `assume_constant_result` does."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def has_fixed_address(x: torch.Tensor) -> bool:
    """Whether a CUDA graph reads this input where it lies, and does not first copy it.

    Dynamo marks the tensors of modules so when it meets them.
    """
    return getattr(x, "_dynamo_static_input_type", None) is not None


def present_trace() -> Any:
    """Return an object that stands for the frame that is being compiled, in its backend too."""
    return torch._guards.TracingContext.try_get() or present_trace  # Any key that has no trace.


def graph_break(reason: str) -> None:
    """End the graph here. Call it only while Dynamo traces, and so has been imported."""
    torch._dynamo.graph_break(reason)


def break_at_this_operator(reason: str) -> None:
    """If Dynamo is trying an operator on fake tensors for `torch.compile`, end the graph there."""
    utils = sys.modules.get("torch._dynamo.utils")
    if utils and utils.get_current_node() is not None and not torch.compiler.is_exporting():
        raise NotImplementedError(reason)  # Dynamo then leaves the operator to eager code.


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
