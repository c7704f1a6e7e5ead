"""What every operator in `torch.ops.tritongemm` needs to be one of torch's own."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from tritongemm.compat import compile_caches, dispatcher, dynamo
from tritongemm.dispatch import checks, routing
from tritongemm.runtime.call import Call

Run = Callable[[Call], list[Tensor]]
Dims = Sequence[Any]  # For each argument of an operator, the dimension that vmap maps, if any.

# Exported programs hold every operator's default overload, so no schema ever changes. But these
# pass each other tensors whose shapes may. Inductor's cache would keep code for the old shapes,
# since it knows an operator only by name. So we call an overload that is named after our source.
_CHANGING = ("cross_entropy_accumulate", "cross_entropy_finish")
_CHANGING_OVERLOAD = f"v{compile_caches.SOURCE_DIGEST[:12]}"

_library = torch.library.Library("tritongemm", "DEF")


def define(
    schema: str,
    *,
    kernel: Callable[..., Any],
    derivative: Callable[..., Any],
    flops: Callable[..., int],
    autocast_arguments: int = 0,
    vmap: Callable[..., Any] | None = None,
    fake: Callable[..., Any] | None = None,
) -> Any:
    """Before the operator's arguments, `kernel` gets a `Run`, and `derivative` the operator below.

    Autocast casts the first `autocast_arguments`. A kernel of more than one call needs a `fake`.
    """
    tags = torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout
    name, _, signature = schema.partition("(")
    ops = []
    for overload in ("", _CHANGING_OVERLOAD) if name in _CHANGING else ("",):
        _library.define(f"{name}.{overload}({signature}" if overload else schema, tags=tags)
        ops.append(getattr(getattr(torch.ops.tritongemm, name), overload or "default"))
    for op in ops:
        for backend in "CUDA", "CPU":
            _library.impl(op, partial(_on_backend, kernel), backend)
            if autocast_arguments:
                under_autocast = partial(_under_autocast, op, autocast_arguments)
                _library.impl(op, under_autocast, f"Autocast{backend}")
        torch.library.register_fake(op, fake or partial(kernel, uninitialised), lib=_library)
        # Not `register_autograd`: it has no forward mode, and gives zeros under `torch.func.jvp`.
        _library.impl(op, dispatcher.autograd_kernel(op, derivative), "Autograd", with_keyset=True)
        compile_caches.key_by_our_source(op)
        if vmap:
            torch.library.register_vmap(op, vmap, lib=_library)
    register_flop_formula(ops[0].overloadpacket)(flops)
    return ops[-1]


@dynamo.never_a_frame
def _on_backend(kernel: Callable[..., Any], *args: Any) -> Any:
    return kernel(routing.below_autograd, *args)


def uninitialised(call: Call) -> list[Tensor]:
    results = call.operation.results(call.tensors)
    return [call.tensors[0].new_empty(shape, dtype=dtype) for shape, dtype in results]


def flops(a_shape: Sequence[int], result_shape: Sequence[int]) -> int:
    return 2 * math.prod(result_shape) * a_shape[-1]


def autocast(x: Any) -> Any:
    """An operand as autocast would hand it to `torch.mm`."""
    if not (
        isinstance(x, Tensor)
        and x.device.type in ("cuda", "cpu")
        and torch.is_autocast_enabled(x.device.type)
        and x.is_floating_point()
        and x.dtype != torch.float64
        and type(x) not in routing.wrappers
    ):
        return x
    if dispatcher.is_eager() and type(x) in dispatcher.PLAIN_TYPES and _is_weight(x):
        return dispatcher.cached_cast(x)
    return x.to(torch.get_autocast_dtype(x.device.type))


def _is_weight(x: Tensor) -> bool:
    """Whether autocast keeps its cast until the block ends."""
    return x.dtype == torch.float32 and x.requires_grad and x.is_leaf and x.layout == torch.strided


@dynamo.never_a_frame
def _under_autocast(op: Any, count: int, *args: Any) -> Any:
    args = *map(autocast, args[:count]), *args[count:]
    with torch.autocast(args[0].device.type, enabled=False):
        return op(*args)


def no_derivative(name: str, below: Callable[..., Any], *args: Any) -> Any:
    """With its name, the `derivative` of an operator that has none."""
    checks.no_derivative(name, args)
    return below(*args)


def one_at_a_time(op: Any, size: int, dims: Dims, args: Sequence[Any]) -> Tensor:
    """For vmap, where an operator has no room for another dimension: a call for each index."""
    pairs = list(zip(args, dims, strict=True))
    each = [
        op(*(x if dim is None else x.select(dim, index) for x, dim in pairs))
        for index in range(size)
    ]
    return torch.stack(each)


def mapped_in_front(size: int, dims: Dims, tensors: Sequence[Any]) -> list[Any]:
    """For vmap: the mapped dimension becomes one more batch dimension, in front of the others.

    The tensors are a, b and then any that broadcast to the result.
    """
    rank = max(x.dim() - (dim is not None) for x, dim in zip(tensors[:2], dims, strict=False))

    def lead(x: Tensor, dim: int | None) -> Tensor:
        if dim is None:
            return x
        return x.movedim(dim, 0)[(slice(None), *[None] * (rank + 1 - x.dim()))]

    a, *rest = map(lead, tensors, dims)
    if dims[0] is None:  # Every product then has the dimension, whatever else is mapped.
        a = lead(a.expand(size, *a.shape), 0)
    return [a, *rest]
