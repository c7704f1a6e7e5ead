"""Autotuned matrix multiplication for PyTorch, written in Triton."""

from tritongemm import nn
from tritongemm.aten import override
from tritongemm.functional import (
    addmm,
    baddbmm,
    bmm,
    gated_linear,
    grouped_mm,
    linear,
    matmul,
    mm,
    scaled_mm,
)
from tritongemm.plans import plan
from tritongemm.settings import options

__version__ = "0.1.0"

__all__ = [
    "addmm",
    "baddbmm",
    "bmm",
    "gated_linear",
    "grouped_mm",
    "linear",
    "matmul",
    "mm",
    "nn",
    "options",
    "override",
    "plan",
    "scaled_mm",
]
