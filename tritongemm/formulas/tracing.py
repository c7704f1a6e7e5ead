"""From a torch function to a formula, by watching the operators that it calls on stand-ins."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from tritongemm.compat import isolation
from tritongemm.compat.tracing import (
    DECOMPOSITIONS,
    TorchDispatchMode,
    is_composite,
    is_in_autograd_function,
)
from tritongemm.formulas import expression as symbols
from tritongemm.formulas import reductions
from tritongemm.formulas.expression import Expression, cast, kind_of
from tritongemm.formulas.lowering import LOWERINGS, REDUCTION_LOWERINGS, UNTAGGED, is_option
from tritongemm.formulas.operators import CASTS, through
from tritongemm.formulas.recording import Recording, record
from tritongemm.formulas.reductions import PRODUCT
from tritongemm.formulas.stand_ins import (
    CannotFuseError,
    NumberArgument,
    Signature,
    StandInMode,
    TensorArgument,
)
from tritongemm.spec.formula import FLOAT, INT, MAX_NUMBERS, MAX_STEPS, Formula

MAX_EXACT_INTEGER = 2**53  # Numbers reach a kernel as float64.
# Any further constants stay in the source, which leaves room for the kernel's other parameters.
MAX_LIFTED = MAX_NUMBERS // 4
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_TESTS_FOR_INFINITY = ("isinf", "isposinf", "isneginf")
_SHORT_FLOATS = (torch.float16, torch.bfloat16, torch.float32)


class Traced(NamedTuple):
    formula: Formula  # Its inputs are PRODUCT, and `input_name` of each tensor argument.
    dtypes: tuple[torch.dtype, ...]  # Of the outputs.
    container: str  # "tuple", the name of one of `torch.return_types`, or "" for a lone tensor.
    lifted: tuple[float, ...]  # The formula's numbers, after those of any NumberArguments.
    stand_ins: tuple[Tensor, ...]
    recording: Recording


class NoTensorError(TypeError):
    """The function returned something else."""


class UnknownDtypeError(Exception):
    """The function computes in a dtype that formulas lack. The message is that dtype."""


def input_name(position: int) -> str:
    """Of a tensor argument, by its position among those that follow the product."""
    return f"x{position}"


def trace(function: Callable[..., Any], signature: Signature, lift_constants: bool) -> Traced:
    """It runs on the caller's thread, so that it reads the state that it would read in torch.

    With `lift_constants`, the numbers that reach an operator become the formula's numbers, so
    that the formula is the same whatever their values.
    """
    with isolation.unobserved(), isolation.without_torch_function():
        return _Tracer(signature, lift_constants).trace(function)


class _Tracer(TorchDispatchMode):
    def __init__(self, signature: Signature, lift_constants: bool) -> None:
        super().__init__()
        self._signature, self._lift_constants = signature, lift_constants
        self._is_double = signature.arguments[0].dtype == torch.float64
        self._caller_has_grad = torch.is_grad_enabled()
        # Inference mode turns forward mode off as well, as an `autograd.Function` does.
        self._caller_has_tangents = not is_in_autograd_function()
        self._values = WeakTensorKeyDictionary()  # The expression of each tensor.
        self._shared: list[Tensor] = []  # A write to one of these would show somewhere else.
        self._first_lifted = sum(type(x) is NumberArgument for x in signature.arguments)
        self._lifted: list[float] = []
        self._operations = 0
        self._is_decomposing = False

    def trace(self, function: Callable[..., Any]) -> Traced:
        stand_ins = self._stand_ins()
        with isolation.for_our_function_modes(), StandInMode(self._signature.device), self:
            recording = record(self._signature.bind(function, stand_ins))

        returned = recording.returned
        returns_tuple = isinstance(returned, tuple | list)
        outputs = list(returned) if returns_tuple else [returned]
        if not outputs or not all(isinstance(x, Tensor) for x in outputs):
            raise NoTensorError(f"must return a tensor or a tuple of tensors, not {returned!r}")
        formula = symbols.formula(*(self._output(x) for x in outputs))
        _check_length(len(formula.steps))
        try:
            reductions.check(formula)
        except ValueError as error:
            raise CannotFuseError(str(error)) from None
        dtypes = tuple(x.dtype for x in outputs)
        is_named = type(returned).__module__ == "torch.return_types"
        container = type(returned).__name__ if is_named else "tuple" if returns_tuple else ""
        return Traced(formula, dtypes, container, tuple(self._lifted), stand_ins, recording)

    def _stand_ins(self) -> tuple[Tensor, ...]:
        product, *arguments = self._signature.arguments
        stand_ins = [product.stand_in()]
        self._values[stand_ins[0]] = symbols.tensor(PRODUCT)
        tensors: list[Tensor] = []
        for argument in arguments:
            if type(argument) is TensorArgument:
                x = argument.stand_in() if argument.same_as is None else tensors[argument.same_as]
                self._values.setdefault(
                    x, symbols.tensor(input_name(len(tensors)), kind_of(x.dtype))
                )
                tensors.append(x)
                stand_ins.append(x)
            elif type(argument) is NumberArgument:
                x, position = argument.stand_in(), len(stand_ins) - 1 - len(tensors)
                self._values[x] = symbols.number(position, kind_of(x.dtype))
                stand_ins.append(x)
        self._shared += stand_ins[1:]
        return tuple(stand_ins)

    def _output(self, x: Tensor) -> Expression:
        """The store rounds, so a last cast need not."""
        value = self._value(x)
        is_rounding = x.dtype != torch.float64 and value.operator == CASTS.get(x.dtype)
        return value.arguments[0] if is_rounding else value

    def _value(self, x: Any) -> Any:
        """A tensor's expression, a lifted number's, or else the argument itself."""
        if isinstance(x, Tensor):
            if x not in self._values:
                raise CannotFuseError("a tensor that is not an argument (pass it as one)")
            return self._values[x]
        if isinstance(x, complex):
            raise CannotFuseError("a complex number")
        if type(x) not in (int, float) or not self._lift_constants:
            return x
        if len(self._lifted) >= MAX_LIFTED:
            return x
        if symbols.is_int64(x) and abs(x) > MAX_EXACT_INTEGER:  # It travels in two halves.
            high, low = divmod(x, 2**32)
            return self._value(high) * 2**32 + self._value(low)
        self._lifted.append(x)
        position = self._first_lifted + len(self._lifted) - 1
        return symbols.number(position, symbols.expression(x).kind)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with isolation.without_torch_function():  # TorchScript's calls do not pass StandInMode.
            return self._operator(op, op.overloadpacket.__name__, args, kwargs or {})

    def _operator(self, op: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name in ("_local_scalar_dense", "is_nonzero", "equal"):
            raise CannotFuseError(
                "a branch on data, or any other use of a tensor as a Python value"
            )
        if self._caller_has_grad and torch.is_inference_mode_enabled():
            raise CannotFuseError("inference_mode (use no_grad)")
        if self._caller_has_tangents and is_in_autograd_function():
            raise CannotFuseError("an autograd.Function (use detach() to shape a gradient)")
        if name == "lift_fresh" and args[0].numel() == 1:  # torch.tensor(2.0)
            self._values[args[0]] = symbols.expression(self._value(args[0].item()))
            return args[0]
        if "out" in kwargs:
            raise CannotFuseError(f"{name} with out=")
        if name.endswith("_") and not name.endswith("__"):
            return self._in_place(name, args, kwargs)
        if is_composite(op) and name not in LOWERINGS:  # Unless autograd has broken it up.
            with self:
                return op.decompose(*args, **kwargs)
        if name in LOWERINGS:
            return self._lowered(op, name, args, kwargs)
        if name in REDUCTION_LOWERINGS:
            return self._reduced(op, name, args, dict(kwargs))
        if op not in DECOMPOSITIONS or not (torch.Tag.pointwise in op.tags or name in UNTAGGED):
            raise CannotFuseError(f"{name}, which is not an elementwise operation that it knows")
        was_decomposing, self._is_decomposing = self._is_decomposing, True
        try:
            with self:
                return DECOMPOSITIONS[op](*args, **kwargs)
        except CannotFuseError as error:
            _check_length(self._operations)
            raise CannotFuseError(name) from error
        finally:
            self._is_decomposing = was_decomposing

    def _stops_gradients(self) -> bool:
        """Whether the function itself has turned grad mode off."""
        return self._caller_has_grad and not torch.is_grad_enabled()

    def _in_place(self, name: str, args: Any, kwargs: Any) -> Tensor:
        target, pure = args[0], getattr(torch.ops.aten, name.removesuffix("_"), None)
        if pure is None or any(target is x for x in self._shared):
            raise CannotFuseError(f"{name} on an argument, or on a tensor that has a view")
        before = self._value(target)
        has_gradient = before.kind == FLOAT and before.operator not in ("detach", "no_grad")
        if has_gradient and self._stops_gradients():
            # torch would change the value, and keep the gradient of the old one.
            raise CannotFuseError(f"{name} under no_grad (write x + (y - x).detach())")
        with self:
            result = pure(*args, **kwargs)
        value = cast(self._value(result), kind_of(target.dtype))
        self._values[target] = (
            _wrapped(value, target.dtype) if result.dtype != target.dtype else value
        )
        return target

    def _lowered(self, op: Any, name: str, args: Any, kwargs: Any) -> Tensor:
        self._operations += 1
        _check_length(self._operations)
        named = {**dict(enumerate(args)), **kwargs}  # By position or by keyword.
        values = {key: x if is_option(name, key, x) else self._value(x) for key, x in named.items()}
        # New ones, so that no later integer division meets a zero.
        result = torch.ones_like(op(*args, **kwargs), device="cpu")
        if result.numel() != 1 or result.is_complex():
            raise CannotFuseError(f"{name} to {result.dtype} of shape {tuple(result.shape)}")
        if result.dtype not in (torch.bool, torch.int64, *CASTS):
            raise UnknownDtypeError(result.dtype)
        if op.is_view:
            self._shared += [args[0], result]

        for key, x in named.items():
            if not is_option(name, key, x):
                values[key] = self._promoted(x, values[key], result)
        operands = [values.pop(position) for position in range(len(args))]
        if name in _COMPARISONS + _TESTS_FOR_INFINITY:
            operands = _as_compared(args, operands)
        try:
            value = cast(LOWERINGS[name](*operands, **values), kind_of(result.dtype))
        except NotImplementedError as error:
            raise CannotFuseError(f"{name} {error}") from None
        return self._bound(name, result, value)

    def _reduced(self, op: Any, name: str, args: Any, kwargs: Any) -> Any:
        x, *options = args
        if dtype := kwargs.pop("dtype", None):
            with self:
                x = x.to(dtype)
        # A stand-in has one element, and so has what `topk` takes from it.
        fitted = [min(options[0], 1), *options[1:]] if name == "topk" else options
        returned = op(x, *fitted, **kwargs, **({"dtype": dtype} if dtype else {}))
        try:
            values = REDUCTION_LOWERINGS[name](self._value(x), x.dim(), *options, **kwargs)
        except NotImplementedError as error:
            raise CannotFuseError(f"{name} {error}") from None
        results = returned if isinstance(returned, tuple) else [returned]
        for result, value in zip(results, values, strict=True):
            self._bound(name, result.fill_(1), cast(value, kind_of(result.dtype)))
        return returned

    def _bound(self, name: str, result: Tensor, value: Expression) -> Tensor:
        # Floats are rounded only where the user's own code casts.
        is_users_cast = name == "_to_copy" and not self._is_decomposing
        if result.dtype == torch.float64:
            value = self._widened(value)
        elif is_users_cast and value.kind == FLOAT:
            value = through(result.dtype, value)
        value = _wrapped(value, result.dtype)
        if value.kind == FLOAT and self._stops_gradients():
            value = symbols.apply("no_grad", value)
        self._values[result] = value
        return result

    def _promoted(self, argument: Any, value: Any, result: Tensor) -> Any:
        """An operand's value, in a type as wide as the one in which torch computes `result`."""
        if result.is_floating_point():  # Then no part of it is integer arithmetic, which wraps.
            if type(value) is int:
                return float(value)
            if isinstance(value, Expression) and value.kind == INT:
                return cast(value, FLOAT)
        is_double = isinstance(argument, Tensor) and argument.dtype == torch.float64
        return self._widened(value) if is_double and (argument.dim() or not result.dim()) else value

    def _widened(self, value: Expression) -> Expression:
        is_wide = self._is_double or value.operator == CASTS[torch.float64]
        return value if is_wide else through(torch.float64, value)


def _check_length(steps: int) -> None:
    if steps > MAX_STEPS:
        raise CannotFuseError(f"more than {MAX_STEPS} steps")


def _wrapped(value: Expression, dtype: torch.dtype) -> Expression:
    """Integers are computed in int64, and a narrower one wraps as torch's does."""
    return through(dtype, value) if value.kind == INT and dtype in CASTS else value


def _as_compared(arguments: Any, values: list[Any]) -> list[Any]:
    """The operands of a comparison, rounded where torch's rounding decides its result.

    A value that its dtype cannot hold equals infinity. And a bf16 argument that was filled with
    -10000 equals -10000, since torch rounds that number too.
    """
    dtype = torch.result_type(arguments[0], arguments[-1])
    if dtype not in _SHORT_FLOATS:
        return values
    is_infinite = [isinstance(x, float) and math.isinf(x) for x in arguments]
    is_rounded = [
        isinstance(x, Tensor) and x.dtype == dtype and _is_stored(value)
        for x, value in zip(arguments, values, strict=True)
    ]
    if len(arguments) == 1 or any(is_infinite):
        return [through(dtype, cast(x, FLOAT)) for x in values]
    if any(is_rounded):
        # A 0-D tensor may be the stand-in of a number, and so is treated as one.
        has_dtype = [isinstance(x, Tensor) and x.dtype == dtype and x.dim() for x in arguments]
        pairs = zip(values, has_dtype, strict=True)
        return [x if keeps else through(dtype, cast(x, FLOAT)) for x, keeps in pairs]
    return values


def _is_stored(value: Expression) -> bool:
    """Whether it has the very value that torch's tensor has: it is an argument, or was cast."""
    return value.operator in CASTS.values() or (
        value.operator == "input" and value.label != PRODUCT
    )
