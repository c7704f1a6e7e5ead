"""The operation and the operator of a product whose epilogue the user wrote."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritongemm.compat import dispatcher
from tritongemm.dispatch import checks, operators, routing, sharding
from tritongemm.formulas.evaluation import evaluate
from tritongemm.formulas.expression import formula, product, substituted
from tritongemm.formulas.operators import narrowed
from tritongemm.formulas.parsing import parse
from tritongemm.formulas.tracing import PRODUCT, input_name
from tritongemm.ops import gemm, pointwise
from tritongemm.ops.dense import Dense
from tritongemm.runtime import devices
from tritongemm.runtime.call import Call, NoKernelError, Result
from tritongemm.spec.device import Device
from tritongemm.spec.formula import MAX_TENSORS
from tritongemm.spec.layout import Layout
from tritongemm.spec.operand import Operand
from tritongemm.spec.problem import Epilogue, Problem
from tritongemm.spec.sizes import dtype_name

_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_DTYPES = (*checks.FLOATS, *checks.FP8, *_INTEGERS)
_DTYPES_BY_NAME = {dtype_name(dtype): dtype for dtype in _DTYPES}


class Written(NamedTuple):
    """Of the tensors (a, b, *inputs)."""

    name: str
    formula: str  # Its text. The product is one of its inputs.
    dtypes: tuple[torch.dtype, ...]
    precision: str | None = None
    saves: bool = False  # The product is one more result.

    def results(self, tensors: Sequence[Any]) -> list[Result]:
        name, (a, b, *inputs) = self.name, tensors
        checks.tensors(name, *tensors)
        shape = checks.Shapes(name, a.shape, b.shape).product()
        for x in inputs:
            if not checks.broadcasts(x, shape):
                raise RuntimeError(
                    f"{name}: an argument of shape {tuple(x.shape)} does not broadcast to the "
                    f"product's, {shape}"
                )
        checks.same_dtype(name, a, b)
        checks.is_float(name, a)
        for dtype in *self.dtypes, *(x.dtype for x in inputs):
            if dtype not in _DTYPES:
                raise NoKernelError(f"{name}: no kernel for {dtype}")
            if dtype in checks.FP8 and (reason := devices.why_no_fp8(a.device)):
                raise NoKernelError(f"{name}: no kernel for {dtype}: {reason}")
        if torch.float64 in self.dtypes and a.dtype != torch.float64:
            raise NoKernelError(f"{name}: no kernel for a float64 result of {a.dtype} operands")
        return [Result(shape, dtype) for dtype in (*self.dtypes, *[a.dtype] * self.saves)]

    def problem(self, device: Device, layouts: Sequence[Layout]) -> Problem:
        count = len(self.dtypes) + self.saves
        (a, b, *inputs), outputs = layouts[:-count], layouts[-count:]
        values = substituted(parse(self.formula), **{PRODUCT: product()})
        whole = formula(*values, *[product()] * self.saves)
        epilogue = Epilogue.of(whole, _named(inputs), outputs)
        features = whole.digest, *whole.inputs
        return Problem(device, Operand(a), Operand(b), epilogue, features=features)

    def reference(self, call: Call) -> list[Tensor]:
        a, b, *inputs = call.tensors
        (value,) = Dense("matmul", _wide(a)).reference(Call(self, (a, b, None)))
        return self._after(value, a.dtype, inputs, call.numbers)

    def unfused(self, a: Tensor, b: Tensor, inputs: Sequence[Tensor], numbers: Any) -> list[Tensor]:
        """Our product, and then torch's operators."""
        value = gemm.multiply(a, b, out_dtype=_wide(a), precision=self.precision)
        return self._after(value, a.dtype, inputs, numbers)

    def _after(
        self, value: Tensor, saved_as: torch.dtype, inputs: Sequence[Tensor], numbers: Any
    ) -> list[Tensor]:
        """The results, from the product."""
        outputs = evaluate(parse(self.formula), {PRODUCT: value, **_named(inputs)}, numbers)
        pairs = zip(outputs, self.dtypes, strict=True)
        results = [narrowed(x, dtype).expand_as(value).contiguous() for x, dtype in pairs]
        return [*results, value.to(saved_as)] if self.saves else results

    def dispatch(self, call: Call) -> list[Tensor]:
        routing.check(call, call.tensors)

        def operator(a: Tensor, b: Tensor, *inputs: Tensor) -> list[Tensor]:
            # TorchScript's tracer cannot record the operator's list of strings.
            if sharding.is_distributed(a, b, *inputs) or torch.jit.is_tracing():
                return self.unfused(a, b, inputs, call.numbers)
            rest = self.formula, [dtype_name(x) for x in self.dtypes], self.precision, False
            return written(a, b, list(inputs), list(call.numbers), *rest)

        return routing.on_matrices(operator, *call.tensors)


def _wide(a: Tensor) -> torch.dtype:
    """What a kernel keeps the product in. In float16 it could overflow before a soft cap."""
    return torch.promote_types(a.dtype, torch.float32)


def _named(inputs: Sequence[Any]) -> dict[str, Any]:
    return {input_name(position): x for position, x in enumerate(inputs)}


class Arguments(NamedTuple):
    a: Tensor
    b: Tensor
    inputs: list[Tensor]
    numbers: list[float]
    formula: str
    dtypes: list[str]  # Their names. An exported program cannot hold a list of dtypes.
    precision: str | None
    save: bool

    def check(self) -> None:
        """An exported program calls the operator itself, so its formula may not fit the rest."""
        steps = parse(self.formula)
        unknown = [name for name in self.dtypes if name not in _DTYPES_BY_NAME]
        missing = [name for name in steps.inputs if name not in (PRODUCT, *_named(self.inputs))]
        if unknown:
            cause = f"has a result of the unknown dtype {unknown[0]!r}"
        elif len(steps.outputs) != len(self.dtypes):
            cause = f"has {len(steps.outputs)} outputs, and the call has {len(self.dtypes)} dtypes"
        elif len(self.inputs) > MAX_TENSORS:
            cause = f"is given {len(self.inputs)} tensors, and {MAX_TENSORS} is the most"
        elif missing:
            cause = f"reads the tensor {missing[0]!r}, and the call has {len(self.inputs)} tensors"
        elif steps.numbers > len(self.numbers):
            cause = f"reads {steps.numbers} numbers, and the call has {len(self.numbers)}"
        else:
            return
        raise ValueError(f"epilogue: the formula {cause}")

    def operation(self) -> Written:
        dtypes = tuple(_DTYPES_BY_NAME[name] for name in self.dtypes)
        return Written("epilogue", self.formula, dtypes, self.precision, self.save)


def _kernel(run: operators.Run, *args: Any) -> list[Tensor]:
    x = Arguments(*args)
    x.check()
    return run(Call(x.operation(), (x.a, x.b, *x.inputs), tuple(x.numbers)))


def _derivative(below: Callable[..., list[Tensor]], *args: Any) -> list[Tensor]:
    x = Arguments(*args)
    wanted = [dispatcher.is_tracked(x.a, x.b), *map(dispatcher.is_tracked, x.inputs)]
    if not any(wanted):
        return below(*x)
    x.check()
    tail = pointwise.Tail(parse(x.formula), (PRODUCT, *_named(x.inputs)), tuple(x.numbers))
    saves = x.save or tail.needs(1, wanted)
    results = below(*x._replace(save=saves))
    outputs = results[: len(x.dtypes)]
    if saves or tail.shows_its_slope:
        value = results[-1]
    else:  # It is never read.
        value = x.a.detach().new_empty(()).expand(outputs[0].shape)
    value = gemm.with_history(value, x.a, x.b, None, x.precision)
    return [*pointwise.Node.apply(lambda: outputs, tail, value, *x.inputs), *[value] * x.save]


def _vmap(info: Any, dims: operators.Dims, *args: Any) -> tuple[list[Tensor], list[int]]:
    x, (a_dim, b_dim, input_dims, *_) = Arguments(*args), dims
    tensors, mapped = [x.a, x.b, *x.inputs], [a_dim, b_dim, *(input_dims or [None] * len(x.inputs))]
    a, b, *inputs = operators.mapped_in_front(info.batch_size, mapped, tensors)
    results = written(*x._replace(a=a, b=b, inputs=inputs))
    return results, [0] * len(results)


written = operators.define(
    "written(Tensor a, Tensor b, Tensor[] inputs, float[] numbers, str formula,"
    " str[] dtypes, str? precision, bool save) -> Tensor[]",
    kernel=_kernel,
    derivative=_derivative,
    flops=lambda a, *_, out_shape, **__: operators.flops(a, out_shape[0]),
    autocast_arguments=2,
    vmap=_vmap,
)
