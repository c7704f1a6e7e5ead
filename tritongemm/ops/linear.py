"""A transformer's layers: `linear` with an activation and a residual, and `gated_linear`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tritongemm.compat import dispatcher
from tritongemm.dispatch import checks, operators, routing, sharding
from tritongemm.formulas.activations import ACTIVATIONS
from tritongemm.formulas.expression import formula, product, substituted, tensor
from tritongemm.ops import gemm, pointwise, shared_input
from tritongemm.runtime.call import Call, Result
from tritongemm.runtime.launching import native
from tritongemm.spec.device import Device
from tritongemm.spec.layout import Layout
from tritongemm.spec.operand import Operand
from tritongemm.spec.problem import Epilogue, Problem


def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
    precision: str | None = None,
) -> Tensor:
    """activation(input @ weight.T + bias) + residual, in one kernel.

    `activation` is "relu", "gelu", "gelu_tanh" or "silu". With neither it nor a residual, this is
    `torch.nn.functional.linear`.
    """
    is_usual = activation is None and precision is None
    operation = _USUAL if is_usual else Linear("linear", activation, precision)
    return routing.run(Call(operation, (input, weight, bias, None, residual)))


def gated_linear(
    input: Tensor, gate_weight: Tensor, up_weight: Tensor, *, activation: str = "silu"
) -> Tensor:
    """activation(input @ gate_weight.T) * (input @ up_weight.T), in one kernel: SwiGLU or GeGLU."""
    checks.tensor("gated_linear", up_weight)
    operation = Linear("gated_linear", activation)
    return routing.run(Call(operation, (input, gate_weight, None, up_weight, None)))


def check_activation(name: str, value: Any, optional: bool = True) -> None:
    names = tuple(ACTIVATIONS)
    if not (value is None and optional) and value not in names:
        raise ValueError(f"{name}: activation must be one of {names}, not {value!r}")


@functools.cache
def _tail(activation: str | None, gated: bool, residual: bool) -> pointwise.Tail:
    value = ACTIVATIONS[activation].expression(tensor("gate")) if activation else tensor("gate")
    value = value * tensor("up") if gated else value
    value = value + tensor("residual") if residual else value
    return pointwise.Tail(formula(value), ("gate", *["up"] * gated, *["residual"] * residual))


def _tail_in_torch(activation: str | None, gate: Tensor, up: Any, residual: Any) -> Tensor:
    value = ACTIVATIONS[activation].in_torch(gate) if activation else gate
    value = value if up is None else value * up
    return value if residual is None else value + residual


class Linear(NamedTuple):
    """activation(a @ b + bias) * (a @ up) + residual, of the tensors (a, b, bias, up, residual)."""

    name: str
    activation: str | None = None
    precision: str | None = None
    # b and up are N by K, as weights are stored. A view to transpose them takes 2 µs to make.
    takes_weights: bool = True
    saves: bool = False  # A second result stacks the one or two products, the bias included.

    def results(self, tensors: Sequence[Any]) -> list[Result]:
        name, (a, b, bias, up, residual) = self.name, tensors
        checks.precision(name, self.precision)
        check_activation(name, self.activation, optional=name != "gated_linear")
        checks.tensors(name, *tensors)
        for weight in b, up:
            if self.takes_weights and weight is not None and weight.dim() > 2:
                raise RuntimeError(f"{name}: weight must be 1-D or 2-D, not {tuple(weight.shape)}")
        b_shape = b.shape[::-1] if self.takes_weights else b.shape
        shape = checks.Shapes(name, a.shape, b_shape, self.takes_weights).product()
        checks.addend(name, bias, shape)
        checks.addend(name, residual, shape)
        if up is not None and (up.shape != b.shape or b.dim() != 2):
            weights = f"{tuple(b.shape)} and {tuple(up.shape)}"
            raise RuntimeError(f"{name}: the weights must be 2-D and of one shape, not {weights}")
        result = Result(shape, self._dtype(a, b, bias, up, residual))
        saved = Result((1 if up is None else 2, *shape), a.dtype)
        return [result, saved] if self.saves else [result]

    def _dtype(self, a: Tensor, b: Tensor, bias: Any, up: Any, residual: Any) -> torch.dtype:
        checks.same_dtype(self.name, a, b)
        checks.same_dtype(self.name, a, b if up is None else up)
        if bias is not None and bias.dtype != a.dtype:
            raise RuntimeError(
                f"{self.name}: cannot add {bias.dtype} to a product of {a.dtype} operands"
            )
        is_mixed = residual is not None and residual.dtype != a.dtype
        if is_mixed and not {a.dtype, residual.dtype} <= {*checks.HALVES, torch.float32}:
            raise RuntimeError(f"{self.name}: cannot add a {residual.dtype} residual to {a.dtype}")
        is_fused = self.activation or up is not None or residual is not None or self.saves
        (checks.is_float if is_fused else checks.is_float_or_complex64)(self.name, a)
        # As `+` would: under autocast, a float32 residual stream stays float32.
        return torch.float32 if is_mixed and residual.dim() else a.dtype

    def problem(self, device: Device, layouts: Sequence[Layout]) -> Problem:
        a, b, bias, up, residual, out, *saved = layouts
        if self.takes_weights and len(b.shape) == 2:
            b, up = b.transposed(), up and up.transposed()
        gate = product(0) + tensor("bias") if bias else product(0)
        tail = _tail(self.activation, gated=bool(up), residual=bool(residual))
        values, outputs = substituted(tail.formula, gate=gate, up=product(1)), [out]
        if saved:
            values += [gate, product(1)] if up else [gate]
            outputs += saved[0].unbound()
        epilogue = Epilogue.of(formula(*values), {"bias": bias, "residual": residual}, outputs)
        present = {"bias": bias, "residual": residual, "up": up, "saved": saved}
        features = [word for word in present if present[word]] + [self.activation]
        return Problem(
            device,
            Operand(a),
            Operand(b),
            epilogue,
            second_b=Operand(up) if up else None,
            features=tuple(filter(None, features)),
            precise_to=a.dtype,  # Even if a float32 residual follows.
        )

    def reference(self, call: Call) -> list[Tensor]:
        a, b, bias, up, residual = call.tensors

        def multiply(weight: Tensor, bias: Tensor | None) -> Tensor:
            if self.takes_weights and (weight.dim() == 2 or bias is None):
                return F.linear(a, weight, bias)
            return a @ weight if bias is None else a @ weight + bias

        gate, ups = multiply(b, bias), [] if up is None else [multiply(up, None)]
        result = _tail_in_torch(self.activation, gate, ups[0] if ups else None, residual)
        return [result, torch.stack([gate, *ups])] if self.saves else [result]

    def dispatch(self, call: Call) -> list[Tensor]:
        a, b, bias, up = (operators.autocast(x) for x in call.tensors[:4])
        residual = call.tensors[4]
        routing.check(call, (a, b, bias, up, residual))
        if up is not None and shared_input.applies(a, b, up):
            return [self._gated_in_training(a, b, up)]
        b, up = b.t(), None if up is None else up.t()

        def operator(a: Tensor, b: Tensor, bias: Any, residual: Any) -> list[Tensor]:
            if self.activation is None and residual is None:
                return [gemm.multiply(a, b, bias, precision=self.precision)]
            # Where ranks hold parts of the sum, DTensor must add them before the activation.
            function = unfused if sharding.splits_the_sum(a, b, up) else fused
            return [function(a, b, up, bias, residual, self.activation, self.precision, False)[0]]

        return routing.on_matrices(operator, a, b, bias, residual)

    def _gated_in_training(self, a: Tensor, gate: Tensor, up: Tensor) -> Tensor:
        """As `_derivative` would, but with no trip through the dispatcher, and one node less."""
        call = Call(self._replace(saves=True), (a, gate, None, up, None))
        with torch.no_grad():
            out, saved = routing.below_autograd(call)
        products = shared_input.Products.apply(saved.unbind, a, gate.t(), up.t())
        tail = _tail(self.activation, gated=True, residual=False)
        return pointwise.Node.apply(lambda: [out], tail, *products)[0]


_USUAL = Linear("linear")  # Making it would take a seventh of a warm call's time.


class Arguments(NamedTuple):
    """Of the operator. Its second result is that of `Linear.saves`, or else empty."""

    a: Tensor
    b: Tensor
    up: Tensor | None
    bias: Tensor | None
    residual: Tensor | None
    activation: str | None
    precision: str | None
    save: bool


def _kernel(run: operators.Run, *args: Any) -> tuple[Tensor, Tensor]:
    x = Arguments(*args)
    operation = Linear("fused", x.activation, x.precision, takes_weights=False, saves=x.save)
    out, *saved = run(Call(operation, (x.a, x.b, x.bias, x.up, x.residual)))
    return out, saved[0] if saved else x.a.new_empty(0, *out.shape)


def _derivative(below: Callable[..., Any], *args: Any) -> tuple[Tensor, Tensor]:
    x = Arguments(*args)
    weights = [(x.b, x.bias)] if x.up is None else [(x.b, x.bias), (x.up, None)]
    residuals = [] if x.residual is None else [x.residual]
    wanted = [dispatcher.is_tracked(x.a, *weight) for weight in weights]
    wanted += map(dispatcher.is_tracked, residuals)
    if not any(wanted):
        return below(*x)
    tail = _tail(x.activation, gated=x.up is not None, residual=x.residual is not None)
    saves = x.save or tail.needs(len(weights), wanted)
    out, saved = below(*x._replace(save=saves))
    # A product that was not saved is never read, so the result can stand in for it.
    values = saved.unbind() if saves else [out] * len(weights)
    products = [
        gemm.with_history(value, x.a, weight, bias, x.precision)
        for value, (weight, bias) in zip(values, weights, strict=True)
    ]
    (result,) = pointwise.Node.apply(lambda: [out], tail, *products, *residuals)
    return result, torch.stack(products) if x.save else saved[:0]


def unfused(*args: Any, multiply: Callable[..., Tensor] = gemm.multiply) -> tuple[Tensor, Tensor]:
    """The operator, a step at a time."""
    x = Arguments(*args)
    gate = multiply(x.a, x.b, x.bias, precision=x.precision)
    ups = [] if x.up is None else [multiply(x.a, x.up, precision=x.precision)]
    out = _tail_in_torch(x.activation, gate, ups[0] if ups else None, x.residual)
    return out, torch.stack([gate, *ups]) if x.save else gate[None][:0]


def _flops(a: Any, b: Any, up: Any, *_: Any, out_shape: Any, **__: Any) -> int:
    return operators.flops(a, out_shape[0]) * (1 if up is None else 2)


def _vmap(info: Any, dims: operators.Dims, *args: Any) -> tuple[Any, tuple[int, int]]:
    tensors = operators.mapped_in_front(info.batch_size, dims, args[:5])
    return unfused(*tensors, *args[5:]), (0, 1)


def _strategies(*args: Any) -> sharding.Strategies:
    from torch.distributed.tensor import Shard

    x = Arguments(*args)
    weights = [y for y in (x.b, x.up) if y is not None]
    addends = [y for y in (x.bias, x.residual) if y is not None]
    return [
        ([out, Shard(out.dim + 1) if out.is_shard() else out], inputs)
        for (out,), inputs in sharding.independent(x.a, weights, addends)
    ]


fused = operators.define(
    "fused(Tensor a, Tensor b, Tensor? up, Tensor? bias, Tensor? residual, str? activation,"
    " str? precision, bool save) -> (Tensor, Tensor)",
    kernel=_kernel,
    derivative=_derivative,
    flops=_flops,
    autocast_arguments=4,
    vmap=_vmap,
)
sharding.unregistered[fused] = _strategies
native.listeners.append(lambda: native.module.track(native.number(_USUAL), 0, True))
