"""From stored logits to each token's loss, and in place to the logits' gradient. Any GPU and dtype.

A block takes one token. It reads the row once for its maximum and sum, and again to overwrite it.
"""

from typing import Any

import triton
import triton.language as tl

from tritongemm.compat.interpreter import libdevice
from tritongemm.kernels.device import overlap, rows
from tritongemm.kernels.device.arithmetic import widen
from tritongemm.spec.device import Device
from tritongemm.spec.layout import Layout
from tritongemm.spec.program import Integer, Launch, Number, Program
from tritongemm.spec.sizes import WARP_THREADS

WARPS = 16  # With few blocks on an SM, more of a row is still in L2 for its second reading.
THREADS = tl.constexpr(WARP_THREADS * WARPS)
RUN = tl.constexpr(8)  # Logits that a thread takes at once: one 16-byte load of 16-bit values.


@triton.jit
def _capped(logits: tl.tensor, softcap: tl.tensor, FLOAT: tl.constexpr) -> tl.tuple:
    """Return the logits that the softmax sees and their slope, by a tanh fit for any dtype."""
    logits, slope = widen(logits, FLOAT), 1.0
    if softcap is not None:
        cap = tl.full((1, 1), softcap, tl.float64).to(FLOAT)
        tanh = libdevice.tanh(logits / cap)
        logits, slope = cap * tanh, 1 - tanh * tanh
    return logits, slope


@triton.jit
def tritongemm_softmax(
    logits: rows.Matrix,
    targets: tl.tensor,
    weights: tl.tensor,
    losses: tl.tensor,
    vocabulary: tl.tensor,
    softcap: tl.tensor,
    smoothing: tl.tensor,
    PDL: tl.constexpr,
) -> None:
    """Store a token's loss. With `weights`, the losses' gradients, turn the logits into theirs."""
    FLOAT: tl.constexpr = losses.dtype.element_ty
    token = tl.program_id(0)
    # Each thread keeps a maximum and a sum of its own, so the loop has no barrier.
    offsets = tl.arange(0, THREADS)[:, None] * RUN + tl.arange(0, RUN)[None, :]
    maxima = tl.full((THREADS, 1), rows.LOWEST, FLOAT)
    sums, logit_sums = tl.zeros((THREADS, 1), FLOAT), tl.zeros((THREADS, 1), FLOAT)
    overlap.await_inputs(PDL)
    target = tl.load(targets + token) + tl.zeros((1, 1), tl.int32)
    target_logit = _capped(rows.load(logits, token, target, target >= 0), softcap, FLOAT)[0]
    for start in range(0, vocabulary, THREADS * RUN):
        columns = start + offsets
        values = _capped(rows.load(logits, token, columns), softcap, FLOAT)[0]
        if smoothing is not None:
            logit_sums += tl.sum(tl.where(columns < vocabulary, values, 0), 1, keep_dims=True)
        values = tl.where(columns < vocabulary, values, float("-inf"))
        larger = tl.maximum(maxima, tl.max(values, 1, keep_dims=True))
        sums = sums * tl.exp(maxima - larger) + tl.sum(tl.exp(values - larger), 1, keep_dims=True)
        maxima = larger
    maximum = tl.max(maxima)
    total = tl.sum(sums * tl.exp(maxima - maximum))

    # The wanted distribution has `share` on every class, and `peak` more on the target.
    loss, share, peak = maximum - target_logit, 0.0, 1.0
    if smoothing is not None:
        spread = tl.full((1, 1), smoothing, tl.float64).to(FLOAT)
        share, peak = spread / vocabulary, 1 - spread
        loss = peak * loss + spread * (maximum - tl.sum(logit_sums) / vocabulary)
    tl.store(losses + token + tl.zeros_like(target), tl.where(target < 0, 0, loss + tl.log(total)))

    if weights is not None:
        weight, inverse = tl.load(weights + token), 1 / total
        for start in range(0, logits.columns, THREADS * RUN):
            columns = start + offsets
            values, slope = _capped(rows.load(logits, token, columns), softcap, FLOAT)
            excess = tl.exp(values - maximum) * inverse - share
            gradient = tl.where(columns == target, excess - peak, excess) * (slope * weight)
            counts = (columns < vocabulary) & (target >= 0)
            rows.store(logits, token, columns, tl.where(counts, gradient, 0))


def program(
    device: Device, *, logits: Layout, vocabulary: int, capped: bool, smoothed: bool, **vectors: Any
) -> Program:
    """Describe the launch. The call's numbers are the soft cap and the smoothing."""
    arguments = {
        "logits": rows.matrix(logits),
        **{name: rows.vector(layout) for name, layout in vectors.items()},
        "vocabulary": Integer(vocabulary),
        "softcap": Number(0) if capped else None,
        "smoothing": Number(1) if smoothed else None,
        "PDL": overlap.is_available(device),
    }
    return [Launch(tritongemm_softmax, arguments, blocks=logits.shape[0], warps=WARPS)]
