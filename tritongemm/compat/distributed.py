"""How torch's distributed wrappers treat a parameter. They offer a subclass few ways to join in.

FSDP2 and `distribute_tensor` cut a parameter up with ordinary operators, such as `new_zeros`, and
expect its own class back. Other callers expect a dense tensor, so we tell them apart by the stack.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from tritongemm.compat import subclasses
from tritongemm.compat.callers import is_inside

_FSDP_STEPS = (
    "_chunk_with_empty",
    "_init_sharded_param",
    "reset_sharded_param",
    "init_unsharded_param",
)
_registering = threading.Lock()


def is_in_fully_shard() -> bool:
    """Whether FSDP2 is making a rank's shard of a parameter, or the first gathered copy."""
    return is_inside("torch.distributed.fsdp", *_FSDP_STEPS)


def is_in_distribute_tensor() -> bool:
    """Whether tensor parallelism is cutting a whole tensor into shards."""
    return is_inside("torch.distributed.tensor", "distribute_tensor")


def is_in_redistribute() -> bool:
    """Whether a DTensor's shards are being gathered or exchanged, as by `full_tensor()`."""
    return is_inside("torch.distributed.tensor", "redistribute_local_tensor")


def on_bucketing(cls: type, flatten: Callable[..., Any], unflatten: Callable[..., Any]) -> None:
    """Take over the operators by which DDP and `DataParallel` put tensors of a class in one buffer.

    They are called from C++ and decomposed above autograd, so the class would never be asked.
    """
    with _registering:
        _register(cls, flatten, unflatten)


@functools.cache
def _register(cls: type, flatten: Callable[..., Any], unflatten: Callable[..., Any]) -> None:
    def if_any_is_ours(function: Callable[..., Any], *args: Any) -> Any:
        return function(*args) if any(isinstance(x, cls) for x in args[-1]) else NotImplemented

    aten = torch.ops.aten
    for op, function in (
        (aten.flatten_dense_tensors, flatten),
        (aten.unflatten_dense_tensors, unflatten),
    ):
        subclasses.intercept(op.default, functools.partial(if_any_is_ours, function))
