"""What a traced function is given in place of its tensors, and what it may ask of them.

A stand-in is a CPU tensor of one element, so that torch itself works out every dtype.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tritongemm.compat import isolation
from tritongemm.compat.tracing import NO_TORCH_FUNCTION

# What the stand-ins would get wrong: they have no size, no data and no place in autograd's graph.
_REFUSED = {
    **{
        name: f"reading a tensor's {name}"
        for name in ("size", "stride", "__len__", "tolist", "numpy", "__array__")
    },
    **{
        name: f"{name} (use detach() to shape a gradient)"
        for name in ("detach_", "requires_grad_", "register_hook", "retain_grad")
    },
    "__getitem__": "indexing (reshape an argument before the call)",
    "__setitem__": "assigning to an index (use masked_fill or where)",
    "__set__": "assigning to a tensor's attribute",
}
# The questions that a stand-in answers as the real tensor would, and `print`. Any other call that
# takes a tensor must give tensors.
_ANSWERED = (
    *("dtype", "type", "result_type", "element_size", "itemsize", "is_signed"),
    *("is_floating_point", "is_complex", "layout", "is_sparse", "is_nested", "is_quantized"),
    "__repr__",
)


class CannotFuseError(NotImplementedError):
    """The message is the name of what cannot be fused."""


class TensorArgument(NamedTuple):
    """All that a function can learn of a tensor, besides its device."""

    dtype: torch.dtype
    rank: int  # It gives `dim=0` its meaning, and a 0-D tensor counts for less in type promotion.
    is_parameter: bool = False
    same_as: int | None = None  # The position, among the tensors, of an earlier one that it is.

    def stand_in(self) -> Tensor:
        x = torch.ones((1,) * self.rank, dtype=self.dtype, device="cpu")
        return torch.nn.Parameter(x, requires_grad=False) if self.is_parameter else x


class NumberArgument(NamedTuple):
    """A number whose value the trace must not depend on."""

    is_integer: bool

    def stand_in(self) -> Tensor:
        return torch.tensor(1 if self.is_integer else 1.0, device="cpu").as_subclass(_Number)


class _Number(Tensor):
    """The stand-in for a NumberArgument. As a key it would quietly match nothing."""

    __torch_function__: Any = NO_TORCH_FUNCTION
    __hash__: Any = None


class Signature(NamedTuple):
    """A call of the function."""

    device: torch.device
    # The product and each other tensor as a TensorArgument, and the rest as they are.
    arguments: tuple[Any, ...]
    keywords: tuple[str, ...]  # By which the last of the arguments are passed.

    def bind(self, function: Callable[..., Any], stand_ins: Sequence[Tensor]) -> Callable[[], Any]:
        """The call, with a stand-in for each TensorArgument and NumberArgument, in order."""
        rest, kinds = iter(stand_ins), (TensorArgument, NumberArgument)
        values = [next(rest) if type(x) in kinds else x for x in self.arguments]
        count = len(values) - len(self.keywords)
        by_keyword = dict(zip(self.keywords, values[count:], strict=True))
        return partial(function, *values[:count], **by_keyword)


class StandInMode(TorchFunctionMode):
    """It sees torch's functions as the user wrote them, before they are broken into operators.

    It runs them on the CPU, out of sight of the caller's own modes and of autocast.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device  # Where the real tensors are.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with isolation.without_torch_function():
            if isolation.sets_grad_mode(func):
                return func(*args, **(kwargs or {}))
            with torch.autocast("cpu", enabled=False):
                return self._call(func, args, dict(kwargs or {}))

    def _call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        takes_tensor = any(isinstance(x, Tensor) for x in (*args, *kwargs.values()))
        if name in _REFUSED:
            raise CannotFuseError(_REFUSED[name])
        if name == "tensor" and any(isinstance(x, _Number) for x in args):
            raise CannotFuseError("tensor")  # The trace with real numbers will take it.
        if name == "prelu" and all(x.dim() for x in args):
            raise CannotFuseError("prelu with a weight for each channel (write it with where)")
        if name == "device" and takes_tensor:
            return self._device
        if name in ("is_cuda", "is_cpu", "is_meta"):
            return name == f"is_{self._device.type}"

        if name == "to":
            args = ["cpu" if isinstance(x, torch.device | str) else x for x in args]
        if "device" in kwargs:
            kwargs["device"] = "cpu"
        try:
            result = func(*args, **kwargs)
        except CannotFuseError as error:
            if name.strip("_") in str(error):
                raise
            raise CannotFuseError(f"{error}, in {name}") from None
        if takes_tensor and name not in _ANSWERED and not _is_computed(result):
            raise CannotFuseError(f"reading a tensor's {name}")
        return result


def _is_computed(result: Any) -> bool:
    """Whether it is an operation's result, and not a fact about its argument."""
    first = result[0] if isinstance(result, tuple | list) and result else result
    return isinstance(first, Tensor) or result is NotImplemented
