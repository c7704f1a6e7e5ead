"""What a tensor subclass that wraps other tensors needs of torch."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

from tritongemm.compat import dynamo

map_only = tree_map_only
without_autocast = torch._C._DisableAutocast

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_library = torch.library.Library("aten", "IMPL")
_registering = threading.Lock()  # `DataParallel`'s threads make their first wrappers at once.
ignoring_functions = torch._C.DisableTorchFunctionSubclass


def wrapper(
    cls: Any,
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    offset: int | None = None,
) -> Any:
    """Make an instance of a tensor subclass that has no memory of its own."""
    return Tensor._make_wrapper_subclass(cls, shape, strides, offset, dtype=dtype, device=device)


def run_view(op: Any, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Run `function` for a view operator, and mark its result as a view, as compilers expect."""
    with torch.inference_mode(args[0].is_inference()):  # A view is of its base's mode.
        result = function(*args, **kwargs)
        if result is NotImplemented:
            return result
        return return_and_correct_aliasing(op, args, kwargs, result)


def decompose(op: Any, args: Any, kwargs: Any) -> Any:
    """Run an operator as the simpler ones that it is made of, or else return NotImplemented.

    torch does this before a subclass sees the call, except in inference mode.
    """
    if not op.has_kernel_for_dispatch_key(_COMPOSITE):
        return NotImplemented
    return op._op_dk(_COMPOSITE, *args, **kwargs)


def before_use_as_data(cls: type, action: Callable[[Any], object]) -> None:
    """Have `tensor.data = wrapper` call `action(wrapper)` first, for wrappers of this class.

    The assignment would leave a plain tensor with no memory, and crash its next use. So the action
    must give the wrapper memory, or raise. Call this when an instance is made, and not on import.
    """
    with _registering:
        _actions_before_use_as_data()[cls] = action


@functools.cache
def forbid_as_data(cls: type, message: str) -> None:
    """Make `tensor.data = wrapper` a RuntimeError with this message, for wrappers of this class."""

    def refuse(_: Tensor) -> None:
        raise RuntimeError(message)

    before_use_as_data(cls, refuse)


@functools.cache
def _actions_before_use_as_data() -> dict[type, Callable[[Any], object]]:
    """Return the table of actions by class, and on the first call have torch consult it.

    An assignment to `.data` never asks the wrapper, so we intercept the operator by which it checks
    that the two tensors are compatible.
    """
    actions: dict[type, Callable[[Any], object]] = {}

    def act(target: Tensor, source: Tensor) -> Any:
        for cls, action in list(actions.items()):  # Another thread may add one.
            if isinstance(source, cls) and not isinstance(target, cls):
                action(source)
        return NotImplemented

    intercept(torch.ops.aten._has_compatible_shallow_copy_type.default, act)
    return actions


def intercept(op: Any, function: Callable[..., Any]) -> None:
    """Offer `function` each call of an operator that has a subclass among its arguments.

    It comes before autograd and decompositions. torch goes on if it returns NotImplemented.
    """
    key = "PythonTLSSnapshot"
    original = torch.library.get_kernel(op, key)

    @dynamo.never_a_frame
    def kernel(keys: Any, *args: Any) -> Any:
        result = function(*args)
        return original.call_boxed(keys, *args) if result is NotImplemented else result

    _library.impl(op, kernel, key, with_keyset=True)


def aliased_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Return the arguments that the operator writes to, or returns a view of."""
    parameters = op._schema.arguments
    named = dict(zip((x.name for x in parameters), args, strict=False)) | kwargs
    return tree_leaves([named.get(x.name) for x in parameters if x.alias_info])
