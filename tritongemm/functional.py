"""torch's matrix products, on our kernels.

`precision` applies to float32 operands: "ieee", "tf32", or None to follow
`torch.backends.cuda.matmul.fp32_precision`. `out_dtype` may be float32 for 16-bit operands.
"""

from typing import Any

import torch
from torch import Tensor

from tritongemm import checks, ops, planning, sharding
from tritongemm.compat import runtime


def matmul(
    input: Tensor,
    other: Tensor,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    precision: str | None = None,
) -> Tensor:
    """As `torch.matmul`: 1-D, 2-D, batched and broadcast operands with any strides."""
    return _gemm("matmul", input, other, None, out, 1, 1, out_dtype, precision)


def mm(
    input: Tensor,
    mat2: Tensor,
    out_dtype: torch.dtype | None = None,
    *,
    out: Tensor | None = None,
    precision: str | None = None,
) -> Tensor:
    """As `torch.mm`: the product of two matrices."""
    return _gemm("mm", input, mat2, None, out, 1, 1, out_dtype, precision)


def bmm(
    input: Tensor,
    mat2: Tensor,
    out_dtype: torch.dtype | None = None,
    *,
    out: Tensor | None = None,
    precision: str | None = None,
) -> Tensor:
    """As `torch.bmm`: the products of two equal batches of matrices."""
    return _gemm("bmm", input, mat2, None, out, 1, 1, out_dtype, precision)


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
    """As `torch.addmm`: beta * input + alpha * mat1 @ mat2. With beta=0, input is not read."""
    checks.addend("addmm", input, alpha, beta)
    return _gemm("addmm", mat1, mat2, input, out, alpha, beta, out_dtype, precision)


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
    checks.addend("baddbmm", input, alpha, beta)
    return _gemm("baddbmm", batch1, batch2, input, out, alpha, beta, out_dtype, precision)


def linear(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, *, precision: str | None = None
) -> Tensor:
    """As `torch.nn.functional.linear`: input @ weight.T + bias."""
    checks.tensor("linear", weight)
    if weight.dim() > 2:
        raise RuntimeError(f"linear: weight must be 1-D or 2-D, not {tuple(weight.shape)}")
    return _gemm("linear", input, weight.t(), bias, None, 1, 1, None, precision)


def _gemm(name: str, a: Any, b: Any, bias: Any, out: Any, *rest: Any) -> Tensor:
    """`rest` is alpha, beta, out_dtype and precision."""
    try:
        if not runtime.is_plain(a, b, bias, out):
            return _through_operator(name, a, b, bias, out, *rest)
        result = planning.run(name, a, b, bias, out, *rest)
    except checks.NoKernelError as error:
        error.raise_if_strict()
    else:
        if out is not None:
            torch.autograd.graph.increment_version(out)
        return result
    return _by_torch(name, a, b, bias, out, *rest)


def _through_operator(name: str, a: Any, b: Any, bias: Any, out: Any, *rest: Any) -> Tensor:
    """The way for autograd, autocast, tracing, transforms and tensor subclasses."""
    alpha, beta, out_dtype, precision = rest
    if out is None:
        a, b, bias = ops.autocast(a), ops.autocast(b), ops.autocast(bias)
    _, dtype = checks.call(name, a, b, bias, out_dtype, precision)
    if out is not None:
        checks.output(name, out, dtype, a.device)
        if torch.is_grad_enabled() and any(
            x is not None and x.requires_grad for x in (a, b, bias, out)
        ):
            raise RuntimeError(
                f"{name}: functions with out= don't support automatic differentiation, "
                "but an argument requires grad"
            )
        with torch.autocast("cuda" if a.is_cuda else "cpu", enabled=False):  # As in torch.
            result = _through_operator(name, a, b, bias, None, *rest)
        return checks.copy_to_output(name, result, out)

    if b.dim() == 1:
        bias = None if bias is None else bias.unsqueeze(-1)
        return _through_operator(name, a, b.unsqueeze(-1), bias, None, *rest).squeeze(-1)
    if a.dim() == 1:
        return _through_operator(name, a.unsqueeze(0), b, bias, None, *rest).squeeze(-2)
    sharding.register_if_needed()
    return ops.gemm(a, b, bias, float(alpha), float(beta), out_dtype, precision)


def _by_torch(name: str, a: Any, b: Any, bias: Any, out: Any, *rest: Any) -> Tensor:
    alpha, beta, out_dtype, _ = rest
    if out_dtype is not None:  # torch has out_dtype only for some functions, on some devices.
        a, b, bias = (x if x is None else x.to(out_dtype) for x in (a, b, bias))
    if name == "linear":
        return torch.nn.functional.linear(a, b.t(), bias)
    if bias is None:
        return getattr(torch, name)(a, b, out=out)
    return getattr(torch, name)(bias, a, b, beta=beta, alpha=alpha, out=out)
