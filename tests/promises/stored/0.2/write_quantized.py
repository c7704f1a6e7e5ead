"""Wrote `quantized.pt`, in version 1 of the format.

It ran with torch 2.11, on the CPU. Do not write it again: a later version adds a file of its own.
"""

from pathlib import Path

import torch

from tests.weights.making import FORMATS, FP16, shuffled, weight

FOLDER = Path(__file__).parent


def main():
    torch.manual_seed(0)
    weights = {name: weight(3, 128, format=name) for name in FORMATS}
    weights |= {
        "fp8 activations": weight(3, 40, format="fp8", dtype=FP16, activations="fp8"),
        "odd": torch.nn.Parameter(weight(3, 37, group_size=-1), requires_grad=False),
        "act-order": shuffled(3, 64),
        "experts": weight(2, 3, 32, format="nvfp4").mT,
    }
    values = {name: w.dequantize(torch.float32) for name, w in weights.items()}
    torch.save({"weights": weights, "values": values}, FOLDER / "quantized.pt")


if __name__ == "__main__":
    main()
