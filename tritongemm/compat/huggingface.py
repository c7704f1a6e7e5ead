"""The parts of transformers that are not public. Importing this imports transformers."""

import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import transformers.integrations.moe  # noqa: F401 (It defines the operator below.)
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.modeling_utils import remove_tied_weights_from_state_dict
from transformers.quantizers import HfQuantizer
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

# What compiled experts call in place of torch's `grouped_mm`, unless they are bf16.
GROUPED_MM_FALLBACK = torch.ops.transformers.grouped_mm_fallback.default


class Renamed(NamedTuple):
    """What transformers makes of a checkpoint's key."""

    name: str  # The model's name for the tensor as it is stored.
    destination: str  # The name under which it is loaded, after any rearranging.
    is_rearranged: bool  # It is split, transposed or joined to others on its way.


def key_renamer(model: Any, known_keys: Iterable[str]) -> Callable[[str], Renamed]:
    """Return a function from a checkpoint's key to the model's names for it.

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


def without_tied_copies(model: Any, state: dict[str, Any]) -> dict[str, Any]:
    """Keep only the one name under which transformers saves each tied weight."""
    return remove_tied_weights_from_state_dict(dict(state), model)


def as_published(model: Any, state: dict[str, Any]) -> dict[str, Any]:
    """Name and arrange a model's tensors as its published checkpoints do."""
    return revert_weight_conversion(model, state)


def is_rebuilt_when_quantized(module: Any) -> bool:
    """Whether transformers gives a module other parameters if the checkpoint is quantised.

    It does so for Llama 4's experts, and then finds no tensors for them in what the model saved.
    """
    patch: Any = MODULES_TO_PATCH_FOR_QUANTIZATION.get(type(module).__name__)
    return patch is not None and "compressed-tensors" in patch["quantization_methods"]


def experts_implementation(model: Any) -> str | None:
    """Return the name that the model's `set_experts_implementation` was last given."""
    return model.config.get_text_config()._experts_implementation


def saves_only_adapters(model: Any) -> bool:
    """Whether the model was given an adapter by its own `add_adapter` or `load_adapter`."""
    return getattr(model, "_hf_peft_config_loaded", False)


def forget_quantizer(model: Any) -> None:
    """Remove what says that a model came from a quantised checkpoint, and from which keys."""
    for name in "hf_quantizer", "is_quantized", "quantization_method", "_weight_conversions":
        vars(model).pop(name, None)
    configs = [model.config]
    for config in configs:
        configs += filter(None, (getattr(config, name, None) for name in config.sub_configs))
        for name in "quantization_config", "transformers_weights", "_is_quantized":
            vars(config).pop(name, None)


class Quantizer(HfQuantizer):
    """transformers' quantizer, with public names for the two steps that a subclass supplies."""

    before_loading: Callable[..., None]  # It is given the model, and the checkpoint's files.
    after_loading: Callable[..., None]  # It is given the model.

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        self.before_loading(model, kwargs["checkpoint_files"])

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        self.after_loading(model)
        return model


def is_ignored(model: Any, key: str) -> bool:
    """Whether the model expects to have no use for a key, as for a speculative decoding head."""
    return any(re.search(pattern, key) for pattern in _ignored(model))


def ignore(model: Any, patterns: Iterable[str]) -> None:
    """Keep the loader from reporting keys that match these patterns as unexpected."""
    model._keys_to_ignore_on_load_unexpected = {*_ignored(model), *patterns}


def _ignored(model: Any) -> Iterable[str]:
    """Return the patterns of the keys that the loader skips without a word."""
    return model._keys_to_ignore_on_load_unexpected or ()
