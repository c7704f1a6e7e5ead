"""`grouped_mm`: a product for each group, as the experts of a mixture need."""

from torch import Tensor

from tritongemm.dispatch import routing
from tritongemm.dispatch.product import Product
from tritongemm.dispatch.results import never_decreasing
from tritongemm.runtime.call import Call

GROUPED = Product("grouped_mm", others=("offsets",))


def grouped_mm(mat_a: Tensor, mat_b: Tensor, *, offs: Tensor | None = None) -> Tensor:
    """As `torch.nn.functional.grouped_mm`: a product for each group, in one launch.

    `offs` holds where each group ends: along the rows of a 2-D `mat_a` with a 3-D `mat_b`, the
    columns of a 2-D `mat_b` with a 3-D `mat_a`, or K if both are 2-D. It is read on the device.
    Rows or columns after the last group come out as zeros.
    """
    return routing.run(Call(GROUPED, (mat_a, mat_b, None, never_decreasing(mat_a, mat_b, offs))))
