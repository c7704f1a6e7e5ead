"""Sums the rows of each token's choices, in the order of its choices, and rounds once."""

import torch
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
MAX_UNROLLED = 8  # The loads of this many choices are in flight together. Few models have more.


@triton.jit
def tritongemm_sum_choices(
    values: rows.Matrix,
    out: rows.Matrix,
    places: tl.tensor,
    scores: tl.tensor,
    count: tl.tensor,
    k: tl.tensor,
    UNROLL: tl.constexpr,
    WIDE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Sum a token's rows among the `count` in `values`, each times its score if there are any."""
    across = tl.cdiv(out.columns, COLUMNS)
    token = tl.program_id(0) // across
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), WIDE)
    overlap.release(PDL)
    overlap.await_inputs(PDL)
    for first in range(0, k, UNROLL):
        terms, factors = (), ()  # type: tuple, tuple
        for offset in tl.static_range(UNROLL):
            choice, exists = token * k + first + offset, first + offset < k
            place = tl.load(places + choice, exists, -1)
            is_present = (place >= 0) & (place < count)
            terms += (rows.load(values, place, columns, is_present),)
            if scores is not None:  # An absent choice's score may be NaN.
                score = widen(tl.load(scores + choice, exists, 0.0), WIDE)
                factors += (tl.where(is_present, score, 0.0),)
        for offset in tl.static_range(UNROLL):
            term = widen(terms[offset], WIDE)
            total += term if scores is None else term * factors[offset]
    rows.store(out, token, columns, total)


def program(
    device: Device, values: Layout, places: Layout, scores: Layout | None, out: Layout
) -> Program:
    """Describe the launch that fills in `out`. All the tensors are contiguous."""
    (tokens, width), k = out.shape, places.shape[-1]
    arguments = {
        "values": rows.matrix(values),
        "out": rows.matrix(out),
        "places": rows.vector(places),
        "scores": rows.vector(scores),
        "count": Integer(values.shape[0]),
        "k": Integer(k),
        "UNROLL": min(k, MAX_UNROLLED),
        "WIDE": tl.float64 if out.dtype == torch.float64 else tl.float32,
        "PDL": overlap.is_available(device),
    }
    blocks = tokens * ceil_div(width, COLUMNS.value)
    return [Launch(tritongemm_sum_choices, arguments, blocks, WARPS)]
