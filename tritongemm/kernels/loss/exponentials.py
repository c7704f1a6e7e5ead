"""The logits' product with the softmax's exponentials in its epilogue: bf16 on sm_90.

A softmax subtracts its row's maximum, which no tile knows. But bf16 has float32's range, so any
logit near the maximum will do, and the target's is known beforehand. There are three launches:

1. `target_logits` computes that one logit for each token.
2. `exponentials` stores exp(logit - shift), and for each strip of a row its shift and its sum. The
   shift is the target's logit, unless the strip holds one far above it.
3. `normalise` adds up the sums. It passes over a row only if its strips' shifts differ, or if the
   caller cannot take the division by the sum, and the target's column, as separate vectors.
"""

from typing import Any

import triton
import triton.language as tl

from tritongemm.kernels.device import arithmetic, elementwise, epilogue, overlap, tiles, tma
from tritongemm.kernels.device.arithmetic import narrow, widen
from tritongemm.kernels.loss import rows
from tritongemm.spec.device import Device
from tritongemm.spec.layout import Layout
from tritongemm.spec.program import Integer, Launch, Number, Program
from tritongemm.spec.sizes import WARP_THREADS, ceil_div, next_power_of_2

ARCH = 90
# The largest tile that its registers hold, and as many stages as its shared memory does. Two blocks
# of half the size could hide each other's epilogues, but they load more, and were no faster.
BLOCK_M, BLOCK_N, BLOCK_K = tl.constexpr(128), tl.constexpr(256), tl.constexpr(64)
STAGES, WARPS = 4, 8
STRIP = tl.constexpr(BLOCK_N.value // 2)  # Storing in halves leaves room for the fourth stage.
# How far a logit may be above its shift. e⁴⁰ is 2⁵⁸, which leaves half of float32's range for the
# sums and products that follow. Only a token whose loss is over 40 has such a logit.
HEADROOM = tl.constexpr(40.0)
LOG2_E = tl.constexpr(1.4426950408889634)

ROW_WARPS = 4  # Of the two kernels that take one token at a time.
RUN = tl.constexpr(WARP_THREADS * ROW_WARPS * 8)  # Values in one 16-byte load of each thread.
STRIPS_AT_ONCE = tl.constexpr(32)  # Four such loads, which keeps DRAM busy.


@triton.jit
def _capped(logits: tl.tensor, softcap: tl.tensor) -> tl.tuple:
    """The logits that the softmax sees, and their slope."""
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
    """Before any cap. An ignored token gets its first logit."""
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
def tritongemm_exponentials(
    input: tma.Tiles,
    weight: tma.Tiles,
    bias: tl.tensor,
    targets: tl.tensor,
    target_logits: tl.tensor,
    values: tma.Tiles,
    shifts: rows.Matrix,
    sums: rows.Matrix,
    tokens: tl.tensor,
    vocabulary: tl.tensor,
    steps: tl.tensor,
    softcap: tl.tensor,
    RAGGED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The target is left out of the sums, and is 0 in `values`, which include the cap's slope.

    The tensor cores idle during the epilogue, so it masks the edge only if a strip is RAGGED.
    """
    overlap.await_inputs(PDL)
    count = tl.cdiv(tokens, BLOCK_M) * tl.cdiv(vocabulary, BLOCK_N)
    for index in tl.range(tl.program_id(0), count, tl.num_programs(0), flatten=True):
        _, row, column = tiles.locate(index, tokens, vocabulary, BLOCK_M, BLOCK_N)
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        tl.assume(steps > 0)
        for step in range(steps):
            x = tma.load(input, 0, row, step * BLOCK_K)
            w = tma.load(weight, 0, step * BLOCK_K, column)
            acc = arithmetic.multiply(x, w, acc)

        token = row + tl.arange(0, BLOCK_M)
        target = tl.load(targets + token, token < tokens, 0)
        target_logit, _ = _capped(tl.load(target_logits + token, token < tokens, 0.0), softcap)
        for half in tl.static_range(2):
            logits, start = epilogue.halves(acc)[half], column + half * STRIP
            offsets = tl.arange(0, STRIP)
            inside = offsets < vocabulary - start
            if bias is not None:
                logits += widen(tl.load(bias + start + offsets, inside, 0.0), tl.float32)[None, :]
            logits, slope = _capped(logits, softcap)
            if RAGGED:
                logits = tl.where(inside[None, :], logits, float("-inf"))
            shift = tl.maximum(tl.maximum(target_logit, rows.LOWEST), tl.max(logits, 1) - HEADROOM)
            powers = elementwise.quick_exp2((logits - shift[:, None]) * LOG2_E)
            powers = tl.where(offsets[None, :] == (target - start)[:, None], 0.0, powers)
            if values is not None:
                tma.store(values, 0, row, start, 0, narrow(powers * slope, tl.bfloat16))
            strip = tl.full((BLOCK_M,), start // STRIP, tl.int32)
            rows.store(shifts, token, strip, shift, token < tokens)
            rows.store(sums, token, strip, tl.sum(powers, 1), token < tokens)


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
    softcap: tl.tensor,
    STRIPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The logits' gradient is `scales` times `values`, and `at_targets` in the targets' columns.

    Without those two, `values` become the gradient itself.
    """
    token, strip = tl.program_id(0), tl.arange(0, STRIPS)
    at_token = token + tl.zeros((1, 1), tl.int32)  # The interpreter cannot broadcast a scalar mask.
    overlap.await_inputs(PDL)
    target = tl.load(targets + at_token)
    target_logit, slope = _capped(tl.load(target_logits + at_token), softcap)
    inside = strip < shifts.columns
    strip_shifts = tl.where(inside, rows.load(shifts, token, strip), rows.LOWEST)
    shift = tl.max(strip_shifts)
    others = tl.sum(rows.load(sums, token, strip) * tl.exp(strip_shifts - shift))
    total = others + tl.exp(target_logit - shift)
    tl.store(losses + at_token, tl.where(target < 0, 0, tl.log(total) + (shift - target_logit)))

    if values is not None:
        scale = tl.where(target < 0, 0, tl.load(weights + at_token) / total)
        at_target = -others * scale * slope  # Its probability less 1, with no cancellation.
        if scales is None:
            _rescale(values, shifts, token, shift, scale, target, at_target)
        else:
            tl.store(scales + at_token, scale)
            tl.store(at_targets + at_token, at_target)
            if tl.min(tl.where(inside, strip_shifts, shift)) < shift:
                _rescale(values, shifts, token, shift, 1.0, target, 0.0)


@triton.jit
def _rescale(
    values: rows.Matrix,
    shifts: rows.Matrix,
    token: tl.tensor,
    shift: tl.tensor,
    scale: tl.tensor,
    target: tl.tensor,
    at_target: tl.tensor,
) -> None:
    """Bring a row to one shift, multiply it by `scale`, and fill in the target's column."""
    for first in range(0, shifts.columns, STRIPS_AT_ONCE):
        strip = first + tl.arange(0, STRIPS_AT_ONCE)[:, None]
        columns = strip * STRIP + tl.arange(0, STRIP)[None, :]
        factor = tl.exp(rows.load(shifts, token, strip) - shift) * scale
        scaled = widen(rows.load(values, token, columns), tl.float32) * factor
        rows.store(values, token, columns, tl.where(columns == target, at_target, scaled))


def program(
    device: Device,
    *,
    input: Layout,
    weight: Layout,
    values: Layout | None,
    shifts: Layout,
    sums: Layout,
    vocabulary: int,
    capped: bool,
    **vectors: Layout | None,
) -> Program:
    """`shifts` and `sums` have a column for each strip. Without `values` there are only losses."""
    (tokens, width), m, n, k = input.shape, BLOCK_M.value, BLOCK_N.value, BLOCK_K.value
    by_row: dict[str, Any] = {
        **{name: rows.vector(layout) for name, layout in vectors.items()},
        "input": rows.matrix(input),
        "weight": rows.matrix(weight),
        "values": rows.matrix(values),
        "shifts": rows.matrix(shifts),
        "sums": rows.matrix(sums),
        "softcap": Number(0) if capped else None,
        "STRIPS": next_power_of_2(shifts.shape[1]),
        "PDL": overlap.is_available(device),
    }
    by_tile = by_row | {
        "input": tma.tiles(input.unsqueezed(-3), m, k),
        "weight": tma.tiles(weight.transposed().unsqueezed(-3), k, n),
        "values": values and tma.tiles(values.unsqueezed(-3), m, STRIP.value),
        "tokens": Integer(tokens),
        "vocabulary": Integer(vocabulary),
        "steps": Integer(ceil_div(width, k)),
        "RAGGED": vocabulary % STRIP.value != 0,
    }
    resident = min(ceil_div(tokens, m) * ceil_div(vocabulary, n), device.sms)

    def launch(function: Any, given: dict[str, Any], **grid: int) -> Launch:
        return Launch(function, {name: given[name] for name in function.arg_names}, **grid)

    return [
        launch(tritongemm_target_logits, by_row, blocks=tokens, warps=ROW_WARPS),
        launch(tritongemm_exponentials, by_tile, blocks=resident, warps=WARPS, stages=STAGES),
        launch(tritongemm_normalise, by_row, blocks=tokens, warps=ROW_WARPS),
    ]
