"""Sorts the choices by expert. The sort is stable, so the rows are in the same order each time.

A choice's **key** is its expert, or the number of experts if it is absent. A few choices are
compared with each other, in one launch. More take a counting sort, in which each block has one
span of them: a first launch counts each span's keys, and that tells the second where they go.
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
STEP = 128  # Choices that are compared with each other at once: 64 pairs for each thread.
# Decoding waits for the sort of a few choices, so it uses blocks of one warp, which need no
# barrier. Each takes this many choices and this many experts.
SHARE = 8
COUNTS_AT_ONCE = 16384  # Entries read at once from the table of counts: again 64 for each thread.
MAX_SPANS = 128  # About one for each SM. Every block reads the counts of all the spans.
MAX_CHOICES = 2**30  # Positions have 32 bits, and the last span may reach well past the end.


class Choices(NamedTuple):
    base: Any  # The expert of each choice.
    count: Any
    k: Any  # The choices of one token.
    experts: Any


class Order(NamedTuple):
    """The results, as `mixture.steps.Order` describes them."""

    tokens: Any
    places: Any
    ends: Any


@triton.jit
def _keys(choices: Choices, positions: tl.tensor) -> tl.tensor:
    """Load the choices' keys. Positions past the last count as absent, and so are sorted last."""
    chosen = tl.load(choices.base + positions, positions < choices.count, -1)
    return tl.where((chosen >= 0) & (chosen < choices.experts), chosen, choices.experts).to(
        tl.int32
    )


@triton.jit
def _store(
    order: Order, choices: Choices, positions: tl.tensor, keys: tl.tensor, rows: tl.tensor
) -> None:
    exists = positions < choices.count
    tl.store(order.places + positions, tl.where(keys < choices.experts, rows, -1), exists)
    tl.store(order.tokens + rows, positions // choices.k, exists)


@triton.jit
def tritongemm_sort_few_choices(
    choices: Choices, order: Order, STEP: tl.constexpr, SHARE: tl.constexpr, PDL: tl.constexpr
) -> None:
    """Sort in one launch.

    Each block reads every choice, and then stores the places of SHARE choices and the ends of SHARE
    experts.
    """
    positions, own = tl.arange(0, STEP), tl.program_id(0) * SHARE + tl.arange(0, SHARE)
    overlap.release(PDL)
    overlap.await_inputs(PDL)
    keys, own_keys = _keys(choices, positions)[None, :], _keys(choices, own)
    ends = tl.sum((keys <= own[:, None]).to(tl.int32), 1)
    tl.store(order.ends + own, ends, own < choices.experts)
    is_earlier = positions[None, :] < own[:, None]
    is_before = (keys < own_keys[:, None]) | (keys == own_keys[:, None]) & is_earlier
    _store(order, choices, own, own_keys, tl.sum(is_before.to(tl.int32), 1))


@triton.jit
def tritongemm_count_choices(
    choices: Choices,
    counts: tl.tensor,
    span: tl.tensor,
    STEP: tl.constexpr,
    KEYS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    first, found = tl.program_id(0) * span, tl.zeros((KEYS,), tl.int32)
    overlap.release(PDL)
    overlap.await_inputs(PDL)
    for start in range(first, first + span, STEP):
        found += tl.histogram(_keys(choices, start + tl.arange(0, STEP)), KEYS)
    tl.store(counts + tl.program_id(0) * KEYS + tl.arange(0, KEYS), found)


@triton.jit
def tritongemm_sort_choices(
    choices: Choices,
    counts: tl.tensor,
    span: tl.tensor,
    order: Order,
    STEP: tl.constexpr,
    KEYS: tl.constexpr,
    SPANS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Place one span's choices. `counts` has a row for each span, read SPANS rows at a time."""
    block, every_key = tl.program_id(0), tl.arange(0, KEYS)
    totals, earlier = tl.zeros((KEYS,), tl.int32), tl.zeros((KEYS,), tl.int32)
    overlap.release(PDL)
    overlap.await_inputs(PDL)
    for top in range(0, tl.num_programs(0), SPANS):
        spans = top + tl.arange(0, SPANS)[:, None]
        found = tl.load(counts + spans * KEYS + every_key[None, :], spans < tl.num_programs(0), 0)
        totals += tl.sum(found, 0)
        earlier += tl.sum(tl.where(spans < block, found, 0), 0)
    ends = tl.cumsum(totals, 0)
    if block == 0:
        tl.store(order.ends + every_key, ends, every_key < choices.experts)

    next_rows = ends - totals + earlier  # Where the next choice with each key goes.
    for start in range(block * span, (block + 1) * span, STEP):
        positions = start + tl.arange(0, STEP)
        keys = _keys(choices, positions)
        is_before = (keys[:, None] == keys[None, :]) & (positions[:, None] < positions[None, :])
        ranks = tl.sum(is_before.to(tl.int32), 0)  # Among the step's choices with the same key.
        _store(order, choices, positions, keys, tl.gather(next_rows, keys, 0) + ranks)
        next_rows += tl.histogram(keys, KEYS)


def program(
    device: Device, chosen: Layout, tokens: Layout, places: Layout, ends: Layout
) -> Program:
    """Describe the launches that fill in `tokens`, `places` and `ends`. All are contiguous."""
    (count,), (experts,) = tokens.shape, ends.shape
    if count > MAX_CHOICES:
        raise RuntimeError(f"moe: top_k_index has {count} elements, and {MAX_CHOICES} is the most")
    sizes = map(Integer, (count, chosen.shape[-1], experts))
    order = Order._make(map(pointers.pointer, (tokens, places, ends)))
    shared = {
        "choices": Choices(pointers.pointer(chosen), *sizes),
        "STEP": STEP,
        "PDL": overlap.is_available(device),
    }
    if count <= STEP:
        arguments = shared | {"order": order, "SHARE": SHARE}
        blocks = ceil_div(max(count, experts), SHARE)
        return [Launch(tritongemm_sort_few_choices, arguments, blocks, warps=1)]

    span, keys = round_up(ceil_div(count, MAX_SPANS), STEP), next_power_of_2(experts + 1)
    blocks = ceil_div(count, span)
    counts = pointers.pointer(chosen.workspace("counts", (blocks, keys), torch.int32))
    counting = shared | {"counts": counts, "span": Integer(span), "KEYS": keys}
    sorting = counting | {"order": order, "SPANS": min(COUNTS_AT_ONCE // keys, MAX_SPANS)}
    return [
        Launch(tritongemm_count_choices, counting, blocks, WARPS),
        Launch(tritongemm_sort_choices, sorting, blocks, WARPS),
    ]
