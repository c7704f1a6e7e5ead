"""What a tensor whose values are computed late needs of torch's private API."""

import sys
from typing import Any

import torch
from torch import _C, Tensor

heeding_functions = _C._EnableTorchFunction  # It undoes `subclasses.ignoring_functions`.


def forbid_raw_access(wrapper: Tensor, message: str) -> None:
    """Make C++ code that asks for the wrapper's address raise, where it would get a null pointer.

    Such code, as in `to_dlpack` or an extension, passes neither `__torch_function__` nor the
    dispatcher.
    """
    with _C.DisableTorchFunctionSubclass():
        _C._set_storage_data_ptr_access_error_msg(wrapper.untyped_storage()._cdata, message)


def share_memory(wrapper: Tensor, value: Tensor) -> None:
    """Give the wrapper the memory and the layout of `value`, unseen by autograd."""
    with _C.DisableTorchFunctionSubclass(), _C._DisableTorchDispatch():
        wrapper.data = value


def saved_tensor_hooks() -> Any:
    """Return the innermost hooks on saved tensors, or None. Each checkpoint has its own."""
    return _C._autograd._top_saved_tensors_default_hooks(False)


def autograd_state() -> tuple[Any, ...]:
    """Return all that decides what autograd records of an operator.

    Forward mode is among it because that is off inside an `autograd.Function`, whose backward takes
    the place of whatever is recorded there.
    """
    return torch.is_grad_enabled(), _C._is_fwd_grad_enabled(), saved_tensor_hooks()


def is_in_backward() -> bool:
    return _C._current_graph_task_id() != -1


def is_in_compiled_autograd() -> bool:
    """Whether compiled autograd is running. Its module is not imported, as that takes seconds."""
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return module is not None and module.in_compiled_autograd_region


def is_replica(module: torch.nn.Module) -> bool:
    """Whether the module is one of the copies that `DataParallel` makes."""
    return getattr(module, "_is_replica", False)
