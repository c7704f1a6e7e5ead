"""Validation of a call, with torch's exception types. Nothing here reads a tensor's data."""

import warnings
from collections.abc import Iterable
from numbers import Number
from typing import Any

import torch
from torch import Tensor

from tritongemm import activations, devices, layout, settings, shapes
from tritongemm.call import Call
from tritongemm.compat import runtime

HALVES = (torch.float16, torch.bfloat16)
DTYPES = (*HALVES, torch.float32, torch.float64)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
INT8_PRODUCT = torch.int8, torch.int32  # The operands, and the result.
PRECISIONS = ("ieee", "bf16x6", "fp16x3", "tf32")
_ACTIVATIONS = tuple(activations.FUNCTIONS)
_NUMBERS = (int, float, Number, torch.SymInt, torch.SymFloat)


class NoKernelError(RuntimeError):
    """The call may be valid, but none of our kernels takes it."""

    def raise_if_strict(self) -> None:
        if settings.current.strict:
            raise NoKernelError(f"{self}, and strict=True forbids calling torch") from None


def tensor(name: str, x: Any) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name}: expected a Tensor, not {type(x).__name__}")


def addend(name: str, input: Any, alpha: Any, beta: Any) -> None:
    tensor(name, input)
    for label, value in ("alpha", alpha), ("beta", beta):
        is_scalar_tensor = isinstance(value, Tensor) and not value.dim() and not value.requires_grad
        if not (isinstance(value, _NUMBERS) or is_scalar_tensor):
            raise TypeError(f"{name}: {label} must be a number, not {value!r}")
        if isinstance(value, complex) and not input.is_complex():
            raise RuntimeError(f"{name}: {label} is {value}, but the tensors are {input.dtype}")


def activation(name: str, value: Any, optional: bool = True) -> None:
    if not (value is None and optional) and value not in _ACTIVATIONS:
        raise ValueError(f"{name}: activation must be one of {_ACTIVATIONS}, not {value!r}")


def weight(name: str, x: Any) -> None:
    tensor(name, x)
    if x.ndim > 2:
        raise RuntimeError(f"{name}: weight must be 1-D or 2-D, not {tuple(x.shape)}")


def no_derivative(name: str, args: Iterable[Any]) -> None:
    if any(runtime.is_tracked(x) for x in args if isinstance(x, Tensor)):
        raise RuntimeError(
            f"{name}: it has no derivative, but an argument requires grad; "
            "use torch.no_grad(), or detach the argument"
        )


def result(call: Call) -> tuple[tuple[int, ...], torch.dtype]:
    """The result's shape and dtype. NoKernelError says that this call is one for torch."""
    name, a, precision = call.name, call.a, call.precision
    tensors = [a, call.b, *[x for x in call.extras if x is not None]]
    for x in tensors:
        tensor(name, x)
    if precision is not None and precision not in PRECISIONS and name != "scaled_mm":
        raise ValueError(f"{name}: precision must be one of {PRECISIONS}, not {precision!r}")
    activation(name, call.activation, optional=name != "gated_linear")
    if any(x.layout != torch.strided or x.is_nested for x in tensors):
        raise NoKernelError(f"{name}: no kernel for sparse or nested tensors")
    for x in tensors:
        if x.device != a.device:
            raise RuntimeError(
                f"{name}: expected all tensors to be on the same device, "
                f"but found {a.device} and {x.device}"
            )
    shape, dtype = shapes.result(call), result_dtype(call)
    if not (a.dtype in DTYPES or name == "scaled_mm" or (a.dtype, dtype) == INT8_PRODUCT):
        raise NoKernelError(f"{name}: no kernel for {a.dtype}")
    if reason := devices.why_unsupported(a.device):
        raise NoKernelError(f"{name}: no kernel for {reason}")
    return shape, dtype


def result_dtype(call: Call) -> torch.dtype:
    name, a, b, (bias, residual, up, _, _, offsets, _) = call[:4]
    if not isinstance(call.out_dtype, torch.dtype | None):
        raise TypeError(f"{name}: out_dtype must be a torch.dtype, not {call.out_dtype!r}")
    if name == "scaled_mm":
        return _scaled_dtype(call)
    for x in b, up:
        if x is not None and x.dtype != a.dtype:
            raise RuntimeError(f"{name}: the operands' dtypes {a.dtype} and {x.dtype} differ")
    wider = torch.float32 if a.dtype in HALVES else a.dtype
    dtype = call.out_dtype or a.dtype
    if (a.dtype, dtype) == INT8_PRODUCT:
        if bias is not None:
            raise RuntimeError(f"{name}: a product of int8 takes no addend; use scaled_mm")
    elif dtype not in (a.dtype, wider):
        raise RuntimeError(
            f"{name}: out_dtype must be the operands' dtype, torch.float32 for 16-bit operands, or "
            f"torch.int32 for int8, but it is {dtype} and they are {a.dtype}"
        )
    if bias is not None and bias.dtype not in (a.dtype, dtype):
        raise RuntimeError(f"{name}: cannot add {bias.dtype} to a product of {a.dtype} operands")
    if offsets is not None and offsets.dtype not in (torch.int32, torch.int64):
        raise RuntimeError(f"{name}: offs must be int32 or int64, not {offsets.dtype}")
    if residual is not None and residual.dtype != dtype:
        # As `+` would: under autocast, a float32 residual stream stays float32.
        if not {a.dtype, residual.dtype} <= {*HALVES, torch.float32}:
            raise RuntimeError(f"{name}: cannot add a {residual.dtype} residual to {dtype}")
        return torch.float32 if residual.dim() else dtype
    return dtype


def _scaled_dtype(call: Call) -> torch.dtype:
    a, b, extras, results = call.a, call.b, call.extras, DTYPES[:3]
    if not (a.dtype == b.dtype == torch.int8 or (a.dtype in FP8 and b.dtype in FP8)):
        raise RuntimeError(
            f"scaled_mm: a and b must both be int8, or each be one of {FP8}, "
            f"but they are {a.dtype} and {b.dtype}"
        )
    for x in extras.scale_a, extras.scale_b:
        if x is not None and x.dtype != torch.float32:
            raise RuntimeError(f"scaled_mm: the scales must be torch.float32, not {x.dtype}")
    if extras.bias is not None and extras.bias.dtype not in results:
        raise RuntimeError(f"scaled_mm: bias must be one of {results}, not {extras.bias.dtype}")
    if call.out_dtype is None or call.out_dtype not in results:
        raise RuntimeError(f"scaled_mm: out_dtype must be one of {results}, not {call.out_dtype}")
    if a.dtype in FP8 and (reason := devices.why_no_fp8(a.device)):
        raise RuntimeError(f"scaled_mm: {reason}")
    return call.out_dtype


def output(name: str, out: Any, dtype: torch.dtype, device: torch.device) -> None:
    tensor(name, out)
    if out.dtype != dtype:
        raise RuntimeError(f"{name}: expected out to have dtype {dtype}, but it has {out.dtype}")
    if out.device != device:
        raise RuntimeError(f"{name}: expected out to be on {device}, but it is on {out.device}")
    # Symbolic strides cannot be sorted; under compilation torch's own copy does the check.
    unchecked = torch.compiler.is_compiling() or out.is_contiguous()
    if not unchecked and layout.may_overlap_itself(out):
        raise RuntimeError(
            f"{name}: elements of out may share memory: "
            f"it has shape {tuple(out.shape)} and strides {out.stride()}"
        )


def copy_to_output(name: str, result: Tensor, out: Tensor) -> Tensor:
    """Like torch, resize an `out` of the wrong shape, and warn unless it was empty."""
    if out.shape != result.shape:
        if out.numel():
            change = f"from {tuple(out.shape)} to {tuple(result.shape)}"
            warnings.warn(f"{name}: out was resized {change}", stacklevel=2)
        out.resize_(result.shape)
    return out.copy_(result)
