"""Writing the checkpoint. Importing this imports transformers.

We turn the quantised weights into a layout's tensors. transformers writes those with the others,
and so does the sharding, the config and any upload as it would for a dense model.
"""

import copy
import inspect
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from tritongemm.compat import huggingface
from tritongemm.compat.experts import is_experts
from tritongemm.dispatch.sharding import is_distributed
from tritongemm.models.pretrained.scaled_activations import ScaledActivation
from tritongemm.models.saving import entries, folder
from tritongemm.quantized.weight import QuantizedWeight
from tritongemm.weights import writers
from tritongemm.weights.writers.entry import NotHeldError


def save(model: Any, *args: Any, **kwargs: Any) -> None:
    """Save a quantised model. The arguments are those of transformers' `save_pretrained`."""
    save_dense = type(model).save_pretrained
    if huggingface.saves_only_adapters(model):
        return save_dense(model, *args, **kwargs)
    call = inspect.signature(save_dense).bind(model, *args, **kwargs).arguments
    options = {name: x for name, x in call.items() if name != "self"}
    options |= options.pop("kwargs", {})
    target = Path(options.pop("save_directory")).expanduser()
    if options.get("push_to_hub"):
        options.setdefault("repo_id", target.name)
    given = options.pop("state_dict", None)
    state = model.state_dict() if given is None else given

    twin = _twin_of(model)
    try:
        _check(model, state)
        tensors = _tensors(twin, state, options.pop("save_original_format", True))
    except NotHeldError as error:
        raise ValueError(
            f"save_pretrained: {error}. Nothing was written. torch.save(model.state_dict(), file) "
            "keeps any weight as it is, and tritongemm.dequantize(model) gives a dense model"
        ) from None
    variant = options.get("variant")
    folder.check_other_variants(target, variant, getattr(twin.config, "quantization_config", None))
    with folder.replacing(target, variant) as new:
        save_dense(twin, new, state_dict=tensors, save_original_format=False, **options)


def _twin_of(model: Any) -> Any:
    """Return a model with the same layers, no quantiser, and a config that we may change."""
    twin = object.__new__(type(model))  # The class that FSDP2 gives a model breaks `copy.copy`.
    vars(twin).update(vars(model), config=copy.deepcopy(model.config))
    huggingface.forget_quantizer(twin)
    return twin


def _check(model: Any, state: dict[str, Any]) -> None:
    """Refuse a model that cannot be saved as it stands, whatever the formats of its weights."""
    for name, module in model.named_modules():
        if isinstance(module, ScaledActivation):
            raise NotHeldError(f"{name}: only AWQ's layout has scales on an activation function")
        if huggingface.is_rebuilt_when_quantized(module):
            raise NotHeldError(f"{name}: transformers cannot load it from a quantised checkpoint")
        if hasattr(type(module), "adapter_layer_names"):
            raise ValueError(
                f"save_pretrained: {name} has an adapter; save the PEFT model around this one, or "
                "call tritongemm.dequantize(model) and merge it"
            )
    if sharded := [key for key, x in state.items() if is_distributed(x)]:
        raise ValueError(
            f"save_pretrained: {sharded[0]} is sharded; gather the tensors, and pass them as "
            "state_dict"
        )


def _tensors(model: Any, state: dict[str, Any], wants_published_names: bool) -> dict[str, Tensor]:
    """Return the checkpoint's tensors by their keys, and describe them in the model's config."""
    parameters = entries.quantized_parameters(model, state)
    as_published = entries.can_use_published_names(model, parameters) and wants_published_names
    dense = {key: x for key, x in state.items() if not isinstance(x, QuantizedWeight)}
    dense = huggingface.without_tied_copies(model, dense)
    if not parameters:
        return huggingface.as_published(model, dense) if as_published else dense

    # Beside packed weights, transformers loads dense experts only if they are still stacked.
    stacks = {name: dense.pop(name) for name in _stacks_of_matrices(model, dense)}
    tensors = (huggingface.as_published(model, dense) if as_published else dense) | stacks
    # Libraries look for a dense layer under the checkpoint's name or under the model's.
    keys = {key for key, x in tensors.items() if x.dim() == 2}
    keys |= {f"{name}.weight" for name, x in model.named_modules() if isinstance(x, nn.Linear)}
    keys |= {
        key for name, x in stacks.items() for key in entries.published_keys(model, name, x.shape)
    }
    names = [x.removesuffix(".weight") for x in keys - parameters.keys() if x.endswith(".weight")]
    quantized = list(entries.entries(model, parameters, as_published=as_published))
    written = writers.write(quantized, dense=sorted(names))
    model.config.quantization_config = written.config
    return tensors | written.tensors


def _stacks_of_matrices(model: Any, state: dict[str, Tensor]) -> list[str]:
    """Name the stacks of experts that published checkpoints hold as a layer for each matrix."""
    experts = {name for name, module in model.named_modules() if is_experts(module)}
    return [
        name
        for name, x in state.items()
        if name.rpartition(".")[0] in experts
        and len(entries.published_keys(model, name, x.shape)) > 1
    ]
