"""A quantised weight as files hold it. docs/quantized.md gives the format: users keep these."""

from dataclasses import fields, replace
from typing import Any

import torch
import torch.nn.functional as F

from tritongemm.weights.format import join_nibbles, split_nibbles
from tritongemm.weights.formats import FORMATS
from tritongemm.weights.plain import PlainWeight

VERSION = 1


def to_state(weight: PlainWeight) -> dict[str, Any]:
    """Return a weight as plain names, numbers and tensors, for a pickle.

    The tensors are on the CPU, so that saving takes no GPU memory.
    """
    codes = weight.codes
    if FORMATS[weight.format].bits == 4:
        codes = join_nibbles(F.pad(codes, (0, codes.shape[-1] % 2)))
    state = {x.name: getattr(weight, x.name) for x in fields(PlainWeight)} | {"codes": codes}
    if weight.scales.itemsize == 1:  # `pickle` cannot load torch's fp8.
        state["scales"] = weight.scales.view(torch.uint8)
    for name, x in state.items():
        if isinstance(x, torch.Tensor) and not x.is_meta:
            state[name] = x.to("cpu", copy=True, memory_format=torch.contiguous_format)
    return {"version": VERSION, "columns": weight.codes.shape[-1], **state}


def from_state(state: dict[str, Any], device: torch.device) -> PlainWeight:
    """Rebuild on `device` the weight that `to_state` described."""
    if state["version"] != VERSION:
        raise ValueError(
            f"this quantised weight was saved in version {state['version']} of the format, and "
            f"this tritongemm reads version {VERSION}; install a newer one"
        )
    state = state | {name: x.to(device) for name, x in state.items() if torch.is_tensor(x)}
    weight = PlainWeight(**{x.name: state[x.name] for x in fields(PlainWeight)})
    if weight.scales.itemsize == 1:
        weight = replace(weight, scales=weight.scales.view(*FORMATS[weight.format].scale_dtypes))
    if FORMATS[weight.format].bits == 4:
        weight = replace(weight, codes=split_nibbles(weight.codes)[..., : state["columns"]])
    return weight
