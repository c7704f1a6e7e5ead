"""Checks our outputs against Inductor's, from samples small enough to send between processes."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from perf.measuring.rows import Row, verdict
from perf.suites.compiled.training import LOSS
from perf.suites.programs.serving import MAX_DIFFERENCE, SAMPLE_SIZE

Samples = dict[str, np.ndarray]  # By the name of the output.

# With random weights, any logits give a loss near the log of the vocabulary's size. So the loss
# needs a far tighter bound than the other outputs, which it meets since its roundings average out.
MAX_LOSS_DIFFERENCE = 2e-3
# An fp8 product is off by 16 times as much as a bf16 one. With random weights, four layers and the
# way back make that about 0.35, for torchao too.
MAX_FP8_DIFFERENCE = 0.6


def sample(outputs: Mapping[str, Tensor]) -> Samples:
    """Return evenly spaced elements of each output. The spacing is odd, to vary their columns."""
    return {
        name: x.flatten()[:: (x.numel() // SAMPLE_SIZE) | 1].float().cpu().numpy()
        for name, x in outputs.items()
    }


def check(theirs: Samples, ours: Samples, *, is_fp8: bool = False) -> Row:
    """Return the verdict, with the name and difference of the worst output for its bound."""
    norm = np.linalg.norm
    differences = {name: float(norm(ours[name] - x) / norm(x)) for name, x in theirs.items()}

    def share_of_bound(name: str) -> float:
        bound = MAX_FP8_DIFFERENCE if is_fp8 else MAX_DIFFERENCE
        bound = MAX_LOSS_DIFFERENCE if name == LOSS else bound
        return np.nan_to_num(differences[name] / bound, nan=np.inf)

    worst = max(differences, key=share_of_bound)
    return {"difference": differences[worst], "detail": worst} | verdict(share_of_bound(worst) <= 1)
