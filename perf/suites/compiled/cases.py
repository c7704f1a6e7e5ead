"""The cases of the suite, and the function that builds one of them for one provider."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from perf.measuring.device import ON_GPU
from perf.measuring.rows import COMPILED, EAGER, OURS
from perf.suites.compiled import fp8, generating, training, vision
from perf.suites.compiled.program import Backend, Program

Build = Callable[..., Program]  # It takes the backend, and whether to be small.


class Recipe(NamedTuple):
    """The way to build a case."""

    build: Build
    task: str  # The cases of one task share a mean.
    needs: str = "transformers"  # The optional package that the model comes from.
    weights: str | None = None  # The format that ours are quantised to. The baseline's stay bf16.
    baseline: str = COMPILED  # If it is eager torch, ours is not compiled either.
    is_fp8: bool = False  # Ours and the peers train in fp8, and the baseline in bf16.
    peers: tuple[str, ...] = ()


def _in_fp8(model: str, task: str, *, has_head: bool = True, **rest: Any) -> Recipe:
    return Recipe(partial(training.dense, model, has_head=has_head), task, is_fp8=True, **rest)


CASES = {
    "Qwen2.5-0.5B": Recipe(partial(training.dense, "qwen"), "training"),
    "Llama-3-8B, 4 layers": Recipe(partial(training.dense, "llama-8b"), "training"),
    "Qwen3-30B-A3B, 2 layers": Recipe(training.with_experts, "training"),
    "Qwen3-30B-A3B, 2 layers alone": Recipe(
        partial(training.with_experts, has_head=False), "layers"
    ),
    "ViT-L/16": Recipe(vision.vit, "forward", needs="timm"),
    "DiT-XL/2": Recipe(vision.dit, "forward", needs="timm"),
    "Llama-3-8B, 12 layers": Recipe(generating.llama, "generate"),
    "Llama-3-8B, 12 layers, int4": Recipe(generating.llama, "generate int4", weights="int4"),
}
# Those of the `fp8` suite.
FP8_CASES = {
    "Llama-3-8B's layers alone": _in_fp8("llama-8b", "layers", has_head=False, peers=fp8.TORCHAO),
    "Llama-3-8B's layers, with the head": _in_fp8("llama-8b", "training", peers=fp8.TORCHAO),
    "Llama-3-8B's layers alone, eager": _in_fp8(
        "llama-8b", "eager layers", has_head=False, baseline=EAGER
    ),
    "Qwen2.5-0.5B, asked for fp8": _in_fp8("qwen", "small layers", peers=(fp8.WITHOUT_FP8,)),
}


def recipe_of(case: str) -> Recipe:
    return (CASES | FP8_CASES)[case]


def build(case: str, provider: str, *, small: bool = not ON_GPU) -> Program:
    """Build a case on the device, with the same weights and inputs in every process.

    Nothing is compiled until its first step. A `small` one is tiny enough for the interpreter.
    """
    recipe, options = recipe_of(case), dict[str, Any]()
    backend: Backend | None = "inductor"
    if provider in (OURS, fp8.WITHOUT_FP8):  # By its name, the package would have to be installed.
        from tritongemm.models.inductor.backend import backend
    if recipe.weights and provider == OURS:
        options["weights"] = recipe.weights
    if recipe.is_fp8 and provider in (OURS, *fp8.TORCHAO):
        options["prepare"] = partial(fp8.convert, provider)
    return recipe.build(None if recipe.baseline == EAGER else backend, small, **options)
