"""Wrote the files in this folder, with `TRITON_INTERPRET=1`.

It ran on commit d54e74c with torch 2.11, on the CPU. The files stand for those that users have, so
do not write them again: a later release adds files of its own.
"""

import dataclasses
import pickle
from pathlib import Path

import torch

import tritongemm

FOLDER = Path(__file__).parent


class Layers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first = tritongemm.nn.Linear(8, 16, activation="gelu")
        self.gate, self.up = (torch.nn.Parameter(torch.randn(8, 16)) for _ in range(2))

    def forward(self, x, bytes_, scale):
        hidden = tritongemm.gated_linear(self.first(x), self.gate, self.up)
        return (
            tritongemm.addmm(x, hidden, self.gate[:, :8], alpha=2, beta=0.5),
            tritongemm.scaled_mm(bytes_, bytes_.T, scale, scale.T, out_dtype=torch.float32),
        )


def main():
    torch.manual_seed(0)
    x, scale = torch.randn(4, 8), torch.rand(4, 1)
    inputs = x, torch.randint(-9, 9, (4, 16), dtype=torch.int8), scale
    layers, layer = Layers(), tritongemm.nn.Linear(8, 4, activation="silu")
    traced = torch.fx.symbolic_trace(layer)
    config = tritongemm.plan(torch.ones(32, 64), torch.ones(64, 32)).config

    program = torch.export.export(layers, inputs)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds the writer's paths.
    torch.export.save(program, FOLDER / "program.pt2")
    torch.save(layer, FOLDER / "linear.pt")
    torch.save(traced, FOLDER / "traced.pt")
    products = sorted(set(tritongemm.__all__) - {"nn", "options", "override", "plan"})
    functions = {name: getattr(tritongemm, name) for name in products}
    (FOLDER / "functions.pickle").write_bytes(pickle.dumps(functions))
    (FOLDER / "config.pickle").write_bytes(pickle.dumps(config))
    with torch.no_grad():
        values = {"inputs": inputs, "program": layers(*inputs), "linear": layer(x)}
    torch.save(values | {"config": dataclasses.asdict(config)}, FOLDER / "values.pt")


if __name__ == "__main__":
    main()
