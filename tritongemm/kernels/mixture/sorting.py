"""Sorts the choices by expert, with a counting sort that keeps their order and needs no atomics.

Each block takes one span of the choices. A first launch counts each span's choices of each expert,
which tells the blocks of the second where theirs go. A few choices need only the second.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tritongemm.kernels.device import overlap, pointers
from tritongemm.spec.device import Device
from tritongemm.spec.layout import Layout
from tritongemm.spec.program import Integer, Launch, Program
from tritongemm.spec.sizes import ceil_div, next_power_of_2, round_up

WARPS = 8
CELLS = 8192  # Of the table of choices by experts that one step fills: 32 for each thread.
FEW_CHOICES = 16  # So many get a shorter step of their own, since decoding waits for it.
MAX_STEPS_ALONE = 4  # Up to so many, one block is done sooner than a second launch would be.
MAX_SPANS = 128  # About one for each SM. Every block reads the counts of all the spans.
MAX_CHOICES = 2**30  # Positions have 32 bits, and the last span may reach well past the end.


class Choices(NamedTuple):
    base: Any  # The expert of each choice.
    count: Any
    span: Any  # The choices that one block takes.
    experts: Any


@triton.jit
def _match(choices: Choices, positions: tl.tensor, SLOTS: tl.constexpr) -> tl.tensor:
    """Return a row for each choice, with a 1 under its expert. An absent one has only zeros."""
    chosen = tl.load(choices.base + positions, positions < choices.count, -1)
    chosen = tl.where((chosen >= 0) & (chosen < choices.experts), chosen, -1).to(tl.int32)
    return (chosen[:, None] == tl.arange(0, SLOTS)[None, :]).to(tl.int32)


@triton.jit
def _count(choices: Choices, STEP: tl.constexpr, SLOTS: tl.constexpr) -> tl.tensor:
    """Return how many choices in this block's span each expert has."""
    first, counts = tl.program_id(0) * choices.span, tl.zeros((STEP, SLOTS), tl.int32)
    for start in range(first, first + choices.span, STEP):
        counts += _match(choices, start + tl.arange(0, STEP), SLOTS)
    return tl.sum(counts, 0)


@triton.jit
def tritongemm_count_choices(
    choices: Choices, counts: tl.tensor, STEP: tl.constexpr, SLOTS: tl.constexpr, PDL: tl.constexpr
) -> None:
    overlap.release(PDL)
    overlap.await_inputs(PDL)
    tl.store(counts + tl.program_id(0) * SLOTS + tl.arange(0, SLOTS), _count(choices, STEP, SLOTS))


@triton.jit
def tritongemm_sort_choices(
    choices: Choices,
    counts: tl.tensor,
    tokens: tl.tensor,
    places: tl.tensor,
    ends: tl.tensor,
    k: tl.tensor,
    STEP: tl.constexpr,
    SLOTS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`counts` has a row for each span, or is None if there is only one."""
    block, experts = tl.program_id(0), tl.arange(0, SLOTS)
    overlap.release(PDL)
    overlap.await_inputs(PDL)
    totals, earlier = tl.zeros((SLOTS,), tl.int32), tl.zeros((SLOTS,), tl.int32)
    if counts is None:
        totals = _count(choices, STEP, SLOTS)
    else:
        for top in range(0, tl.num_programs(0), STEP):
            spans = top + tl.arange(0, STEP)[:, None]
            rows = tl.load(counts + spans * SLOTS + experts[None, :], spans < tl.num_programs(0), 0)
            totals += tl.sum(rows, 0)
            earlier += tl.sum(tl.where(spans < block, rows, 0), 0)
    group_ends = tl.cumsum(totals, 0)
    if block == 0:
        tl.store(ends + experts, group_ends, experts < choices.experts)

    # The last place that is taken, among each expert's and among those of the absent choices.
    first = block * choices.span
    taken = group_ends - totals + earlier - 1
    taken_by_absent = tl.sum(totals - earlier) + first - 1
    for start in range(first, first + choices.span, STEP):
        positions = start + tl.arange(0, STEP)
        matches = _match(choices, positions, SLOTS)
        # An absent choice matches nothing, and so gets -1.
        place = tl.max(tl.where(matches > 0, taken[None, :] + tl.cumsum(matches, 0), -1), 1)
        is_absent = (place < 0).to(tl.int32)
        row = tl.where(place < 0, taken_by_absent + tl.cumsum(is_absent, 0), place)
        tl.store(places + positions, place, positions < choices.count)
        tl.store(tokens + row, positions // k, positions < choices.count)
        taken += tl.sum(matches, 0)
        taken_by_absent += tl.sum(is_absent)


def program(
    device: Device, chosen: Layout, tokens: Layout, places: Layout, ends: Layout
) -> Program:
    """Describe the launches that fill in `tokens`, `places` and `ends`. All are contiguous."""
    (count,), (experts,) = tokens.shape, ends.shape
    if count > MAX_CHOICES:
        raise RuntimeError(f"moe: top_k_index has {count} elements, and {MAX_CHOICES} is the most")
    slots = next_power_of_2(max(experts, 2))
    step = min(CELLS // slots, FEW_CHOICES) if count <= FEW_CHOICES else CELLS // slots
    span = round_up(count if count <= MAX_STEPS_ALONE * step else ceil_div(count, MAX_SPANS), step)
    blocks = ceil_div(count, span)

    counts = pointers.pointer(chosen.workspace("counts", (blocks, slots), torch.int32))
    counting = {
        "choices": Choices(pointers.pointer(chosen), *map(Integer, (count, span, experts))),
        "counts": counts if blocks > 1 else None,
        "STEP": step,
        "SLOTS": slots,
        "PDL": overlap.is_available(device),
    }
    sorting = counting | {
        "tokens": pointers.pointer(tokens),
        "places": pointers.pointer(places),
        "ends": pointers.pointer(ends),
        "k": Integer(chosen.shape[-1]),
    }
    first = [Launch(tritongemm_count_choices, counting, blocks, WARPS)] if blocks > 1 else []
    return [*first, Launch(tritongemm_sort_choices, sorting, blocks, WARPS)]
