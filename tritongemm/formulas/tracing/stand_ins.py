"""Makes what a traced function is given in place of its tensors, and limits what it may ask.

A stand-in is a CPU tensor of one element, so that torch itself works out every dtype.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tritongemm.compat import isolation
from tritongemm.compat.tracing import NO_TORCH_FUNCTION
from tritongemm.formulas.lowering import REDUCTION_LOWERINGS, UNTAGGED, CannotFuseError
from tritongemm.formulas.tracing.graphs import GraphBuilder, aten
from tritongemm.formulas.tracing.recording import RecordedCall, described

# What the stand-ins would get wrong: they have no size, no data and no place in autograd's graph.
_REFUSED = {
    **{x: f"reading a tensor's {x}" for x in ("__len__", "tolist", "numpy", "__array__")},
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
    *("dtype", "type", "result_type", "element_size", "itemsize", "is_signed", "__repr__"),
    *("is_floating_point", "is_complex", "layout", "is_sparse", "is_nested", "is_quantized"),
)
# The functions that may reduce. Another might divide by a size that it has read, as `kl_div` does.
_REDUCING = (
    *(*REDUCTION_LOWERINGS, *UNTAGGED, "special_logsumexp", "l1_loss"),
    *("softmax", "log_softmax", "softmin", "norm", "normalize"),
)


class TensorArgument(NamedTuple):
    """All that a function can learn of a tensor, besides its device."""

    dtype: torch.dtype
    rank: int  # It gives `dim=0` its meaning, and a 0-D tensor counts for less in type promotion.
    is_parameter: bool = False
    same_as: int | None = None  # The position, among the tensors, of an earlier one that it is.


class NumberArgument(NamedTuple):
    """A number whose value the trace must not depend on."""

    is_integer: bool


class NumberStandIn(Tensor):
    """The stand-in for a NumberArgument. It has no hash, since as a key it would match nothing."""

    __torch_function__: Any = NO_TORCH_FUNCTION
    __hash__: Any = None


class Signature(NamedTuple):
    """All that a trace may depend on, of the arguments of one call."""

    device: torch.device
    # The product and each other tensor as a TensorArgument, and the rest as they are.
    arguments: tuple[Any, ...]
    keywords: tuple[str, ...]  # The last of the arguments are passed by these names.

    def stand_ins(self) -> list[Tensor]:
        """Make a stand-in for each TensorArgument and NumberArgument, in order."""
        made: list[Tensor] = []
        for x in self.arguments:
            if type(x) is NumberArgument:
                one = torch.tensor(1 if x.is_integer else 1.0, device="cpu")
                made.append(one.as_subclass(NumberStandIn))
            elif type(x) is TensorArgument and x.same_as is not None:
                made.append([y for y in made[1:] if type(y) is not NumberStandIn][x.same_as])
            elif type(x) is TensorArgument:
                one = torch.ones((1,) * x.rank, dtype=x.dtype, device="cpu")
                made.append(torch.nn.Parameter(one, requires_grad=False) if x.is_parameter else one)
        return made

    def call(self, function: Callable[..., Any], stand_ins: list[Tensor]) -> Any:
        rest, kinds = iter(stand_ins), (TensorArgument, NumberArgument)
        values = [next(rest) if type(x) in kinds else x for x in self.arguments]
        count = len(values) - len(self.keywords)
        return function(*values[:count], **dict(zip(self.keywords, values[count:], strict=True)))


class StandInMode(TorchFunctionMode):
    """Records torch's functions as the user wrote them, and refuses those that need real tensors.

    It runs them on the CPU, out of sight of the caller's own modes and of autocast.
    """

    def __init__(self, device: torch.device, builder: GraphBuilder) -> None:
        self._device, self._builder = device, builder  # The device is that of the real tensors.
        self.calls: list[RecordedCall] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with isolation.without_torch_function():
            if isolation.sets_grad_mode(func):
                return func(*args, **kwargs)
            with torch.autocast("cpu", enabled=False):
                result = self._call(func, args, dict(kwargs))
        given, has_grad = (*args, *kwargs.items()), torch.is_grad_enabled()
        self.calls.append(RecordedCall(func, described(given), has_grad, given, result))
        return result

    def _call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run a torch function on the CPU, but name the real tensors' device to whoever asks."""
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        if name in _REFUSED:
            raise CannotFuseError(_REFUSED[name])
        if name == "tensor" and any(isinstance(x, NumberStandIn) for x in args):
            raise CannotFuseError("tensor")  # The trace with real numbers will take it.
        if name == "prelu" and all(x.dim() for x in args):
            raise CannotFuseError("prelu with a weight for each channel (write it with where)")
        if name == "device" and tensors:
            return self._device
        if name in ("is_cuda", "is_cpu", "is_meta"):
            return name == f"is_{self._device.type}"

        if name == "to":
            args = ["cpu" if isinstance(x, torch.device | str) else x for x in args]
        if "device" in kwargs:
            kwargs["device"] = "cpu"
        self._builder.may_reduce = name in _REDUCING
        try:
            result = func(*args, **kwargs)
        except CannotFuseError as error:
            if name.strip("_") in str(error):
                raise
            raise CannotFuseError(f"{error}, in {name}") from None
        finally:
            self._builder.may_reduce = False
        if name in ("expand_as", "broadcast_tensors"):
            return _broadcast(tensors)[0] if name == "expand_as" else _broadcast(tensors)
        first = result[0] if isinstance(result, tuple | list) and result else result
        is_computed = isinstance(first, Tensor) or result is NotImplemented
        if tensors and not is_computed and name not in _ANSWERED:
            raise CannotFuseError(f"reading a tensor's {name}")
        return result


def _broadcast(tensors: list[Tensor]) -> tuple[Tensor, ...]:
    """Make views of one shape. `expand` is given only sizes, which hides whose shape it takes."""
    shape = reduce(torch.logical_or, (torch.zeros_like(x, dtype=torch.bool) for x in tensors))
    return tuple(aten.alias(aten.copy(shape.to(x.dtype), aten.alias(x))) for x in tensors)
