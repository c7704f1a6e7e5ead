"""fp8 in blocks, and gpt-oss's MXFP4."""

from types import SimpleNamespace

import torch
from transformers import FineGrainedFP8Config, Mxfp4Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.checkpoints.models import dense_checkpoint, save
from tests.checkpoints.oracles import write_dequantized


def write_fp8(folder, kind, **settings):
    """Its loader quantises only on a GPU, so this calls the step that the loader would."""
    quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config(**settings))
    config, tensors = dense_checkpoint(kind, folder.with_suffix(".dense"))
    for key in [key for key in tensors if key.endswith("_proj.weight")]:
        tensors |= Fp8Quantize(quantizer).convert({key: [tensors[key]]})
    save(folder, config, tensors, quantizer.quantization_config.to_dict())

    def dequantize(parts):
        codes, scales = parts["weight"], parts["weight_scale_inv"]
        return Fp8Dequantize(quantizer)._dequantize_one(codes, scales, torch.float32)

    write_dequantized(folder, ".weight_scale_inv", dequantize)


def write_mxfp4(folder):
    """Its quantiser needs a GPU too, so the codes are random."""
    config, tensors = dense_checkpoint("gpt_oss", folder.with_suffix(".dense"))
    for key in [key for key in tensors if key.endswith("_proj")]:
        e, k, n = tensors.pop(key).shape
        tensors[f"{key}_blocks"] = torch.randint(256, (e, n, k // 32, 16), dtype=torch.uint8)
        tensors[f"{key}_scales"] = torch.randint(115, 123, (e, n, k // 32), dtype=torch.uint8)
    save(folder, config, tensors, Mxfp4Config().to_dict())

    def dequantize(parts):
        weight = convert_moe_packed_tensors(parts["blocks"], parts["scales"], dtype=torch.float32)
        return weight.mT.cpu()

    write_dequantized(folder, "_blocks", dequantize)


def write_all(out):
    write_fp8(out / "fp8", "llama")
    write_fp8(out / "fp8-small-blocks", "llama", weight_block_size=(32, 64))
    write_fp8(out / "fp8-powers-of-two", "llama", scale_fmt="ue8m0")
    write_fp8(out / "fp8-experts", "qwen3_moe")
    write_mxfp4(out / "mxfp4")
