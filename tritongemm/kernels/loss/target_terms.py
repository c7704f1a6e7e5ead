"""Adds what the targets' columns of the logits' gradient give to the two float32 gradients.

Many tokens may share a target. So they come sorted by it, and the block of each run's first token
sums the whole run, in order: no atomics are needed.
"""

import triton
import triton.language as tl

from tritongemm.kernels.device import overlap, rows
from tritongemm.kernels.device.arithmetic import widen
from tritongemm.spec.device import Device
from tritongemm.spec.layout import Layout
from tritongemm.spec.program import Integer, Launch, Program
from tritongemm.spec.sizes import WARP_HALVES, ceil_div

WARPS = 4
COLUMNS = tl.constexpr(WARPS * WARP_HALVES)  # One load for each thread.
# A run's tokens are summed this many at a time. Most runs are short, but a few have hundreds.
TOKENS = tl.constexpr(8)


@triton.jit
def tritongemm_target_terms(
    input: rows.Matrix,
    weight: rows.Matrix,
    grad_input: rows.Matrix,
    grad_weight: rows.Matrix,
    sorted_targets: tl.tensor,
    order: tl.tensor,
    at_targets: tl.tensor,
    tokens: tl.tensor,
    PDL: tl.constexpr,
) -> None:
    position = tl.program_id(0) % tokens
    columns = tl.program_id(0) // tokens * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    overlap.await_inputs(PDL)
    target = tl.load(sorted_targets + position)
    if target < 0:
        return
    if grad_input is not None:
        token = tl.load(order + position)
        term = tl.load(at_targets + token) * widen(rows.load(weight, target, columns), tl.float32)
        rows.store(grad_input, token, columns, rows.load(grad_input, token, columns) + term)
    if grad_weight is not None:  # noqa: SIM102 (Only this one is decided when compiling.)
        if tl.load(sorted_targets + position - 1, position > 0, -1) != target:
            total = rows.load(grad_weight, target, columns)
            while tl.load(sorted_targets + position, position < tokens, -1) == target:
                run = position + tl.arange(0, TOKENS)[:, None]
                in_run = tl.load(sorted_targets + run, run < tokens, -1) == target
                members = tl.load(order + run, run < tokens, 0)
                x = widen(rows.load(input, members, columns, in_run), tl.float32)
                total += tl.sum(tl.load(at_targets + members, in_run, 0.0) * x, 0, keep_dims=True)
                position += TOKENS
            rows.store(grad_weight, target, columns, total)


def program(
    device: Device,
    *,
    input: Layout,
    weight: Layout,
    grad_input: Layout | None,
    grad_weight: Layout | None,
    **vectors: Layout,
) -> Program:
    tokens, width = input.shape
    arguments = {
        "input": rows.matrix(input),
        "weight": rows.matrix(weight),
        "grad_input": rows.matrix(grad_input),
        "grad_weight": rows.matrix(grad_weight),
        **{name: rows.vector(layout) for name, layout in vectors.items()},
        "tokens": Integer(tokens),
        "PDL": overlap.is_available(device),
    }
    blocks = tokens * ceil_div(width, COLUMNS.value)
    return [Launch(tritongemm_target_terms, arguments, blocks, WARPS)]
