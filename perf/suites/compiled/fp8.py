"""The providers of fp8 training, each of which changes a model's layers in place."""

from typing import Any

from perf.measuring.rows import OURS

_RECIPES = {"torchao, by tensor": "tensorwise", "torchao, by row": "rowwise"}
TORCHAO = tuple(_RECIPES)
WITHOUT_FP8 = "our backend in bf16"


def convert(provider: str, model: Any) -> None:
    """The head keeps its precision."""
    if provider == OURS:
        import tritongemm

        tritongemm.accelerate(model, precision="fp8")
        return
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = Float8LinearConfig.from_recipe_name(_RECIPES[provider])
    convert_to_float8_training(model, config=config, module_filter_fn=lambda _, x: x != "lm_head")
