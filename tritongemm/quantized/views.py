"""What a `QuantizedWeight` does besides products: moves, copies and a few views."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tritongemm.compat import callers, dynamo, subclasses
from tritongemm.dispatch import checks
from tritongemm.quantized.weight import (
    QuantizedWeight,
    dense_of,
    packed_of,
    tensors_of,
)
from tritongemm.weights.packing import Packed

aten = torch.ops.aten


def mapped(weight: QuantizedWeight, change: Callable[[Tensor], Tensor], **kind: Any) -> Tensor:
    """Return a weight of the changed tensors, with these fields of its `Kind` replaced."""
    tensors = {name: change(x) for name, x in tensors_of(weight).items()}
    return QuantizedWeight.__tensor_unflatten__(tensors, weight._kind._replace(**kind))


def _alias(weight: QuantizedWeight) -> Tensor:
    return mapped(weight, Tensor.detach)


def _to(weight: QuantizedWeight, dtype: Any = None, device: Any = None, **rest: Any) -> Any:
    """Copy a weight to a device. A new dtype changes only what its codes are decoded to."""
    dtype, device = dtype or weight.dtype, device or weight.device
    if dtype not in checks.FLOATS:
        return NotImplemented
    options = {"non_blocking": rest.get("non_blocking", False), "copy": True}
    return mapped(weight, lambda x: x.to(device, **options), dtype=dtype)


def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Any:
    """Overwrite a weight with the codes and scales of one that is quantised alike."""
    if not isinstance(target, QuantizedWeight):
        return NotImplemented
    if not (isinstance(source, QuantizedWeight) and _are_alike(source, target)):
        given = source if isinstance(source, QuantizedWeight) else "a dense tensor"
        raise RuntimeError(
            f"cannot copy {given} into {target}: they are not quantised alike. "
            "To replace the weight, use load_state_dict(assign=True)"
        )
    # A graph may read the packed tensors as inputs of their own, and would not see this write.
    dynamo.break_at_this_operator("a QuantizedWeight is written to")
    for x, y in zip(tensors_of(target).values(), tensors_of(source).values(), strict=True):
        x.copy_(y, non_blocking)
    return target


def _are_alike(x: QuantizedWeight, y: QuantizedWeight) -> bool:
    has_same_tensors = x.shape == y.shape and tensors_of(x).keys() == tensors_of(y).keys()
    return (
        has_same_tensors
        and x._kind._replace(dtype=y.dtype, whole_length=y._kind.whole_length) == y._kind
    )


def _set_data(weight: QuantizedWeight, source: Tensor) -> None:
    """Do `weight.data = source`, which must exchange the inner tensors too."""
    if not isinstance(source, QuantizedWeight):
        raise RuntimeError(
            "a QuantizedWeight's data cannot be dense; replace the parameter itself, or call "
            "tritongemm.dequantize(model), as before merging an adapter"
        )
    with subclasses.ignoring_functions():
        weight.data = source
    weight._words, weight._scales = packed_of(source)
    weight._order, weight._kind = source._order, source._kind


def _share_memory(weight: QuantizedWeight) -> Tensor:
    for x in tensors_of(weight).values():
        x.share_memory_()
    return weight


def _stay_frozen(weight: QuantizedWeight, requires_grad: bool = True) -> Tensor:
    """Keep a weight frozen when a whole model is made trainable: no optimiser can write to it.

    Only PEFT's `modules_to_save` is refused, because that asks for this very layer to be trained.
    """
    if requires_grad and callers.is_inside("peft.utils", "update", "set_adapter"):
        raise ValueError(
            f"a layer in PEFT's modules_to_save must be dense to be trained, but has {weight}; "
            "name it in skip when you quantise, or give it an adapter"
        )
    return weight


def _on_dense(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a function on the dense values. It only reads them, but through views that we lack."""
    args, kwargs = subclasses.map_only(QuantizedWeight, QuantizedWeight.dequantize, (args, kwargs))
    return function(*args, **kwargs)


def _permute(weight: QuantizedWeight, dims: list[int]) -> Any:
    """Allow only the orders that keep the experts first: the weight itself, or its transpose."""
    *experts, rows, columns = (dim % weight.dim() for dim in dims)
    if experts not in ([], [0]):
        return NotImplemented
    return mapped(weight, Tensor.detach, transposed=weight._kind.transposed != (rows > columns))


def _transpose(weight: QuantizedWeight, first: int = 0, second: int = 1) -> Any:
    dims = list(range(weight.dim()))
    dims[first], dims[second] = dims[second], dims[first]
    return _permute(weight, dims)


def _select(weight: QuantizedWeight, dim: int, index: int) -> Any:
    """Return one expert of a stack, as a view."""
    if weight.dim() != 3 or dim % 3:
        return NotImplemented
    packed = Packed(*(x[index] for x in packed_of(weight)))
    return QuantizedWeight(packed, weight._order, weight._kind)


def _unbind(weight: QuantizedWeight, dim: int = 0) -> Any:
    if weight.dim() != 3 or dim % 3:
        return NotImplemented
    return [_select(weight, 0, index) for index in range(weight.shape[0])]


def _same_view(weight: QuantizedWeight, shape: list[int], *_: Any, **__: Any) -> Any:
    """Allow `view` and `expand` only where they leave the shape as it is."""
    return _alias(weight) if tuple(shape) == weight.shape else NotImplemented


def _as_strided(weight: QuantizedWeight, shape: list[int], strides: list[int], *offset: Any) -> Any:
    """Return the weight or its transpose, which a compiler asks for by shape and strides."""
    for view in _alias(weight), _transpose(weight, -2, -1):
        if (view.shape, view.stride()) == (tuple(shape), tuple(strides)) and not any(offset):
            return view
    return NotImplemented


FUNCTIONS: dict[Any, Callable[..., Any]] = {
    Tensor.data.__set__: _set_data,  # type: ignore[attr-defined]
    Tensor.requires_grad.__set__: _stay_frozen,  # type: ignore[attr-defined]
    Tensor.requires_grad_: _stay_frozen,
    Tensor.pin_memory: lambda weight: mapped(weight, Tensor.pin_memory),
    Tensor.is_pinned: lambda weight: weight._words.is_pinned(),
    Tensor.share_memory_: _share_memory,
    Tensor.is_shared: lambda weight: weight._words.is_shared(),
    **{x: partial(_on_dense, x) for x in (torch.einsum, F.multi_head_attention_forward)},
}
OPERATORS: dict[Any, Callable[..., Any]] = {
    aten.alias.default: _alias,
    aten.detach.default: _alias,
    aten._to_copy.default: _to,
    aten.copy_.default: _copy,
    aten.dequantize.self: dense_of,
    aten.t.default: _transpose,
    aten.transpose.int: _transpose,
    aten.permute.default: _permute,
    aten.select.int: _select,
    aten.unbind.int: _unbind,
    aten.view.default: _same_view,
    aten.expand.default: _same_view,
    aten.as_strided.default: _as_strided,
}
