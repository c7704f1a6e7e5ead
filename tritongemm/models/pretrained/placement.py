"""Which of a model's parameters each quantised layer of a checkpoint becomes."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from transformers.pytorch_utils import Conv1D

from tritongemm.compat import huggingface
from tritongemm.compat.experts import is_experts
from tritongemm.weights.checkpoints.layer import split

Tensors = dict[str, Tensor]  # One layer's tensors, by their keys in the checkpoint.

# A layer with one of these is quantised, even if its codes have gone missing.
TELLTALE_PARTS = re.compile(r"qweight|qzeros|scales|blocks|absmax|weight_(packed|scale\w*)")
# Checkpoints have a layer for each matrix of each expert. transformers has two stacks of them.
EXPERT = re.compile(r"(?P<experts>.*\.experts)\.(?P<index>\d+)\.(?P<matrix>\w+)\.weight")
MATRICES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}  # Mixtral's names.


@dataclass
class Source:
    """What one parameter is read from: one layer, or for each expert the layers of its rows."""

    layer: Tensors | None = None
    experts: list[list[Tensors]] = field(default_factory=list)

    def layers(self) -> Iterator[Tensors]:
        if self.layer is not None:
            yield self.layer
        for layers in self.experts:
            yield from layers


def place(model: Any, checkpoint: Mapping[str, Tensor]) -> dict[str, Source]:
    """Return the source of each quantised parameter, by its name in the model."""
    parameters = model.state_dict().keys()
    stacks = {name: x for name, x in model.named_modules() if is_experts(x)}
    rename = huggingface.key_renamer(model, [*parameters, *stacks])

    sources = {}
    of_experts: dict[str, dict[tuple[int, str], Tensors]] = defaultdict(dict)
    for layer, tensors in _quantized_layers(checkpoint).items():
        if all(rename(key).name in parameters for key in tensors) and not _has_codes(tensors):
            continue  # The model has parameters of its own with such names.
        is_stack = not any(key.startswith(f"{layer}.") for key in tensors)
        weight = rename(layer if is_stack else f"{layer}.weight")
        expert = EXPERT.fullmatch(weight.name)
        if weight.name in parameters and not weight.is_rearranged:
            sources[weight.name] = Source(layer=tensors)
        elif expert and (stack := rename(expert["experts"]).name) in stacks:
            matrix = MATRICES.get(expert["matrix"], expert["matrix"])
            of_experts[stack][int(expert["index"]), matrix] = tensors
        elif weight.destination in parameters:
            raise ValueError(f"{layer}: transformers rearranges this weight, so it must be dense")
        elif not huggingface.is_ignored(model, weight.destination):
            raise ValueError(f"{layer}: {type(model).__name__} has no weight for this layer")
    for stack, found in of_experts.items():
        sources |= _place_experts(stack, stacks[stack], found)
    return sources


def owner(model: Any, name: str) -> tuple[Any, str]:
    """Return a parameter's module, and its name there."""
    path, _, attribute = name.rpartition(".")
    return model.get_submodule(path), attribute


def is_transposed(module: Any) -> bool:
    """Whether a module holds its matrices as (K, N). Quantised checkpoints still have (N, K)."""
    return isinstance(module, Conv1D) or getattr(module, "is_transposed", False)


def has_plain_experts(module: Any) -> bool:
    """Whether a module's experts have no biases, and the gate's rows come before the up's."""
    return module.is_concatenated and not module.has_bias


def matrices_of(module: Any) -> dict[str, list[str]]:
    """Name the matrices that each expert has in each of a module's stacks, in order."""
    up = {"gate_up_proj": ["gate_proj", "up_proj"]} if module.has_gate else {"up_proj": ["up_proj"]}
    return up | {"down_proj": ["down_proj"]}


def prediction_layers(config: Any) -> list[str]:
    """Return patterns for the keys of layers that predict further tokens, which no model runs.

    DeepSeek and GLM number them after the last layer. transformers knows their numbers only for
    the published sizes of those models.
    """
    config = config.get_text_config()
    count = getattr(config, "num_nextn_predict_layers", None) or 0
    prefix = r"^(model\.)?(language_model\.)?layers"
    return [rf"{prefix}\.{config.num_hidden_layers + index}\." for index in range(count)]


def _quantized_layers(checkpoint: Mapping[str, Tensor]) -> dict[str, Tensors]:
    """Find the quantised layers by their tensors, since each config lists them in its own way."""
    layers: dict[str, Tensors] = defaultdict(dict)
    for key, tensor in checkpoint.items():
        layers[split(key)[0]][key] = tensor
    return {
        layer: tensors
        for layer, tensors in layers.items()
        if _has_codes(tensors) or any(TELLTALE_PARTS.fullmatch(split(key)[1]) for key in tensors)
    }


def _has_codes(tensors: Tensors) -> bool:
    """Whether a layer's weight is of bytes, which transformers would load without their scales."""
    return any(split(key)[1] == "weight" and x.itemsize == 1 for key, x in tensors.items())


def _place_experts(
    name: str, module: Any, found: dict[tuple[int, str], Tensors]
) -> dict[str, Source]:
    """Gather into stacks the layers of a module's experts, which are `found` by index and name."""
    if not has_plain_experts(module):
        raise ValueError(f"{name}: {type(module).__name__} can only be read from stacked tensors")
    indices = range(len(module.down_proj))
    sources = {}
    for parameter, matrices in matrices_of(module).items():
        keys = [(index, matrix) for index in indices for matrix in matrices]
        missing = [key for key in keys if key not in found]
        if missing == keys:
            continue  # This stack is dense.
        if missing:
            index, matrix = missing[0]
            raise ValueError(
                f"{name}.{index}.{matrix}: it is missing or dense, but other experts are quantised"
            )
        experts = [[found.pop((index, matrix)) for matrix in matrices] for index in indices]
        sources[f"{name}.{parameter}"] = Source(experts=experts)
    if found:
        index, matrix = min(found)
        raise ValueError(
            f"{name}.{index}.{matrix}: it is no part of the model's {len(indices)} experts"
        )
    return sources
