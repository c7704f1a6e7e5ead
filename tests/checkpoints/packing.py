"""Random layers of each kind of checkpoint, packed here and not by the code under test.

Each function gives the tensors, the config, and the float32 weight that they stand for. They let
the tests run without the packages of oracles/, and reach cases that those do not write.
"""

import json
from typing import NamedTuple

import torch

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
FP8 = torch.float8_e4m3fn


class Packed(NamedTuple):
    tensors: dict
    config: dict
    weight: torch.Tensor


def words(fields, bits=4, dtype=torch.int32):
    """Along the last dimension, with the first field in the lowest bits."""
    shifts = torch.arange(0, 8 * dtype.itemsize, bits)
    return (fields.unflatten(-1, (-1, len(shifts))) << shifts).sum(-1).to(dtype)


def scales_near(size, *shape):
    return size * (0.5 + torch.rand(shape))


def integers(n, k, group, bits, scattered=False):
    """Codes, zeros, scales, each column's group, and the weight."""
    codes, zeros = torch.randint(2**bits, (n, k)), torch.randint(2**bits, (n, k // group))
    scales = scales_near(0.1 / 2**bits, n, k // group).half()
    g_idx = (torch.randperm(k) if scattered else torch.arange(k)) // group
    return codes, zeros, scales, g_idx.int(), (codes - zeros[:, g_idx]) * scales[:, g_idx].float()


def gptq(n, k, group=32, bits=4, desc_act=False, v2=False):
    codes, zeros, scales, g_idx, weight = integers(n, k, group, bits, desc_act)
    # GPTQModel makes the first format from the second by one subtraction for each whole word.
    one_in_each_field = 0 if v2 else {4: 0x11111111, 8: 0x01010101}[bits]
    tensors = {
        "qweight": words(codes, bits).T,
        "qzeros": words(zeros.T, bits) - one_in_each_field,
        "scales": scales.T,
        "g_idx": g_idx,
    }
    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "desc_act": desc_act}
    config["meta"] = {"quantizer": ["gptqmodel:7.7.0"]}
    return Packed(tensors, config | ({"checkpoint_format": "gptq_v2"} if v2 else {}), weight)


def awq(n, k, group=32):
    codes, zeros, scales, _, weight = integers(n, k, group, bits=4)
    rows = torch.arange(n).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
    tensors = {"qweight": words(codes[rows].T), "qzeros": words(zeros[rows].T), "scales": scales.T}
    config = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "gemm"}
    return Packed(tensors, config, weight)


def compressed_config(format, **scheme):
    groups = {"group_0": {"targets": ["Linear"], "weights": scheme}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


def pack_quantized(n, k, group=32, actorder=None):
    codes, zeros, scales, g_idx, weight = integers(n, k, group, 4, actorder == "group")
    tensors = {
        "weight_packed": words(codes),
        "weight_scale": scales,
        "weight_zero_point": words(zeros.T).T,
        "weight_shape": torch.tensor([n, k]),
    }
    scheme = {"num_bits": 4, "strategy": "group", "group_size": group, "symmetric": False}
    config = compressed_config("pack-quantized", actorder=actorder, **scheme)
    return Packed(
        tensors | ({"weight_g_idx": g_idx} if actorder == "group" else {}), config, weight
    )


def mxfp4(*shape):
    *lines, k = shape
    codes, scales = (
        torch.randint(16, (*lines, k // 32, 32)),
        torch.randint(117, 122, (*lines, k // 32)),
    )
    tensors = {"blocks": words(codes, dtype=torch.uint8), "scales": scales.byte()}
    weight = E2M1[codes] * 2.0 ** (scales[..., None] - 127)
    return Packed(tensors, {"quant_method": "mxfp4"}, weight.flatten(-2))


def nvfp4(n, k, global_scale=None):
    codes, scales = torch.randint(16, (n, k)), scales_near(100, n, k // 16).to(FP8)
    global_scale = scales_near(1e-4) if global_scale is None else torch.tensor(global_scale)
    tensors = {
        "weight": words(codes, dtype=torch.uint8),
        "weight_scale": scales,
        "weight_scale_2": global_scale,
        "input_scale": torch.tensor(0.3),
    }
    weight = E2M1[codes] * (scales.float() * global_scale).repeat_interleave(16, 1)
    return Packed(tensors, {"quant_method": "modelopt", "quant_algo": "NVFP4"}, weight)


def nf4(n, k):
    codes, absmax = torch.randint(16, (n * k,)), scales_near(0.04, n * k // 64)
    table = torch.linspace(-1, 1, 16)
    state = json.dumps({"quant_type": "nf4", "blocksize": 64, "shape": [n, k]}).encode()
    tensors = {
        "weight": (16 * codes[0::2] + codes[1::2]).byte()[:, None],
        "weight.absmax": absmax,
        "weight.quant_map": table,
        "weight.quant_state.bitsandbytes__nf4": torch.tensor(list(state), dtype=torch.uint8),
    }
    config = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    return Packed(tensors, config, (table[codes] * absmax.repeat_interleave(64)).view(n, k))


def fp8(*shape):
    *experts, n, k = shape
    codes = (100 * torch.randn(shape)).clamp(-448, 448).to(FP8)
    scales = scales_near(2e-4, *experts, (n + 127) // 128, (k + 127) // 128)
    weight = codes.float() * scales[..., torch.arange(n)[:, None] // 128, torch.arange(k) // 128]
    config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    return Packed({"weight": codes, "weight_scale_inv": scales}, config, weight)


def dividing_fp8(n, k, method="block"):
    """GPTQModel's fp8. The divisors are powers of two, so that their reciprocals are exact."""
    codes = fp8(n, k).tensors["weight"]
    shape = {"tensor": (), "row": (n,), "block": (n // 8, k // 32)}[method]
    divisors = 2.0 ** torch.randint(10, 14, shape)
    config = {
        "quant_method": "fp8",
        "weight_scale_semantics": "inverse",
        "weight_scale_method": method,
        "weight_block_size": [8, 32] if method == "block" else None,
    }
    if method == "block":
        weight = codes.float() / divisors.repeat_interleave(8, 0).repeat_interleave(32, 1)
    else:
        weight = codes.float() / divisors.view(-1, 1)
    return Packed({"weight": codes, "weight_scale_inv": divisors}, config, weight)


def auto_round(n, k, packing="auto_round:auto_gptq", bits=4):
    """Its first packing stores each zero point less one, field by field, and has no g_idx."""
    if "awq" in packing:
        tensors, _, weight = awq(n, k)
    else:
        tensors, _, weight = gptq(n, k, bits=bits, v2=True)
        del tensors["g_idx"]
        if packing == "auto_round:auto_gptq":
            weight -= tensors["scales"].T.float().repeat_interleave(32, 1)
    config = {"quant_method": "auto-round", "packing_format": packing, "data_type": "int"}
    return Packed(tensors, config | {"bits": bits, "group_size": 32, "sym": False}, weight)


def fp8_by_row(n, k, writer="fbgemm"):
    codes, scales = fp8(n, k).tensors["weight"], scales_near(2e-4, n, 1)
    if writer == "fbgemm":
        config, stored = {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, scales
    else:
        config, stored = {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, scales.flatten()
    return Packed({"weight": codes, "weight_scale": stored}, config, codes.float() * scales)


def modelopt_fp8_blocks(n, k):
    tensors, _, weight = fp8(n, k)
    tensors["weight_scale"] = tensors.pop("weight_scale_inv")[:, None, :, None]
    return Packed(tensors, {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"}, weight)


def deepseek_v4_fp8(n, k):
    """The scales are powers of two, under the name `scale`."""
    tensors, config, _ = fp8(n, k)
    scales = tensors.pop("weight_scale_inv").to(torch.float8_e8m0fnu)
    spread = scales.float()[torch.arange(n)[:, None] // 128, torch.arange(k) // 128]
    return Packed(tensors | {"scale": scales}, config, tensors["weight"].float() * spread)


def deepseek_v4_fp4(n, k):
    tensors, _, weight = mxfp4(n, k)
    codes, scales = tensors["blocks"].flatten(1).view(torch.int8), tensors["scales"]
    config = {"quant_method": "fp8", "weight_block_size": [128, 128], "expert_dtype": "fp4"}
    return Packed({"weight": codes, "scale": scales.view(torch.float8_e8m0fnu)}, config, weight)
