"""Autotuned matrix multiplication for PyTorch, written in Triton."""

from tritongemm import nn
from tritongemm.aten import override
from tritongemm.functional import addmm, baddbmm, bmm, linear, matmul, mm
from tritongemm.plans import plan
from tritongemm.settings import options

__all__ = [
    "addmm",
    "baddbmm",
    "bmm",
    "linear",
    "matmul",
    "mm",
    "nn",
    "options",
    "override",
    "plan",
]
