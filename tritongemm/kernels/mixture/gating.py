"""The backward pass between the experts' two products, with a block for each choice.

The second product's result is never saved. A score's gradient is its dot product with the result's
gradient, which equals that of the gate's output with the gradient that reaches the gate.
"""

import math

import torch
import triton
import triton.language as tl

from tritongemm.kernels.device import elementwise, overlap, rows
from tritongemm.kernels.device.arithmetic import narrow, widen
from tritongemm.spec.device import Device
from tritongemm.spec.formula import Formula
from tritongemm.spec.layout import Layout
from tritongemm.spec.program import Integer, Launch, Number, Program
from tritongemm.spec.sizes import WARP_HALVES

WARPS = 4
COLUMNS = tl.constexpr(WARPS * WARP_HALVES)  # One load for each thread.


@triton.jit
def tritongemm_gate_gradients(
    grad_hidden: rows.Matrix,
    heads: tl.tuple,
    grad_heads: rows.Matrix,
    scored_hidden: rows.Matrix,
    places: tl.tensor,
    scores: tl.tensor,
    grad_scores: tl.tensor,
    numbers: tl.tuple,
    count: tl.tensor,
    FORMULA: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    WIDE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Store the gradients of one choice's score and heads, and the gate's output times that score.

    `grad_hidden` does not include the scores yet. `grad_heads` and `scored_hidden` may each be
    None.
    """
    choice, total = tl.program_id(0), tl.zeros((1, COLUMNS), WIDE)
    overlap.await_inputs(PDL)
    place, score = tl.load(places + choice), widen(tl.load(scores + choice), WIDE)
    width = tl.where((place >= 0) & (place < count), grad_hidden.columns, 0)
    for start in range(0, width, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)[None, :]
        inside = columns < grad_hidden.columns
        change = widen(rows.load(grad_hidden, place, columns), WIDE)
        tiles = (change * score,)  # type: tuple
        for index in tl.static_range(len(heads)):
            tiles += (widen(rows.load(heads[index], place, columns), WIDE),)
        results = FORMULA(tiles, (), numbers, ())
        hidden = tl.broadcast_to(results[0], (1, COLUMNS))
        total += tl.where(inside, hidden * change, 0.0).to(WIDE)
        if scored_hidden is not None:
            rows.store(scored_hidden, place, columns, hidden * score)
        if grad_heads is not None:
            first = tl.broadcast_to(results[1], (1, COLUMNS))
            if len(heads) == 2:
                second = tl.broadcast_to(results[2], (1, COLUMNS))
            if INTERLEAVED:
                pairs = 2 * start + tl.arange(0, 2 * COLUMNS)[None, :]
                rows.store(grad_heads, place, pairs, tl.interleave(first, second))
            else:
                rows.store(grad_heads, place, columns, first, inside)
                if len(heads) == 2:
                    rows.store(grad_heads, place, grad_hidden.columns + columns, second)
    tl.store(grad_scores + choice, narrow(tl.sum(total), grad_scores.dtype.element_ty))


def program(
    device: Device,
    formula: Formula,
    *,
    grad_hidden: Layout,
    heads: list[Layout],
    grad_heads: Layout | None,
    scored_hidden: Layout | None,
    interleaved: bool,
    **vectors: Layout,
) -> Program:
    """Describe the launch. All the tensors are contiguous.

    The formula's products are the gradient of the gate's output, and then the heads. Its outputs
    are the gate's output, and then the gradient of each head.
    """
    is_wide, count = grad_hidden.dtype == torch.float64, grad_hidden.shape[0]
    style = elementwise.Style(is_wide, is_rough=grad_hidden.dtype == torch.bfloat16)
    arguments = {
        "grad_hidden": rows.matrix(grad_hidden),
        "heads": tuple(map(rows.matrix, heads)),
        "grad_heads": rows.matrix(grad_heads),
        "scored_hidden": rows.matrix(scored_hidden),
        **{name: rows.vector(layout) for name, layout in vectors.items()},
        "numbers": tuple(map(Number, range(formula.numbers))),
        "count": Integer(count),
        # With no vector to read, all its steps are in the late half.
        "FORMULA": elementwise.functions(formula, 1 + len(heads), (), style).late,
        "INTERLEAVED": interleaved,
        "WIDE": tl.float64 if is_wide else tl.float32,
        "PDL": overlap.is_available(device),
    }
    return [Launch(tritongemm_gate_gradients, arguments, math.prod(vectors["places"].shape), WARPS)]
