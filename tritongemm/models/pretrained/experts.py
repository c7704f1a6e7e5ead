"""Quantised experts in transformers' mixtures. Importing this imports transformers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, grouped_mm_experts_forward

from tritongemm.compat import huggingface
from tritongemm.quantized.weight import OPERATORS
from tritongemm.weights.plain import PlainWeight

IMPLEMENTATION = "tritongemm"


class SeparateExperts(nn.ModuleList):
    """In place of a stack that cannot be one tensor: for each expert, the weights of its rows."""


def can_stack(experts: Sequence[Sequence[PlainWeight]]) -> bool:
    """A stack has one scheme and one order of columns, and one global scale for each expert."""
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
    """One (E, N, K) weight. Each expert is given as parts, whose rows follow each other."""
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
    """Grouped products, where the experts are stacked.

    transformers' default changes to batched ones for few tokens, which copy each token's experts.
    """
    if not any(isinstance(child, SeparateExperts) for child in experts.children()):
        return grouped_mm_experts_forward(experts, hidden_states, top_k_index, top_k_weights)
    result = torch.zeros_like(hidden_states, dtype=torch.float32)
    for expert in top_k_index.unique().tolist():
        tokens, slots = torch.where(top_k_index == expert)
        x = hidden_states[tokens]
        if experts.has_gate:
            x = huggingface.apply_gate(experts, _project(x, experts.gate_up_proj[expert]))
        else:
            x = experts.act_fn(_project(x, experts.up_proj[expert]))
        x = _project(x, experts.down_proj[expert])
        result.index_add_(0, tokens, x.float() * top_k_weights[tokens, slots, None])
    return result.to(hidden_states.dtype)


def _project(x: Tensor, weight: Tensor | nn.ParameterList) -> Tensor:
    if isinstance(weight, Tensor):
        return F.linear(x, weight)
    return torch.cat([F.linear(x, part) for part in weight], -1)


ALL_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, forward)
# It would dequantise the whole stack on each call.
OPERATORS[huggingface.GROUPED_MM_FALLBACK] = OPERATORS[torch.ops.aten._grouped_mm.default]
