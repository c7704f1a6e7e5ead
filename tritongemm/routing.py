"""Sends a call straight to its kernel, through the dispatcher, or to torch."""

import torch
from torch import Tensor

from tritongemm import checks, derivatives, fallback, ops, planning, sharding
from tritongemm.call import Call
from tritongemm.compat import runtime
from tritongemm.problem import NO_EXTRAS


def run(call: Call) -> Tensor:
    out, extras = call.out, call.extras
    optional = () if out is None and extras is NO_EXTRAS else (out, *extras)
    try:
        if not runtime.is_plain(call.a, call.b, optional):
            return _through_operator(call.upright()) if out is None else _into(out, call)
        result = planning.run(call)
    except checks.NoKernelError as error:
        error.raise_if_strict()
        return fallback.run(call.upright())
    if out is not None:
        torch.autograd.graph.increment_version(out)
    return result


def _through_operator(call: Call) -> Tensor:
    """The way for autograd, autocast, tracing, transforms and tensor subclasses."""
    name, a, b, extras, alpha, beta, out_dtype, precision, _, activation, _, _ = call
    bias, residual, up, scale_a, scale_b, offsets, _ = extras
    if name == "scaled_mm":
        checks.result(call)
        return ops.scaled(a, b, scale_a, scale_b, bias, out_dtype, precision)
    a, b, bias, up = map(ops.autocast, (a, b, bias, up))
    checks.result(call._replace(a=a, b=b, extras=extras._replace(bias=bias, up=up)))

    # The operators take matrices: a vector gains a dimension, and the result loses it again.
    row, column = a.dim() == 1, b.dim() == 1
    if row:
        a = a.unsqueeze(0)
    if column:
        b = b.unsqueeze(-1)
        bias, residual = (x if x is None or not x.dim() else x[..., None] for x in (bias, residual))
    sharding.register_if_needed()
    if activation is None and residual is None:
        result = ops.gemm(a, b, bias, float(alpha), float(beta), out_dtype, precision, offsets)
    else:
        # Where ranks hold parts of the sum, DTensor must add them before the activation.
        fused = derivatives.unfused if sharding.splits_the_sum(a, b, up) else ops.fused
        result, _ = fused(a, b, up, bias, residual, activation, precision, False)
    result = result.squeeze(-2) if row else result
    return result.squeeze(-1) if column else result


def _into(out: Tensor, call: Call) -> Tensor:
    """As in torch, out= has neither autograd nor autocast."""
    checks.output(call.name, out, checks.result(call)[1], call.a.device)
    tensors = call.a, call.b, call.extras.bias, out
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors):
        raise RuntimeError(
            f"{call.name}: functions with out= don't support automatic differentiation, "
            "but an argument requires grad"
        )
    with torch.autocast("cuda" if out.is_cuda else "cpu", enabled=False):
        result = _through_operator(call._replace(out=None))
    return checks.copy_to_output(call.name, result, out)
