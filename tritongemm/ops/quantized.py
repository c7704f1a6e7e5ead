"""Any product whose b is a quantised weight, given as its packed tensors."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritongemm.dispatch import operators, routing
from tritongemm.ops import strips
from tritongemm.ops.grouped import Grouped
from tritongemm.ops.linear import Linear
from tritongemm.rewrites import fp8_input
from tritongemm.runtime import devices
from tritongemm.runtime.call import Call, Operation, Result
from tritongemm.spec.device import Device
from tritongemm.spec.layout import Layout
from tritongemm.spec.operand import Operand
from tritongemm.spec.problem import Problem
from tritongemm.spec.sizes import contiguous_strides
from tritongemm.weights import packing
from tritongemm.weights.packing import Packed, Scheme

B, UP = 1, 3  # The positions of the weights among a call's tensors.
MAX_WORKSPACE_BYTES = 128_000_000  # A weight was quantised to save memory, so a call takes little.


class Quantized(NamedTuple):
    """The tensors are `dense`'s, with words for each weight, and then each one's scales."""

    dense: Operation
    tensor_count: int  # Of `dense`.
    scheme: Scheme
    transposed: bool  # `dense` is given the K×N view of the weight.
    gated: bool
    quantizes_input: bool

    @property
    def name(self) -> str:
        return self.dense.name

    @property
    def precision(self) -> None:
        return None

    def has_offsets(self, tensors: Sequence[Any]) -> bool:
        return isinstance(self.dense, Grouped) and tensors[strips.OFFSETS] is not None

    def epilogue_inputs(self, tensors: Sequence[Any]) -> list[int]:
        """Their positions."""
        given = [at for at in range(B + 1, self.tensor_count) if tensors[at] is not None]
        return [at for at in given if at != UP or not (self.gated or self.has_offsets(tensors))]

    def _parts(self, items: Sequence[Any]) -> tuple[list[Any], dict[Any, Any]]:
        """Of a call's tensors or their layouts: `dense`'s, and the weights by their positions."""
        positions = (B, UP) if self.gated else (B,)
        own, scales = list(items[: -len(positions)]), items[-len(positions) :]
        return own, {at: Packed(own[at], x) for at, x in zip(positions, scales, strict=True)}

    def _shape(self, weight: Packed) -> tuple[int, ...]:
        *experts, _, n = weight.scales.shape
        return *experts, n, self.scheme.columns

    def results(self, tensors: Sequence[Any]) -> list[Result]:
        tensors, weights = self._parts(tensors)
        a = tensors[0]
        for position, weight in weights.items():
            stand_in = weight.words.new_empty((), dtype=a.dtype).expand(self._shape(weight))
            tensors[position] = stand_in.mT if self.transposed else stand_in
        results = self.dense.results(tensors)
        if self.quantizes_input and (reason := devices.why_no_fp8(a.device)):
            raise RuntimeError(f'{self.name}: the weight has activations="fp8", but {reason}')
        return results

    def problem(self, device: Device, layouts: Sequence[Layout]) -> Problem:
        count = self.tensor_count + 1 + self.gated  # The results follow.
        own, weights = self._parts(layouts[:count])
        dtype = own[0].dtype
        for position, weight in weights.items():
            shape = self._shape(weight)
            strides = contiguous_strides((*shape[:-1], shape[-1] + 1))  # Only one of them is 1.
            stand_in = Layout.new(shape, dtype, position, strides)
            own[position] = stand_in.transposed() if self.transposed else stand_in
        problem = self.dense.problem(device, [*own, *layouts[count:]])

        def packed(x: Operand) -> Operand:
            words, scales = weights[x.layout.address.buffer]
            weight = packing.operand(self.scheme, words, scales, dtype)
            return weight.transposed() if x.layout.column_major else weight

        problem = replace(problem.map_b(packed), max_workspace_bytes=MAX_WORKSPACE_BYTES)
        if not self.quantizes_input:
            return problem
        return fp8_input.with_input_quantized(problem)

    def reference(self, call: Call) -> list[Tensor]:
        self.results(call.tensors)
        tensors, weights = self._parts(call.tensors)
        a = tensors[0]
        for position, weight in weights.items():
            dense = packing.dequantize(weight, self.scheme, a.dtype)
            tensors[position] = dense.mT if self.transposed else dense
        if self.quantizes_input:
            tensors[0] = fp8_input.in_torch(a).to(a.dtype)
        return self.dense.reference(Call(self.dense, tuple(tensors), call.numbers))

    def dispatch(self, call: Call) -> list[Tensor]:
        """Only for the two kinds of `dense` that the operator itself makes."""
        routing.check(call, call.tensors)
        (a, _, bias, *rest), weights = self._parts(call.tensors)
        is_grouped = isinstance(self.dense, Grouped)
        arguments = Arguments(
            a,
            weights=[x for weight in weights.values() for x in weight],
            bias=bias,
            residual=None if is_grouped else rest[1],
            offsets=rest[0] if is_grouped else None,
            **self.scheme._asdict(),
            transposed=self.transposed,
            quantizes_input=self.quantizes_input,
            activation=getattr(self.dense, "activation", None),
            save=getattr(self.dense, "saves", False),
        )
        return quantized(*arguments)


def on_packed(
    call: Call, weights: Sequence[Packed], scheme: Scheme, transposed: bool, quantizes_input: bool
) -> Call:
    """The call with these in place of its one or two weights."""
    tensors, gated = list(call.tensors), len(weights) > 1
    operation = Quantized(call.operation, len(tensors), scheme, transposed, gated, quantizes_input)
    tensors[B], scales = weights[0]
    if not gated:
        return Call(operation, (*tensors, scales), call.numbers)
    tensors[UP], up_scales = weights[1]
    return Call(operation, (*tensors, scales, up_scales), call.numbers)


class Arguments(NamedTuple):
    """Of the operator, which compiled graphs hold. Autograd has been and gone above it."""

    a: Tensor
    weights: list[Tensor]  # The fields of one `Packed`, or of two.
    bias: Tensor | None
    residual: Tensor | None
    offsets: Tensor | None
    format: str
    group_size: int
    scale_dtype: torch.dtype
    columns: int
    band: int
    table: Sequence[float] | None
    transposed: bool
    quantizes_input: bool
    activation: str | None
    save: bool


def _call(*args: Any) -> Call:
    x = Arguments(*args)
    weights = [Packed(*x.weights[start : start + 2]) for start in range(0, len(x.weights), 2)]
    if x.offsets is None:
        dense = Linear("linear", x.activation, takes_weights=False, saves=x.save)
        call = Call(dense, (x.a, None, x.bias, None, x.residual))
    else:
        call = Call(Grouped("grouped_mm"), (x.a, None, x.bias, x.offsets))
    table = tuple(x.table) if x.table else None
    scheme = Scheme(x.format, x.group_size, x.scale_dtype, x.columns, x.band, table)
    return on_packed(call, weights, scheme, x.transposed, x.quantizes_input)


def _kernel(run: operators.Run, *args: Any) -> list[Tensor]:
    return strips.run(_call(*args), run) if Arguments(*args).quantizes_input else run(_call(*args))


def _flops(a: Any, weights: Any, *_: Any, out_shape: Any, **__: Any) -> int:
    return operators.flops(a, out_shape[0]) * len(weights) // len(Packed._fields)


quantized = operators.define(
    "quantized(Tensor a, Tensor[] weights, Tensor? bias, Tensor? residual, Tensor? offsets,"
    " str format, int group_size, ScalarType scale_dtype, int columns, int band, float[]? table,"
    " bool transposed, bool quantizes_input, str? activation, bool save) -> Tensor[]",
    kernel=_kernel,
    fake=lambda *args: operators.uninitialised(_call(*args)),
    derivative=partial(operators.no_derivative, "quantized"),
    flops=_flops,
)
