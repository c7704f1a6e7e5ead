"""Other packages read the checkpoints that we have saved, and write down their weights."""

import sys
from pathlib import Path

import torch
from compressed_tensors.quantization import QuantizationConfig
from compressed_tensors.utils import match_name
from transformers import AutoModelForCausalLM

from tests.checkpoints.oracles import (
    by_bitsandbytes,
    by_compressed_tensors,
    config_in,
    tensors_in,
    write_dequantized,
)


def by_layer(folder):
    """Each layer through its package's own dequantiser, in float32."""
    config = config_in(folder)["quantization_config"]
    if config["quant_method"] == "bitsandbytes":
        return write_dequantized(folder, ".weight.absmax", by_bitsandbytes.dequantize)
    groups = QuantizationConfig.model_validate(config).config_groups.values()
    tensors, weights = tensors_in(folder), {}
    for name in [x.removesuffix(".weight_scale") for x in tensors if x.endswith(".weight_scale")]:
        named = (x for x in groups if any(match_name(name, target) for target in x.targets))
        scheme = next(named, None) or next(x for x in groups if "Linear" in x.targets)
        parts = {
            key[len(name) + 1 :]: x for key, x in tensors.items() if key.startswith(name + ".")
        }
        weights[name] = by_compressed_tensors.dequantized(parts, scheme)
    torch.save(weights, folder / "dequantized.pt")


def whole(folder):
    """The model through transformers, which hands it to that package."""
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, device_map="cpu", output_loading_info=True
    )
    assert not any(report.values()), report
    with torch.no_grad():
        torch.save(model(torch.arange(4)[None]).logits, folder / "logits.pt")


if __name__ == "__main__":
    for folder in Path(sys.argv[1]).glob("by-layer/*"):
        by_layer(folder)
    for folder in Path(sys.argv[1]).glob("whole/*"):
        whole(folder)
