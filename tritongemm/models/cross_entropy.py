"""Which calls of `F.cross_entropy` the fused loss can take over, in eager and in compiled code."""

from typing import Any, NamedTuple

import torch

from tritongemm.ops.loss import REDUCTIONS


class CrossEntropy(NamedTuple):
    """The arguments of `F.cross_entropy`, in its order and with its defaults."""

    input: Any
    target: Any
    weight: Any = None
    size_average: Any = None
    ignore_index: Any = -100
    reduce: Any = None
    reduction: Any = "mean"
    label_smoothing: Any = 0.0

    @property
    def options(self) -> dict[str, Any]:
        """The keywords that `linear_cross_entropy` takes in the same sense."""
        return {x: getattr(self, x) for x in ("ignore_index", "reduction", "label_smoothing")}

    def why_unfusable(self) -> str | None:
        """Say why `linear_cross_entropy` cannot compute this loss, or return None if it can."""
        if self.weight is not None:
            return "it has weights for its classes"
        if self.size_average is not None or self.reduce is not None:
            return "it is given size_average or reduce"
        smoothing = self.label_smoothing
        if not (isinstance(self.ignore_index, int) and isinstance(smoothing, int | float)):
            return "it has an option that is not constant"
        if self.reduction not in REDUCTIONS or not 0 <= smoothing <= 1:
            return f"it has reduction={self.reduction!r} and label_smoothing={smoothing}"
        if (self.input.dim(), self.target.dim(), self.target.dtype) != (2, 1, torch.int64):
            return "its logits are not a matrix with one class for each row"
        return None
