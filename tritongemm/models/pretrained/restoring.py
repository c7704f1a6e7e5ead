"""Undoing what loading did to a model's structure. Importing this imports transformers."""

import torch
from torch import nn
from transformers import PreTrainedModel

from tritongemm.compat import huggingface
from tritongemm.models.pretrained import placement, scaled_activations
from tritongemm.models.pretrained.experts import IMPLEMENTATION, SeparateExperts


def restore(model: nn.Module) -> None:
    """Make a model whose weights are dense again one that transformers saves and reads as usual."""
    for name, module in list(model.named_modules()):
        if isinstance(module, SeparateExperts):
            stack = torch.stack([torch.cat(list(parts)) for parts in module])  # type: ignore[call-overload]
            owner, attribute = placement.owner(model, name)
            delattr(owner, attribute)
            setattr(owner, attribute, nn.Parameter(stack, requires_grad=False))
        elif isinstance(module, scaled_activations.ScaledActivation):
            scaled_activations.fold(model, name)
        elif isinstance(module, PreTrainedModel) and hasattr(module, "hf_quantizer"):
            huggingface.forget_quantizer(module)
            if huggingface.experts_implementation(module) == IMPLEMENTATION:
                module.set_experts_implementation(module.get_correct_experts_implementation(None))
