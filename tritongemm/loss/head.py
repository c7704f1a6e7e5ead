"""The arguments that all parts of the loss share, and its plain formula."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tritongemm.dispatch import description, routing
from tritongemm.dispatch.product import Product
from tritongemm.formulas.expression import Expression, apply
from tritongemm.runtime.call import Call

NAME = "linear_cross_entropy"
# An epilogue finds a target by comparing it with each column's position. As float32 that takes one
# instruction and one register, and is exact up to here.
MAX_FLOAT32_POSITION = 2**24


class Head(NamedTuple):
    """The arguments of one loss, with a row of the input for each token."""

    input: Tensor  # Tokens by width.
    weight: Tensor  # Vocabulary by width.
    bias: Tensor | None
    target: Tensor  # A class for each token, in int64.
    ignore_index: int
    label_smoothing: float
    softcap: float | None

    @property
    def wide(self) -> torch.dtype:
        """The dtype of the losses, and of all sums."""
        return description.wide(self.input.dtype)


def widened_and_capped(logits: Tensor, softcap: float | None) -> Tensor:
    """Return the logits as the softmax sees them."""
    logits = logits.to(description.wide(logits.dtype))
    return logits if softcap is None else softcap * torch.tanh(logits / softcap)


def capped(logits: Expression, cap: Expression) -> tuple[Expression, Expression]:
    """Return the capped logits as part of a formula, and their derivative by the uncapped ones."""
    tanh = apply("tanh", logits * (1 / cap))
    return cap * tanh, 1 - tanh * tanh


def unfused(head: Head, summed: bool) -> Tensor:
    """Run our product and then torch's loss. That holds all logits, but has every derivative."""
    logits = routing.run(Call(Product("linear", takes_weights=True), head[:3]))
    losses = F.cross_entropy(
        widened_and_capped(logits, head.softcap),
        head.target,
        ignore_index=head.ignore_index,
        reduction="none",
        label_smoothing=head.label_smoothing,
    )
    return losses.sum() if summed else losses
