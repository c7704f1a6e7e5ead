"""bitsandbytes' layout, for NF4, without double quantisation."""

import json
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tritongemm.weights.format import join_nibbles
from tritongemm.weights.plain import PlainWeight
from tritongemm.weights.writers.entry import Entry, NotHeldError, Written, keyed

SMALLEST_BLOCK, LARGEST_BLOCK = 32, 4096  # Its kernels take the powers of two in this range.


def write(entries: Sequence[Entry], dense: list[str]) -> Written:
    tensors: dict[str, Tensor] = {}
    for entry in entries:
        dtype = str(entry.dtype).removeprefix("torch.")
        for name, weight in entry.layers().items():
            tensors |= keyed(f"{name}.", _tensors(name, weight, dtype))
    config = {
        "quant_method": "bitsandbytes",
        "load_in_4bit": True,
        "load_in_8bit": False,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_quant_storage": "uint8",
        "bnb_4bit_use_double_quant": False,
        "bnb_4bit_compute_dtype": dtype,
        "llm_int8_skip_modules": dense,
    }
    return Written(tensors, config)


def _tensors(name: str, weight: PlainWeight, dtype: str) -> dict[str, Tensor]:
    """Return one layer's tensors.

    A group whose size bitsandbytes lacks, such as a whole row, becomes several blocks that each
    have its scale.
    """
    block = math.gcd(weight.group_size, LARGEST_BLOCK)
    if block < SMALLEST_BLOCK:
        raise NotHeldError(
            f"{name}: bitsandbytes' layout needs groups that are a multiple of {SMALLEST_BLOCK}, "
            f"not {weight.group_size}"
        )
    state = {"quant_type": "nf4", "blocksize": block, "dtype": dtype, "shape": weight.codes.shape}
    text = torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)
    return {
        "weight": join_nibbles(weight.codes.reshape(-1, 2).flip(-1)),  # The first code is highest.
        "weight.absmax": weight.scales.flatten().repeat_interleave(weight.group_size // block),
        "weight.quant_map": weight.values(),
        "weight.quant_state.bitsandbytes__nf4": text,
    }
