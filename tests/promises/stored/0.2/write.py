"""Wrote the files in this folder other than `quantized.pt`, with `TRITON_INTERPRET=1`.

It ran on commit 97049f9 with torch 2.11, on the CPU. The files stand for those that users have, so
do not write them again: a later release adds files of its own.
"""

import dataclasses
import pickle
from pathlib import Path

import torch
from torch import nn

import tritongemm
from tritongemm.ops import quantized
from tritongemm.ops.weight import packed_of

FOLDER = Path(__file__).parent
# The functions that a saved or traced model can refer to.
FUNCTIONS = (
    "addmm baddbmm bmm epilogue gated_linear grouped_mm linear linear_cross_entropy matmul mm"
    " quantize scaled_mm"
)


@tritongemm.epilogue
def capped(product, shift, cap):
    value = cap * torch.tanh(product / cap) + shift
    return value, torch.where(value > 0, value, 0.5).half()


class DenseProducts(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = tritongemm.nn.Linear(8, 16, activation="gelu")
        self.gate, self.up = (nn.Parameter(torch.randn(8, 16) / 4) for _ in range(2))
        self.experts = nn.Parameter(torch.randn(2, 8, 8))

    def forward(self, x, bytes_, scale, ends, target):
        hidden = tritongemm.gated_linear(self.first(x), self.gate, self.up)
        return (
            tritongemm.addmm(x, hidden, self.gate[:, :8], alpha=2, beta=0.5),
            tritongemm.grouped_mm(x, self.experts, offs=ends),
            tritongemm.scaled_mm(bytes_, bytes_.T, scale, scale.T, out_dtype=torch.float32),
            *capped(x, self.up, self.first.bias, 3.0),
            tritongemm.linear_cross_entropy(x, self.first.weight, target, label_smoothing=0.1),
        )


class PackedProduct(nn.Module):
    """What `run_decompositions()` makes of a quantised layer, on a later torch than 2.11."""

    def __init__(self, weight):
        super().__init__()
        self.words, self.scales = map(nn.Buffer, packed_of(weight))
        self.scheme = weight._kind.scheme._asdict()

    def forward(self, x):
        absent = dict.fromkeys(["bias", "residual", "offsets", "activation"])
        flags = {"transposed": True, "quantizes_input": False, "save": False}
        weights = [self.words, self.scales]
        arguments = quantized.Arguments(x, weights, **self.scheme, **absent, **flags)
        return quantized.quantized(*arguments)[0]


def mlp(dtype=torch.float32, **options):
    model = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 8)).to(dtype)
    tritongemm.accelerate(model, **options)
    return model


def main():
    torch.manual_seed(0)
    x, wide = torch.randn(4, 8), torch.randn(4, 32)
    bytes_, ends = torch.randint(-9, 9, (4, 16), dtype=torch.int8), torch.tensor([1, 4])
    dense_inputs = x, bytes_, torch.rand(4, 1), ends, torch.tensor([3, -100, 0, 15])
    layer, int4 = tritongemm.nn.Linear(8, 4, activation="silu"), mlp(torch.float16, weights="int4")
    programs = {
        "dense.pt2": (DenseProducts(), dense_inputs),
        "int4.pt2": (int4, (wide.half(),)),
        "packed.pt2": (PackedProduct(int4[0].weight), (wide.half(),)),
    }
    pickles = {
        "linear.pt": (layer, (x,)),
        "traced.pt": (torch.fx.symbolic_trace(layer), (x,)),
        "epilogue.pt": (tritongemm.epilogue(torch.sigmoid), (x, x.T)),
        "accelerated.pt": (mlp(), (wide,)),
        "int4.pt": (int4, (wide.half(),)),
    }

    for name, (module, inputs) in programs.items():
        program = torch.export.export(module, inputs)
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # It holds the writer's paths.
        torch.export.save(program, FOLDER / name)
    for name, (module, _) in pickles.items():
        torch.save(module, FOLDER / name)
    functions = {name: getattr(tritongemm, name) for name in FUNCTIONS.split()}
    (FOLDER / "functions.pickle").write_bytes(pickle.dumps(functions))
    config = tritongemm.plan(torch.ones(32, 64), torch.ones(64, 32)).config
    (FOLDER / "config.pickle").write_bytes(pickle.dumps(config))

    with torch.no_grad():
        calls = {name: (args, f(*args)) for name, (f, args) in (programs | pickles).items()}
    torch.save({"calls": calls, "config": dataclasses.asdict(config)}, FOLDER / "values.pt")


if __name__ == "__main__":
    main()
