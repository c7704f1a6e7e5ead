"""From a torch function to a formula, by watching the operators that it calls.

The function runs on one-element CPU tensors, so that torch itself works out every dtype.
"""

from collections.abc import Callable
from concurrent.futures import Future
from contextvars import copy_context
from functools import partial
from threading import Thread
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from tritongemm.compat.tracing import (
    DECOMPOSITIONS,
    NO_TORCH_FUNCTION,
    TorchDispatchMode,
    is_composite,
    is_in_autograd_function,
)
from tritongemm.formulas import expression as symbols
from tritongemm.formulas.expression import Expression, cast, kind_of
from tritongemm.formulas.lowering import LOWERINGS, UNTAGGED, is_option
from tritongemm.formulas.operators import NARROW_DTYPES
from tritongemm.formulas.recording import Recording, record
from tritongemm.spec.formula import FLOAT, INT, Formula

PRODUCT = "product"  # The input that the function's first argument is.
MAX_EXACT_INTEGER = 2**53  # Numbers reach a kernel as float64.
# What the stand-ins would get wrong: they have no size, no data and no place in autograd's graph.
_REFUSED = {
    **{
        name: f"reading a tensor's {name}"
        for name in (
            *("shape", "size", "numel", "nelement", "dim", "ndim", "__len__", "stride"),
            *("tolist", "numpy", "__array__", "requires_grad", "grad_fn"),
        )
    },
    **{
        name: f"{name} (use detach() to shape a gradient)"
        for name in ("detach_", "requires_grad_", "register_hook", "retain_grad")
    },
    "__getitem__": "indexing (reshape an argument before the call)",
    "__setitem__": "assigning to an index (use masked_fill or where)",
    "__set__": "assigning to a tensor's attribute",
}


class TensorArgument(NamedTuple):
    dtype: torch.dtype
    is_scalar: bool = False  # A 0-D tensor counts for less in torch's type promotion.


class NumberArgument(NamedTuple):
    """A number whose value the trace does not depend on."""

    is_integer: bool


class Traced(NamedTuple):
    formula: Formula  # Its inputs are PRODUCT, and `input_name` of each tensor argument.
    dtypes: tuple[torch.dtype, ...]  # Of the outputs.
    returns_tuple: bool
    numbers: tuple[float, ...]  # The formula's, if `lift_constants` made them.
    recording: Recording


class CannotFuseError(NotImplementedError):
    """The message is the name of what cannot be fused."""


class NoTensorError(TypeError):
    """The function returned something else."""


def input_name(position: int) -> str:
    """Of a tensor argument, by its position among those."""
    return f"x{position}"


def trace(
    function: Callable[..., Any],
    product: TensorArgument,
    arguments: tuple[Any, ...],
    keywords: tuple[str, ...],
    lift_constants: bool = False,
) -> Traced:
    """The last arguments are passed by `keywords`. Any but the two kinds above pass as they are.

    With `lift_constants`, the numbers that reach an operator become the formula's numbers.
    """
    # A new thread is free of the caller's autocast, modes, transforms and tracing.
    outcome: Future[Traced] = Future()

    def run() -> None:
        try:
            outcome.set_result(
                _Tracer(lift_constants).trace(function, product, arguments, keywords)
            )
        except BaseException as error:
            outcome.set_exception(error)

    Thread(target=copy_context().run, args=(run,)).start()
    return outcome.result()


class _Number(Tensor):
    """The stand-in for a NumberArgument. As a key it would quietly match nothing."""

    __torch_function__: Any = NO_TORCH_FUNCTION
    __hash__: Any = None


class _Refusing(TorchFunctionMode):
    """It sees torch's functions as the user wrote them, before they are broken into operators."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name in _REFUSED:
            raise CannotFuseError(_REFUSED[name])
        if name == "tensor" and any(isinstance(x, _Number) for x in args):
            raise CannotFuseError("tensor")  # The trace with real numbers will take it.
        if name == "prelu" and all(x.dim() for x in args):
            raise CannotFuseError("prelu with a weight for each channel (write it with where)")
        try:
            return func(*args, **(kwargs or {}))
        except CannotFuseError as error:
            if name.strip("_") in str(error):
                raise
            raise CannotFuseError(f"{error}, in {name}") from None


class _Tracer(TorchDispatchMode):
    def __init__(self, lift_constants: bool) -> None:
        super().__init__()
        self._lift_constants, self._numbers = lift_constants, list[float]()
        self._values = WeakTensorKeyDictionary()  # The expression of each tensor.
        self._shared: list[Tensor] = []  # A write to one of these would show somewhere else.
        self._is_decomposing = False

    def trace(
        self,
        function: Callable[..., Any],
        product: TensorArgument,
        arguments: tuple[Any, ...],
        keywords: tuple[str, ...],
    ) -> Traced:
        values = [self._stand_in(product, symbols.tensor(PRODUCT))]
        tensors = numbers = 0
        for x in arguments:
            if isinstance(x, TensorArgument):
                x = self._stand_in(x, symbols.tensor(input_name(tensors), kind_of(x.dtype)))
                tensors += 1
                self._shared.append(x)
            elif isinstance(x, NumberArgument):
                dtype = torch.int64 if x.is_integer else torch.float32
                x = torch.ones((), dtype=dtype, device="cpu").as_subclass(_Number)
                self._values[x] = symbols.number(numbers, kind_of(dtype))
                self._shared.append(x)
                numbers += 1
            values.append(x)
        count = len(values) - len(keywords)
        by_keyword = dict(zip(keywords, values[count:], strict=True))
        with _Refusing(), self:
            recording = record(partial(function, *values[:count], **by_keyword))

        returned = recording.returned
        returns_tuple = isinstance(returned, tuple | list)
        outputs = list(returned) if returns_tuple else [returned]
        if not outputs or not all(isinstance(x, Tensor) for x in outputs):
            raise NoTensorError(f"must return a tensor or a tuple of tensors, not {returned!r}")
        formula = symbols.formula(*(self._output(x) for x in outputs))
        dtypes = tuple(x.dtype for x in outputs)
        return Traced(formula, dtypes, returns_tuple, tuple(self._numbers), recording)

    def _stand_in(self, like: TensorArgument, value: Expression) -> Tensor:
        x = torch.ones(() if like.is_scalar else (1, 1), dtype=like.dtype, device="cpu")
        self._values[x] = value
        return x

    def _output(self, x: Tensor) -> Expression:
        """The store rounds, so a last cast need not."""
        value = self._value(x)
        is_cast = value.operator == f"through_{NARROW_DTYPES.get(x.dtype)}"
        return value.arguments[0] if is_cast else value

    def _value(self, x: Any) -> Any:
        if isinstance(x, Tensor):
            if x not in self._values:
                raise CannotFuseError("a tensor that is not an argument (pass it as one)")
            return self._values[x]
        if isinstance(x, complex):
            raise CannotFuseError("a complex number")
        is_number = isinstance(x, float) or (type(x) is int and abs(x) <= MAX_EXACT_INTEGER)
        if is_number and self._lift_constants:
            self._numbers.append(x)
            return symbols.number(len(self._numbers) - 1, symbols.expression(x).kind)
        return x

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        if name in ("_local_scalar_dense", "is_nonzero", "equal"):
            raise CannotFuseError(
                "a branch on data, or any other use of a tensor as a Python value"
            )
        if torch.is_inference_mode_enabled():
            raise CannotFuseError("inference_mode (use no_grad)")
        if is_in_autograd_function():
            raise CannotFuseError("an autograd.Function (use detach() to shape a gradient)")
        if name == "lift_fresh" and args[0].numel() == 1:  # torch.tensor(2.0)
            self._values[args[0]] = symbols.expression(self._value(args[0].item()))
            return args[0]
        if "out" in kwargs:
            raise CannotFuseError(f"{name} with out=")
        if name.endswith("_") and not name.endswith("__"):
            return self._in_place(name, args, kwargs)
        if name in LOWERINGS:
            return self._lowered(op, name, args, kwargs)
        if self._is_decomposing and is_composite(op):  # Elsewhere autograd has broken it up.
            with self:
                return op.decompose(*args, **kwargs)
        if op not in DECOMPOSITIONS or not (torch.Tag.pointwise in op.tags or name in UNTAGGED):
            raise CannotFuseError(f"{name}, which is not an elementwise operation that it knows")
        was_decomposing, self._is_decomposing = self._is_decomposing, True
        try:
            with self:
                return DECOMPOSITIONS[op](*args, **kwargs)
        except CannotFuseError as error:
            raise CannotFuseError(name) from error
        finally:
            self._is_decomposing = was_decomposing

    def _in_place(self, name: str, args: Any, kwargs: Any) -> Tensor:
        target, pure = args[0], getattr(torch.ops.aten, name.removesuffix("_"), None)
        if pure is None or any(target is x for x in self._shared):
            raise CannotFuseError(f"{name} on an argument, or on a tensor that has a view")
        before = self._value(target)
        if not torch.is_grad_enabled() and before.kind == FLOAT and before.operator != "detach":
            # torch would change the value, and keep the gradient of the old one.
            raise CannotFuseError(f"{name} under no_grad (write x + (y - x).detach())")
        with self:
            self._values[target] = cast(self._value(pure(*args, **kwargs)), kind_of(target.dtype))
        return target

    def _lowered(self, op: Any, name: str, args: Any, kwargs: Any) -> Tensor:
        values = [x if is_option(name, x) else self._value(x) for x in args]
        options = {key: x if is_option(name, x) else self._value(x) for key, x in kwargs.items()}
        try:
            value = LOWERINGS[name](*values, **options)
        except NotImplementedError:
            raise CannotFuseError(f"{name} on integers") from None
        # New ones, so that no later integer division meets a zero.
        result = torch.ones_like(op(*args, **kwargs), device="cpu")
        if result.numel() != 1 or result.is_complex():
            raise CannotFuseError(f"{name} to {result.dtype} of shape {tuple(result.shape)}")
        if op.is_view:
            self._shared += [args[0], result]
        value = cast(value, kind_of(result.dtype))
        # Integers wrap as torch's do. Floats are rounded only where the user's own code casts.
        is_users_cast = name == "_to_copy" and not self._is_decomposing
        if result.dtype in NARROW_DTYPES and (value.kind == INT or is_users_cast):
            value = Expression(f"through_{NARROW_DTYPES[result.dtype]}", value.kind, (value,))
        if value.kind == FLOAT and not torch.is_grad_enabled():
            value = symbols.apply("detach", value)
        self._values[result] = value
        return result
