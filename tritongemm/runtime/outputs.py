"""Checks and fills a tensor that the user passed as `out`."""

import math
import os
import sys
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_LIBRARIES = tuple(
    f"{Path(file).parent}{os.sep}" for file in (Path(__file__).parent, torch.__file__)
)


def check(name: str, out: Any, dtype: torch.dtype, device: torch.device) -> None:
    """Raise unless a result of this dtype and device may be written to `out`."""
    if not isinstance(out, Tensor):
        raise TypeError(f"{name}: expected a Tensor, not {type(out).__name__}")
    if out.dtype != dtype:
        raise RuntimeError(f"{name}: expected out to have dtype {dtype}, but it has {out.dtype}")
    if out.device != device:
        raise RuntimeError(f"{name}: expected out to be on {device}, but it is on {out.device}")
    # Symbolic strides cannot be sorted; under compilation torch's own copy does these checks.
    if torch.compiler.is_compiling():
        return
    if out.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError(
            f"{name}: out is an inference tensor, which cannot be updated outside InferenceMode"
        )
    if not out.is_contiguous() and _may_overlap_itself(out):
        raise RuntimeError(
            f"{name}: elements of out may share memory: "
            f"it has shape {tuple(out.shape)} and strides {out.stride()}"
        )


def _may_overlap_itself(x: Tensor) -> bool:
    """Whether two elements may share an address, as far as the strides can tell."""
    reach = 0
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if size > 1 and stride <= reach:
            return math.prod(x.shape) > 0
        reach += (size - 1) * stride
    return False


def copy(name: str, result: Tensor, out: Tensor) -> Tensor:
    """Like torch, resize an `out` of the wrong shape, and warn unless it was empty."""
    if out.shape != result.shape:
        if out.numel():
            change = f"from {tuple(out.shape)} to {tuple(result.shape)}"
            warnings.warn(f"{name}: out was resized {change}", stacklevel=_level_of_the_user())
        out.resize_(result.shape)
    return out.copy_(result)


def _level_of_the_user() -> int:
    """Return the `stacklevel` at which a warning points to the user's code.

    `warnings.warn` can find it by `skip_file_prefixes`, but only from Python 3.12.
    """
    level, frame = 1, sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        level, frame = level + 1, frame.f_back
    return level
