"""Small random modules that look much like the ones `accelerate()` replaces.

A forward is written as source, since `accelerate()` reads a function's bytecode too. About half of
them get a step that must not be lost.
"""

import math
import random
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

# All are larger than the samples' sizes, and the slices below fall between the two.
INPUTS, OUTPUTS = 72, 80
SHAPES = (50, INPUTS), (5, 2, INPUTS), (2, 17, INPUTS), (INPUTS,), (2, 1, 3, INPUTS)

# The forward of a layer, and whether it stores its weight transposed.
PRODUCTS = [
    ("F.linear({x}, {w}, {b})", False),
    ("F.linear({x}, weight={w}, bias={b})", False),
    ("{x} @ {w}.T + {b}", False),
    ("{b} + torch.matmul({x}, {w}.transpose(0, 1))", False),
    ("{x} @ {w} + {b}", True),
    ("torch.addmm({b}, {x}.view(-1, x.size(-1)), {w}).view(x.shape[:-1] + (-1,))", True),
    ("torch.addmm({b}, {x}.view(-1, x.size(-1)), {w}, beta=0).view(x.size()[:-1] + (-1,))", True),
    ("F.linear({x}[..., :64], {w}[:, :64], {b})", False),
    ("F.linear({x}, {w}, {b})[..., :96][:48]", False),
    ("torch.add({x} @ {w}.t(), {b}, alpha=1 + 1e-7)", False),
]
UNBIASED_PRODUCTS = [("F.linear({x}, {w})", False), ("{x} @ {w}.mT", False), ("{x} @ {w}", True)]
ODD_BIASES = [
    lambda bias: bias.view(1, 1, -1),
    lambda bias: bias.view(1, -1),
    lambda bias: bias[:1],
    lambda bias: bias[0],
    lambda bias: bias.float(),
    lambda bias: bias.expand(2, 1, 1, 1, -1),
]
ACTIVATIONS = [
    "F.relu({h})",
    "{h}.relu_()",
    "F.silu({h}, inplace=True)",
    "F.gelu({h})",
    "F.gelu({h}, approximate='tanh')",
    "self.act({h})",
    "self.act({h})",
    "torch.sigmoid({h}) * {h}",
    "{h} * 0.5 * (1.0 + torch.erf({h} / math.sqrt(2.0)))",
    "0.5 * {h} * (1 + torch.tanh(math.sqrt(2 / math.pi) * ({h} + 0.044715 * {h} ** 3)))",
    "0.5 * {h} * (1 + ({h} * 0.7978845608028654 * (1 + 0.044715 * {h} * {h})).tanh())",
]
NEAR_MISSES = [
    "{h} * torch.sigmoid(1.00001 * {h})",
    "{h} * torch.sigmoid({h}.detach())",
    "{h} * F.relu({h}, inplace=True)",
    "F.relu({h}) * F.relu({h})",
    "F.relu(({h} + 1e9) - 1e9)",
    "F.relu({h}) * torch.sigmoid({h} + 20)",
    "torch.add(F.relu({h}), {h}, alpha=1e-8)",
    "F.relu({h}[..., :64])",
    "F.gelu({h})[:48]",
]
MODULES = nn.ReLU, lambda: nn.ReLU(inplace=True), nn.SiLU, nn.GELU, nn.Tanh, nn.Identity
# Statements on a value, each of which changes the result or its gradient at some size.
STEPS = [
    "{h} = {h}[..., :64]",
    "{h} = {h}[..., -64:]",
    "{h} = {h}[:48]",
    "{h} = {h}[:4]",
    "{h} = {h}[None][0]",
    "{h} = {h}.chunk(1)[0]",
    "{h} = {h}.float().double()",
    "{h} = {h}.to(torch.bfloat16).to(x.dtype)",
    "{h} = {h}.clamp(max=2)",
    "{h} = {h} * self.scale",
    "{h} = (-2) ** {h}.detach().sign() * {h}",
    "{h} = {h} * 2 if {h}.dim() in {{2, 3}} else {h}",
    "{h} = {h} + 1e-7",
    "{h}.mul_(2)",
    "{h}.relu_()",
    "{h} += 1",
    "{h}[..., 70:] = 0",
    "{h}[..., 70:].zero_()",
    "F.dropout({h}, 0.5, self.training, inplace=True)",
    "shape = {h}.shape; {h}.unsqueeze_(0); {h} = {h}.reshape(shape)",
    "kept = {h}",
    "kept = {h}.sum()",
    "x.relu_()",
    "x = x * 2",
]


class Case(NamedTuple):
    module: nn.Module
    shape: tuple[int, ...]  # Of its input.
    source: str  # Of every forward in it, for a failure's message.


def case(seed: int) -> Case:
    torch.manual_seed(seed)
    return _Drawing(seed).case()


class _Drawing(random.Random):
    source = ""

    def case(self) -> Case:
        kind = self.choice(["activated", "activated", "gated", "gated", "packed"])
        lines = ["x = x.clone()", "kept = x", "h = self.first(x)", *self.steps("h")]
        if kind == "gated":
            lines += ["up = self.second(x)", *self.steps("up")]
        elif kind == "packed":
            names, dim = self.choice(["h, up", "up, h"]), self.choice([-1, -1, -1, 0, 1])
            lines += [f"{names} = h.chunk(2, dim={dim})", *self.steps("up")]
        activation = self.choice(NEAR_MISSES if self.random() < 0.15 else ACTIVATIONS)
        lines += [f"y = {activation.format(h='h')}"]
        if kind != "activated":
            lines += [*self.steps("y"), self.choice(["y = y * up", "y = up * y"])]
        module = self.module([*lines, *self.steps("y", 0.5), "return y, kept, x"])

        has_bias = self.random() < (0.8 if kind == "activated" else 0.2)
        module.first, module.second = self.layer(has_bias), self.layer(has_bias)
        module.act, module.scale = self.choice(MODULES)(), self.choice([1, 1 + 1e-7, 3])
        return Case(module, self.choice(SHAPES), self.source)

    def steps(self, name: str, chance: float = 0.15) -> list[str]:
        return [self.choice(STEPS).format(h=name)] if self.random() < chance else []

    def layer(self, has_bias: bool) -> nn.Module:
        if self.random() < 0.5:
            layer = nn.Linear(INPUTS, OUTPUTS, has_bias, dtype=torch.float64)
        else:
            product, is_transposed = self.choice(PRODUCTS if has_bias else UNBIASED_PRODUCTS)
            result = "y = " + product.format(x="x", w="self.weight", b="self.bias")
            layer = self.module([*self.steps("x", 0.1), result, *self.steps("y", 0.1), "return y"])
            shape = (INPUTS, OUTPUTS) if is_transposed else (OUTPUTS, INPUTS)
            layer.weight = nn.Parameter(torch.randn(shape, dtype=torch.float64) / 8)
            layer.bias = nn.Parameter(torch.randn(OUTPUTS).double()) if has_bias else None
            layer.scale = 1 + 1e-7
        if has_bias and self.random() < 0.3:
            layer.bias = nn.Parameter(self.choice(ODD_BIASES)(layer.bias.detach()).clone())
            self.source += f"# A bias of {tuple(layer.bias.shape)}, {layer.bias.dtype}\n"
        return layer

    def module(self, lines: list[str]) -> nn.Module:
        source = "def forward(self, x):\n" + "".join(f"    {line}\n" for line in lines)
        self.source += source
        names = {"torch": torch, "F": F, "math": math}
        exec(source, names)
        return type("Generated", (nn.Module,), {"forward": names["forward"]})()
