"""The registered operators, in `torch.ops.tritongemm`. Their a and b are at least 2-D.

- `gemm`: alpha * a @ b + beta * bias. Batches broadcast, or `offsets` divide the work into groups.
- `fused`: activation(a @ b + bias) * (a @ up) + residual. Its second result stacks the one or two
  products if `save` is set, and is otherwise empty.
- `scaled`: `scaled_mm`. It has no derivative.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from tritongemm import checks, derivatives, planning, shapes
from tritongemm.call import Call
from tritongemm.compat import runtime
from tritongemm.problem import Extras

Run = Callable[[Call], Tensor]

_library = torch.library.Library("tritongemm", "DEF")


def _gemm(run: Run, *args: Any) -> Tensor:
    a, b, bias, alpha, beta, out_dtype, precision, offsets = args
    return run(Call("gemm", a, b, Extras(bias, offsets=offsets), alpha, beta, out_dtype, precision))


def _fused(run: Run, *args: Any) -> tuple[Tensor, Tensor]:
    a, b, up, bias, residual, activation, precision, save = args
    products = 1 if up is None else 2
    saved = a.new_empty(products if save else 0, *a.shape[:-1], b.shape[-1])
    extras = Extras(bias, residual, up, saved=saved if save else None)
    return run(Call("fused", a, b, extras, precision=precision, activation=activation)), saved


def _scaled(run: Run, *args: Any) -> Tensor:
    a, b, scale_a, scale_b, bias, out_dtype, precision = args
    extras = Extras(bias, scale_a=scale_a, scale_b=scale_b)
    return run(Call("scaled_mm", a, b, extras, out_dtype=out_dtype, precision=precision))


def _no_derivative(below: Callable[..., Tensor], *args: Any) -> Tensor:
    checks.no_derivative("scaled_mm", args)
    return below(*args)


def _fake(call: Call) -> Tensor:
    return call.a.new_empty(shapes.result(call), dtype=checks.result_dtype(call))


def _flops(a: Any, b: Any, *rest: Any, out_shape: Any, **_: Any) -> int:
    if isinstance(out_shape[0], torch.Size):  # `fused`, which may be gated.
        return _flops(a, b, out_shape=out_shape[0]) * (1 if rest[0] is None else 2)
    along_k = len(a) == len(b) == 2  # Such groups share K out among them.
    return 2 * math.prod(out_shape[-2:] if along_k else out_shape) * a[-1]


def autocast(x: Any) -> Any:
    """An operand as autocast would hand it to `torch.mm`."""
    if (
        isinstance(x, Tensor)
        and x.device.type in ("cuda", "cpu")
        and torch.is_autocast_enabled(x.device.type)
        and x.is_floating_point()
        and x.dtype != torch.float64
    ):
        return x.to(torch.get_autocast_dtype(x.device.type))
    return x


def _autocast(op: Any, count: int, *args: Any) -> Any:
    """Cast the first `count` arguments."""
    args = *map(autocast, args[:count]), *args[count:]
    with torch.autocast(args[0].device.type, enabled=False):
        return op(*args)


def _define(schema: str, call: Any, derivative: Any, autocast_count: int) -> Any:
    tags = torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout
    packet = getattr(torch.ops.tritongemm, _library.define(schema, tags=tags))
    op = packet.default
    for backend in "CUDA", "CPU":
        _library.impl(op, partial(call, planning.run), backend)
        if autocast_count:
            _library.impl(op, partial(_autocast, op, autocast_count), f"Autocast{backend}")
    torch.library.register_fake(op, partial(call, _fake), lib=_library)
    # Not `register_autograd`: it has no forward mode, and gives zeros under `torch.func.jvp`.
    _library.impl(op, runtime.autograd_kernel(op, derivative), "Autograd", with_keyset=True)
    register_flop_formula(packet)(_flops)
    return op


gemm = _define(
    "gemm(Tensor a, Tensor b, Tensor? bias, float alpha, float beta, ScalarType? out_dtype,"
    " str? precision, Tensor? offsets) -> Tensor",
    _gemm,
    derivatives.gemm,
    autocast_count=3,
)
fused = _define(
    "fused(Tensor a, Tensor b, Tensor? up, Tensor? bias, Tensor? residual, str? activation,"
    " str? precision, bool save) -> (Tensor, Tensor)",
    _fused,
    derivatives.fused,
    autocast_count=4,
)
scaled = _define(
    "scaled(Tensor a, Tensor b, Tensor scale_a, Tensor scale_b, Tensor? bias, ScalarType out_dtype,"
    " str? precision) -> Tensor",
    _scaled,
    _no_derivative,
    autocast_count=0,
)
torch.library.register_vmap(gemm, derivatives.vmap_gemm, lib=_library)
torch.library.register_vmap(fused, derivatives.vmap_fused, lib=_library)
