"""The loop over chunks of tokens, which uses each chunk's logits for the gradients at once.

The gradient of the loss itself is one number, which only backward knows. So `accumulate` leaves the
gradients in float32, and the weight's without the last chunk. `finish` computes that product, and
its epilogue adds the rest, multiplies by the number, and rounds.
"""

from contextlib import suppress
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tritongemm.dispatch.chunks import TILE
from tritongemm.loss import steps
from tritongemm.loss.checks import check_target_range
from tritongemm.loss.head import NAME, Head
from tritongemm.runtime.executable import rehearsal
from tritongemm.spec.sizes import LINE_BYTES, VECTOR_BYTES, ceil_div, round_up

# The most that a chunk's logits take. It is large, since each chunk costs a pass over the weight's
# gradient.
MAX_CHUNK_BYTES = 2 << 30
SMALL_BYTES = 64 << 20  # Logits of this size are not worth a second round of launches.
FLOAT16_LIFT = 2.0**14  # See `lift`. Twice this is still within float16's range.


class Wanted(NamedTuple):
    """The gradients that are to be computed."""

    input: bool = False
    weight: bool = False
    bias: bool = False


class Unfinished(NamedTuple):
    """The gradients, before `finish`. A tensor that is not needed has no elements."""

    grad_input: Tensor
    grad_bias: Tensor
    grad_weight: Tensor  # Of all the chunks but the last.
    last_values: Tensor  # The last chunk's part is last_values.T @ last_input.
    last_input: Tensor


class Chunks(NamedTuple):
    """How the logits are divided."""

    size: int  # In tokens. The last may be smaller.
    count: int  # type: ignore[assignment]
    columns: int  # The vocabulary, with its padding.


def divide(head: Head, wanted: Wanted) -> Chunks:
    """Divide the tokens into chunks of about one size, so that they share their tuning."""
    tokens, width = head.input.shape
    vocabulary, itemsize = head.weight.shape[0], head.input.itemsize
    is_aligned = vocabulary * itemsize % VECTOR_BYTES == 0
    columns = vocabulary if is_aligned else round_up(vocabulary, LINE_BYTES // itemsize)
    row_bytes = columns * itemsize
    whole = max(SMALL_BYTES // row_bytes, TILE)  # The most tokens that stay in one chunk.
    if wanted.weight:  # So many tokens' logits are no larger than the sum that chunks would need.
        whole = max(whole, width * head.wide.itemsize // itemsize)
    if tokens <= whole:
        return Chunks(size=whole, count=1, columns=columns)
    most = max(MAX_CHUNK_BYTES // row_bytes, whole)
    size = round_up(ceil_div(tokens, max(ceil_div(tokens, most), 2)), TILE)
    return Chunks(size, ceil_div(tokens, size), columns)


def uninitialised(head: Head, wanted: Wanted) -> tuple[Tensor, Unfinished]:
    """Return tensors like those of `accumulate`, for tracing."""
    (tokens, width), chunks = head.input.shape, divide(head, wanted)
    last = tokens - (chunks.count - 1) * chunks.size if wanted.weight else 0
    losses, grad_input, grad_bias, grad_weight = _allocate(head, wanted, chunks)
    last_values = head.input.new_empty(last, chunks.columns if wanted.weight else 0)
    last_input = head.input.new_empty(last, width)
    return losses, Unfinished(grad_input, grad_bias, grad_weight, last_values, last_input)


def _allocate(head: Head, wanted: Wanted, chunks: Chunks) -> list[Tensor]:
    """Allocate the losses, and the sums of `Unfinished`."""
    tokens, width = head.input.shape
    shapes = [
        (tokens,),
        (tokens if wanted.input else 0, width),
        (chunks.columns if wanted.bias else 0,),
        (chunks.columns if wanted.weight and chunks.count > 1 else 0, width),
    ]
    return [head.input.new_empty(shape, dtype=head.wide) for shape in shapes]


def accumulate(head: Head, wanted: Wanted, weights: Tensor | None) -> tuple[Tensor, Unfinished]:
    """Return the tokens' losses, and the gradients of their sum, weighted by `weights`.

    If some steps have no binaries yet, a first pass only has the workers start on them all.
    """
    with rehearsal() as left_out:
        losses, parts = _accumulate(head, wanted, weights)
        if not left_out:
            return losses, parts
        if any(wanted):
            # Backward may have room that forward lacks, if `zero_grad()` comes between them.
            with suppress(torch.OutOfMemoryError):
                finish(parts, factor=losses.new_ones(()))
    del losses, parts
    return _accumulate(head, wanted, weights)


def _accumulate(head: Head, wanted: Wanted, weights: Tensor | None) -> tuple[Tensor, Unfinished]:
    """Make one pass over the chunks, and return what `accumulate` does."""
    (tokens, width), vocabulary, chunks = head.input.shape, len(head.weight), divide(head, wanted)
    head = _prepared(head, chunks.columns)
    losses, grad_input, grad_bias, grad_weight = _allocate(head, wanted, chunks)
    grad_bias.zero_()
    weights = torch.full_like(losses, lift(head)) if weights is None else weights * lift(head)
    # Factoring needs a float32 sum to add the targets' terms to. The bias would need a product.
    may_factor = not wanted.bias and (chunks.count > 1 or not wanted.weight)

    def process(start: int) -> list[Tensor]:
        """Do one chunk. Return the operands of the weight's product if it is left to `finish`."""
        rows = slice(start, start + chunks.size)
        chunk = head._replace(input=head.input[rows], target=head.target[rows])
        gradient = steps.cross_entropy(
            chunk,
            vocabulary=vocabulary,
            weights=weights[rows] if any(wanted) else None,
            losses=losses[rows],
            may_factor=may_factor,
        )
        if gradient is None:
            return []
        values, left = gradient.values, []
        scales = None if gradient.scales is None else gradient.scales[:, None]
        if wanted.bias:
            grad_bias.add_(values.sum(0, dtype=head.wide))
        if wanted.input:
            steps.multiply(values, head.weight, factor=scales, out=grad_input[rows])
        if wanted.weight:
            if scales is None:
                scaled = chunk.input.clone()  # An operator's result may not be its argument.
            else:
                scaled = steps.scale(chunk.input, scales, values.dtype)
            if rows.stop < tokens:
                addend = grad_weight if start else None
                steps.multiply(values.T, scaled, addend=addend, out=grad_weight)
            else:
                left = [values, scaled]
        if gradient.at_targets is not None:
            steps.add_target_terms(
                chunk,
                gradient.at_targets,
                grad_input=grad_input[rows] if wanted.input else None,
                grad_weight=grad_weight if wanted.weight else None,
            )
        return left

    last = [head.input.new_empty(0, chunks.columns * wanted.weight), head.input.new_empty(0, width)]
    for start in range(0, tokens, chunks.size):
        last = process(start) or last
    return losses, Unfinished(grad_input, grad_bias, grad_weight, *last)


def finish(parts: Unfinished, factor: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients times `factor`. Those of the weight and the bias are padded."""
    dtype = parts.last_input.dtype
    addend = parts.grad_weight if len(parts.grad_weight) else None
    return (
        steps.scale(parts.grad_input, factor, dtype),
        steps.multiply(parts.last_values.T, parts.last_input, addend=addend, factor=factor),
        (parts.grad_bias * factor).to(dtype),
    )


def lift(head: Head) -> float:
    """Return the factor by which the logits' gradient is lifted for rounding. `finish` undoes it.

    An unlikely target's gradient is then a power of two, smoothed or not, and rounds with no error.
    And float16, which would lose a probability under 2⁻²⁴, works at the top of its range.
    """
    peak = max(1 - head.label_smoothing, 0.5)  # Any less would let float16 overflow.
    return (FLOAT16_LIFT if head.input.dtype == torch.float16 else 1) / peak


def _prepared(head: Head, columns: int) -> Head:
    """Lay the tensors out for the steps. A padded weight spares each product a copy of logits."""
    for x in head.input, head.weight, head.bias:
        if x is not None:
            x.as_strided(x.shape, x.stride())  # It raises if the storage was freed, as FSDP does.
    weight, bias = head.weight, None if head.bias is None else head.bias.contiguous()
    if padding := columns - len(weight):
        weight = F.pad(weight, (0, 0, 0, padding))
        bias = None if bias is None else F.pad(bias, (0, padding))
    return head._replace(
        input=head.input.contiguous(), weight=weight, bias=bias, target=_checked_target(head)
    )


def _checked_target(head: Head) -> Tensor:
    """Return the targets in int32 and within the vocabulary, or -1 for an ignored token."""
    target, vocabulary = head.target, len(head.weight)
    check_target_range(NAME, target, vocabulary, head.ignore_index)
    return target.clamp(0, vocabulary - 1).int().masked_fill_(target == head.ignore_index, -1)
