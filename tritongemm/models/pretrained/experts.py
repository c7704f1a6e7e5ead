"""Quantised experts in transformers' mixtures. Importing this imports transformers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from tritongemm.compat import huggingface
from tritongemm.models import mixtures
from tritongemm.quantized.weight import OPERATORS
from tritongemm.weights.plain import PlainWeight

IMPLEMENTATION = "tritongemm"


class SeparateExperts(nn.ModuleList):
    """Holds each expert's weights by themselves, where they cannot be stacked in one tensor."""

    def project(self, rows: Tensor, ends: Tensor) -> Tensor:
        """Do what a grouped product does with a stack. It waits for the GPU, to read `ends`."""
        sizes = ends.diff(prepend=ends.new_zeros(1)).tolist()
        *groups, absent = rows.split([*sizes, len(rows) - sum(sizes)])
        experts: Any = self
        results = [
            torch.cat([F.linear(x, part) for part in experts[index]], -1)
            for index, x in enumerate(groups)
            if len(x) or index == 0  # There must be one result, to give its width and its dtype.
        ]
        return torch.cat([*results, results[0].new_zeros(len(absent), results[0].shape[1])])


def can_stack(experts: Sequence[Sequence[PlainWeight]]) -> bool:
    """Whether all share a scheme and an order of columns, and each expert has one global scale."""
    first = experts[0][0]
    return all(
        (part.format, part.group_size) == (first.format, first.group_size)
        and part.scales.dtype == first.scales.dtype
        and (part.zeros is None) == (first.zeros is None)
        and _equal(part.order, first.order)
        and _equal(part.table, first.table)
        and _equal(part.global_scale, parts[0].global_scale)
        for parts in experts
        for part in parts
    )


def _equal(a: Tensor | None, b: Tensor | None) -> bool:
    return a is b if a is None or b is None else a.equal(b)


def stack(experts: Sequence[Sequence[PlainWeight]]) -> PlainWeight:
    """Make one (E, N, K) weight. Each expert is given as parts, whose rows follow each other."""
    first = experts[0][0]
    stacked: dict[str, Any] = {}
    for name in "codes", "scales", "zeros":
        if getattr(first, name) is not None:
            rows = torch.cat([getattr(part, name) for parts in experts for part in parts])
            stacked[name] = rows.unflatten(0, (len(experts), -1))
    if first.global_scale is not None:
        global_scales: list[Any] = [parts[0].global_scale for parts in experts]
        stacked["global_scale"] = torch.stack(global_scales)
    return replace(first, **stacked)


ALL_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, mixtures.forward)
# Left to itself, transformers' fallback would dequantise the whole stack on each call.
OPERATORS[huggingface.GROUPED_MM_FALLBACK] = OPERATORS[torch.ops.aten._grouped_mm.default]
