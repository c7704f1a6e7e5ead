"""The tail of a product as a node of autograd, and the pass that computes its gradients.

A fused call has one or two heads, which are its plain products, and a tail, which is the
elementwise formula that follows them.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritongemm.compat import dispatcher
from tritongemm.dispatch import operators
from tritongemm.dispatch.steps import broadcast_shape, is_unobserved
from tritongemm.formulas import derivatives, evaluation, reductions
from tritongemm.formulas.derivatives import Derived, change_name
from tritongemm.formulas.evaluation import evaluate
from tritongemm.runtime.call import Call, Result
from tritongemm.spec.device import Device
from tritongemm.spec.formula import Formula
from tritongemm.spec.layout import Layout
from tritongemm.spec.problem import Epilogue, Problem


class Pointwise(NamedTuple):
    """The operation of a formula with no product. A call's tensors are its inputs, in order."""

    name: str
    formula: Formula
    dtypes: tuple[torch.dtype, ...]
    precision: None = None

    def results(self, tensors: Sequence[Any]) -> list[Result]:
        shapes = reductions.output_shapes(self.formula, broadcast_shape(tensors))
        return list(map(Result, shapes, self.dtypes))

    def problem(self, device: Device, layouts: Sequence[Layout]) -> Problem:
        count = len(self.formula.inputs)
        inputs, outputs = tuple(layouts[:count]), tuple(layouts[count:])
        if self.formula.parts:
            outputs = Epilogue.spread(self.formula, outputs, *broadcast_shape(inputs)[-2:])
        return Problem.without_product(device, Epilogue(outputs, self.formula, inputs))

    def reference(self, call: Call) -> list[Tensor]:
        inputs = dict(zip(self.formula.inputs, call.tensors, strict=True))
        shape = broadcast_shape(call.tensors)
        return evaluation.results(self.formula, inputs, call.numbers, shape, self.dtypes)


class Tail(NamedTuple):
    """The formula that follows a call's products, with the names of the tensors that it reads."""

    formula: Formula
    names: tuple[str, ...]  # Of the node's tensors. The heads come first.
    numbers: tuple[float, ...] = ()

    @property
    def shows_its_slope(self) -> bool:
        """Whether it is a lone ReLU, whose result can be saved in place of the head."""
        return [step.operator for step in self.formula.steps] == ["input", "relu"]

    def gradients(self, wanted: Sequence[bool], outputs: Sequence[int] | None = None) -> Derived:
        """Derive the wanted tensors' gradients from those of these outputs, or of all."""
        every = range(len(self.formula.outputs))
        names = tuple(name for name, needed in zip(self.names, wanted, strict=True) if needed)
        return derivatives.backward(self.formula, tuple(outputs or every), names)

    def needs(self, products: int, wanted: Sequence[bool]) -> bool:
        """Whether the derivatives by the wanted tensors read one of the first `products`."""
        reads = self.gradients(wanted).formula.inputs
        return not self.shows_its_slope and any(x in reads for x in self.names[:products])


class Node(dispatcher.OperatorFunction):
    """Gives a tail's outputs their derivative.

    Its arguments are a function that returns the outputs' values, a `Tail`, and the tail's tensors.
    """

    @staticmethod
    def forward(values: Callable[[], Sequence[Tensor]], *_: Any) -> tuple[Tensor, ...]:
        return tuple(values())

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], outputs: tuple[Tensor, ...]) -> None:
        _, ctx.tail, *tensors = inputs
        ctx.gradients = ctx.tail.gradients(ctx.needs_input_grad[2:])
        named = dict(zip(ctx.tail.names, tensors, strict=True))
        if ctx.tail.shows_its_slope:
            named[ctx.tail.formula.inputs[0]] = outputs[0]
        ctx.saved_names = [name for name in named if name in ctx.gradients.formula.inputs]
        ctx.save_for_backward(*(named[name] for name in ctx.saved_names))
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(x for x in outputs if not x.is_floating_point()))
        ctx.inputs = [Result(x.shape, x.dtype) for x in tensors]
        ctx.outputs = [Result(x.shape, x.dtype) for x in outputs]

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        wanted = ctx.needs_input_grad[2:]
        given = [position for position, grad in enumerate(grads) if grad is not None]
        if not given:
            return (None,) * len(ctx.needs_input_grad)
        derived = ctx.gradients if len(given) == len(grads) else ctx.tail.gradients(wanted, given)
        named = dict(zip(ctx.saved_names, ctx.saved_tensors, strict=True))
        named |= {change_name(position): grads[position] for position in given}
        targets = [x for x, needed in zip(ctx.inputs, wanted, strict=True) if needed]
        values = _gradients(derived, named, ctx.tail.numbers, targets, ctx.inputs[0].dtype)
        return None, None, *(values.pop(0) if needed else None for needed in wanted)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> tuple[Tensor | None, ...]:
        pairs = zip(ctx.tail.names, tangents[2:], strict=True)
        changes = {name: tangent for name, tangent in pairs if tangent is not None}
        derived = derivatives.forward(ctx.tail.formula, tuple(changes))
        with dispatcher.primals(*ctx.saved_tensors) as primals:
            named = dict(zip(ctx.tail.names, primals, strict=True))
            named |= {change_name(name): tangent for name, tangent in changes.items()}
            values = evaluate(derived.formula, named, ctx.tail.numbers)

            def tangent(position: int | None, like: Result) -> Tensor | None:
                value = primals[0].new_zeros(()) if position is None else values[position]
                value = value.to(like.dtype).expand(like.shape).contiguous()
                return value if like.dtype.is_floating_point else None

            return tuple(map(tangent, derived.outputs, ctx.outputs))


def run(
    formula: Formula, named: dict[str, Tensor], dtypes: tuple[torch.dtype, ...]
) -> list[Tensor]:
    """Compute a tail in a pass of its own, with its derivative. The heads come first in `named`."""
    call = Call(Pointwise("tail", formula, dtypes), tuple(named[x] for x in formula.inputs))
    tail = Tail(formula, tuple(named))
    # Autograd would take a view that a node returns for one of its inputs, and forbid changing it.
    return list(Node.apply(lambda: map(dispatcher.alias, _compute(call)), tail, *named.values()))


def _compute(call: Call) -> list[Tensor]:
    """Run a formula in one pass, or by torch's operators if autograd or a compiler must see it."""
    tensors = call.tensors
    if is_unobserved(tensors) and not (
        dispatcher.is_tracked(*tensors) or any(map(dispatcher.is_batched_gradient, tensors))
    ):
        return operators.below_autograd(call)
    return call.operation.reference(call)


def _gradients(
    derived: Derived,
    named: dict[str, Tensor],
    numbers: tuple[float, ...],
    targets: list[Result],
    product_dtype: torch.dtype,
) -> list[Tensor | None]:
    """Return the gradient of each target, from one pass."""
    formula = derived.formula
    # A gradient that only passes through, as a residual's does, needs no pass.
    steps = [formula.steps[position] for position in formula.outputs]
    values = {i: named[step.label] for i, step in enumerate(steps) if step.operator == "input"}
    dtypes: dict[int, torch.dtype] = {}
    for position, target in zip(derived.outputs, targets, strict=True):
        if position is not None and position not in values:
            dtypes[position] = torch.promote_types(
                dtypes.get(position, product_dtype), target.dtype
            )
    if dtypes:
        formula = Formula(formula.steps, tuple(formula.outputs[position] for position in dtypes))
        operation = Pointwise("backward", formula, tuple(dtypes.values()))
        call = Call(operation, tuple(named[name] for name in formula.inputs), numbers)
        values.update(zip(dtypes, _compute(call), strict=True))
    return [
        None if position is None else values[position].sum_to_size(target.shape)
        for position, target in zip(derived.outputs, targets, strict=True)
    ]
