"""What a writer is given, and what it returns."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritongemm.weights.plain import PlainWeight


class Entry(NamedTuple):
    """One quantised parameter of a model. It becomes one layer of a checkpoint, or several."""

    name: str
    format: str
    dtype: torch.dtype
    activations: str | None
    # It unpacks the layers, by their names. A whole model would not fit in memory in that form.
    layers: Callable[[], dict[str, PlainWeight]]
    targets: tuple[str, ...]  # Names and "re:" patterns by which other libraries find the layers.
    is_linear: bool  # Other libraries make its layers of the class `Linear`.
    is_stack: bool = False  # Its one layer holds all experts, since they cannot be taken apart.


class Written(NamedTuple):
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
    for entry in entries:
        yield from entry.layers().items()
