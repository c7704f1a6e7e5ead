"""Scripts in which other packages write checkpoints of a small model, and dequantise them.

Each but transformers' is run as a process of its own, since the packages patch torch and
transformers. It fills the folder that it is given with one checkpoint for each case. None imports
tritongemm.
"""

import json
from collections import defaultdict

import torch
from safetensors.torch import load_file


def write_dequantized(folder, telltale, dequantize):
    """Saves `dequantize(parts)` as the weight of each layer with a key that ends in `telltale`."""
    checkpoint = tensors_in(folder)
    layers = defaultdict(dict)
    for layer in (key.removesuffix(telltale) for key in checkpoint if key.endswith(telltale)):
        for key, tensor in checkpoint.items():
            if key.startswith(layer + telltale[0]):
                layers[layer][key[len(layer) + 1 :]] = tensor
    torch.save({name: dequantize(x) for name, x in layers.items()}, folder / "dequantized.pt")


def tensors_in(folder):
    return {key: x for file in folder.glob("*.safetensors") for key, x in load_file(file).items()}


def config_in(folder):
    return json.loads((folder / "config.json").read_text())
