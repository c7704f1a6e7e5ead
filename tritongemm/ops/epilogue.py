"""`@epilogue`: a torch function of the product becomes one kernel."""

import contextlib
import enum
import functools
import numbers
import pkgutil
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tritongemm.compat import dynamo, inlining
from tritongemm.dispatch import checks, operators, written
from tritongemm.formulas import tracing
from tritongemm.formulas.lowering import CannotFuseError
from tritongemm.formulas.reductions import TOP_K
from tritongemm.formulas.tracing.stand_ins import Signature, TensorArgument
from tritongemm.formulas.tracing.traces import Traces
from tritongemm.formulas.translation import UnknownDtypeError
from tritongemm.runtime.call import NoKernelError
from tritongemm.spec.formula import MAX_OUTPUTS, MAX_TENSORS

# An argument of one of these types is a setting: each of its values gets a trace of its own.
_SETTINGS = bool, np.bool_, str, type(None), torch.dtype, enum.Enum


def epilogue(function: Callable[..., Any]) -> Callable[..., Any]:
    """From `function(product, *args)`, make `fused(a, b, *args)`: that of `a @ b`, in one kernel.

    The function is elementwise, may reduce the rows or the columns, and returns a tensor or a tuple
    of them. The other arguments are numbers, or tensors that broadcast to what they meet. It is
    computed in float32, and each result is rounded once, to the dtype that torch would give it.
    """
    if not callable(function):
        raise TypeError(f"epilogue: expected a function, not {type(function).__name__}")
    return Fused(function)


class Fused:
    """A fused function. It is an object, so that its model can be copied and pickled."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._name = getattr(function, "__name__", type(function).__name__)
        self._traces = Traces(function)

    def __reduce__(self) -> Any:
        """Pickle a decorated function by its name, which its module has given to this object."""
        name = vars(self).get("__qualname__", "")
        with contextlib.suppress(AttributeError, ImportError, ValueError):
            if pkgutil.resolve_name(f"{self.__module__}:{name}") is self:
                return name
        return epilogue, (self._function,)

    # Either Dynamo takes all of this into its caller's graph, or it runs eagerly. After a graph
    # break in here, nothing would guard the trace.
    @dynamo.never_a_frame
    def _run(self, a: Tensor, b: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Find or make the trace for these arguments, and run its formula on a @ b."""
        name, function = self._name, self._function
        checks.tensor(name, a)
        checks.tensor(name, b)
        a, b = operators.autocast(a), operators.autocast(b)
        try:
            checks.is_float(name, a)
            tensors, arguments = _sorted_out(name, a, b, (*args, *kwargs.values()))
            signature = a.device, arguments, tuple(kwargs)
            if torch.compiler.is_dynamo_compiling():
                # The trace is a constant of the graph, and holds what the function reads.
                shape = checks.Shapes(name, a.shape, b.shape).product() or (1,)
                needs_sizes = self._needs_sizes(*signature)
                inlining.inline(function, shape, a.dtype, args, kwargs, needs_sizes=needs_sizes)
                if not self._is_as_inlined(*signature):
                    dynamo.graph_break(f"{name} reads what the compiled function has written")
            traced = self._trace(*signature)
            if isinstance(traced, str):
                raise NoKernelError(f"{name}: no kernel for {traced}")
        except NoKernelError as error:
            error.raise_if_strict()
            return function(a @ b, *args, **kwargs)

        formula, dtypes, container, numbers = traced
        results = written.run(name, formula, dtypes, (a, b, *tensors), numbers)
        if not container:
            return results[0]
        return (tuple if container == "tuple" else getattr(torch.return_types, container))(results)

    def __call__(self, a: Tensor, b: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(a, b, args, kwargs)

    @dynamo.run_while_tracing
    def _trace(self, *signature: Any) -> Any:
        """Return a call's trace as a plain tuple, which Dynamo can hold as a constant.

        If a dtype has no kernel, return its name instead.
        """
        try:
            traced, numbers = self._traces.get(Signature(*signature))
        except UnknownDtypeError as error:
            return str(error)
        except CannotFuseError as error:
            raise NotImplementedError(f"{self._name}: cannot fuse {error}") from error
        except tracing.NoTensorError as error:
            raise TypeError(f"{self._name}: {error}") from None
        if (n := len(traced.dtypes)) > MAX_OUTPUTS:
            raise ValueError(f"{self._name}: it returns {n} tensors, and {MAX_OUTPUTS} is the most")
        return traced.formula.text, traced.dtypes, traced.container, numbers

    @dynamo.run_while_tracing
    def _needs_sizes(self, *signature: Any) -> bool:
        """Say whether the function may call `topk`, for which one element is too few."""
        with contextlib.suppress(Exception):  # The eager call will show it.
            traced, _ = self._traces.get(Signature(*signature))
            return any(step.operator in TOP_K for step in traced.formula.steps)
        return True

    @dynamo.run_while_tracing
    def _is_as_inlined(self, *signature: Any) -> bool:
        """Say whether a real run of the function does what Dynamo has just seen it do."""

        def described(version: Callable[..., Any]) -> str:
            traced = tracing.trace(version, Signature(*signature), lift_constants=True)
            return repr((traced.formula.text, traced.dtypes, traced.lifted))

        with contextlib.suppress(Exception):  # The eager call will show it.
            return described(inlining.last_inlined()) == described(self._function)
        return False


def _sorted_out(
    name: str, a: Tensor, b: Tensor, values: tuple[Any, ...]
) -> tuple[list[Tensor], tuple[Any, ...]]:
    """Pick out the tensors among `values`, and describe every argument for a `Signature`."""
    tensors: list[Tensor] = []
    # As in matmul, a vector operand leaves one dimension fewer. A dot product counts as 1-D.
    ranks = a.dim(), b.dim()
    arguments: list[Any] = [TensorArgument(a.dtype, max(max(ranks) - (1 in ranks), 1))]
    for x in values:
        is_tensor = isinstance(x, Tensor)
        if x.is_complex() if is_tensor else isinstance(x, complex):
            raise NoKernelError(f"{name}: no kernel for a complex argument")
        if is_tensor:
            earlier = [position for position, other in enumerate(tensors) if other is x]
            rank, is_parameter = x.dim(), isinstance(x, torch.nn.Parameter)
            arguments.append(TensorArgument(x.dtype, rank, is_parameter, *earlier[:1]))
            # As in torch, a 0-D tensor on the CPU goes with any device.
            is_foreign = rank == 0 and x.device.type == "cpu" and a.device.type != "cpu"
            tensors.append(x.to(a.device) if is_foreign else x)
        elif isinstance(x, _SETTINGS):
            arguments.append(x)
        elif isinstance(x, numbers.Real | torch.SymInt | torch.SymFloat):
            arguments.append(_number(x))
        else:
            raise TypeError(f"{name}: expected a tensor or a real number, not {type(x).__name__}")
    if len(tensors) > MAX_TENSORS:
        raise ValueError(f"{name}: it takes {len(tensors)} tensors, and {MAX_TENSORS} is the most")
    return tensors, tuple(arguments)


def _number(x: Any) -> Any:
    """Turn a symbol or a Fraction into a number that torch takes, and leave any other as it is."""
    is_compiling = torch.compiler.is_dynamo_compiling()
    if not is_compiling and isinstance(x, int | float | np.number):
        return x
    number = int(x) if isinstance(x, numbers.Integral | torch.SymInt) else float(x)
    return dynamo.guarded(number) if is_compiling else number
