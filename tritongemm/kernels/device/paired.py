"""A gated product's two weights as one operand, with no copy.

One TMA descriptor takes the weights for a batch of two, whose stride is the distance between them.
A tile of each then lands side by side in shared memory, and one wide MMA multiplies both. Two
narrow MMAs would each read the tile of a.
"""

from dataclasses import replace

import triton
import triton.language as tl

from tritongemm.kernels.device.epilogue import halves
from tritongemm.kernels.device.tma import Tiles
from tritongemm.spec.layout import Layout
from tritongemm.spec.program import IsBelow

WIDTHS = (64, 128, 256)  # The widths of tile that can hold a pair, since they take one MMA.


def join(first: Tiles, second: Layout) -> tuple[Tiles, IsBelow]:
    """Return one descriptor for both weights, and whether the second comes first in it.

    The weight at the lower address has to be first, since a stride cannot be negative.
    """
    single = first.base
    _, rows, columns = single.block
    if single.shape[0] > 1:  # Stacks of weights keep their batch dimension.
        single = replace(
            single, shape=(1, *single.shape), strides=(*single.strides[:1], *single.strides)
        )
    pair = replace(
        single,
        shape=(2, *single.shape[1:]),
        block=(2, *[1] * (len(single.shape) - 3), rows // 2, columns),
        second_address=second.address,
    )
    return first._replace(base=pair), IsBelow(second.address, single.address)


@triton.jit
def separate(acc: tl.tensor, flipped: tl.tensor) -> tl.tuple:
    """Split a pair's accumulator into the products of b and of the second b, in that order."""
    first, second = halves(acc)
    return tl.where(flipped > 0, second, first), tl.where(flipped > 0, first, second)
