"""torch's own products: `matmul`, `mm`, `bmm`, `addmm` and `baddbmm`.

`precision` applies to float32 and complex64: "ieee", "bf16x6" (as accurate, and used where it is
faster), "fp16x3" (22 bits) or "tf32". None is "tf32" if `torch.backends.cuda.matmul.fp32_precision`
is, and otherwise "bf16x6". `out_dtype` may be float32 for 16-bit operands, and int32 for int8.
"""

from collections.abc import Callable, Sequence
from functools import partial
from numbers import Number
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritongemm.dispatch import checks, operators, routing
from tritongemm.formulas.activations import ACTIVATIONS
from tritongemm.formulas.expression import apply, formula, number, product, tensor
from tritongemm.runtime.call import Call, Result
from tritongemm.spec.device import Device
from tritongemm.spec.layout import COLUMNS, Layout
from tritongemm.spec.operand import Operand
from tritongemm.spec.problem import Epilogue, Problem

# Of a and b. Only `override()` has the last three.
RANKS = {
    "mm": (2, 2),
    "addmm": (2, 2),
    "bmm": (3, 3),
    "baddbmm": (3, 3),
    "mv": (2, 1),
    "addmv": (2, 1),
    "dot": (1, 1),
}
_INT8_PRODUCT = torch.int8, torch.int32  # The operands, and the result.
_NUMBERS: Any = (int, float, Number, torch.SymInt, torch.SymFloat)


def matmul(
    input: Tensor,
    other: Tensor,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    precision: str | None = None,
) -> Tensor:
    """As `torch.matmul`: 1-D, 2-D, batched and broadcast operands with any strides."""
    return routing.run(Call(Dense("matmul", out_dtype, precision), (input, other, None), (), out))


def mm(
    input: Tensor,
    mat2: Tensor,
    out_dtype: torch.dtype | None = None,
    *,
    out: Tensor | None = None,
    precision: str | None = None,
) -> Tensor:
    """As `torch.mm`: the product of two matrices."""
    return routing.run(Call(Dense("mm", out_dtype, precision), (input, mat2, None), (), out))


def bmm(
    input: Tensor,
    mat2: Tensor,
    out_dtype: torch.dtype | None = None,
    *,
    out: Tensor | None = None,
    precision: str | None = None,
) -> Tensor:
    """As `torch.bmm`: the products of two equal batches of matrices."""
    return routing.run(Call(Dense("bmm", out_dtype, precision), (input, mat2, None), (), out))


def addmm(
    input: Tensor,
    mat1: Tensor,
    mat2: Tensor,
    out_dtype: torch.dtype | None = None,
    *,
    beta: float = 1,
    alpha: float = 1,
    out: Tensor | None = None,
    precision: str | None = None,
) -> Tensor:
    """As `torch.addmm`: beta * input + alpha * mat1 @ mat2. What a 0 multiplies is not read."""
    checks.tensor("addmm", input)
    operation = Dense("addmm", out_dtype, precision)
    return routing.run(with_factors(operation, (mat1, mat2, input), alpha, beta, out))


def baddbmm(
    input: Tensor,
    batch1: Tensor,
    batch2: Tensor,
    out_dtype: torch.dtype | None = None,
    *,
    beta: float = 1,
    alpha: float = 1,
    out: Tensor | None = None,
    precision: str | None = None,
) -> Tensor:
    """As `torch.baddbmm`: `addmm` for two equal batches of matrices."""
    checks.tensor("baddbmm", input)
    operation = Dense("baddbmm", out_dtype, precision)
    return routing.run(with_factors(operation, (batch1, batch2, input), alpha, beta, out))


def with_factors(
    operation: "Dense", tensors: tuple[Any, ...], alpha: Any, beta: Any, out: Tensor | None = None
) -> Call:
    """The call with alpha and beta, of an operation that does not yet know of them."""
    alpha = _number(operation.name, "alpha", alpha, tensors[0])
    beta = _number(operation.name, "beta", beta, tensors[0])
    if alpha == 1 and beta == 1:
        return Call(operation, tensors, (), out)
    operation = type(operation)(
        operation.name,
        operation.out_dtype,
        operation.precision,
        operation.activation,
        has_factors=True,
        reads_product=bool(alpha != 0),
        reads_bias=bool(beta != 0),
    )
    if isinstance(tensors[0], Tensor) and tensors[0].dtype == torch.complex64:
        parts = [(x.real, x.imag) if isinstance(x, complex) else (x, 0.0) for x in (alpha, beta)]
        real, imaginary = zip(*parts, strict=True)
        return Call(operation, tensors, (*real, *imaginary), out)
    return Call(operation, tensors, (alpha, beta), out)


def factors(call: Call) -> tuple[Any, Any]:
    """The alpha and beta of a call that `with_factors` made."""
    alpha, beta, *imaginary = call.numbers or (1, 1)  # torch adds no floats to integers.
    if not any(imaginary):
        return alpha, beta
    return complex(alpha, imaginary[0]), complex(beta, imaginary[1])


def _number(name: str, label: str, value: Any, operand: Any) -> Any:
    if isinstance(value, Tensor) and not value.dim() and not value.requires_grad:
        value = value.item()
    if not isinstance(value, _NUMBERS):
        raise TypeError(f"{name}: {label} must be a number, not {value!r}")
    if isinstance(operand, Tensor) and operand.dtype == torch.complex64:
        return value if isinstance(value, complex) else float(value)
    if not (isinstance(operand, Tensor) and operand.dtype in checks.FLOATS):
        return value  # It is torch's to judge.
    if isinstance(value, complex) and value.imag:
        raise RuntimeError(f"{name}: {label} is {value}, but the tensors are {operand.dtype}")
    return float(value.real if isinstance(value, complex) else value)


class Dense(NamedTuple):
    """activation(alpha * a @ b + beta * bias), of the tensors (a, b, bias)."""

    name: str
    out_dtype: torch.dtype | None = None
    precision: str | None = None
    activation: str | None = None  # Only `override()` has a use for it.
    has_factors: bool = False  # The call's numbers are (alpha, beta). Otherwise both are 1.
    reads_product: bool = True  # As in BLAS, a NaN that is multiplied by 0 is not read.
    reads_bias: bool = True

    def results(self, tensors: Sequence[Any]) -> list[Result]:
        a, b, bias, *_ = tensors
        checks.precision(self.name, self.precision)
        checks.tensors(self.name, *tensors)
        shape = self.shape(tensors)
        if self.reads_bias:
            checks.addend(self.name, bias, shape)
        return [Result(shape, self._dtype(a, b, bias))]

    def shape(self, tensors: Sequence[Any]) -> tuple[int, ...]:
        shapes = checks.Shapes(self.name, tensors[0].shape, tensors[1].shape)
        return shapes.product(RANKS.get(self.name))

    def _dtype(self, a: Tensor, b: Tensor, bias: Tensor | None) -> torch.dtype:
        name, dtype = self.name, self.out_dtype or a.dtype
        checks.out_dtype(name, self.out_dtype)
        checks.same_dtype(name, a, b)
        if (a.dtype, dtype) == _INT8_PRODUCT:
            if bias is not None:
                raise RuntimeError(f"{name}: a product of int8 takes no addend; use scaled_mm")
            return dtype
        if dtype != a.dtype and not (a.dtype in checks.HALVES and dtype == torch.float32):
            raise RuntimeError(
                f"{name}: out_dtype must be the operands' dtype, torch.float32 for 16-bit "
                f"operands, or torch.int32 for int8, but it is {dtype} and they are {a.dtype}"
            )
        if bias is not None and bias.dtype not in (a.dtype, dtype):
            raise RuntimeError(
                f"{name}: cannot add {bias.dtype} to a product of {a.dtype} operands"
            )
        checks.is_float_or_complex64(name, a)
        return dtype

    def problem(self, device: Device, layouts: Sequence[Layout]) -> Problem:
        a, b, bias, *_, out = layouts
        adds = bias is not None and self.reads_bias
        if not (self.reads_product and a.shape[COLUMNS]):  # A product with K = 0 is zeros.
            a, value = a.sliced(COLUMNS, 0, 0), product()
        else:
            value = product() * number(0) if self.has_factors else product()
        if adds and self.has_factors:
            value = apply("fma", tensor("bias"), number(1), value)
        elif adds:
            value += tensor("bias")
        if self.activation:
            value = ACTIVATIONS[self.activation].expression(value)
        epilogue = Epilogue.of(formula(value), {"bias": bias}, [out])
        features = tuple(filter(None, ["bias" * adds, self.activation]))
        return Problem(device, Operand(a), Operand(b), epilogue, features=features)

    def reference(self, call: Call) -> list[Tensor]:
        if call.out is None:
            return [self._in_torch(call, None)]
        result = self._in_torch(call, torch.empty_like(call.out))  # torch would write over a or b.
        return [call.out.resize_as_(result).copy_(result)]

    def _in_torch(self, call: Call, out: Tensor | None) -> Tensor:
        a, b, bias = call.tensors
        alpha, beta = factors(call)
        if not self.reads_product:
            a, b = a[..., :0], b[..., :0, :]
        function, args = getattr(torch, self.name), [a, b]
        if bias is not None:
            function = partial(function, beta=beta, alpha=alpha)
            args.insert(0, bias if self.reads_bias else bias.new_zeros(()))
        if self.out_dtype is None:
            return function(*args, out=out)
        # torch has out_dtype only for some functions, on some devices.
        with torch.autocast(a.device.type, enabled=False):
            return function(*(x.to(self.out_dtype) for x in args), out=out)

    def in_steps(self, call: Call, multiply: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """The reference of a product that torch has no one function for."""
        a, b, bias, *_ = call.tensors
        alpha, beta = factors(call)
        result = multiply(a, b) if self.reads_product else multiply(a[..., :0], b[..., :0, :])
        result = result.mul_(alpha) if self.has_factors else result
        return result.add_(bias, alpha=beta) if bias is not None and self.reads_bias else result

    def dispatch(self, call: Call) -> list[Tensor]:
        a, b, bias = (operators.autocast(x) for x in call.tensors[:3])
        offsets = call.tensors[3] if len(call.tensors) > 3 else None
        routing.check(call, (a, b, bias, *call.tensors[3:]))
        alpha, beta = factors(call)
        if isinstance(alpha, complex):  # The operator's factors are real, so these go before it.
            a, alpha = (a * alpha, 1.0) if self.reads_product else (a, 0.0)
            bias, beta = (bias * beta, 1.0) if self.reads_bias else (bias, 0.0)
        if bias is not None and not checks.broadcasts(bias, self.shape((a, b, bias, offsets))):
            bias = None  # With beta=0.

        def gemm(a: Tensor, b: Tensor, bias: Tensor | None) -> list[Tensor]:
            rest = self.out_dtype, self.precision, offsets
            return [torch.ops.tritongemm.gemm.default(a, b, bias, alpha, beta, *rest)]

        return routing.on_matrices(gemm, a, b, bias)
