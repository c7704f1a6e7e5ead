"""AWQ's scales on an activation function. Importing this imports transformers.

AWQ multiplies a layer's columns by scales, and divides the step before that layer by them. Where
that step is a function with no weights, as in Falcon, the checkpoint has `act.scales`.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from tritongemm.compat import huggingface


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
