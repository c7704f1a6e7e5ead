"""Quantised weights against bf16 torch, and int4 against two libraries of CUDA kernels."""

import functools
import importlib.util
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import tritongemm
from perf import measure, timing
from perf.layers import random
from perf.providers import OURS
from perf.suites import Case, Suite
from tritongemm import QuantizedWeight
from tritongemm.quantized.weight import plain_of

MAX_INT4PACK_ROWS = 128  # It is made for a few, and by here is ten times slower than bf16.
CHECKED_ROWS = 256  # The last ones. All would take longer than the timing.
# Of the result's norm, where the weight, the input or a partial sum is rounded once more.
ROUGH_ERRORS = {"Humming": 0.2, "int4pack": 0.02, "fp8 activations": 0.04, "torch": 0.01}


class Layer(NamedTuple):
    dense: Tensor  # The dequantised weight.
    copies: dict[str, list[Any]]  # Of each provider's own form of it.


def compare(suite: Suite, case: Case) -> list[measure.Row]:
    (m, n, k), layer = case.shape, _layer(case.variant, *case.batch, *case.shape[1:])
    x, ends = random(m, k), _group_ends(m, *case.batch) if case.batch else None
    products: dict[str, Callable[[Tensor, Any], Tensor]] = {
        "torch": F.linear,
        "int4pack": lambda x, w: torch._weight_int4pack_mm(x, *w),
        "Humming": lambda x, w: w(x),
        OURS: tritongemm.linear,
    }
    if ends is not None:
        products["torch"] = lambda x, w: F.grouped_mm(x, w.mT, offs=ends)
        products[OURS] = lambda x, w: tritongemm.grouped_mm(x, w.mT, offs=ends)

    rows, timers = {}, {}
    for name, copies in layer.copies.items():
        if name == "int4pack" and m > MAX_INT4PACK_ROWS:
            continue
        rough = ROUGH_ERRORS.get(name, ROUGH_ERRORS.get(case.variant))
        rows[name] = dict[str, Any](case=case.label, dtype=case.number_format, provider=name)
        rows[name] |= _check(products[name](x, copies[0]), x, layer.dense, ends, rough)
        if rows[name]["check"] == "pass":
            timers[name] = timing.graph([partial(products[name], x, w) for w in copies])
    return measure.with_times(suite, case, rows, timing.interleave(timers), 2 * m * n * k, math.nan)


def first_call(case: Case) -> None:
    """Our product alone, on a weight of its own."""
    (m, n, k), experts = case.shape, case.batch
    weight = _quantized(case.variant, *experts, n, k)
    if experts:
        tritongemm.grouped_mm(random(m, k), weight.mT, offs=_group_ends(m, *experts))
    else:
        tritongemm.linear(random(m, k), weight)


def _quantized(variant: str, *shape: int) -> QuantizedWeight:
    format, _, activations = variant.partition(" ")
    source = random(*shape, scale=shape[-1] ** -0.5)
    return tritongemm.quantize(source, format, activations="fp8" if activations else None)


def _group_ends(rows: int, experts: int) -> Tensor:
    """Each token goes to four different experts, as in gpt-oss."""
    draws = torch.rand(-(-rows // 4), experts, generator=torch.Generator().manual_seed(0))
    chosen = draws.argsort()[:, :4].flatten()[:rows]
    return chosen.bincount(minlength=experts).cumsum(0).int().to(timing.DEVICE)


def _check(result: Tensor, x: Tensor, dense: Tensor, ends: Any, rough: float | None) -> measure.Row:
    start = max(len(x) - CHECKED_ROWS, 0)
    if ends is not None:  # The last expert that has rows.
        expert = int((ends < len(x)).sum())
        start, dense = max(start, [0, *ends.tolist()][expert]), dense[expert]
    exact, bound = measure.reference(x[start:], dense.T, tf32=False)
    row = measure.check(result[start:], exact, bound)
    return (
        row if rough is None else row | {"check": "pass" if row["rel. error"] < rough else "FAIL"}
    )


@functools.lru_cache(1)  # A layer's cases come one after another.
def _layer(variant: str, *shape: int) -> Layer:
    weight = _quantized(variant, *shape)
    dense = weight.dequantize()
    makers: dict[str, Callable[[], Any]] = {}
    if variant == "int4" and timing.ON_GPU:
        makers["int4pack"] = partial(_for_int4pack, weight)
        if importlib.util.find_spec("humming"):
            makers["Humming"] = partial(_for_humming, dense)
    makers[OURS] = weight.clone
    copies = {"torch": [x for (x,) in measure.input_sets(lambda: (dense.clone(),))]}
    count = len(measure.input_sets(lambda: (weight,)))
    return Layer(dense, copies | {x: [make() for _ in range(count)] for x, make in makers.items()})


def _for_int4pack(weight: QuantizedWeight) -> tuple[Tensor, int, Tensor]:
    """Its value is (code - 8) * scale + offset, and its first code is in the high nibble."""
    plain = plain_of(weight)
    assert plain.zeros is not None
    pairs = plain.codes[:, 0::2] << 4 | plain.codes[:, 1::2]
    scales = torch.stack([plain.scales.T, ((8 - plain.zeros) * plain.scales).T], dim=-1)
    return torch._convert_weight_to_int4pack(pairs, 8), plain.group_size, scales.contiguous()


def _for_humming(dense: Tensor) -> Any:
    """It rounds the weight itself, with no zero points."""
    from humming.layer import HummingLayer

    n, k = dense.shape
    config = {"dtype": "uint4", "group_size": 128}
    layer = HummingLayer(shape_n=n, shape_k=k, weight_config=config, torch_dtype=dense.dtype).cuda()
    layer.load_from_unquantized(dense)
    layer.transform()
    return layer
