"""The `loss` suite: an output head with its cross-entropy loss, forward and backward.

A shape is tokens × vocabulary × width.
"""

from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import tritongemm
from perf.measuring import checking, large
from perf.measuring.cases import Case, Suite
from perf.measuring.device import DEVICE, ON_GPU
from perf.measuring.inputs import random
from perf.measuring.layers import Function, compiled, with_backward
from perf.measuring.rows import EAGER, OURS
from perf.measuring.runner import Jobs, Run

LIGER = "Liger"
SPREAD = 2  # The logits' standard deviation, which is about a trained model's.
TOLERANCE = 2**-5  # Of each result's norm. Liger sums the weight's gradient in bf16.


class Head(NamedTuple):
    """The inputs of a language model's output head."""

    input: Tensor
    weight: Tensor
    target: Tensor


def jobs(suite: Suite, run: Run) -> Jobs:
    peers: dict[str, Function] = {}
    if run.finds("liger_kernel", needed_by=LIGER, package="liger-kernel") and ON_GPU:
        from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

        peers[LIGER] = liger_fused_linear_cross_entropy
    return large.jobs(suite, run, partial(_workload, peers))


def draw(case: Case) -> Head:
    tokens, vocabulary, width = case.shape
    return Head(
        input=random(tokens, width),
        weight=random(vocabulary, width, scale=SPREAD * width**-0.5),
        target=torch.randint(vocabulary, (tokens,), device=DEVICE),
    )


def widened(product: Tensor) -> Tensor:
    """Convert a product to float32, as transformers does with logits. float64 stays as it is."""
    return product.to(torch.promote_types(product.dtype, torch.float32))


def logit_gradient(head: Head) -> Tensor:
    """Return a real gradient for the bare products, since a card's speed depends on its data."""
    logits = F.linear(head.input, head.weight).requires_grad_()
    return torch.autograd.grad(F.cross_entropy(logits, head.target), logits)[0]


def three_products(head: Head, grad_logits: Tensor) -> tuple[Tensor, ...]:
    """Compute the logits and both gradients, which is the least that a training step must do."""
    return head.input @ head.weight.T, grad_logits @ head.weight, grad_logits.T @ head.input


def _eager(input: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(widened(F.linear(input, weight)), target)


def _workload(peers: dict[str, Function], case: Case) -> large.Workload:
    head = draw(case)

    def share(input: Tensor, weight: Tensor, rows: slice) -> Tensor:
        return _eager(input[rows], weight, head.target[rows]) * len(input[rows]) / len(input)

    rights = checking.exact_gradients(share, head.input, head.weight)
    ours = tritongemm.linear_cross_entropy
    losses: dict[str, Function] = {EAGER: _eager, **compiled(_eager), **peers, OURS: ours}
    return large.Workload(
        calls={name: partial(with_backward, loss, None, *head) for name, loss in losses.items()},
        error=partial(checking.norm_error, rights=rights),
        tolerance=TOLERANCE,
        products=3,
        bare={"three products": partial(three_products, head, logit_gradient(head))},
        uncapturable=[LIGER],
    )
