"""The `weights` suite: quantised weights against bf16 torch, and int4 against CUDA kernels too."""

import functools
import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import tritongemm
from perf.measuring import checking, timing
from perf.measuring.cases import Case, Suite
from perf.measuring.device import DEVICE, ON_GPU
from perf.measuring.inputs import input_sets, random
from perf.measuring.rows import OURS, Row, verdict, with_times
from perf.measuring.runner import Jobs, Run, for_each_case
from tritongemm import QuantizedWeight
from tritongemm.quantized.weight import plain_of

MAX_INT4PACK_ROWS = 128  # That kernel is for a few rows, and here is ten times slower than bf16.
CHECKED_ROWS = 256  # Only the last rows are checked: all would take longer than the timing.
# These round the weight, the input or a partial sum once more, so they are allowed an error
# relative to the result's norm in place of the usual bound.
ROUGH_ERRORS = {"Humming": 0.2, "int4pack": 0.02, "fp8 activations": 0.04, "torch": 0.01}


class Layer(NamedTuple):
    """One weight, in the form that each provider takes."""

    dense: Tensor  # The dequantised weight.
    copies: dict[str, list[Any]]  # For each provider, enough copies to overflow L2.


def jobs(suite: Suite, run: Run) -> Jobs:
    run.finds("humming", needed_by="Humming", package="humming-kernels")
    return for_each_case(suite, partial(compare, suite))


def compare(suite: Suite, case: Case) -> list[Row]:
    """Return a row for each provider that takes the case's format and number of rows."""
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
        rows[name] = _check(products[name](x, copies[0]), x, layer.dense, ends, rough)
        if rows[name]["check"] == "pass":
            timers[name] = timing.graph([partial(products[name], x, w) for w in copies])
    return with_times(suite, case, rows, timing.interleave(timers), 2 * m * n * k)


def first_call(case: Case) -> None:
    """Run our product once on a case, so that it is tuned."""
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
    """Return where each expert's rows end, if each token goes to four of them as in gpt-oss."""
    draws = torch.rand(-(-rows // 4), experts, generator=torch.Generator().manual_seed(0))
    chosen = draws.argsort()[:, :4].flatten()[:rows]
    return chosen.bincount(minlength=experts).cumsum(0).int().to(DEVICE)


def _check(result: Tensor, x: Tensor, dense: Tensor, ends: Any, rough: float | None) -> Row:
    start = max(len(x) - CHECKED_ROWS, 0)
    if ends is not None:  # Only the last expert that has rows is checked.
        expert = int((ends < len(x)).sum())
        start, dense = max(start, [0, *ends.tolist()][expert]), dense[expert]
    exact, bound = checking.reference(x[start:], dense.T, tf32=False)
    row = checking.check(result[start:], exact, bound)
    return row if rough is None else row | verdict(row["rel. error"] < rough)


@functools.lru_cache(1)  # A layer's cases come one after another.
def _layer(variant: str, *shape: int) -> Layer:
    weight = _quantized(variant, *shape)
    dense = weight.dequantize()
    makers: dict[str, Callable[[], Any]] = {}
    if variant == "int4" and ON_GPU:
        makers["int4pack"] = partial(_for_int4pack, weight)
        if importlib.util.find_spec("humming"):
            makers["Humming"] = partial(_for_humming, dense)
    makers[OURS] = weight.clone
    copies = {"torch": [x for (x,) in input_sets(lambda: (dense.clone(),))]}
    count = len(input_sets(lambda: (weight,)))
    return Layer(dense, copies | {x: [make() for _ in range(count)] for x, make in makers.items()})


def _for_int4pack(weight: QuantizedWeight) -> tuple[Tensor, int, Tensor]:
    """Repack a weight for torch's int4 kernel.

    There a value is (code - 8) * scale + offset, and a byte's first code is in its high nibble.
    """
    plain = plain_of(weight)
    assert plain.zeros is not None
    pairs = plain.codes[:, 0::2] << 4 | plain.codes[:, 1::2]
    scales = torch.stack([plain.scales.T, ((8 - plain.zeros) * plain.scales).T], dim=-1)
    return torch._convert_weight_to_int4pack(pairs, 8), plain.group_size, scales.contiguous()


def _for_humming(dense: Tensor) -> Any:
    """Build Humming's layer, which rounds the weight itself and has no zero points."""
    from humming.layer import HummingLayer

    n, k = dense.shape
    config = {"dtype": "uint4", "group_size": 128}
    layer = HummingLayer(shape_n=n, shape_k=k, weight_config=config, torch_dtype=dense.dtype).cuda()
    layer.load_from_unquantized(dense)
    layer.transform()
    return layer
