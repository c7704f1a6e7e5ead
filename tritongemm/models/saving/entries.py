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
from tritongemm.weights.writers.entry import Entry, NotHeldError, Role

# The weights that make up a parameter. A stack or a layer is one, and `SeparateExperts` are many.
Parameters = dict[str, list[QuantizedWeight]]


def quantized_parameters(model: Any, state: Mapping[str, Any]) -> Parameters:
    """Return the quantised weights in a state dict, by the name of the parameter that they form."""
    separate = [f"{name}." for name, x in model.named_modules() if isinstance(x, SeparateExperts)]
    parameters: Parameters = {}
    for key, x in state.items():
        if isinstance(x, QuantizedWeight):
            name = next((name[:-1] for name in separate if key.startswith(name)), key)
            parameters.setdefault(name, []).append(x)
    return parameters


def can_use_published_names(model: Any, parameters: Parameters) -> bool:
    """Whether the model's published checkpoints have each of these layers as the model has it.

    Otherwise transformers splits, joins or transposes it while it loads, which codes do not allow.
    """
    rename = huggingface.key_renamer(model, model.state_dict())
    for name, (weight, *_) in parameters.items():
        if not is_experts(placement.owner(model, name)[0]):
            keys = published_keys(model, name, weight.shape)
            if len(keys) != 1 or rename(keys[0]).is_rearranged:
                if rename(name).is_rearranged:
                    raise NotHeldError(f"{name}: transformers rearranges it while it loads")
                return False
    return True


def entries(model: Any, parameters: Parameters, *, as_published: bool) -> Iterator[Entry]:
    """Describe each parameter for the writers.

    A layer has the model's own name for it, unless `as_published`. An expert's matrix always has
    its published name, since transformers knows it by no other.
    """
    for name, weights in parameters.items():
        module, attribute = placement.owner(model, name)
        weight = weights[0]
        if weight.is_meta:
            raise NotHeldError(f"{name}: it is offloaded, or on the meta device")
        if weight.is_transposed != placement.is_transposed(module):
            raise NotHeldError(f"{name}: a checkpoint cannot say which of its sides is the input")
        entry = partial(Entry, name, weight.format, weight.dtype, weight.activations)
        if type(module).__name__ == "GptOssExperts":  # The one class with a layout of its own.
            yield entry(partial(_whole, name, weight), (), Role.WHOLE_STACK)
        elif is_experts(module):
            layers = _expert_layers(model, name, weights)
            # One pattern stands for a matrix of all the experts: it has `\d+` for their index.
            patterns = [re.sub(r"\d+(?=\\\.\w+$)", r"\\d+", re.escape(x)) for x in layers]
            targets = tuple(f"re:{x}$" for x in dict.fromkeys(patterns))
            yield entry(partial(_taken_apart, layers, weights), targets, Role.EXPERTS)
        elif attribute == "weight" and weight.dim() == 2:
            (key,) = published_keys(model, name, weight.shape) if as_published else (name,)
            layer, own = key.removesuffix(".weight"), name.removesuffix(".weight")
            role = Role.LINEAR if isinstance(module, nn.Linear) else Role.OTHER_LAYER
            yield entry(partial(_whole, layer, weight), (layer, own), role)
        else:
            raise NotHeldError(f"{name}: it belongs neither to a linear layer nor to experts")


def published_keys(model: Any, name: str, shape: tuple[int, ...]) -> list[str]:
    """Return the keys that a parameter has in the model's published checkpoints."""
    return list(huggingface.as_published(model, {name: torch.empty(shape, device="meta")}))


def _whole(layer: str, weight: QuantizedWeight) -> dict[str, PlainWeight]:
    return {layer: plain_of(weight)}


def _expert_layers(model: Any, name: str, weights: list[QuantizedWeight]) -> list[str]:
    """Name a layer for each matrix of each expert, in the order of the stack's rows."""
    module, attribute = placement.owner(model, name)
    matrices, count = placement.matrices_of(module)[attribute], len(getattr(module, attribute))
    first = weights[0]
    shape = first.shape if first.dim() == 3 else (count, len(matrices) * len(first), first.shape[1])
    published = {}
    for key in published_keys(model, name, shape):
        if found := placement.EXPERT.fullmatch(key):
            matrix = placement.MATRICES.get(found["matrix"], found["matrix"])
            published[int(found["index"]), matrix] = key.removesuffix(".weight")
    wanted = [(index, matrix) for index in range(count) for matrix in matrices]
    if not (placement.has_plain_experts(module) and published.keys() >= set(wanted)):
        raise NotHeldError(
            f"{name}: transformers loads these experts only from a dense stack; name them in skip"
        )
    return [published[x] for x in wanted]


def _taken_apart(layers: list[str], weights: list[QuantizedWeight]) -> dict[str, PlainWeight]:
    """Cut the weights' rows into one matrix for each of the layers."""
    each: list[Any] = [x for w in weights for x in (w.unbind() if w.dim() == 3 else [w])]
    matrices = [plain_of(x) for x in each]
    rows = sum(len(x.codes) for x in matrices) // len(layers)  # A gate's and an up's are as many.
    parts = [x.rows(i, i + rows) for x in matrices for i in range(0, len(x.codes), rows)]
    return dict(zip(layers, parts, strict=True))
