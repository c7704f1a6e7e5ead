"""Makes the formula of a torch function: runs it on stand-ins, and translates the graph of that."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritongemm.compat import isolation
from tritongemm.formulas.expression import Value, expression, is_int64, kind_of, number
from tritongemm.formulas.reductions import PRODUCT
from tritongemm.formulas.tracing.graphs import GraphBuilder
from tritongemm.formulas.tracing.recording import Recording
from tritongemm.formulas.tracing.stand_ins import NumberStandIn, Signature, StandInMode
from tritongemm.formulas.translation import translate
from tritongemm.spec.formula import MAX_NUMBERS, Formula

MAX_EXACT_INTEGER = 2**53  # Numbers reach a kernel as float64.
# Any further constants stay in the source, which leaves room for the kernel's other parameters.
MAX_LIFTED = MAX_NUMBERS // 4


class Traced(NamedTuple):
    """What one trace of a function has found."""

    formula: Formula  # Its inputs are PRODUCT, and `input_name` of each tensor argument.
    dtypes: tuple[torch.dtype, ...]  # Each output has one.
    container: str  # "tuple", the name of one of `torch.return_types`, or "" for a lone tensor.
    lifted: tuple[float, ...]  # The formula's numbers, after those of any NumberArguments.
    recording: Recording
    probes: Sequence[Any] | None = None  # A general trace was recorded with these numbers.


class NoTensorError(TypeError):
    """The function returned something other than tensors."""


def input_name(position: int) -> str:
    """Name a tensor argument, by its position among those that follow the product."""
    return f"x{position}"


def trace(function: Callable[..., Any], signature: Signature, lift_constants: bool) -> Traced:
    """Trace one call on the caller's thread, where it reads the state that it would in torch.

    With `lift_constants`, the numbers that reach an operator become the formula's numbers, so
    that the formula is the same whatever their values.
    """
    with isolation.unobserved(), isolation.without_torch_function():
        product, *others = stand_ins = signature.stand_ins()
        builder = GraphBuilder(stand_ins)
        numbers = [x for x in others if isinstance(x, NumberStandIn)]
        tensors = [x for x in others if not isinstance(x, NumberStandIn)]
        leaves: dict[Any, Any] = {builder.node(product): PRODUCT}
        for position, x in enumerate(tensors):  # One that is passed twice keeps its first name.
            leaves.setdefault(builder.node(x), input_name(position))
        leaves |= {builder.node(x): number(i, kind_of(x.dtype)) for i, x in enumerate(numbers)}

        mode = StandInMode(signature.device, builder)
        with isolation.for_our_function_modes(), mode, builder:
            returned = signature.call(function, stand_ins)
        container = "tuple" if isinstance(returned, tuple | list) else ""
        outputs = list(returned) if container else [returned]
        if not outputs or not all(isinstance(x, Tensor) for x in outputs):
            raise NoTensorError(f"must return a tensor or a tuple of tensors, not {returned!r}")
        if type(returned).__module__ == "torch.return_types":
            container = type(returned).__name__

        lifted: list[float] = []

        def lift(x: float) -> Value:
            if not lift_constants or len(lifted) >= MAX_LIFTED:
                return x
            if is_int64(x) and abs(x) > MAX_EXACT_INTEGER:  # It travels in two halves.
                return lift(x // 2**32) * 2**32 + lift(x % 2**32)
            lifted.append(x)
            return number(len(numbers) + len(lifted) - 1, expression(x).kind)

        formula = translate(leaves, [builder.node(x) for x in outputs], lift)
        recording = Recording(stand_ins, mode.calls, returned)
        return Traced(formula, tuple(x.dtype for x in outputs), container, tuple(lifted), recording)
