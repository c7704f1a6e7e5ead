"""Keeps the traces of one function, each for as long as the function does the same.

A **general** trace serves every value of the numbers among the arguments. A function that works
on one of them in Python has none, and gets a trace for each value instead. Those share a formula,
and so a binary, as do the traces of a function whose state keeps changing.
"""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from tritongemm.formulas import tracing
from tritongemm.formulas.expression import Expression, cast, expression, mapped
from tritongemm.formulas.tracing import MAX_EXACT_INTEGER, Traced
from tritongemm.formulas.tracing.recording import reads_only_its_arguments
from tritongemm.formulas.tracing.stand_ins import NumberArgument, Signature, TensorArgument

MAX_TRACES = 256  # It bounds a function that needs a new trace for every number.
# Values for an integer and a float that no lowering has a short cut for, and that few functions
# hold as constants of their own. Any of NumPy's types can hold them.
_INTEGER_PROBE, _FLOAT_PROBE = 83, 0.3719
# An argument of any other type, such as an enum, may have state of its own.
_STATELESS_TYPES = {TensorArgument, bool, np.bool_, str, type(None), torch.dtype}
_NUMBER_TYPES = {int, float, *(x for x in np.sctypeDict.values() if issubclass(x, np.number))}
_INTEGER_TYPES = {int, *(x for x in np.sctypeDict.values() if issubclass(x, np.integer))}
# The ways to trace a call, best first. The first two have grad mode on, so that they show where the
# function stops gradients, and they usually serve callers in every mode.
_WAYS = _GENERAL, _BY_VALUE, _IN_CALLERS_MODE = range(3)


class Traces:
    """The traces of one function, by the kind of call that each serves."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._reads_state = not reads_only_its_arguments(function)
        self._kept: dict[Any, Traced | None] = {}  # None where there is no general trace.

    def get(self, signature: Signature) -> tuple[Traced, tuple[float, ...]]:
        """Find or make the trace of a call, and give it with the numbers of its formula."""
        numbers, kinds, may_change = [], [], self._reads_state
        for x in signature.arguments:
            # The type tells apart what is equal: True, 1, and the members of two IntEnums.
            if type(x) in _NUMBER_TYPES:
                numbers.append(x)
                kinds.append((type(x), _is_huge(x)))
            else:
                kinds.append((type(x), x))
                may_change = may_change or type(x) not in _STATELESS_TYPES
        kind = *kinds, signature.device, signature.keywords, torch.get_default_dtype()

        def key(way: int) -> Any:
            return kind, way, None if way == _GENERAL else repr(numbers)  # 0.0 is not -0.0.

        def serves(kept: Traced) -> bool:
            """Say whether the function still does what it did when it was traced."""
            if not may_change:
                return True
            replaced = dict(zip(map(repr, kept.probes or ()), map(repr, numbers), strict=False))
            return kept.recording.is_repeated_by(partial(signature.call, self._function), replaced)

        ways = (_GENERAL, _BY_VALUE) if torch.is_grad_enabled() else _WAYS
        for way in ways:
            if (kept := self._kept.get(key(way))) and serves(kept):
                return _with_numbers(kept, numbers)

        if len(self._kept) >= MAX_TRACES:
            self._kept.clear()
        for way in ways[:-1]:
            if way == _GENERAL and self._kept.get(key(way), ...) is None:
                continue
            kept = None
            with contextlib.suppress(Exception):  # If it is the function's, the last way shows it.
                kept = self._trace(signature, way, may_change)
            if kept or numbers:
                self._kept[key(way)] = kept
            if kept and serves(kept):
                return _with_numbers(kept, numbers)
        kept = self._kept[key(ways[-1])] = tracing.trace(
            self._function, signature, lift_constants=True
        )
        return _with_numbers(kept, numbers)

    def _trace(self, signature: Signature, way: int, may_change: bool) -> Traced | None:
        """Trace with grad mode on, so that the trace shows where the function stops gradients."""
        # Leaving inference mode turns grad mode on too.
        with contextlib.nullcontext() if torch.is_grad_enabled() else torch.inference_mode(False):
            if way == _GENERAL:
                return self._general(signature, lift_constants=may_change)
            return tracing.trace(self._function, signature, lift_constants=True)

    def _general(self, signature: Signature, lift_constants: bool) -> Traced | None:
        """Trace with a tensor for each number, or give None if the function can tell them apart.

        If it hands them straight to torch, real numbers in their place give the same formula.
        """

        def with_numbers(numbers: Sequence[Any]) -> Traced:
            rest = iter(numbers)
            arguments = [next(rest) if type(x) in _NUMBER_TYPES else x for x in signature.arguments]
            changed = signature._replace(arguments=tuple(arguments))
            return tracing.trace(self._function, changed, lift_constants)

        numbers = [x for x in signature.arguments if type(x) in _NUMBER_TYPES]
        if any(map(_is_huge, numbers)):
            return None
        traced = with_numbers([NumberArgument(type(x) in _INTEGER_TYPES) for x in numbers])
        probes = [
            type(x)(position + (_INTEGER_PROBE if type(x) in _INTEGER_TYPES else _FLOAT_PROBE))
            for position, x in enumerate(numbers)
        ]
        probed = with_numbers(probes) if numbers else traced
        if _with_constants(traced, probes) != _with_constants(probed, ()):
            return None
        return traced._replace(recording=probed.recording, probes=probes)


def _is_huge(x: Any) -> bool:
    """Say whether it is an integer that a float64 cannot hold, and so a kernel cannot be given."""
    return type(x) in _INTEGER_TYPES and abs(int(x)) > MAX_EXACT_INTEGER


def _with_numbers(kept: Traced, numbers: list[Any]) -> tuple[Traced, tuple[float, ...]]:
    return kept, tuple(map(float, (*(numbers if kept.probes else ()), *kept.lifted)))


def _with_constants(traced: Traced, given: Sequence[Any]) -> Any:
    """Give the trace's dtypes, and its formula with each number written in as a constant."""

    def constant(x: Expression) -> Expression:
        if x.operator != "number":
            return x
        value = (*given, *traced.lifted)[int(x.label)]
        return cast(
            expression(int(value) if type(value) in _INTEGER_TYPES else float(value)), x.kind
        )

    return traced.dtypes, mapped(traced.formula, constant)
