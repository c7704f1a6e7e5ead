"""gpt-oss's and ModelOpt's layouts, for the 4-bit floats that compressed-tensors' cannot serve."""

from collections.abc import Sequence

from torch import Tensor

from tritongemm.weights.format import join_nibbles
from tritongemm.weights.writers.entry import Entry, Written, keyed, layers_of


def write_mxfp4(entries: Sequence[Entry], dense: list[str]) -> Written:
    """Write gpt-oss's layout, in which a stack of experts is `blocks` of codes and `scales`."""
    tensors: dict[str, Tensor] = {}
    for name, weight in layers_of(entries):
        blocks = join_nibbles(weight.codes.unflatten(-1, (-1, weight.group_size)))
        tensors |= keyed(f"{name}_", {"blocks": blocks, "scales": weight.scales})
    return Written(tensors, {"quant_method": "mxfp4", "modules_to_not_convert": dense})


def write_modelopt(entries: Sequence[Entry], dense: list[str]) -> Written:
    """Write ModelOpt's layout for NVFP4, which stores a global scale and not its reciprocal."""
    tensors: dict[str, Tensor] = {}
    for name, weight in layers_of(entries):
        assert weight.global_scale is not None
        parts = {
            "weight": join_nibbles(weight.codes),
            "weight_scale": weight.scales,
            "weight_scale_2": weight.global_scale,
        }
        tensors |= keyed(f"{name}.", parts)
    config = {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4", "group_size": 16}
    return Written(tensors, config | {"ignore": dense})
