"""The random operands of a plain product. A case's variant may make them special."""

from collections.abc import Callable

import torch
from torch import Tensor

from perf.measuring.cases import Case
from perf.measuring.device import DEVICE

Pair = tuple[Tensor, Tensor]


def _rbf_kernel(a: Tensor) -> Tensor:
    """Return an RBF kernel of a's shape, so narrow that its tail passes through the subnormals."""
    left, right = (torch.randn(size, 16, device=DEVICE) for size in a.shape)
    return torch.cdist(left, right).square().mul(-2).exp()


def _with_masked_column(a: Tensor) -> Tensor:
    a[:, a.shape[1] // 3] = -torch.inf
    return a


VARIANTS: dict[str, Callable[[Tensor, Tensor], Pair]] = {
    "": lambda a, b: (a, b),
    "softmax": lambda a, b: ((10 * a).softmax(-1), b),
    "RBF": lambda a, b: (_rbf_kernel(a), b),
    "tiny": lambda a, b: (1e-30 * a, b),
    "−∞": lambda a, b: (_with_masked_column(a), b),
    "symmetric": lambda a, b: (a, a.mT),
    "one a": lambda a, b: (a, b),
    "sliced, one b": lambda a, b: (torch.cat([a[:, :1], a], dim=1)[:, 1:], b),
}


def draw(case: Case) -> Pair:
    """Draw a and b in the case's layout. In the variant "one a", the batch shares one a."""

    def random(name: str, rows: int, columns: int, order: str) -> Tensor:
        if order == "T":
            return random(name, columns, rows, "N").mT
        batch = () if case.variant.endswith(f"one {name}") else case.batch
        return torch.randn(*batch, rows, columns, dtype=getattr(torch, case.dtype), device=DEVICE)

    m, n, k = case.shape
    a, b = random("a", m, k, case.layout[0]), random("b", k, n, case.layout[1])
    return VARIANTS[case.variant](a, b)
