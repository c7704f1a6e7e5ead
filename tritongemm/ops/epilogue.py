"""`@epilogue`: a torch function of the product becomes one kernel."""

import functools
import inspect
import numbers
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tritongemm.compat import dispatcher
from tritongemm.formulas import tracing
from tritongemm.formulas.tracing import NumberArgument, TensorArgument
from tritongemm.ops import checks, operators, routing
from tritongemm.ops.written import Written
from tritongemm.runtime.call import Call, NoKernelError

# Each is a tile in registers or a descriptor among the kernel's 4 KB of parameters.
MAX_TENSORS, MAX_OUTPUTS = 16, 8
_SETTINGS = (bool, str, type(None), torch.dtype)  # Each value of these gets a trace of its own.


def epilogue(function: Callable[..., Any]) -> Callable[..., Any]:
    """From `function(product, *args)`, make `fused(a, b, *args)`: that of `a @ b`, in one kernel.

    The function is elementwise, and returns a tensor or a tuple of them. The other arguments are
    numbers, or tensors that broadcast to the product. It is computed in float32, and each result is
    rounded once, to the dtype that torch would give it.
    """
    if not callable(function):
        raise TypeError(f"epilogue: expected a function, not {type(function).__name__}")
    name = getattr(function, "__name__", type(function).__name__)

    @functools.wraps(function, updated=())
    def fused(a: Tensor, b: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        checks.tensor(name, a)
        checks.tensor(name, b)
        a, b, values = operators.autocast(a), operators.autocast(b), (*args, *kwargs.values())
        try:
            checks.is_float(name, a)
            if torch.compiler.is_dynamo_compiling():
                # The compiler then guards whatever the function reads. It drops the unused result.
                function(a.new_empty(()), *args, **kwargs)
            return _run(name, function, a, b, values, tuple(kwargs))
        except NoKernelError as error:
            error.raise_if_strict()
        return function(a @ b, *args, **kwargs)

    return fused


def _run(
    name: str, function: Any, a: Tensor, b: Tensor, values: tuple[Any, ...], keywords: Any
) -> Any:
    tensors = [a, b]
    given: list[Any] = []  # The numbers.
    kinds: list[Any] = []  # What tracing needs to know of each argument.
    for x in values:
        if isinstance(x, complex) or (isinstance(x, Tensor) and x.is_complex()):
            raise NoKernelError(f"{name}: no kernel for a complex argument")
        if isinstance(x, Tensor):
            # As in torch, a 0-D tensor on the CPU goes with any device.
            is_foreign = x.dim() == 0 and x.device.type == "cpu" and a.device.type != "cpu"
            tensors.append(x.to(a.device) if is_foreign else x)
            kinds.append(TensorArgument(x.dtype, x.dim() == 0))
        elif isinstance(x, _SETTINGS):
            kinds.append(x)
        elif isinstance(x, numbers.Real | torch.SymInt | torch.SymFloat):
            given.append(x)
            kinds.append(NumberArgument(isinstance(x, numbers.Integral | torch.SymInt)))
        else:
            raise TypeError(f"{name}: expected a tensor or a real number, not {type(x).__name__}")
    if len(tensors) - 2 > MAX_TENSORS:
        raise ValueError(
            f"{name}: it takes {len(tensors) - 2} tensors, and {MAX_TENSORS} is the most"
        )

    plan = _plan(name, function, a.dtype, tuple(kinds), keywords, None)
    if plan is None:  # It uses a number as Python's own, say as an option of an operator.
        plan = _plan(name, function, a.dtype, tuple(kinds), keywords, tuple(given))
        given = list(plan[-1])
    formula, dtypes, returns_tuple, _ = plan
    call = Call(Written(name, formula, dtypes), tuple(tensors), tuple(float(x) for x in given))
    results = routing.run_all(call)
    return tuple(results) if returns_tuple else results[0]


@dispatcher.run_while_tracing
def _plan(name: str, function: Any, *signature: Any) -> Any:
    return _traced(name, function, _captured_numbers(function), *signature)


def _captured_numbers(function: Any) -> tuple[Any, ...]:
    """The numbers and settings in its closure and among the globals that it names."""
    if not inspect.isfunction(function):
        return ()
    values = [function.__globals__.get(name) for name in function.__code__.co_names]
    values += [cell.cell_contents for cell in function.__closure__ or ()]
    return tuple(x for x in values if isinstance(x, int | float | str | torch.dtype))


@functools.lru_cache(1024)
def _traced(
    name: str,
    function: Any,
    captured: tuple[Any, ...],
    dtype: torch.dtype,
    kinds: tuple[Any, ...],
    keywords: tuple[str, ...],
    given: tuple[float, ...] | None,
) -> tuple[Any, ...] | None:
    """With `given` numbers, for just those. Without, for any, or None if that cannot be."""
    if given is not None:
        values = iter(given)
        kinds = tuple(next(values) if isinstance(x, NumberArgument) else x for x in kinds)
    try:
        traced = tracing.trace(function, TensorArgument(dtype), kinds, keywords, given is not None)
    except Exception as error:
        if any(isinstance(x, NumberArgument) for x in kinds):
            return None
        if isinstance(error, tracing.CannotFuseError):
            raise NotImplementedError(f"{name}: cannot fuse {error}") from error
        raise
    if len(traced.dtypes) > MAX_OUTPUTS:
        raise ValueError(
            f"{name}: it returns {len(traced.dtypes)} tensors, and {MAX_OUTPUTS} is the most"
        )
    return traced.formula.text, traced.dtypes, traced.returns_tuple, traced.numbers
