"""Units of the hardware, and arithmetic on sizes."""

import math
from collections.abc import Sequence

import torch

VECTOR_BYTES = 16  # The widest load, and the alignment that TMA demands.
LINE_BYTES = 128  # The size of a cache line.
ALLOCATION_BYTES = 512  # torch's allocator starts each block at a multiple of this.
WARP_THREADS = 32
WARP_HALVES = WARP_THREADS * VECTOR_BYTES // 2  # The 16-bit values in a warp's widest load.
MMA_ROWS = 64  # One warp group's MMA instruction computes so many rows.
MAX_INDEX = 2**31 - 2**20  # Rows, columns and tiles are counted in 32 bits, rounded up to a tile.


def ceil_div(x: int, y: int) -> int:
    return -(-x // y)


def round_up(x: int, multiple: int) -> int:
    return ceil_div(x, multiple) * multiple


def next_power_of_2(x: int) -> int:
    return 1 << max(x - 1, 0).bit_length()


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
