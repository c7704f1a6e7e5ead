"""Programmatic dependent launch: a kernel starts while the one before is still ending."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def await_inputs(PDL: tl.constexpr) -> None:
    """Must come before any access to memory: the previous kernel may still be running."""
    if PDL:
        gdc_wait()


@triton.jit
def release(PDL: tl.constexpr) -> None:
    """Let the next kernel start. Any earlier than the last load, its blocks get in the way."""
    if PDL:
        gdc_launch_dependents()
