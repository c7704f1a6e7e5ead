"""The public products: torch's, and those of a transformer's layers.

`precision` applies to float32 operands: "ieee", "bf16x6" (as accurate, and used where it is
faster), "fp16x3" (22 bits) or "tf32". None is "tf32" if `torch.backends.cuda.matmul.fp32_precision`
is, and otherwise "bf16x6". `out_dtype` may be float32 for 16-bit operands, and int32 for int8.
"""

import torch
from torch import Tensor

from tritongemm import checks, routing
from tritongemm.call import Call
from tritongemm.problem import NO_EXTRAS, Extras


def matmul(
    input: Tensor,
    other: Tensor,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    precision: str | None = None,
) -> Tensor:
    """As `torch.matmul`: 1-D, 2-D, batched and broadcast operands with any strides."""
    return routing.run(Call("matmul", input, other, NO_EXTRAS, 1, 1, out_dtype, precision, out))


def mm(
    input: Tensor,
    mat2: Tensor,
    out_dtype: torch.dtype | None = None,
    *,
    out: Tensor | None = None,
    precision: str | None = None,
) -> Tensor:
    """As `torch.mm`: the product of two matrices."""
    return routing.run(Call("mm", input, mat2, NO_EXTRAS, 1, 1, out_dtype, precision, out))


def bmm(
    input: Tensor,
    mat2: Tensor,
    out_dtype: torch.dtype | None = None,
    *,
    out: Tensor | None = None,
    precision: str | None = None,
) -> Tensor:
    """As `torch.bmm`: the products of two equal batches of matrices."""
    return routing.run(Call("bmm", input, mat2, NO_EXTRAS, 1, 1, out_dtype, precision, out))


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
    return routing.run(
        Call("addmm", mat1, mat2, Extras(input), alpha, beta, out_dtype, precision, out)
    )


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
    return routing.run(
        Call("baddbmm", batch1, batch2, Extras(input), alpha, beta, out_dtype, precision, out)
    )


def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
    precision: str | None = None,
) -> Tensor:
    """activation(input @ weight.T + bias) + residual, in one kernel.

    `activation` is "relu", "gelu", "gelu_tanh" or "silu". With neither it nor a residual, this is
    `torch.nn.functional.linear`.
    """
    checks.weight("linear", weight)
    extras = NO_EXTRAS if bias is None and residual is None else Extras(bias, residual)
    return routing.run(
        Call("linear", input, weight, extras, 1, 1, None, precision, None, activation, True)
    )


def gated_linear(
    input: Tensor, gate_weight: Tensor, up_weight: Tensor, *, activation: str = "silu"
) -> Tensor:
    """activation(input @ gate_weight.T) * (input @ up_weight.T), in one kernel: SwiGLU or GeGLU."""
    for weight in gate_weight, up_weight:
        checks.weight("gated_linear", weight)
    extras = Extras(up=up_weight)
    return routing.run(
        Call("gated_linear", input, gate_weight, extras, activation=activation, transposed=True)
    )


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
    for scale in scale_a, scale_b:
        checks.tensor("scaled_mm", scale)
    extras = Extras(bias, None, None, scale_a, scale_b)
    precision = "fast" if fast_accum else None
    return routing.run(Call("scaled_mm", a, b, extras, 1, 1, out_dtype, precision))


def grouped_mm(mat_a: Tensor, mat_b: Tensor, *, offs: Tensor | None = None) -> Tensor:
    """As `torch.nn.functional.grouped_mm`: a product for each group, in one launch.

    `offs` holds where each group ends: along the rows of a 2-D `mat_a` with a 3-D `mat_b`, the
    columns of a 2-D `mat_b` with a 3-D `mat_a`, or K if both are 2-D. It is read on the device.
    Rows or columns after the last group come out as zeros.
    """
    return routing.run(Call("grouped_mm", mat_a, mat_b, Extras(offsets=offs)))
