"""The launches before and after the product whose epilogue takes the softmax's exponentials.

A softmax subtracts its row's maximum, which no tile knows. But bf16 has float32's range, so any
logit near the maximum will do, and the target's is known beforehand.

1. `target_logits` computes that one logit for each token.
2. The product, in `loss/exponentials.py`, stores exp(logit - shift), and for each strip of a row
   its shift and its sum. The shift is the target's logit, unless the strip holds one far above it.
3. `normalise` adds up the sums. It passes over a row only if its strips' shifts differ, or if the
   caller cannot take the division by the sum, and the target's column, as separate vectors.
"""

import triton
import triton.language as tl

from tritongemm.kernels.device import elementwise, overlap, rows
from tritongemm.kernels.device.arithmetic import widen
from tritongemm.spec.device import Device
from tritongemm.spec.layout import Layout
from tritongemm.spec.program import Integer, Launch, Number, Program
from tritongemm.spec.sizes import WARP_HALVES, next_power_of_2

STRIP = tl.constexpr(128)  # The columns that share a shift. They are one part of the epilogue.
ROW_WARPS = 4  # Each block takes one token.
RUN = tl.constexpr(ROW_WARPS * WARP_HALVES)  # One load for each thread.
STRIPS_AT_ONCE = tl.constexpr(32)  # Four such loads, which keeps DRAM busy.


@triton.jit
def _capped(logits: tl.tensor, softcap: tl.tensor) -> tl.tuple:
    """Return the logits that the softmax sees and their slope, by the product's own tanh."""
    slope = 1.0
    if softcap is not None:
        cap = tl.full((), softcap, tl.float64).to(tl.float32)
        tanh = elementwise.tanh(logits * (1 / cap))
        logits, slope = cap * tanh, 1 - tanh * tanh
    return logits, slope


@triton.jit
def tritongemm_target_logits(
    input: rows.Matrix,
    weight: rows.Matrix,
    bias: tl.tensor,
    targets: tl.tensor,
    target_logits: tl.tensor,
    PDL: tl.constexpr,
) -> None:
    """Store each target's logit, before any cap. An ignored token gets its first logit."""
    token = tl.program_id(0)
    overlap.await_inputs(PDL)
    target = tl.maximum(tl.load(targets + token), 0)
    sums = tl.zeros((RUN,), tl.float32)
    for start in range(0, input.columns, RUN):
        columns = start + tl.arange(0, RUN)
        x, w = rows.load(input, token, columns), rows.load(weight, target, columns)
        sums += widen(x, tl.float32) * widen(w, tl.float32)
    logit = tl.sum(sums)
    if bias is not None:
        logit += widen(tl.load(bias + target), tl.float32)
    tl.store(target_logits + token, logit)


@triton.jit
def tritongemm_normalise(
    values: rows.Matrix,
    shifts: rows.Matrix,
    sums: rows.Matrix,
    targets: tl.tensor,
    target_logits: tl.tensor,
    weights: tl.tensor,
    losses: tl.tensor,
    scales: tl.tensor,
    at_targets: tl.tensor,
    strips: tl.tensor,
    softcap: tl.tensor,
    STRIPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Store each token's loss, and finish the gradient of its logits.

    That gradient is `scales` times `values`, with `at_targets` in the targets' columns. Without
    those two vectors, `values` is rescaled into the gradient itself.
    """
    token, strip = tl.program_id(0), tl.arange(0, STRIPS)
    at_token = token + tl.zeros((1, 1), tl.int32)  # The interpreter cannot broadcast a scalar mask.
    overlap.await_inputs(PDL)
    target = tl.load(targets + at_token)
    target_logit, slope = _capped(tl.load(target_logits + at_token), softcap)
    inside = strip < strips
    strip_shifts = tl.where(inside, rows.load(shifts, strip, token, inside), rows.LOWEST)
    shift = tl.max(strip_shifts)
    others = tl.sum(rows.load(sums, strip, token, inside) * tl.exp(strip_shifts - shift))
    total = others + tl.exp(target_logit - shift)
    tl.store(losses + at_token, tl.where(target < 0, 0, tl.log(total) + (shift - target_logit)))

    if values is not None:
        scale = tl.where(target < 0, 0, tl.load(weights + at_token) / total)
        at_target = -others * scale * slope  # Its probability less 1, with no cancellation.
        if scales is None:
            _rescale(values, shifts, strips, token, shift, scale, target, at_target)
        else:
            tl.store(scales + at_token, scale)
            tl.store(at_targets + at_token, at_target)
            if tl.min(tl.where(inside, strip_shifts, shift)) < shift:
                _rescale(values, shifts, strips, token, shift, 1.0, target, 0.0)


@triton.jit
def _rescale(
    values: rows.Matrix,
    shifts: rows.Matrix,
    strips: tl.tensor,
    token: tl.tensor,
    shift: tl.tensor,
    scale: tl.tensor,
    target: tl.tensor,
    at_target: tl.tensor,
) -> None:
    """Bring a row to one shift, multiply it by `scale`, and fill in the target's column."""
    for first in range(0, strips, STRIPS_AT_ONCE):
        strip = first + tl.arange(0, STRIPS_AT_ONCE)[:, None]
        columns = strip * STRIP + tl.arange(0, STRIP)[None, :]
        factor = tl.exp(rows.load(shifts, strip, token, strip < strips) - shift) * scale
        scaled = widen(rows.load(values, token, columns), tl.float32) * factor
        rows.store(values, token, columns, tl.where(columns == target, at_target, scaled))


def target_logits_program(
    device: Device, *, input: Layout, weight: Layout, **vectors: Layout | None
) -> Program:
    arguments = {
        "input": rows.matrix(input),
        "weight": rows.matrix(weight),
        **{name: rows.vector(layout) for name, layout in vectors.items()},
        "PDL": overlap.is_available(device),
    }
    return [Launch(tritongemm_target_logits, arguments, input.shape[0], ROW_WARPS)]


def normalise_program(
    device: Device,
    *,
    shifts: Layout,
    sums: Layout,
    values: Layout | None,
    capped: bool,
    **vectors: Layout | None,
) -> Program:
    """Describe the launch of `tritongemm_normalise`.

    `shifts` and `sums` have a row for each strip. Without `values`, only the losses are computed.
    """
    strips, tokens = shifts.shape
    arguments = {
        "values": rows.matrix(values),
        "shifts": rows.matrix(shifts),
        "sums": rows.matrix(sums),
        **{name: rows.vector(layout) for name, layout in vectors.items()},
        "strips": Integer(strips),
        "softcap": Number(0) if capped else None,
        "STRIPS": next_power_of_2(strips),
        "PDL": overlap.is_available(device),
    }
    return [Launch(tritongemm_normalise, arguments, tokens, ROW_WARPS)]
