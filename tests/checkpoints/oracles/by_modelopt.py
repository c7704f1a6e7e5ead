"""NVFP4, and fp8 with a scale for the matrix, for each row or for each block."""

import sys
from pathlib import Path

import modelopt.torch.quantization as mtq
import torch
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

from tests.checkpoints.models import VOCABULARY, small_model
from tests.checkpoints.oracles import write_dequantized


def dequantize(parts):
    codes, scale = parts["weight"], parts["weight_scale"]
    if "weight_scale_2" not in parts:
        weight = FP8QTensor(codes.shape, torch.float32, codes)
        if scale.dim() < 2:
            return weight.dequantize(scale=scale.reshape(-1, 1))
        scale = scale.reshape(len(scale), -1)
        return weight.dequantize(scale=scale, block_sizes={-1: 128, -2: 128})
    weight = NVFP4QTensor((len(codes), 2 * codes.shape[1]), torch.float32, codes)
    return weight.dequantize(
        scale=scale, double_scale=parts["weight_scale_2"], block_sizes={-1: 16}
    )


def write(folder, config, kind="llama"):
    model = small_model(kind)
    model.config.architectures = [type(model).__name__]
    mtq.quantize(model, config, lambda model: model(torch.randint(VOCABULARY, (2, 16))))
    export_hf_checkpoint(model, export_dir=folder)
    write_dequantized(folder, ".weight_scale", dequantize)


if __name__ == "__main__":
    out = Path(sys.argv[1])
    write(out / "nvfp4", mtq.NVFP4_DEFAULT_CFG)
    write(out / "nvfp4-experts", mtq.NVFP4_DEFAULT_CFG, "mixtral")
    write(out / "fp8", mtq.FP8_DEFAULT_CFG)
    write(out / "fp8-rows", mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG)
    write(out / "fp8-blocks", mtq.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG)
    write_dequantized(out / "ours", ".weight_scale", dequantize)
