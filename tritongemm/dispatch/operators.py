"""What every operator in `torch.ops.tritongemm` needs to behave as one of torch's own."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from tritongemm.compat import compile_caches, dispatcher, dynamo
from tritongemm.dispatch import checks
from tritongemm.runtime import cache
from tritongemm.runtime.call import Call, NoKernelError

# Exported programs hold every operator's default overload, so no schema ever changes. But these
# pass each other tensors whose shapes may. Inductor's cache would keep code for the old shapes,
# since it knows an operator only by name. So we call an overload that is named after our source.
_CHANGING = ("cross_entropy_accumulate", "cross_entropy_finish")
_CHANGING_OVERLOAD = f"v{compile_caches.SOURCE_DIGEST[:12]}"
_TAGS = torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout

_library = torch.library.Library("tritongemm", "DEF")


def define(
    schema: str,
    *,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    derivative: Callable[..., Any],
    flops: Callable[..., int],
    cast: Callable[..., Sequence[Any]] | None = None,
    vmap: Callable[..., Any] | None = None,
) -> Any:
    """Define an operator, and return it. Each of the functions is given its arguments.

    `derivative` is first given a function that runs the operator below autograd. `cast` returns the
    arguments as autocast would leave them.
    """
    name, _, signature = schema.partition("(")
    ops = []
    for overload in ("", _CHANGING_OVERLOAD) if name in _CHANGING else ("",):
        _library.define(f"{name}.{overload}({signature}" if overload else schema, tags=_TAGS)
        ops.append(getattr(getattr(torch.ops.tritongemm, name), overload or "default"))
    for op in ops:
        for backend in "CUDA", "CPU":
            _library.impl(op, partial(_out_of_dynamos_sight, kernel), backend)
            if cast:
                _library.impl(op, partial(_under_autocast, op, cast), f"Autocast{backend}")
        torch.library.register_fake(op, fake, lib=_library)
        # `register_autograd` has no forward mode, and would give zeros under `torch.func.jvp`.
        _library.impl(op, dispatcher.autograd_kernel(op, derivative), "Autograd", with_keyset=True)
        compile_caches.key_by_our_source(op)
        if vmap:
            torch.library.register_vmap(op, vmap, lib=_library)
    register_flop_formula(ops[0].overloadpacket)(flops)
    return ops[-1]


def define_composite(schema: str, decomposition: Callable[..., Any]) -> None:
    """Define an operator in terms of others, from which it gets all its rules."""
    name = _library.define(schema, tags=_TAGS)
    for key in "CompositeImplicitAutograd", "FuncTorchBatchedDecomposition":
        _library.impl(name, partial(_out_of_dynamos_sight, decomposition), key)
    compile_caches.key_by_our_source(getattr(torch.ops.tritongemm, name).default)


@dynamo.never_a_frame
def _out_of_dynamos_sight(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function without Dynamo's trying to compile it."""
    return function(*args)


@dynamo.never_a_frame
def _under_autocast(op: Any, cast: Callable[..., Sequence[Any]], *args: Any) -> Any:
    args = tuple(cast(*args))
    with torch.autocast(args[0].device.type, enabled=False):
        return op(*args)


def below_autograd(call: Call) -> list[Tensor]:
    """Run a call on real tensors: on our kernels, or else by its reference."""
    try:
        return cache.run(call)
    except NoKernelError as error:
        error.raise_if_strict()
    results = call.operation.reference(call)
    return results if call.out is not None else [x.contiguous() for x in results]


def uninitialised(call: Call) -> list[Tensor]:
    """Check a call, and return empty tensors with its results' shapes and dtypes."""
    results = call.operation.results(call.tensors)
    return [call.tensors[0].new_empty(shape, dtype=dtype) for shape, dtype in results]


def autocast(x: Any) -> Any:
    """Return an operand as autocast would hand it to `torch.mm`."""
    if not (
        isinstance(x, Tensor)
        and x.device.type in ("cuda", "cpu")
        and torch.is_autocast_enabled(x.device.type)
        and x.is_floating_point()
        and x.dtype != torch.float64
        and not checks.is_quantized(x)
    ):
        return x
    if dispatcher.is_eager() and type(x) in dispatcher.PLAIN_TYPES and _is_weight(x):
        return dispatcher.cached_cast(x)
    return x.to(torch.get_autocast_dtype(x.device.type))


def _is_weight(x: Tensor) -> bool:
    """Whether it is a tensor whose cast autocast keeps until its block ends."""
    return x.dtype == torch.float32 and x.requires_grad and x.is_leaf and x.layout == torch.strided


def one_at_a_time(
    function: Callable[..., Sequence[Tensor]], size: int, dims: Sequence[Any], args: Sequence[Any]
) -> list[Tensor]:
    """Call a function for each index of vmap's dimension, and stack the results."""
    pairs = list(zip(args, dims, strict=True))
    each = [
        function(*(x if dim is None else x.select(dim, index) for x, dim in pairs))
        for index in range(size)
    ]
    return [torch.stack(results) for results in zip(*each, strict=True)]
