"""What a writer is given, and what it returns."""

from collections.abc import Callable, Iterable, Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritongemm.weights.plain import PlainWeight


class Role(Enum):
    """What a parameter is to the libraries that read the checkpoint."""

    LINEAR = auto()  # The weight of a `torch.nn.Linear`.
    OTHER_LAYER = auto()  # The weight of a layer of another class, such as GPT-2's `Conv1D`.
    EXPERTS = auto()  # A stack that is written as a linear layer for each matrix of each expert.
    WHOLE_STACK = auto()  # A stack of gpt-oss's, which is written in one piece.


class Entry(NamedTuple):
    """One quantised parameter of a model. It becomes one layer of a checkpoint, or several."""

    name: str
    format: str
    dtype: torch.dtype
    activations: str | None
    # A function that unpacks the layers by name, since a whole model would not fit in that form.
    layers: Callable[[], dict[str, PlainWeight]]
    targets: tuple[str, ...]  # Names and "re:" patterns by which other libraries find the layers.
    role: Role


class Written(NamedTuple):
    """The quantised part of a checkpoint."""

    tensors: dict[str, Tensor]
    config: dict[str, Any]  # The `quantization_config` of config.json.


class NotHeldError(ValueError):
    """A layout cannot hold a weight exactly."""


def keyed(prefix: str, parts: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Give a layer's tensors their keys, and memory of their own on the CPU."""
    return {
        prefix + part: x.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for part, x in parts.items()
    }


def layers_of(entries: Iterable[Entry]) -> Iterable[tuple[str, PlainWeight]]:
    """Yield each layer with its name, and unpack only one entry at a time."""
    for entry in entries:
        yield from entry.layers().items()
