"""The `reductions` suite: products that are reduced at once, so that they need not be stored.

A case's mode names what is computed. The second operand is always the transpose of a row-major
(N, K) matrix, as a set of points or a weight is.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import tritongemm
from perf.measuring import checking, large
from perf.measuring.cases import Case, Suite
from perf.measuring.device import ON_GPU
from perf.measuring.inputs import random
from perf.measuring.large import Workload
from perf.measuring.layers import Function, compiled, with_backward
from perf.measuring.rows import EAGER, OURS
from perf.measuring.runner import Jobs, Run
from perf.measuring.timing import Call
from perf.suites import loss

FLASHLIB = "FlashLib"
# A peer that rounds the product to bf16 moves each element by up to 2⁻⁸ of the largest, and so may
# swap two that are 2⁻⁷ apart. This leaves as much again for the rounding of its results.
TOLERANCE = 2**-6
# Of each gradient's norm. A softmax turns the same rounding into errors of over 1% in its weights.
GRADIENT_TOLERANCE = 2**-5
# The standard deviation of what goes into a logsumexp. A few columns then dominate each row, so
# that losing one shows. At a width of 768 it makes the contrastive scale 97, near CLIP's 100.
SPREAD = 3.5
# The entropy changes far less with the logits than a log-probability does. Its gradient is weighted
# by this much more, or a backward pass that left it out would pass the check.
ENTROPY_WEIGHT = 8


def jobs(suite: Suite, run: Run) -> Jobs:
    has_flashlib = run.finds("flashlib", needed_by=FLASHLIB) and ON_GPU
    workloads: dict[str | None, Callable[[Case], Workload]] = {
        "argmin": _argmin,
        "logsumexp": _logsumexp,
        "top 10": partial(_top, count=10, with_flashlib=has_flashlib),
        "top 100": partial(_top, count=100, with_flashlib=has_flashlib),
        "contrastive": _contrastive,
        "log-probs": _log_probs,
    }
    return large.jobs(suite, run, lambda case: workloads[case.mode](case))


def _calls(function: Function, a: Tensor, b: Tensor, *args: Any) -> dict[str, Call]:
    """Return each provider's call of `function(a @ b.T, *args)`."""

    def eager(a: Tensor, b: Tensor, *args: Any) -> Any:
        return function(a @ b, *args)

    providers = {EAGER: eager, **compiled(eager), OURS: tritongemm.epilogue(function)}
    return {name: partial(provider, a, b.T, *args) for name, provider in providers.items()}


def _unit_rows(rows: int, width: int) -> Tensor:
    return F.normalize(random(rows, width).float()).bfloat16()


def _argmin(case: Case) -> Workload:
    """Find each point's nearest centre, as a step of k-means does."""
    m, n, k = case.shape
    points, centres = random(m, k), random(n, k)
    norms = centres.float().square().sum(-1)
    rows, exact = checking.sampled_product(points, centres)

    def nearest(product: Tensor, norms: Tensor) -> Tensor:
        return (norms - 2 * product).argmin(-1)

    def error(indices: Tensor) -> Tensor:
        closeness = exact - norms / 2  # The nearest centre has the most.
        return checking.ranking_error(indices[rows, None], closeness, count=1) / exact.abs().max()

    return Workload(_calls(nearest, points, centres, norms), error, TOLERANCE)


def _logsumexp(case: Case) -> Workload:
    m, n, k = case.shape
    a, b = random(m, k), random(n, k, scale=SPREAD * k**-0.5)
    rows, exact = checking.sampled_product(a, b)
    right = exact.logsumexp(-1)

    def logsumexp(product: Tensor) -> Tensor:
        return product.logsumexp(-1)

    def error(result: Tensor) -> Tensor:
        return checking.element_error([result[rows]], [right])

    return Workload(_calls(logsumexp, a, b), error, TOLERANCE)


def _top(case: Case, count: int, with_flashlib: bool) -> Workload:
    """Find the `count` keys that are most like each query.

    The rows have unit norms, so that FlashLib, which ranks by distance, finds the same ones.
    """
    m, n, k = case.shape
    queries, keys = _unit_rows(m, k), _unit_rows(n, k)
    rows, exact = checking.sampled_product(queries, keys)

    def top(product: Tensor) -> tuple[Tensor, Tensor]:
        return product.topk(count)

    def error(result: tuple[Tensor, Tensor]) -> Tensor:
        values, indices = result
        of_values = (values[rows] - exact.topk(count).values).abs().max()
        of_indices = checking.ranking_error(indices[rows], exact, count)
        return torch.maximum(of_values, of_indices) / exact.abs().max()

    calls = _calls(top, queries, keys)
    if with_flashlib:
        calls[FLASHLIB] = partial(_flashlib_top, queries, keys, count)
    return Workload(calls, error, TOLERANCE)


def _flashlib_top(queries: Tensor, keys: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Search with FlashLib, and turn its squared distances between unit vectors into products."""
    from flashlib import flash_knn

    distances, indices = flash_knn(queries, keys, count)
    return 1 - distances / 2, indices


def _contrastive(case: Case) -> Workload:
    """Compute CLIP's symmetric loss, in which row i of x belongs with row i of y, with backward."""
    pairs, _, width = case.shape
    x, y = _unit_rows(pairs, width), _unit_rows(pairs, width)
    scale = SPREAD * width**0.5

    def both_ways(product: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        logits = product * scale
        return logits.logsumexp(-1), logits.logsumexp(-2)

    def in_torch(a: Tensor, b: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        return both_ways(loss.widened(a @ b), scale)

    def symmetric_loss(normalizers: Function, x: Tensor, y: Tensor) -> Tensor:
        of_rows, of_columns = normalizers(x, y.T, scale)
        matches = (x * y).sum(-1).float() * scale
        return ((of_rows.float() + of_columns.float()) / 2 - matches).mean()

    def share(x: Tensor, y: Tensor, rows: slice) -> Tensor:
        of_rows, of_columns = ((a[rows] @ b.T * scale).logsumexp(-1) for a, b in ((x, y), (y, x)))
        matches = (x[rows] * y[rows]).sum(-1) * scale
        return ((of_rows + of_columns) / 2 - matches).sum() / pairs

    def eager(x: Tensor, y: Tensor) -> Tensor:
        return symmetric_loss(in_torch, x, y)

    ours = partial(symmetric_loss, tritongemm.epilogue(both_ways))
    providers: dict[str, Function] = {EAGER: eager, **compiled(eager), OURS: ours}
    return Workload(
        calls={name: partial(with_backward, f, None, x, y) for name, f in providers.items()},
        error=partial(checking.norm_error, rights=checking.exact_gradients(share, x, y)),
        tolerance=GRADIENT_TOLERANCE,
        products=3,
    )


def _eager_log_probs(input: Tensor, weight: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Return the log-probability of each token's target, and the entropy of its distribution."""
    log_probs = loss.widened(F.linear(input, weight)).log_softmax(-1)
    return log_probs.gather(-1, target[:, None])[:, 0], -(log_probs.exp() * log_probs).sum(-1)


def _four_products(head: loss.Head, grad_logits: Tensor) -> tuple[Tensor, ...]:
    """Compute the logits twice, as a backward pass that has not kept them must, and gradients."""
    return head.input @ head.weight.T, *loss.three_products(head, grad_logits)


def _log_probs(case: Case) -> Workload:
    """Compute each token's log-probability and entropy, with backward through both."""
    head = loss.draw(case)
    tokens = len(head.target)
    grads = random(tokens).float(), random(tokens, scale=ENTROPY_WEIGHT).float()
    right_values = head.input.new_empty(2, tokens, dtype=torch.float64)  # `share` fills it in.

    def share(input: Tensor, weight: Tensor, rows: slice) -> Tensor:
        values = torch.stack(_eager_log_probs(input[rows], weight, head.target[rows]))
        right_values[:, rows] = values.detach()
        return (values * torch.stack(grads)[:, rows]).sum()

    _, *right_gradients = checking.exact_gradients(share, head.input, head.weight)

    def error(results: tuple[Tensor, ...]) -> Tensor:
        log_probs, entropy, *gradients = results
        # These are logarithms, so their error in nats is already a relative one.
        of_values = (torch.stack([log_probs, entropy]) - right_values).square().mean().sqrt()
        return torch.maximum(of_values, checking.norm_error(gradients, right_gradients))

    eager, ours = _eager_log_probs, tritongemm.linear_log_probs
    providers: dict[str, Function] = {EAGER: eager, **compiled(eager), OURS: ours}
    return Workload(
        calls={name: partial(with_backward, f, grads, *head) for name, f in providers.items()},
        error=error,
        tolerance=GRADIENT_TOLERANCE,
        products=3,
        bare={"four products": partial(_four_products, head, loss.logit_gradient(head))},
    )
