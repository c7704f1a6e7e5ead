"""`scaled_mm`: fp8 and int8 operands, with their scales."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritongemm.dispatch import checks, operators, routing, sharding
from tritongemm.formulas.expression import formula, product, tensor
from tritongemm.runtime import devices
from tritongemm.runtime.call import Call, Result
from tritongemm.spec.device import Device
from tritongemm.spec.layout import Layout
from tritongemm.spec.operand import SCALE_BLOCK, Operand, Scaling
from tritongemm.spec.problem import Epilogue, Problem
from tritongemm.spec.sizes import ceil_div

ROW_BLOCKS = Scaling("blocks", lines_per_scale=1)
SQUARE_BLOCKS = Scaling("blocks", lines_per_scale=SCALE_BLOCK)
_RESULTS = (*checks.HALVES, torch.float32)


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
    operation = Scaled("scaled_mm", out_dtype, "fast" if fast_accum else None)
    return routing.run(Call(operation, (a, b, scale_a, scale_b, bias)))


def _are_blocks(a: Any, b: Any, scale_a: Any, scale_b: Any) -> bool:
    """False for the scales of a whole tensor, row or column. Each argument has a shape."""
    (m, k), n = a.shape, b.shape[1]
    pairs = (scale_a, (m, 1)), (scale_b, (1, n))
    if all(tuple(x.shape) in (lines, (), (1,), (1, 1)) for x, lines in pairs):
        return False
    depth, width = ceil_div(k, SCALE_BLOCK), ceil_div(n, SCALE_BLOCK)
    if scale_a.shape == (m, depth) and scale_b.shape == (depth, width):
        return True
    raise checks.Shapes("scaled_mm", a.shape, b.shape).mismatch(
        f"scales of shapes {tuple(scale_a.shape)} and {tuple(scale_b.shape)} fit no scaling. Each "
        f"may be one number; or {(m, 1)} for rows and {(1, n)} for columns; or together "
        f"{(m, depth)} and {(depth, width)} for blocks",
    )


class Scaled(NamedTuple):
    """Of the tensors (a, b, scale_a, scale_b, bias)."""

    name: str
    out_dtype: torch.dtype
    precision: str | None = None  # Or "fast".

    def results(self, tensors: Sequence[Any]) -> list[Result]:
        name, (a, b, scale_a, scale_b, bias) = self.name, tensors
        checks.tensor(name, scale_a)
        checks.tensor(name, scale_b)
        checks.tensors(name, *tensors)
        shape = checks.Shapes(name, a.shape, b.shape).product(ranks=(2, 2))
        checks.addend(name, bias, shape)
        _are_blocks(a, b, scale_a, scale_b)
        checks.out_dtype(name, self.out_dtype)
        if not (
            a.dtype == b.dtype == torch.int8 or (a.dtype in checks.FP8 and b.dtype in checks.FP8)
        ):
            raise RuntimeError(
                f"{name}: a and b must both be int8, or each be one of {checks.FP8}, "
                f"but they are {a.dtype} and {b.dtype}"
            )
        for x in scale_a, scale_b:
            if x.dtype != torch.float32:
                raise RuntimeError(f"{name}: the scales must be torch.float32, not {x.dtype}")
        if bias is not None and bias.dtype not in _RESULTS:
            raise RuntimeError(f"{name}: bias must be one of {_RESULTS}, not {bias.dtype}")
        if self.out_dtype not in _RESULTS:
            raise RuntimeError(f"{name}: out_dtype must be one of {_RESULTS}, not {self.out_dtype}")
        if a.dtype in checks.FP8 and (reason := devices.why_no_fp8(a.device)):
            raise RuntimeError(f"{name}: {reason}")
        return [Result(shape, self.out_dtype)]

    def problem(self, device: Device, layouts: Sequence[Layout]) -> Problem:
        a, b, scale_a, scale_b, bias, out = layouts
        if _are_blocks(a, b, scale_a, scale_b):
            operands = Operand(a, ROW_BLOCKS, scale_a), Operand(b, SQUARE_BLOCKS, scale_b)
            value, arithmetic = product(), "ieee"
        else:
            operands = Operand(a), Operand(b)
            value = product() * tensor("scale_a") * tensor("scale_b")
            arithmetic = self.precision or "ieee"
        value = value + tensor("bias") if bias else value
        inputs = {"scale_a": scale_a, "scale_b": scale_b, "bias": bias}
        epilogue = Epilogue.of(formula(value), inputs, [out])
        features = *["bias"] * bool(bias), "scalea", "scaleb"
        return Problem(device, *operands, epilogue, arithmetic=arithmetic, features=features)

    def reference(self, call: Call) -> list[Tensor]:
        checks.no_derivative(self.name, call.tensors)
        a, b, scale_a, scale_b, bias = call.tensors
        if _are_blocks(a, b, scale_a, scale_b):
            k, n = b.shape
            scale_a = scale_a.repeat_interleave(SCALE_BLOCK, 1)[:, :k]
            scale_b = scale_b.repeat_interleave(SCALE_BLOCK, 1)[:, :n]
            scale_b = scale_b.repeat_interleave(SCALE_BLOCK, 0)[:k]
        with torch.autocast(a.device.type, enabled=False):
            result = (a.float() * scale_a) @ (b.float() * scale_b)
        return [(result if bias is None else result + bias).to(self.out_dtype)]

    def dispatch(self, call: Call) -> list[Tensor]:
        routing.check(call, call.tensors)
        return [scaled(*call.tensors, self.out_dtype, self.precision)]


def _kernel(run: operators.Run, *args: Any) -> Tensor:
    *tensors, out_dtype, precision = args
    return run(Call(Scaled("scaled_mm", out_dtype, precision), tuple(tensors)))[0]


def _strategies(
    a: Any, b: Any, scale_a: Any, scale_b: Any, bias: Any, *_: Any
) -> sharding.Strategies:
    from torch.distributed.tensor import Replicate

    scales, addends = [scale_a, scale_b], [] if bias is None else [bias]
    strategies = sharding.independent(a, [b], scales + addends)
    if not _are_blocks(a, b, scale_a, scale_b):
        return strategies + sharding.summed(a, b, scales, addends)
    # A shard of N or K could end inside a block, so only rows are sharded.
    replicated, (result, by_rows), _ = strategies
    by_rows[3] = Replicate()  # scale_b, even if it happens to have M rows.
    return [replicated, (result, by_rows)]


scaled = operators.define(
    "scaled(Tensor a, Tensor b, Tensor scale_a, Tensor scale_b, Tensor? bias, ScalarType out_dtype,"
    " str? precision) -> Tensor",
    kernel=_kernel,
    derivative=partial(operators.no_derivative, "scaled_mm"),
    flops=lambda a, *_, out_shape, **__: operators.flops(a, out_shape),
)
sharding.unregistered[scaled] = _strategies
