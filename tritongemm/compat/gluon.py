"""Gluon, Triton's lower-level language, under names that hold for every supported release.

It is imported only if `compiler.HAS_GLUON` holds.
"""

from collections.abc import Sequence
from typing import Any
from unittest.mock import patch

import triton.language as tl
from triton.experimental.gluon import constexpr_function, jit, language
from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.language._semantic import GluonSemantic
from triton.experimental.gluon.language.nvidia import hopper

__all__ = ["constexpr_function", "hopper", "jit", "language"]

Shared = language.shared_memory_descriptor
Running = hopper.warpgroup_mma_accumulator  # The result of an MMA that has not been waited for.
mbarrier = hopper.mbarrier
start_load = getattr(hopper.tma, "async_load", None) or hopper.tma.async_copy_global_to_shared
start_store = getattr(hopper.tma, "async_store", None) or hopper.tma.async_copy_shared_to_global
barrier = getattr(language, "barrier", None) or language.thread_barrier


def descriptor_layout(type_name: str, block: Sequence[int]) -> str:
    """Return the part of a descriptor's type that says how its block lies in shared memory."""
    dtype = tl.str_to_ty(type_name, None)
    return repr(language.NVMMASharedLayout.get_default_for(list(block), dtype))


class Source(GluonASTSource):
    """A Gluon kernel that may call Triton functions, whose new tensors name no layout.

    Each such tensor takes the layout of the first one that it meets.
    """

    def make_ir(self, *args: Any, **kwargs: Any) -> Any:
        arange, full = GluonSemantic.arange, GluonSemantic.full
        with patch.multiple(
            GluonSemantic,
            arange=lambda self, start, end, layout=None: arange(self, start, end, layout),
            full=lambda self, shape, x, dtype, layout=None: full(self, shape, x, dtype, layout),
        ):
            return super().make_ir(*args, **kwargs)
