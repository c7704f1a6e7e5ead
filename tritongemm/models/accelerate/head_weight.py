"""Noticing that a head's weight has changed while logits were waiting for it.

A copy of the weight would take much of the memory that the fused loss saves. Its version counter is
not enough either, since that misses `.data` and fused optimisers. So we keep checksums.
"""

import torch
from torch import Tensor

from tritongemm.compat import dispatcher, tracing

ADVICE = "use accelerate(model, loss=False)"
CHANGED = (
    "accelerate: these logits were left uncomputed for a fused loss, and the head's weight has "
    f"changed since. Read them earlier, or {ADVICE}"
)
INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}  # By their size in bytes.


class GuardedWeight:
    """A weight as it was when the head was called."""

    def __init__(self, weight: Tensor, *, is_private: bool) -> None:
        """Take the checksums, unless the user cannot reach the weight, as with autocast's copy."""
        self.values = weight.detach()  # They outlive `weight.data = other`.
        self._version = tracing.version(weight)
        self._checksums = None if is_private else _checksums(self.values)

    def require_unchanged(self, *, may_wait: bool) -> None:
        """Raise if it has changed. If the host may not wait for the GPU, the GPU asserts that."""
        is_freed = self.values.untyped_storage().size() == 0  # As FSDP leaves it.
        if is_freed or tracing.version(self.values) != self._version:
            raise RuntimeError(CHANGED)
        if self._checksums is None:
            return
        is_same = (self._checksums == _checksums(self.values)).all()
        if is_same.is_cuda and (not may_wait or torch.cuda.is_current_stream_capturing()):
            dispatcher.assert_on_device(is_same, CHANGED)
        elif not is_same:
            raise RuntimeError(CHANGED)


def _checksums(matrix: Tensor) -> Tensor:
    """Return the bytes of two sums, each of which sees what the other can miss.

    Each row's bits are summed as integers, which shows the smallest change to a value. Each column
    is summed as numbers, which shows values that were moved along a row or negated in pairs.
    """
    matrix = matrix.T if matrix.stride(0) == 1 else matrix
    words = _as_integers(matrix)
    of_rows = words.sum(1, dtype=words.dtype)  # Any other dtype would copy the matrix first.
    of_columns = matrix.sum(0, dtype=torch.promote_types(matrix.dtype, torch.float32))
    return torch.cat([of_rows.view(torch.uint8), of_columns.view(torch.uint8)])


def _as_integers(matrix: Tensor) -> Tensor:
    """View it as int64 where the layout allows, since wide words are summed fastest."""
    counts = matrix.shape[1], matrix.stride(0), matrix.storage_offset()
    is_aligned = matrix.stride(1) == 1 and all(x * matrix.itemsize % 8 == 0 for x in counts)
    return matrix.view(INTEGERS[8 if is_aligned else matrix.itemsize])
