"""Checkpoints of small floats: fp8, gpt-oss's MXFP4, and what NVIDIA's ModelOpt writes."""

from dataclasses import replace

import torch

from tritongemm.spec.sizes import ceil_div
from tritongemm.weights.checkpoints.layer import FLOATS, Layer
from tritongemm.weights.checkpoints.settings import (
    Config,
    choice,
    is_by_gptqmodel,
    setting,
    two_sizes,
)
from tritongemm.weights.checkpoints.unpacking import from_e2m1, in_blocks, unpack
from tritongemm.weights.plain import PlainWeight

# What fp8 checkpoints call their scales: AutoFP8's name, DeepSeek-V4's and Mistral's.
# All others say `weight_scale_inv`.
OTHER_SCALE_NAMES = "weight_scale", "scale", "qscale_weight"
FP4_PAIRS = torch.int8, torch.float4_e2m1fn_x2  # The dtypes of two e2m1 codes in a byte.
# ModelOpt's names for fp8 with a scale for the matrix, for each row, and for each square block.
MODELOPT_FP8 = "fp8", "fp8_per_channel_per_token", "fp8_pb_wo"
MODELOPT_BLOCK = 128  # The side of a block, where the config does not give it.


def read_fp8(layer: Layer, config: Config) -> PlainWeight:
    """Read a layer of `quant_method: "fp8"`.

    The scales multiply the codes, even under the name `weight_scale_inv`. Only GPTQModel's divide.
    """
    scales_part = next((part for part in OTHER_SCALE_NAMES if part in layer), "weight_scale_inv")
    codes = layer.take("weight", torch.float8_e4m3fn, *FP4_PAIRS, ranks=[2, 3])
    if codes.dtype in FP4_PAIRS:
        # DeepSeek-V4's experts are MXFP4. As in transformers, the dtype says which layers they are.
        return from_e2m1("mxfp4", codes.view(torch.uint8), layer, scales_part)
    block = two_sizes(config, "weight_block_size") if config.get("weight_block_size") else None
    if not _scales_divide(config):
        return in_blocks("fp8", codes, layer, scales_part, block)

    choice(config, "weight_scale_semantics", among=("inverse",), default="inverse")
    methods = ("block",) if block else ("row", "tensor")
    if choice(config, "weight_scale_method", among=methods, default=methods[0]) == "row":
        divisors = layer.take(scales_part, *FLOATS, shape=codes.shape[:-1])[..., None]
        weight = PlainWeight("fp8", codes.view(torch.uint8), divisors, group_size=codes.shape[-1])
    else:
        weight = in_blocks("fp8", codes, layer, scales_part, block)
    if not weight.scales.isfinite().all():
        raise ValueError(f"{scales_part} has NaN or an infinity")
    return replace(weight, scales=1 / weight.scales.float())


def _scales_divide(config: Config) -> bool:
    """Whether the config shows any sign of GPTQModel, whose loader divides by default."""
    own_keys = "weight_scale_semantics", "weight_scale_method"
    return is_by_gptqmodel(config) or any(config.get(key) is not None for key in own_keys)


def read_mxfp4(layer: Layer, config: Config) -> PlainWeight:
    """Read gpt-oss's layout, which has the codes in `blocks` of 32."""
    blocks = layer.take("blocks", torch.uint8, ranks=[3, 4])
    if blocks.shape[-1] != 16:
        raise ValueError(f"a block of 32 codes is 16 bytes, not {blocks.shape[-1]}")
    scales = layer.take("scales", torch.uint8, shape=blocks.shape[:-1])
    return PlainWeight("mxfp4", unpack(blocks.flatten(-2), bits=4), scales, group_size=32)


def read_fbgemm(layer: Layer, config: Config) -> PlainWeight:
    """Read FBGEMM's fp8, which has a scale for each row."""
    codes = layer.take("weight", torch.float8_e4m3fn, ranks=[2])
    return in_blocks("fp8", codes, layer, "weight_scale", block=(1, codes.shape[1]))


def read_modelopt(layer: Layer, config: Config) -> PlainWeight:
    """Read ModelOpt's NVFP4, or any of its three kinds of fp8."""
    algorithm = choice(config, "quant_algo", among=("nvfp4", "w4a16_nvfp4", *MODELOPT_FP8))
    if algorithm in MODELOPT_FP8:
        return _modelopt_fp8(layer, config, algorithm)
    choice(config, "group_size", among=(16,), default=16)
    packed = layer.take("weight", torch.uint8, ranks=[2])
    global_scale = layer.take_one_each("weight_scale_2", *FLOATS, experts=torch.Size())
    return from_e2m1("nvfp4", packed, layer, global_scale=global_scale.float())


def _modelopt_fp8(layer: Layer, config: Config, algorithm: str) -> PlainWeight:
    codes = layer.take("weight", torch.float8_e4m3fn, ranks=[2])
    if algorithm == "fp8":
        return in_blocks("fp8", codes, layer, "weight_scale", block=None)
    n, k = codes.shape
    if algorithm == "fp8_per_channel_per_token":
        rows, columns = 1, k
    else:
        side = setting(config, "group_size", default=MODELOPT_BLOCK)
        rows, columns = two_sizes({"group_size": [side, side]}, "group_size")
    layer.allow_sides_of_one("weight_scale", (ceil_div(n, rows), ceil_div(k, columns)))
    return in_blocks("fp8", codes, layer, "weight_scale", (rows, columns))
