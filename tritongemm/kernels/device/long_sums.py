"""Long sums: after a bounded number of terms, a second accumulator, the total, takes over the sum.

Tensor cores truncate as they add, so a sum of positive terms falls short in proportion to its
length. The bound depends only on the dtypes, which keeps batch invariance.
"""

import torch
import triton
import triton.language as tl

from tritongemm.spec.config import Config
from tritongemm.spec.problem import Problem
from tritongemm.spec.sizes import ceil_div

ERROR_FOR_A_TERM = 2**-27  # The tensor cores' relative error. An H100's is a little less.
FLOAT32_ERROR = 2**-17  # What a float32 result may lose: under 1e-5.
MAX_ROUNDED_ADDITIONS = 512  # This many float32 additions of equal terms stay under that error.
FLOAT32_STEP = 32  # Terms that the FMA loop sums apart, and then adds as one.
MAX_VALUES_FOR_A_THREAD = 64  # With more, the total and the carry overflow the 255 registers.


def _longest(problem: Problem) -> int | None:
    """Return the most terms that one accumulator may sum, or None if there is no limit.

    A narrow result may lose half as much to the sum as it does to its own rounding.
    """
    is_tf32 = problem.arithmetic == "tf32"
    if problem.dtype == torch.float32 and not is_tf32:
        return MAX_ROUNDED_ADDITIONS * FLOAT32_STEP
    if problem.dtype.itemsize != 2 and not is_tf32:
        return None
    rounded_to = torch.float16 if is_tf32 else problem.rounded_to  # They have the same 11 bits.
    return int(max(torch.finfo(rounded_to).eps / 4, FLOAT32_ERROR) / ERROR_FOR_A_TERM)


def period(problem: Problem, config: Config, longest: int | None = None) -> int | None:
    """Return a kernel's CARRY: the steps between two carries, or None if no sum is that long."""
    longest = longest or _longest(problem)
    if longest is None or ceil_div(problem.k, config.splits) <= longest:
        return None
    return longest // (config.block_k * config.unroll)


def spills(problem: Problem, config: Config) -> bool:
    """Whether a tile needs a total, and has no registers for one."""
    values = config.block_m * config.block_n // config.threads
    return values > MAX_VALUES_FOR_A_THREAD and period(problem, config) is not None


@triton.jit
def is_due(step: tl.tensor, steps: tl.tensor, CARRY: tl.constexpr) -> tl.tensor:
    """Whether to carry after this step.

    The last step never carries, since tiles of different depths would disagree there.
    """
    return ((step + 1) % CARRY == 0) & (step + 1 < steps)


@triton.jit
def carry(total: tl.tensor, acc: tl.tensor) -> tl.tuple:
    """Return the new total and accumulator. As in Kahan's sum, the rounding error stays behind."""
    new = total + acc
    rest = acc - (new - total)
    return new, tl.where(tl.abs(rest) < float("inf"), rest, 0.0)
