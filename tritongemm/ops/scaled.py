"""`scaled_mm`: fp8 and int8 operands, with their scales."""

import torch
from torch import Tensor

from tritongemm.dispatch import routing
from tritongemm.dispatch.description import SCALES
from tritongemm.dispatch.product import Product
from tritongemm.runtime.call import Call


def scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    *,
    bias: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    fast_accum: bool = False,
) -> Tensor:
    """(a * scale_a) @ (b * scale_b) + bias, for an M×K `a` and a K×N `b` in fp8 or int8.

    The float32 scales' shapes choose the scaling: one number for a tensor; (M, 1) for a's rows and
    (1, N) for b's columns; or (M, ⌈K/128⌉) with (⌈K/128⌉, ⌈N/128⌉) for blocks. `fast_accum` leaves
    an fp8 sum in the tensor cores, which keep about 14 bits of it. There is no derivative.
    """
    product = Product("scaled_mm", SCALES, (out_dtype,), "fast" if fast_accum else None)
    return routing.run(Call(product, (a, b, bias, scale_a, scale_b)))
