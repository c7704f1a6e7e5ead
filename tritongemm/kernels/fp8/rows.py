"""Rounding by rows alone, which takes one launch and reads DRAM once."""

import math

import triton
import triton.language as tl

from tritongemm.kernels.device import overlap, pointers
from tritongemm.kernels.fp8 import rounding
from tritongemm.spec.device import Device
from tritongemm.spec.layout import Layout
from tritongemm.spec.program import Launch
from tritongemm.spec.sizes import WARP_THREADS

THREAD_VALUES = 16  # This many make one run of a quantised weight's order, and one store of codes.
# A longer row gets eight warps in place of four. Fewer rows are then open at once, so the second
# read still finds them in the cache.
SHORT_ROW = 4096


@triton.jit
def tritongemm_fp8_rows(
    source: rounding.Source,
    codes: pointers.View,
    scales: tl.tensor,
    BLOCK: tl.constexpr,
    IN_PACKED_ORDER: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Round one row in each block. The row is read twice, the second time from a cache."""
    matrix, row = tl.program_id(0) // source.rows, tl.program_id(0) % source.rows
    overlap.await_inputs(PDL)
    largest = tl.zeros((1, BLOCK), tl.float32)
    for column in range(0, source.columns, BLOCK):
        x = rounding.load(source, matrix, row, column, 1, BLOCK)[0]
        largest = tl.maximum(largest, tl.abs(x))
    scale = rounding.scale_for(tl.max(largest))
    tl.store(scales + tl.program_id(0), scale)
    inverse = rounding.inverse(scale)
    overlap.release(PDL)
    for column in range(0, source.columns, BLOCK):
        x = rounding.load(source, matrix, row, column, 1, BLOCK)[0]
        if IN_PACKED_ORDER:
            x = x.reshape(BLOCK // 16, 2, 8).permute(0, 2, 1).reshape(1, BLOCK)
        pointers.store(codes, matrix, row, column, rounding.codes(x, inverse))


def launch(
    device: Device,
    source: rounding.Source,
    codes: Layout,
    scales: Layout,
    *,
    in_packed_order: bool = False,
) -> Launch:
    """Describe the launch that rounds a matrix, or a batch of them.

    With `in_packed_order`, each row's codes are in the order of a quantised weight's K.
    """
    warps = 4 if codes.shape[-1] <= SHORT_ROW else 8
    arguments = {
        "source": source,
        "codes": pointers.view(codes),
        "scales": pointers.pointer(scales),
        "BLOCK": warps * WARP_THREADS * THREAD_VALUES,
        "IN_PACKED_ORDER": in_packed_order,
        "PDL": overlap.is_available(device),
    }
    return Launch(tritongemm_fp8_rows, arguments, math.prod(codes.shape[:-1]), warps)
