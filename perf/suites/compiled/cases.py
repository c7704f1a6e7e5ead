"""The cases of the suite, and the function that builds one of them for one provider."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from perf.measuring.device import ON_GPU
from perf.measuring.rows import COMPILED, OURS
from perf.suites.compiled import generating, training, vision
from perf.suites.compiled.program import Program

PROVIDERS = COMPILED, OURS  # The first is the baseline.


class Recipe(NamedTuple):
    """The way to build a case."""

    build: Callable[..., Program]  # It takes the backend, and whether to be small.
    task: str  # The cases of one task share a mean.
    needs: str = "transformers"  # The optional package that the model comes from.
    weights: str | None = None  # The format that ours are quantised to. The baseline's stay bf16.


CASES = {
    "Qwen2.5-0.5B": Recipe(partial(training.dense, "qwen"), "training"),
    "Llama-3-8B, 4 layers": Recipe(partial(training.dense, "llama-8b"), "training"),
    "Qwen3-30B-A3B, 2 layers": Recipe(training.with_experts, "training"),
    "ViT-L/16": Recipe(vision.vit, "forward", needs="timm"),
    "DiT-XL/2": Recipe(vision.dit, "forward", needs="timm"),
    "Llama-3-8B, 12 layers": Recipe(generating.llama, "generate"),
    "Llama-3-8B, 12 layers, int4": Recipe(generating.llama, "generate int4", weights="int4"),
}


def build(case: str, provider: str, *, small: bool = not ON_GPU) -> Program:
    """Build a case on the device, with the same weights and inputs in every process.

    Nothing is compiled until its first step. A `small` one is tiny enough for the interpreter.
    """
    recipe = CASES[case]
    if provider == COMPILED:
        return recipe.build("inductor", small)
    from tritongemm.models.inductor.backend import backend  # Its name needs the package installed.

    return recipe.build(backend, small, **({"weights": recipe.weights} if recipe.weights else {}))
