"""A gated product's two weights as one operand, with no copy.

One TMA descriptor takes the weights for a batch of two, whose stride is the distance between them.
A tile of each then lands side by side in shared memory, and one wide MMA multiplies both. Two
narrow MMAs would each read the tile of a.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tritongemm.compat import compiler
from tritongemm.compat.compiler import Tiling
from tritongemm.kernels.epilogue import halves
from tritongemm.problem import Operand

MAX_STRIDE_BYTES = 2**40
WIDTHS = (64, 128, 256)  # Of the tiles that hold a pair: those of one MMA.


def join(
    layout: Operand, tiling: Tiling, gate: Tensor, up: Tensor
) -> tuple[tuple[Tiling, Tensor], float]:
    """The descriptor of the pair, and whether `up` is its first: a stride cannot be negative."""
    distance = up.data_ptr() - gate.data_ptr()
    reachable = 0 < abs(distance) < MAX_STRIDE_BYTES
    if compiler.INTERPRETING and gate.is_cuda:  # It copies each storage to the host.
        reachable &= gate.untyped_storage().data_ptr() == up.untyped_storage().data_ptr()
    if not reachable:
        gate = torch.stack([x.as_strided((layout.span,), (1,)) for x in (gate, up)])
        distance = gate[0].nbytes
    (_, *shape), (_, *strides), (_, rows, columns), tf32 = tiling
    apart = abs(distance) // gate.itemsize
    pair = Tiling((2, *shape), (apart, *strides), (2, rows // 2, columns), tf32)
    # A float, because the integer 1 would be compiled in.
    return (pair, gate if distance > 0 else up), float(distance < 0)


@triton.jit
def separate(acc: tl.tensor, flipped: tl.tensor) -> tl.tuple:
    """The gate's product and up's."""
    first, second = halves(acc)
    return tl.where(flipped > 0, second, first), tl.where(flipped > 0, first, second)
