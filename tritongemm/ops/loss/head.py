"""The arguments that all parts of the loss share, and its plain formula."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tritongemm.ops.linear import linear

NAME = "linear_cross_entropy"


class Head(NamedTuple):
    input: Tensor  # Tokens by width.
    weight: Tensor  # Vocabulary by width.
    bias: Tensor | None
    target: Tensor  # A class for each token, in int64.
    ignore_index: int
    label_smoothing: float
    softcap: float | None

    @property
    def wide(self) -> torch.dtype:
        """Of the losses, and of all sums."""
        return torch.promote_types(self.input.dtype, torch.float32)


def widened_and_capped(logits: Tensor, softcap: float | None) -> Tensor:
    """Return the logits as the softmax sees them."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return logits if softcap is None else softcap * torch.tanh(logits / softcap)


def losses_of(logits: Tensor, head: Head) -> Tensor:
    """One for each token, in torch's operators."""
    logits = widened_and_capped(logits, head.softcap)
    options = {"ignore_index": head.ignore_index, "label_smoothing": head.label_smoothing}
    return F.cross_entropy(logits, head.target, reduction="none", **options)  # type: ignore[arg-type]


def unfused(head: Head, summed: bool) -> Tensor:
    """Our product and then torch's loss. It holds all the logits, but has every derivative."""
    losses = losses_of(linear(head.input, head.weight, head.bias), head)
    return losses.sum() if summed else losses
