"""Computes results in float64, and measures how far a provider's are from them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from perf.measuring.rows import Row, verdict

# How many rows of a large product are computed in float64 at once. With a vocabulary for its
# columns, such a chunk takes about 0.6 GB.
EXACT_ROWS = 512
SAMPLED_ROWS = 256  # With a million columns, this many rows take 2 GB in float64.
EXACT_COLUMNS = 2**16  # How many of a sample's columns are converted to float64 at once.


def reference(a: Tensor, b: Tensor, tf32: bool) -> tuple[Tensor, Tensor]:
    """Return the product in float64, and how far each element of a right result may be from it.

    That is one rounding of the result, plus the usual bound on a float32 sum of K products.
    """
    summing = torch.finfo(torch.promote_types(a.dtype, torch.float32)).eps * (a.shape[-1] + 2)
    summing += tf32 * 2**-10  # Both factors of each product are rounded to 11 bits.
    number = torch.finfo(a.dtype)
    a, b = (x.to(torch.promote_types(x.dtype, torch.float64)) for x in (a, b))
    exact = a @ b
    rounding = number.eps / 2 * (exact.abs() + number.smallest_normal)
    return exact, rounding + summing * (a.abs() @ b.abs())


def check(result: Tensor, exact: Tensor, bound: Tensor) -> Row:
    """Return a product's errors, and whether it is within the bound that `reference` gave."""
    error = (result - exact).abs().masked_fill_(result == exact, 0)  # Two infinities may be equal.
    return {
        "max error": error.max().item(),
        **verdict(((error <= bound) & error.isfinite()).all()),
        "rel. error": (error.norm() / exact.norm()).item(),
    }


def within(error: Tensor, tolerance: float) -> Row:
    """Return the part of a row that gives an error and its verdict. An error of NaN fails."""
    return {"max error": error.item(), **verdict(error <= tolerance)}


def several(result: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Return a call's results as a tuple, even if there is only one."""
    return result if isinstance(result, tuple) else (result,)


def element_error(results: Sequence[Tensor], rights: Sequence[Tensor]) -> Tensor:
    """Return the worst error of any element, relative to the largest element of its tensor."""
    pairs = zip(results, rights, strict=True)
    return torch.stack([(x - right).abs().max() / right.abs().max() for x, right in pairs]).max()


def norm_error(results: Sequence[Tensor], rights: Sequence[Tensor]) -> Tensor:
    """Return the norm of the error relative to the right result's, for the worst of the results."""
    pairs = zip(results, rights, strict=True)
    return torch.stack([(x - right).norm() / right.norm() for x, right in pairs]).max()


def ranking_error(indices: Tensor, scores: Tensor, count: int) -> Tensor:
    """Return how far the scores at `indices` are from the `count` best of each row, in order.

    Scores are compared, and not indices, so either side of a near-tie is nearly right. The error is
    infinite if a row has too few or too many indices, a repeated one, or one that is out of range.
    """
    has_repeats = (indices.sort().values.diff() == 0).any()
    is_outside = (indices < 0) | (indices >= scores.shape[1])
    if indices.shape != (len(scores), count) or has_repeats or is_outside.any():
        return scores.new_tensor(torch.inf)
    return (scores.gather(1, indices.long()) - scores.topk(count).values).abs().max()


def sampled_product(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Return evenly spaced row numbers, and those rows of `a @ b.T` in float64."""
    rows = torch.linspace(0, len(a) - 1, min(len(a), SAMPLED_ROWS), dtype=torch.float64)
    rows = rows.round().long().to(a.device)
    sample = a[rows].double()
    return rows, torch.cat([sample @ chunk.double().T for chunk in b.split(EXACT_COLUMNS)], dim=1)


def exact_gradients(
    share: Callable[[Tensor, Tensor, slice], Tensor], a: Tensor, b: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Compute a loss and its gradients for `a` and `b` in float64, a chunk of rows at a time.

    `share(a, b, rows)` is what those rows of `a` add to the loss. The gradients are returned in
    float32, since they stay in memory while the providers run.
    """
    a, b = (x.detach().double().requires_grad_() for x in (a, b))
    total = a.new_zeros(())
    for start in range(0, len(a), EXACT_ROWS):
        part = share(a, b, slice(start, start + EXACT_ROWS))
        part.backward()
        total += part.detach()
    assert a.grad is not None and b.grad is not None
    return total, a.grad.float(), b.grad.float()
