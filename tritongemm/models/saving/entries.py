"""Which layers of a checkpoint a model's weights become. Importing this imports transformers."""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from tritongemm.compat import huggingface
from tritongemm.compat.experts import is_experts
from tritongemm.models.pretrained import placement
from tritongemm.models.pretrained.experts import SeparateExperts
from tritongemm.quantized.weight import QuantizedWeight, plain_of
from tritongemm.weights.plain import PlainWeight
from tritongemm.weights.writers.entry import Entry, NotHeldError

# The weights that make up a parameter. A stack or a layer is one, and `SeparateExperts` are many.
Parameters = dict[str, list[QuantizedWeight]]


def quantized_parameters(model: Any, state: Mapping[str, Any]) -> Parameters:
    separate = [f"{name}." for name, x in model.named_modules() if isinstance(x, SeparateExperts)]
    parameters: Parameters = {}
    for key, x in state.items():
        if isinstance(x, QuantizedWeight):
            name = next((name[:-1] for name in separate if key.startswith(name)), key)
            parameters.setdefault(name, []).append(x)
    return parameters


def can_use_original_names(model: Any, parameters: Parameters) -> bool:
    """Whether the model's published checkpoints have each of these layers as the model has it.

    Otherwise transformers splits, joins or transposes it while it loads, which codes do not allow.
    """
    rename = huggingface.key_renamer(model, model.state_dict())
    for name, (weight, *_) in parameters.items():
        if not is_experts(placement.owner(model, name)[0]):
            keys = _original_keys(model, name, weight.shape)
            if len(keys) != 1 or rename(keys[0]).is_rearranged:
                if rename(name).is_rearranged:
                    raise NotHeldError(f"{name}: transformers rearranges it while it loads")
                return False
    return True


def entries(model: Any, parameters: Parameters) -> Iterator[Entry]:
    for name, weights in parameters.items():
        module, attribute = placement.owner(model, name)
        weight = weights[0]
        if weight.is_meta:
            raise NotHeldError(f"{name}: it is offloaded, or on the meta device")
        if weight.is_transposed != placement.is_transposed(module):
            raise NotHeldError(f"{name}: a checkpoint cannot say which of its sides is the input")
        entry = partial(Entry, name, weight.format, weight.dtype, weight.activations)
        if is_experts(module) and placement.has_plain_experts(module):
            layers = _expert_layers(model, name, weights)
            patterns = [re.sub(r"\d+(?=\\\.\w+$)", r"\\d+", re.escape(x)) for x in layers]
            targets = tuple(f"re:{x}$" for x in dict.fromkeys(patterns))
            yield entry(partial(_taken_apart, layers, weights), targets, is_linear=True)
        elif is_experts(module):
            yield entry(partial(_whole, name, weight), (), is_linear=False, is_stack=True)
        elif attribute == "weight" and weight.dim() == 2:
            (key,) = _original_keys(model, name, weight.shape)
            layer, own = key.removesuffix(".weight"), name.removesuffix(".weight")
            is_linear = isinstance(module, nn.Linear)
            yield entry(partial(_whole, layer, weight), (layer, own), is_linear=is_linear)
        else:
            raise NotHeldError(f"{name}: it belongs neither to a linear layer nor to experts")


def _original_keys(model: Any, name: str, shape: tuple[int, ...]) -> list[str]:
    return list(huggingface.as_saved(model, {name: torch.empty(shape, device="meta")}))


def _whole(layer: str, weight: QuantizedWeight) -> dict[str, PlainWeight]:
    return {layer: plain_of(weight)}


def _expert_layers(model: Any, name: str, weights: list[QuantizedWeight]) -> list[str]:
    """Name a layer for each matrix of each expert, in the order of the stack's rows."""
    module, attribute = placement.owner(model, name)
    matrices, count = placement.matrices_of(module)[attribute], len(getattr(module, attribute))
    first = weights[0]
    shape = first.shape if first.dim() == 3 else (count, len(matrices) * len(first), first.shape[1])
    original = {}
    for key in _original_keys(model, name, shape):
        if found := placement.EXPERT.fullmatch(key):
            matrix = placement.MATRICES.get(found["matrix"], found["matrix"])
            original[int(found["index"]), matrix] = key.removesuffix(".weight")
    path = name.removesuffix(f".{attribute}")
    return [
        original.get((index, matrix), f"{path}.{index}.{matrix}")
        for index in range(count)
        for matrix in matrices
    ]


def _taken_apart(layers: list[str], weights: list[QuantizedWeight]) -> dict[str, PlainWeight]:
    each: list[Any] = [x for w in weights for x in (w.unbind() if w.dim() == 3 else [w])]
    matrices = [plain_of(x) for x in each]
    rows = sum(len(x.codes) for x in matrices) // len(layers)  # A gate's and an up's are as many.
    parts = [x.rows(i, i + rows) for x in matrices for i in range(0, len(x.codes), rows)]
    return dict(zip(layers, parts, strict=True))
