"""`grouped_mm`: a product for each group, as the experts of a mixture need."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tritongemm.dispatch import checks, routing
from tritongemm.ops.dense import Dense
from tritongemm.runtime.call import Call, Result
from tritongemm.spec.device import Device
from tritongemm.spec.layout import Layout
from tritongemm.spec.problem import Groups, Problem

# What the offsets divide, by the operands' ranks.
DIVIDED = {(2, 3): "m", (3, 2): "n", (2, 2): "k"}
OFFSET_DTYPES = torch.int32, torch.int64
MAX_GROUPS = 4096  # Each block holds the groups' ends in registers.


def grouped_mm(mat_a: Tensor, mat_b: Tensor, *, offs: Tensor | None = None) -> Tensor:
    """As `torch.nn.functional.grouped_mm`: a product for each group, in one launch.

    `offs` holds where each group ends: along the rows of a 2-D `mat_a` with a 3-D `mat_b`, the
    columns of a 2-D `mat_b` with a 3-D `mat_a`, or K if both are 2-D. It is read on the device.
    Rows or columns after the last group come out as zeros.
    """
    tensors = mat_a, mat_b, None, never_decreasing(mat_a, mat_b, offs)
    return routing.run(Call(Grouped("grouped_mm"), tensors))


def never_decreasing(a: Any, b: Any, offsets: Any) -> Any:
    """Offsets along K, with their running maximum taken. Any others are left as they are.

    The kernels take it themselves for rows and columns, and a gradient must see the same groups.
    Along K that would slow every tile, by a tenth with many small groups.
    """
    are_tensors = all(isinstance(x, Tensor) for x in (a, b, offsets))
    is_along_k = are_tensors and a.dim() == b.dim() == 2 and offsets.dtype in OFFSET_DTYPES
    return offsets.cummax(0).values if is_along_k else offsets


class Grouped(Dense):
    """`Dense`, of the tensors (a, b, bias, offsets)."""

    def results(self, tensors: Sequence[Any]) -> list[Result]:
        results = super().results(tensors)
        if tensors[0].is_complex():
            checks.is_float(self.name, tensors[0])
        return results

    def shape(self, tensors: Sequence[Any]) -> tuple[int, ...]:
        a, b, _, offsets = tensors
        shapes = checks.Shapes(self.name, a.shape, b.shape)
        matrix = shapes.matrix()
        if a.dim() not in (2, 3) or b.dim() not in (2, 3):
            raise shapes.mismatch("each must be 2-D or 3-D")
        if (offsets is None) != (a.dim() == b.dim() == 3):
            raise shapes.mismatch("offs must be given if one of them is 2-D, and only then")
        if offsets is None:
            return shapes.product(ranks=(3, 3))
        if offsets.dim() != 1 or not 1 <= offsets.shape[0] <= MAX_GROUPS:
            raise shapes.mismatch(
                f"offs must list 1 to {MAX_GROUPS} ends, not {tuple(offsets.shape)}"
            )
        for x in a, b:
            if x.dim() == 3 and x.shape[0] != offsets.shape[0]:
                raise shapes.mismatch(f"offs has {offsets.shape[0]} groups, not {x.shape[0]}")
        if offsets.dtype not in OFFSET_DTYPES:
            raise RuntimeError(f"{self.name}: offs must be int32 or int64, not {offsets.dtype}")
        return (offsets.shape[0], *matrix) if a.dim() == b.dim() else matrix

    def problem(self, device: Device, layouts: Sequence[Layout]) -> Problem:
        a, b, _, offsets, _ = layouts
        problem = super().problem(device, layouts)
        if offsets is None:
            return problem
        along = DIVIDED[len(a.shape), len(b.shape)]
        features = *problem.features, "offsets", along
        return replace(problem, groups=Groups(along, offsets), features=features)

    def reference(self, call: Call) -> list[Tensor]:
        *_, offsets = call.tensors

        def multiply(a: Tensor, b: Tensor) -> Tensor:
            if self.out_dtype:
                a, b = a.to(self.out_dtype), b.to(self.out_dtype)
            return a @ b if offsets is None else _in_torch(a, b, offsets)

        return [self.in_steps(call, multiply)]


def _in_torch(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    """Not torch's `grouped_mm`, which refuses many strides and leaves the last rows unwritten."""
    if a.dim() == 3:
        return _in_torch(b.mT, a.mT, offsets).mT.contiguous()
    size = a.shape[0 if b.dim() == 3 else 1]
    ends = [0, *offsets.clamp(0, size).cummax(0).values.tolist()]
    groups = [slice(start, end) for start, end in pairwise(ends)]
    if b.dim() == 2:
        return torch.stack([a[:, group] @ b[group] for group in groups])
    products = [a[group] @ matrix for group, matrix in zip(groups, b, strict=True)]
    return F.pad(torch.cat(products), (0, 0, 0, size - ends[-1]))
