"""torch's own products: `matmul`, `mm`, `bmm`, `addmm` and `baddbmm`.

`precision` applies to float32 and complex64: "ieee", "bf16x6" (as accurate, and used where it is
faster), "fp16x3" (22 bits) or "tf32". None is "tf32" if `torch.backends.cuda.matmul.fp32_precision`
is, and otherwise "bf16x6". `out_dtype` may be float32 for 16-bit operands, and int32 for int8.
"""

from typing import Any

import torch
from torch import Tensor

from tritongemm.dispatch import checks, routing
from tritongemm.dispatch.product import Product, with_factors
from tritongemm.dispatch.reference import NAMESAKES
from tritongemm.runtime.call import Call

# Making one of these on each call would take a seventh of a warm call's time.
USUAL = {name: Product(name) for name in NAMESAKES}


def dense(name: str, out_dtype: Any = None, precision: Any = None) -> Product:
    """Return the product of the function of this name, with its options."""
    if out_dtype is None and precision is None and name in USUAL:
        return USUAL[name]
    return Product(name, (), () if out_dtype is None else (out_dtype,), precision)


def matmul(
    input: Tensor,
    other: Tensor,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    precision: str | None = None,
) -> Tensor:
    """As `torch.matmul`: 1-D, 2-D, batched and broadcast operands with any strides."""
    return routing.run(Call(dense("matmul", out_dtype, precision), (input, other, None), (), out))


def mm(
    input: Tensor,
    mat2: Tensor,
    out_dtype: torch.dtype | None = None,
    *,
    out: Tensor | None = None,
    precision: str | None = None,
) -> Tensor:
    """As `torch.mm`: the product of two matrices."""
    return routing.run(Call(dense("mm", out_dtype, precision), (input, mat2, None), (), out))


def bmm(
    input: Tensor,
    mat2: Tensor,
    out_dtype: torch.dtype | None = None,
    *,
    out: Tensor | None = None,
    precision: str | None = None,
) -> Tensor:
    """As `torch.bmm`: the products of two equal batches of matrices."""
    return routing.run(Call(dense("bmm", out_dtype, precision), (input, mat2, None), (), out))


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
    call = Call(dense("addmm", out_dtype, precision), (mat1, mat2, input), (), out)
    return routing.run(with_factors(call, alpha, beta))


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
    call = Call(dense("baddbmm", out_dtype, precision), (batch1, batch2, input), (), out)
    return routing.run(with_factors(call, alpha, beta))
