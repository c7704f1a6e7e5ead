"""Validation of a call, with torch's exception types. Nothing here reads a tensor's data."""

import warnings
from numbers import Number
from typing import Any

import torch
from torch import Tensor

from tritongemm import devices, layout, settings
from tritongemm.call import Call

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
PRECISIONS = ("ieee", "bf16x6", "tf32")
_NUMBERS = (int, float, Number, torch.SymInt, torch.SymFloat)
_RANKS = {"mm": 2, "addmm": 2, "bmm": 3, "baddbmm": 3}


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


def result(call: Call) -> tuple[tuple[int, ...], torch.dtype]:
    """The result's shape and dtype. NoKernelError says that this call is one for torch."""
    name, a, b, bias, precision = call.name, call.a, call.b, call.bias, call.precision
    operands = [a, b] if bias is None else [a, b, bias]
    for x in operands:
        tensor(name, x)
    if precision is not None and precision not in PRECISIONS:
        raise ValueError(f"{name}: precision must be one of {PRECISIONS}, not {precision!r}")
    if any(x.layout != torch.strided or x.is_nested for x in operands):
        raise NoKernelError(f"{name}: no kernel for sparse or nested tensors")
    for x in operands:
        if x.device != a.device:
            raise RuntimeError(
                f"{name}: expected all tensors to be on the same device, "
                f"but found {a.device} and {x.device}"
            )
    shape, dtype = result_shape(call), _result_dtype(call)
    if reason := devices.why_unsupported(a.device) if a.dtype in DTYPES else str(a.dtype):
        raise NoKernelError(f"{name}: no kernel for {reason}")
    return shape, dtype


def result_shape(call: Call) -> tuple[int, ...]:
    name, a, b, bias = call.name, call.a, call.b, call.bias

    def mismatch(cause: str) -> RuntimeError:
        shapes = f"{tuple(a.shape)} by {tuple(b.shape)}"
        return RuntimeError(f"{name}: cannot multiply {shapes}: {cause}")

    rank = _RANKS.get(name)
    if rank and not a.dim() == b.dim() == rank:
        raise mismatch(f"both must be {rank}-D")
    if a.dim() == 0 or b.dim() == 0:
        raise mismatch("both must be at least 1-D")
    inner = b.shape[-2 if b.dim() > 1 else 0]
    if a.shape[-1] != inner:
        raise mismatch(f"the inner sizes {a.shape[-1]} and {inner} differ")

    batch, other = list(a.shape[:-2]), list(b.shape[:-2])
    if len(batch) < len(other):
        batch, other = other, batch
    for dim in range(-len(other), 0):
        if batch[dim] != other[dim]:
            if rank or (batch[dim] != 1 and other[dim] != 1):
                raise mismatch(f"the batch sizes {batch[dim]} and {other[dim]} differ")
            batch[dim] *= other[dim]
    shape = (*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.dim() > 1 else ()))

    if bias is not None and (
        bias.dim() > len(shape)
        or any(bias.shape[d] != shape[d] and bias.shape[d] != 1 for d in range(-bias.dim(), 0))
    ):
        raise RuntimeError(f"{name}: cannot add {tuple(bias.shape)} to a product of shape {shape}")
    return shape


def _result_dtype(call: Call) -> torch.dtype:
    name, a, b, bias = call.name, call.a, call.b, call.bias
    if a.dtype != b.dtype:
        raise RuntimeError(f"{name}: the operands' dtypes {a.dtype} and {b.dtype} differ")
    dtype = a.dtype if call.out_dtype is None else call.out_dtype
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"{name}: out_dtype must be a torch.dtype, not {dtype!r}")
    if dtype != a.dtype and not (a.dtype in DTYPES[:2] and dtype == torch.float32):
        raise RuntimeError(
            f"{name}: out_dtype must be the operands' dtype, or torch.float32 for 16-bit operands, "
            f"but it is {dtype} and they are {a.dtype}"
        )
    if bias is not None and bias.dtype not in (a.dtype, dtype):
        raise RuntimeError(f"{name}: cannot add {bias.dtype} to a product of {a.dtype} operands")
    return dtype


def output(name: str, out: Any, dtype: torch.dtype, device: torch.device) -> None:
    tensor(name, out)
    if out.dtype != dtype:
        raise RuntimeError(f"{name}: expected out to have dtype {dtype}, but it has {out.dtype}")
    if out.device != device:
        raise RuntimeError(f"{name}: expected out to be on {device}, but it is on {out.device}")
    # Symbolic strides cannot be sorted; under compilation torch's own copy does the check.
    if not (torch.compiler.is_compiling() or out.is_contiguous()) and layout.may_overlap_itself(
        out
    ):
        raise RuntimeError(
            f"{name}: elements of out may share memory: "
            f"it has shape {tuple(out.shape)} and strides {out.stride()}"
        )


def copy_to_output(name: str, result: Tensor, out: Tensor) -> Tensor:
    """Like torch, resize an `out` of the wrong shape, and warn unless it was empty."""
    if out.shape != result.shape:
        if out.numel():
            shapes = f"from {tuple(out.shape)} to {tuple(result.shape)}"
            warnings.warn(f"{name}: out was resized {shapes}", stacklevel=2)
        out.resize_(result.shape)
    return out.copy_(result)
