"""The private parts of `torch.nn.Module`, and of torch's way to decorate a forward."""

from typing import Any

from torch.nn import Linear, Module
from torch.nn.modules import linear
from torch.nn.modules import module as every_module
from torch.utils._contextlib import context_decorator

# It wraps a function in a context, and each step of a generator, as `@torch.no_grad()` does.
in_context: Any = context_decorator

# The method by which `DataParallel` makes a shallow copy of a module for each GPU.
REPLICATE = "_replicate_for_data_parallel"


def is_torchs_linear(forward: Any) -> bool:
    """Whether it is the forward that torch wrote for `Linear`, and no patch put in its place."""
    return forward is Linear.forward and getattr(forward, "__globals__", None) is vars(linear)


def has_hooks(module: Module) -> bool:
    """Whether calling it runs anything besides its `forward`."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
    )


def children(module: Module) -> dict[str, Any]:
    """Return the children by name. Unlike `named_children`, this has repeats and Nones."""
    return module._modules


def inside(module: Any, path: tuple[str, ...]) -> Any:
    """Return the module that these names of children lead to, or None."""
    for name in path:
        module = module._modules.get(name)
        if module is None:
            break
    return module


def parameters(module: Module) -> dict[str, Any]:
    """Return the module's own parameters, with those that are None but no parametrised one."""
    return module._parameters


def remove_state_hooks(module: Module, *functions: Any) -> None:
    """Remove hooks of `state_dict` and `load_state_dict`. A copy has no handles to them."""
    for hooks in module._state_dict_hooks, module._load_state_dict_pre_hooks:
        for key in [key for key, x in hooks.items() if getattr(x, "hook", x) in functions]:
            del hooks[key]


def buffers(module: Module) -> dict[str, Any]:
    return module._buffers


def stored(module: Module, name: str) -> Any:
    """Return a tensor that it holds, or None. Unlike `getattr`, this runs no parametrisation.

    `DataParallel`'s replicas and pruned modules hold their weights as plain attributes.
    """
    if name in module._parameters:
        return module._parameters[name]
    return module._buffers[name] if name in module._buffers else module.__dict__.get(name)


def tensor(module: Module, name: str) -> Any:
    """Do as `getattr` does, without the microsecond that it takes to find a `Linear`'s weight."""
    own = module._parameters
    return own[name] if type(module) is Linear and name in own else getattr(module, name)


def weight_and_bias(module: Module) -> tuple[Any, Any]:
    """Return what `tensor` would for the weight and for the bias, at the price of one call."""
    own = module._parameters
    if type(module) is Linear and "weight" in own and "bias" in own:
        return own["weight"], own["bias"]
    return module.weight, module.bias


def tensor_inside(module: Module, path: tuple[str, ...], name: str) -> Any:
    return tensor(inside(module, path), name)


def call_inside(module: Module, path: tuple[str, ...], /, *args: Any, **kwargs: Any) -> Any:
    return inside(module, path)(*args, **kwargs)


def with_parameters(module: Module, replaced: dict[str, Any]) -> Module:
    """Return a shallow copy with these tensors for parameters, and no hooks at any depth."""
    copy = object.__new__(type(module))
    no_hooks: dict[str, Any] = {name: {} for name in vars(module) if name.endswith("_hooks")}
    vars(copy).update(vars(module) | no_hooks)
    copy._parameters = module._parameters | replaced
    copy._modules = {name: x and with_parameters(x, {}) for name, x in module._modules.items()}
    return copy
