"""What a model gains with its quantised weights, and `dequantize`, which takes both away."""

from collections import defaultdict
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from tritongemm.compat import modules
from tritongemm.dispatch import checks
from tritongemm.dispatch.sharding import is_distributed
from tritongemm.quantized.weight import QuantizedWeight

Model = TypeVar("Model", bound=nn.Module)

# PEFT's `prepare_model_for_kbit_training` casts a model to float32 and leaves checkpointing off,
# unless it knows the quantiser. Of the marks that it knows, only this one, HQQ's, means nothing
# else to PEFT, transformers or accelerate.
QUANTIZED_FOR_PEFT = "hqq_quantized"


def equip(model: nn.Module) -> None:
    """Let a model that has quantised weights be saved, reloaded and prepared by PEFT.

    Any other model is left alone.
    """
    if not _is_quantized(model):
        return
    for module in filter(_is_of_transformers, model.modules()):
        if _is_quantized(module) and "save_pretrained" not in vars(module):
            # A deep copy or a pickle of a partial function is bound to the new model.
            vars(module).update({name: partial(x, module) for name, x in METHODS.items()})
            vars(module)[QUANTIZED_FOR_PEFT] = True
            module.register_load_state_dict_pre_hook(pass_over_codes)
    if _tied_names(model):
        modules.remove_state_hooks(model, keep_ties)  # That of an earlier call.
        model.register_state_dict_post_hook(keep_ties)


def save_pretrained(model: nn.Module, /, *args: Any, **kwargs: Any) -> None:
    """Stand in for transformers' method, and write the quantised weights as others read them."""
    from tritongemm.models.saving import checkpoint

    checkpoint.save(model, *args, **kwargs)


def keep_ties(model: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    """Give tied weights one `Parameter` in a state dict.

    A dense model takes quantised weights only by `load_state_dict(assign=True)`. That makes a new
    parameter of each plain tensor, which would untie a head from its embedding.
    """
    for names in _tied_names(model):
        keys = [prefix + name for name in names if prefix + name in state]
        x: Any = state[keys[0]] if keys else None
        if type(x) in (Tensor, QuantizedWeight) and not isinstance(x, nn.Parameter):
            state.update(dict.fromkeys(keys, nn.Parameter(x, requires_grad=False)))


def pass_over_codes(model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Have `load_state_dict` count a quantised weight as missing, if it is given bare codes.

    `Trainer` resumes by loading the saved tensors loosely. Some layouts keep their codes under the
    weight's own name, and a frozen weight has not changed since they were saved.
    """
    for name, x in model.named_parameters(remove_duplicate=False):
        given = state.get(prefix + name)
        if isinstance(x, QuantizedWeight) and isinstance(given, Tensor) and given.itemsize == 1:
            del state[prefix + name]


def dequantize(model: Model) -> Model:
    """Give `model` a dense weight of the same values for each quantised one, and return it.

    The new weights are frozen, as the old ones were. Adapters can then be merged into them.
    """
    if not isinstance(model, nn.Module):
        hint = "; a weight has the method dequantize()" if isinstance(model, Tensor) else ""
        raise TypeError(f"dequantize: expected a torch.nn.Module, not {type(model).__name__}{hint}")
    for name, x in model.named_parameters():
        if is_distributed(x) and isinstance(x.to_local(), QuantizedWeight):  # type: ignore[attr-defined]
            raise ValueError(f"dequantize: {name} is sharded; dequantise an unsharded model")
        if isinstance(x, QuantizedWeight) and x.is_meta:
            raise ValueError(f"dequantize: {name} is offloaded, or on the meta device")

    with torch.inference_mode(False), torch.no_grad():  # Or else they could never be trained.
        _replace_weights(model)
        if any("save_pretrained" in vars(x) for x in filter(_is_of_transformers, model.modules())):
            from tritongemm.models.pretrained import restoring

            restoring.restore(model)
    for module in model.modules():
        for name, function in METHODS.items():
            if getattr(vars(module).get(name), "func", None) is function:
                delattr(module, name)
                vars(module).pop(QUANTIZED_FOR_PEFT, None)
        modules.remove_state_hooks(module, keep_ties, pass_over_codes)
    return model


def dequantize_to(model: nn.Module, /, dtype: torch.dtype | None = None) -> nn.Module:
    """Stand in for transformers' method `dequantize`, whose `dtype` is that of the new weights."""
    if dtype not in (None, *checks.FLOATS):
        raise TypeError(f"dequantize: dtype must be one of {checks.FLOATS}, not {dtype!r}")
    for x in model.parameters():
        if dtype and isinstance(x, QuantizedWeight):
            x.data = x.to(dtype)
    return dequantize(model)


# These take the place of a transformers model's methods. Its pickle holds their paths.
METHODS: dict[str, Any] = {"save_pretrained": save_pretrained, "dequantize": dequantize_to}


def _replace_weights(model: nn.Module) -> None:
    """Replace one weight at a time, in all its places, so that its codes are freed at once."""
    places = defaultdict(list)
    for module in model.modules():
        for name, x in modules.parameters(module).items():
            if isinstance(x, QuantizedWeight):
                places[x].append((module, name))
    while places:
        weight, holders = places.popitem()
        dense = nn.Parameter(weight.dequantize().contiguous(), requires_grad=False)
        for module, name in holders:
            setattr(module, name, dense)


def _is_quantized(model: nn.Module) -> bool:
    return any(isinstance(x, QuantizedWeight) for x in model.parameters())


def _is_of_transformers(module: nn.Module) -> bool:
    """Recognise a transformers model by its attributes, since importing it takes seconds."""
    return hasattr(type(module), "save_pretrained") and hasattr(type(module), "base_model_prefix")


def _tied_names(model: nn.Module) -> list[list[str]]:
    """List the names of each parameter that has more than one."""
    names = defaultdict(list)
    for name, x in model.named_parameters(remove_duplicate=False):
        names[x].append(name)
    return [x for x in names.values() if len(x) > 1]
