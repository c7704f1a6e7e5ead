"""bitsandbytes' NF4: the weight is flattened, and each block of it has an `absmax`."""

import json

import torch
from torch import Tensor

from tritongemm.spec.sizes import ceil_div
from tritongemm.weights.checkpoints.layer import FLOATS, Layer
from tritongemm.weights.checkpoints.settings import Config, choice, group_size, setting, two_sizes
from tritongemm.weights.checkpoints.unpacking import unpack
from tritongemm.weights.plain import PlainWeight


def read(layer: Layer, config: Config) -> PlainWeight:
    choice(config, "load_in_8bit", among=(False,), default=False)
    choice(config, "bnb_4bit_quant_type", among=("nf4",))

    state = _quant_state(layer)
    n, k = two_sizes(state, "shape")
    size = group_size(state, "blocksize", k=k)
    # `bnb_4bit_quant_storage` may give the same bytes another dtype.
    packed = layer.take("weight", torch.uint8, torch.int8, *FLOATS)
    codes = unpack(packed.flatten(), bits=4, high_first=True)
    if len(codes) != n * k:
        raise ValueError(f"weight has {len(codes)} codes, but its quant_state says {n}×{k}")
    scales = _absmax(layer, state, blocks=n * k // size).view(n, -1)
    table = layer.take("quant_map", torch.float32, shape=[16])
    return PlainWeight("nf4", codes.view(n, k), scales, size, table=table)


def _quant_state(layer: Layer) -> Config:
    """Read the weight's shape and its blocks' sizes, which are JSON in a tensor of bytes."""
    text = bytes(layer.take("quant_state.bitsandbytes__nf4", torch.uint8, ranks=[1]).tolist())
    try:
        state = json.loads(text)
    except ValueError as error:
        raise ValueError(f"quant_state is not JSON: {error}") from None
    if not isinstance(state, dict):
        raise ValueError(f"quant_state must be a JSON object, not {state!r}")
    choice(state, "quant_type", among=("nf4",), default="nf4")
    return state


def _absmax(layer: Layer, state: Config, blocks: int) -> Tensor:
    """Read each block's scale.

    With double quantisation, the scales are 8-bit codes with a table and scales of their own.
    """
    if "nested_blocksize" not in state:
        return layer.take("absmax", torch.float32, shape=[blocks])
    size = state["nested_blocksize"]
    if not isinstance(size, int) or size <= 0:
        raise ValueError(f"nested_blocksize must be a positive integer, not {size!r}")
    codes = layer.take("absmax", torch.uint8, shape=[blocks])
    table = layer.take("nested_quant_map", torch.float32, shape=[256])
    scales = layer.take("nested_absmax", torch.float32, shape=[ceil_div(blocks, size)])
    offset = setting(state, "nested_offset")
    return table[codes.int()] * scales.repeat_interleave(size)[:blocks] + offset
