"""AWQ's scales on an activation function. Importing this imports transformers.

AWQ multiplies a layer's columns by scales, and divides the step before that layer by them. Where
that step is a function with no weights, as in Falcon, the checkpoint has `act.scales`.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from tritongemm.compat import huggingface
from tritongemm.models.pretrained import placement


class ScaledActivation(nn.Module):
    """An activation function whose result is divided by one scale for each channel."""

    def __init__(self, function: nn.Module, scales: Tensor) -> None:
        super().__init__()
        self.function, self.scales = function, nn.Parameter(scales, requires_grad=False)

    def forward(self, input: Tensor) -> Tensor:
        return self.function(input) / self.scales


def insert(model: Any, checkpoint: Mapping[str, Tensor]) -> None:
    """Wrap each function that has scales. transformers then loads them as any other parameter."""
    functions = {
        f"{path}.scales": path for path, module in model.named_modules() if not module.state_dict()
    }
    rename = huggingface.key_renamer(model, functions)
    for key, scales in checkpoint.items():
        if key.endswith(".scales") and (path := functions.get(rename(key).name)):
            mlp = model.get_submodule(path.rpartition(".")[0])
            if scales.shape not in [x.shape[:1] for x in mlp.parameters()]:
                raise ValueError(
                    f"{key}: its shape, {tuple(scales.shape)}, fits no layer beside it"
                )
            empty = scales.to("meta", model.dtype)
            model.set_submodule(path, ScaledActivation(model.get_submodule(path), empty))


def fold(model: nn.Module, path: str) -> None:
    """Unwrap a function, and divide the dense weights that read its result by its scales."""
    mlp, name = placement.owner(model, path)
    scales = getattr(mlp, name).scales
    readers = {child: found for child in mlp.children() if (found := _readers(child, len(scales)))}
    if len(readers) != 1:
        raise ValueError(f"dequantize: {path}: it is not clear which layer undoes AWQ's scales")
    for weight in readers.popitem()[1]:
        weight.div_(scales)
    setattr(mlp, name, getattr(mlp, name).function)


def _readers(layer: nn.Module, inputs: int) -> list[Tensor]:
    """Return a layer's (N, K) weights whose K is `inputs`. A layer with an adapter has two."""
    weights: list[Any] = [
        x.weight.mT if placement.is_transposed(x) else x.weight
        for x in layer.modules()
        if isinstance(x, nn.Linear | Conv1D)
    ]
    return [x for x in weights if x.shape[-1] == inputs]
