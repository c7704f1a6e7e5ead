"""Quantised experts in transformers' mixtures. Importing this imports transformers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, grouped_mm_experts_forward

from tritongemm.compat import experts as interface
from tritongemm.compat import huggingface
from tritongemm.models import mixtures
from tritongemm.quantized.weight import OPERATORS
from tritongemm.weights.plain import PlainWeight

IMPLEMENTATION = "tritongemm"


class SeparateExperts(nn.ModuleList):
    """Holds each expert's weights by themselves, where they cannot be stacked in one tensor."""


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


def forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Run stacked experts as one fused layer, and separate ones in a loop."""
    if getattr(experts, "has_post_expert_norm", False):  # The layer has no place for a norm.
        return grouped_mm_experts_forward(experts, hidden_states, top_k_index, top_k_weights)
    if not any(isinstance(child, SeparateExperts) for child in experts.children()):
        return mixtures.forward(experts, hidden_states, top_k_index, top_k_weights)
    result = torch.zeros_like(hidden_states, dtype=torch.float32)
    up = experts.gate_up_proj if experts.has_gate else experts.up_proj
    for expert in top_k_index.unique().tolist():
        tokens, slots = torch.where(top_k_index == expert)
        x = interface.activation(experts)(_project(hidden_states[tokens], up[expert]))
        x = _project(x, experts.down_proj[expert])
        result.index_add_(0, tokens, x.float() * top_k_weights[tokens, slots, None])
    return result.to(hidden_states.dtype)


def _project(x: Tensor, weight: Tensor | nn.ParameterList) -> Tensor:
    if isinstance(weight, Tensor):
        return F.linear(x, weight)
    return torch.cat([F.linear(x, part) for part in weight], -1)


ALL_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, forward)
# Left to itself, transformers' fallback would dequantise the whole stack on each call.
OPERATORS[huggingface.GROUPED_MM_FALLBACK] = OPERATORS[torch.ops.aten._grouped_mm.default]
