"""torch's matrix products, on our kernels.

`precision` applies to float32 operands: "ieee", "bf16x6" (as accurate, and used where it is
faster) or "tf32". None is "tf32" if `torch.backends.cuda.matmul.fp32_precision` is, and otherwise
"bf16x6". `out_dtype` may be float32 for 16-bit operands.
"""

import torch
from torch import Tensor

from tritongemm import checks, ops, planning, sharding
from tritongemm.call import Call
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
    return _gemm(Call("matmul", input, other, None, 1, 1, out_dtype, precision, out))


def mm(
    input: Tensor,
    mat2: Tensor,
    out_dtype: torch.dtype | None = None,
    *,
    out: Tensor | None = None,
    precision: str | None = None,
) -> Tensor:
    """As `torch.mm`: the product of two matrices."""
    return _gemm(Call("mm", input, mat2, None, 1, 1, out_dtype, precision, out))


def bmm(
    input: Tensor,
    mat2: Tensor,
    out_dtype: torch.dtype | None = None,
    *,
    out: Tensor | None = None,
    precision: str | None = None,
) -> Tensor:
    """As `torch.bmm`: the products of two equal batches of matrices."""
    return _gemm(Call("bmm", input, mat2, None, 1, 1, out_dtype, precision, out))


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
    return _gemm(Call("addmm", mat1, mat2, input, alpha, beta, out_dtype, precision, out))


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
    return _gemm(Call("baddbmm", batch1, batch2, input, alpha, beta, out_dtype, precision, out))


def linear(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, *, precision: str | None = None
) -> Tensor:
    """As `torch.nn.functional.linear`: input @ weight.T + bias."""
    checks.tensor("linear", weight)
    if weight.dim() > 2:
        raise RuntimeError(f"linear: weight must be 1-D or 2-D, not {tuple(weight.shape)}")
    return _gemm(Call("linear", input, weight.t(), bias, 1, 1, None, precision))


def _gemm(call: Call) -> Tensor:
    try:
        if not runtime.is_plain(call.a, call.b, call.bias, call.out):
            return _through_operator(call)
        result = planning.run(call)
    except checks.NoKernelError as error:
        error.raise_if_strict()
        return _by_torch(call)
    if call.out is not None:
        torch.autograd.graph.increment_version(call.out)
    return result


def _through_operator(call: Call) -> Tensor:
    """The way for autograd, autocast, tracing, transforms and tensor subclasses."""
    name, a, b, bias, alpha, beta, out_dtype, precision, out, _ = call
    if out is not None:
        return _into(out, call)
    a, b, bias = ops.autocast(a), ops.autocast(b), ops.autocast(bias)
    checks.result(Call(name, a, b, bias, alpha, beta, out_dtype, precision))
    # The operator takes matrices: a vector gains a dimension, and the result loses it again.
    row, column = a.dim() == 1, b.dim() == 1
    if row:
        a = a.unsqueeze(0)
    if column:
        b, bias = b.unsqueeze(-1), None if bias is None else bias.unsqueeze(-1)
    sharding.register_if_needed()
    result = ops.gemm(a, b, bias, float(alpha), float(beta), out_dtype, precision)
    result = result.squeeze(-2) if row else result
    return result.squeeze(-1) if column else result


def _into(out: Tensor, call: Call) -> Tensor:
    """As in torch, out= has neither autograd nor autocast."""
    checks.output(call.name, out, checks.result(call)[1], call.a.device)
    tensors = call.a, call.b, call.bias, out
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors):
        raise RuntimeError(
            f"{call.name}: functions with out= don't support automatic differentiation, "
            "but an argument requires grad"
        )
    with torch.autocast("cuda" if out.is_cuda else "cpu", enabled=False):
        result = _through_operator(call._replace(out=None))
    return checks.copy_to_output(call.name, result, out)


def _by_torch(call: Call) -> Tensor:
    name, a, b, bias, alpha, beta, out_dtype, _, out, _ = call
    if out_dtype is not None:  # torch has out_dtype only for some functions, on some devices.
        a, b = a.to(out_dtype), b.to(out_dtype)
        bias = None if bias is None else bias.to(out_dtype)
    if name == "linear":
        return torch.nn.functional.linear(a, b.t(), bias)
    if bias is None:
        return getattr(torch, name)(a, b, out=out)
    return getattr(torch, name)(bias, a, b, beta=beta, alpha=alpha, out=out)
