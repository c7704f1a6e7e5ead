"""The parts of transformers that are not public. Importing this imports transformers."""

import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import transformers.integrations.moe  # noqa: F401 (It defines the operator below.)
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

# What compiled experts call in place of torch's `grouped_mm`, unless they are bf16.
GROUPED_MM_FALLBACK = torch.ops.transformers.grouped_mm_fallback.default


class Renamed(NamedTuple):
    """What transformers makes of a checkpoint's key."""

    name: str  # The model's name for the tensor as it is stored.
    destination: str  # The name under which it is loaded, after any rearranging.
    is_rearranged: bool  # It is split, transposed or joined to others on its way.


def key_renamer(model: Any, known_keys: Iterable[str]) -> Callable[[str], Renamed]:
    """A function from a checkpoint's key to the model's names for it.

    The base model's prefix is added or removed if that gives one of `known_keys`.
    """
    steps = get_model_conversion_mapping(model)
    renamings = [step for step in steps if isinstance(step, WeightRenaming)]
    converters = [step for step in steps if isinstance(step, WeightConverter)]
    known = dict.fromkeys(known_keys, True)
    prefix = model.base_model_prefix

    def rename(key: str) -> Renamed:
        name, _ = rename_source_key(key, renamings, [], prefix, known)
        if name not in known and key in known:
            return Renamed(key, key, is_rearranged=False)
        destination, converted_by = rename_source_key(key, renamings, converters, prefix, known)
        return Renamed(name, destination, is_rearranged=converted_by is not None)

    return rename


def is_experts(module: Any) -> bool:
    """Whether it holds stacks of experts, and runs them by the model's `experts_implementation`."""
    return hasattr(module, "is_concatenated")


def apply_gate(experts: Any, gate_and_up: torch.Tensor) -> torch.Tensor:
    """The experts' own activation, given the products of their gate and up matrices."""
    return experts._apply_gate(gate_and_up)


def is_ignored(model: Any, key: str) -> bool:
    """Whether the model expects to have no use for a key, as for a speculative decoding head."""
    return any(re.search(pattern, key) for pattern in _ignored(model))


def ignore(model: Any, patterns: Iterable[str]) -> None:
    """The loader will not report keys that match as unexpected."""
    model._keys_to_ignore_on_load_unexpected = {*_ignored(model), *patterns}


def _ignored(model: Any) -> Iterable[str]:
    return model._keys_to_ignore_on_load_unexpected or ()
