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
from tritongemm.dispatch.sharding import is_distributed
from tritongemm.models.pretrained.scaled_activations import ScaledActivation
from tritongemm.models.saving import entries, folder
from tritongemm.quantized.weight import QuantizedWeight
from tritongemm.weights import writers
from tritongemm.weights.writers.entry import NotHeldError


def save(model: Any, *args: Any, **kwargs: Any) -> None:
    """The arguments are those of transformers' `save_pretrained`."""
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

    twin = copy.copy(model)  # It has the same layers, and a config that we may change.
    twin.config = copy.deepcopy(model.config)
    huggingface.forget_quantizer(twin)
    try:
        tensors = _tensors(twin, state, options.pop("save_original_format", True))
    except NotHeldError as error:
        raise ValueError(
            f"save_pretrained: {error}. Nothing was written. torch.save(model.state_dict(), file) "
            "keeps any weight as it is, and tritongemm.dequantize(model) gives a dense model"
        ) from None
    with folder.replacing(target, options.get("variant")) as new:
        save_dense(twin, new, state_dict=tensors, save_original_format=False, **options)


def _tensors(model: Any, state: dict[str, Any], wants_original_names: bool) -> dict[str, Tensor]:
    """Return the checkpoint's tensors by their keys, and describe them in the model's config."""
    for name, module in model.named_modules():
        if isinstance(module, ScaledActivation):
            raise NotHeldError(f"{name}: only AWQ's layout has scales on an activation function")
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
    parameters = entries.quantized_parameters(model, state)
    if not (entries.can_use_original_names(model, parameters) and wants_original_names):
        huggingface.keep_own_names(model)
    dense = {key: x for key, x in state.items() if not isinstance(x, QuantizedWeight)}
    tensors = huggingface.as_saved(model, dense)
    if not parameters:
        return tensors
    # Libraries look for a layer under the checkpoint's name or under the model's.
    matrices = [key for key, x in tensors.items() if key.endswith(".weight") and x.dim() == 2]
    layers = [f"{name}.weight" for name, x in model.named_modules() if isinstance(x, nn.Linear)]
    names = {key.removesuffix(".weight") for key in {*matrices, *layers} - parameters.keys()}
    written = writers.write(list(entries.entries(model, parameters)), dense=sorted(names))
    model.config.quantization_config = written.config
    return tensors | written.tensors
