"""The one registered operator, `torch.ops.tritongemm.gemm`: alpha * a @ b + beta * bias.

`a` and `b` are at least 2-D and their batches broadcast; the bias broadcasts to the product.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from tritongemm import checks, derivatives, planning
from tritongemm.call import Call
from tritongemm.compat import runtime

_library = torch.library.Library("tritongemm", "DEF")
_library.define(
    "gemm(Tensor a, Tensor b, Tensor? bias, float alpha, float beta, ScalarType? out_dtype,"
    " str? precision) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout),
)
gemm = torch.ops.tritongemm.gemm.default


def _run(*args: Any) -> Tensor:
    return planning.run(Call("gemm", *args))


@torch.library.register_fake(gemm, lib=_library)
def _fake(*args: Any) -> Tensor:
    call = Call("gemm", *args)
    return call.a.new_empty(checks.result_shape(call), dtype=call.out_dtype or call.a.dtype)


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


def _autocast(*args: Any) -> Tensor:
    args = tuple(map(autocast, args))
    with torch.autocast(args[0].device.type, enabled=False):
        return gemm(*args)


@register_flop_formula(torch.ops.tritongemm.gemm)
def _flops(a_shape: torch.Size, *_: Any, out_shape: torch.Size, **__: Any) -> int:
    return 2 * math.prod(out_shape) * a_shape[-1]


for _backend in ("CUDA", "CPU"):
    _library.impl(gemm, _run, _backend)
    _library.impl(gemm, _autocast, f"Autocast{_backend}")
# Not `register_autograd`: it has no forward mode, and gives zeros under `torch.func.jvp`.
_library.impl(gemm, runtime.autograd_kernel(gemm, derivatives.Gemm), "Autograd", with_keyset=True)
torch.library.register_vmap(gemm, derivatives.vmap, lib=_library)
