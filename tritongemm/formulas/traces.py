"""The traces of one function, each made once."""

import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch

from tritongemm.formulas import tracing
from tritongemm.formulas.captures import Captures
from tritongemm.formulas.expression import Expression, cast, expression, formula, values
from tritongemm.formulas.tracing import NumberArgument, TensorArgument, Traced
from tritongemm.spec.formula import Formula, Step

MAX_TRACES = 256
_PROBES = {True: 5, False: 0.37}  # By `is_integer`: values that no lowering has a short cut for.


class Traces:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._cached = lru_cache(MAX_TRACES)(self._watched)

    def get(
        self, dtype: torch.dtype, kinds: tuple[Any, ...], keywords: tuple[str, ...], given: Any
    ) -> Traced | None:
        """For the `given` numbers. If that is None: for any, or None if no one trace serves all."""
        traced, captures = self._cached(dtype, kinds, keywords, given)
        if not captures.are_unchanged():
            self._cached.cache_clear()
            traced, _ = self._cached(dtype, kinds, keywords, given)
        return traced

    def _watched(self, *signature: Any) -> tuple[Traced | None, Captures]:
        captures = Captures(self._function)

        def function(*args: Any, **kwargs: Any) -> Any:
            sys.setprofile(captures.on_event)  # Of the tracer's thread, which ends with the trace.
            return self._function(*args, **kwargs)

        return self._trace(function, *signature), captures

    @staticmethod
    def _trace(
        function: Callable[..., Any],
        dtype: torch.dtype,
        kinds: tuple[Any, ...],
        keywords: tuple[str, ...],
        given: Any,
    ) -> Traced | None:
        def with_numbers(numbers: Any, lift_constants: bool = False) -> Traced:
            rest = iter(numbers)
            arguments = tuple(next(rest) if isinstance(x, NumberArgument) else x for x in kinds)
            product = TensorArgument(dtype)
            return tracing.trace(function, product, arguments, keywords, lift_constants)

        symbols = [x for x in kinds if isinstance(x, NumberArgument)]
        if given is not None or not symbols:
            return with_numbers(given or (), lift_constants=bool(symbols))
        # A number's stand-in is a tensor. That is right only if the function does nothing with it
        # but hand it to torch, and then real numbers give the same formula.
        probes = [_PROBES[x.is_integer] + position for position, x in enumerate(symbols)]
        try:
            traced, probed = with_numbers(symbols), with_numbers(probes)
        except Exception:  # If it is the function's own fault, the real numbers will show it.
            return None
        is_same = _with_constants(traced.formula, probes) == probed.formula
        return traced if is_same and traced.dtypes == probed.dtypes else None


def _with_constants(original: Formula, numbers: list[float]) -> Formula:
    def rebuilt(step: Step, arguments: list[Expression]) -> Expression:
        if step.operator == "number":
            return cast(expression(numbers[int(step.label)]), step.kind)
        return Expression.of(step, arguments)

    steps = values(original, rebuilt)
    return formula(*(steps[position] for position in original.outputs))
