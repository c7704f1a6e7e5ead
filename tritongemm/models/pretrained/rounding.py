"""Quantising a dense checkpoint while it loads. Importing this imports transformers.

transformers reads one weight at a time, and hands it to us before it reads the next.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from tritongemm.models.accelerate import quantizing
from tritongemm.models.accelerate.recipe import Recipe
from tritongemm.models.accelerate.survey import Survey
from tritongemm.models.pretrained.quantizer import BaseQuantizer
from tritongemm.quantized.weight import quantize
from tritongemm.weights.packing import BAND

NAME = "tritongemm-rounding"


@register_quantization_config(NAME)
class RoundingConfig(QuantizationConfigMixin):
    """The config by which transformers finds our `RoundingQuantizer`.

    `recipe` is a dict of a `Recipe`'s fields, since a config must be plain data.
    """

    def __init__(self, recipe: dict[str, Any], quant_method: Any = NAME) -> None:
        self.recipe, self.quant_method = recipe, quant_method


@register_quantizer(NAME)
class RoundingQuantizer(BaseQuantizer):
    """Quantises each chosen weight of a dense checkpoint as soon as it has been read."""

    def before_loading(self, model: Any, checkpoint_files: list[str]) -> None:
        self.recipe = Recipe(**self.quantization_config.recipe)
        self.errors: list[ValueError] = []
        self.shapes = {name: x.shape for name, x in model.named_parameters()}
        survey = Survey(model, loss=False)
        # transformers ties weights only once they are loaded.
        tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
        chosen = quantizing.choose(survey, self.recipe, is_loading=True)
        self.chosen = {x.name: x._replace(places=[]) for x in chosen if x.name not in tied}
        if not self.chosen:
            raise ValueError(
                f"from_pretrained: no layer of {type(model).__name__} can be {self.recipe.format}; "
                "accelerate() on the dense model reports why"
            )

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return param_name in self.chosen

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        """Say how many bytes a value will take, for `device_map` to count."""
        if not (choice := self.chosen.get(param_name)):
            return param.element_size()
        inputs = param.shape[-2 if choice.is_transposed else -1]
        return _bytes_per_value(self.recipe.format, choice.group_size, inputs, param.dtype)

    def get_quantize_ops(self) -> ConversionOps:
        return Rounding(self)

    def after_loading(self, model: Any) -> None:
        if self.errors:
            raise self.errors[0]
        self.check_shapes(model)
        self.finish(model)


class Rounding(ConversionOps):
    """The last step on a tensor's way from the file to the model."""

    def __init__(self, quantizer: RoundingQuantizer) -> None:
        self.quantizer = quantizer

    def convert(self, input_dict: dict[str, Any], *_: Any, **__: Any) -> dict[str, Any]:
        results = dict(input_dict)
        for name in input_dict.keys() & self.quantizer.chosen.keys():
            weight = input_dict[name][0] if isinstance(input_dict[name], list) else input_dict[name]
            try:
                results[name] = self.quantizer.chosen[name].apply(weight, self.quantizer.recipe)
            except ValueError as error:  # transformers would raise one that names no cause.
                self.quantizer.errors.append(error)
        return results


@functools.cache
def _bytes_per_value(format: str, group_size: int | None, inputs: int, dtype: torch.dtype) -> float:
    """Measure what a value takes with its share of the scales, on a weight that has no memory."""
    rows = torch.empty(BAND, inputs, dtype=dtype, device="meta")
    return quantize(rows, format, group_size=group_size).nbytes / rows.numel()
