"""The traces of one function, each kept for as long as the function does the same.

A **general** trace serves every value of the numbers among the arguments. A function that works
on one of them in Python has none, and gets a trace for each value instead. Those share a formula,
and so a binary, as do the traces of a function whose state keeps changing.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from tritongemm.formulas import recording, tracing
from tritongemm.formulas.expression import Expression, cast, expression, mapped
from tritongemm.formulas.stand_ins import NumberArgument, Signature, TensorArgument
from tritongemm.formulas.tracing import MAX_EXACT_INTEGER, Traced
from tritongemm.spec.formula import Formula

MAX_TRACES = 256  # It bounds a function that needs a new trace for every number.
# Stand-ins for an integer and a float that no lowering has a short cut for, and that few functions
# hold as constants of their own. Any of NumPy's types can hold them.
_INTEGER_PROBE, _FLOAT_PROBE = 83, 0.3719
# An argument of any other type, such as an enum, may have state of its own.
_STATELESS_TYPES = {TensorArgument, bool, np.bool_, str, type(None), torch.dtype}
_NUMBER_TYPES = {int, float, *(x for x in np.sctypeDict.values() if issubclass(x, np.number))}


class _Kept(NamedTuple):
    traced: Traced
    probes: Sequence[Any] | None = None  # If it is general, the numbers in its recording.


class _Way(NamedTuple):
    """One way to trace a call."""

    is_general: bool
    # With grad mode on, a trace shows where the function stops gradients, and it usually serves
    # callers in every mode. Otherwise it is made in the caller's.
    forces_grad: bool


_WITH_GRAD = _Way(is_general=True, forces_grad=True), _Way(is_general=False, forces_grad=True)
_WITHOUT_GRAD = *_WITH_GRAD, _Way(is_general=False, forces_grad=False)


class Traces:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._reads_state = not recording.reads_only_its_arguments(function)
        self._kept: dict[Any, _Kept | None] = {}  # None where there is no general trace.

    def get(self, signature: Signature) -> tuple[Traced, tuple[float, ...]]:
        """The trace of this call, and the numbers of its formula."""
        numbers, kinds, may_change = [], [], self._reads_state
        for x in signature.arguments:
            # The type tells apart what is equal: True, 1, and the members of two IntEnums.
            if type(x) in _NUMBER_TYPES:
                numbers.append(x)
                kinds.append((type(x), _is_integer(x) and abs(int(x)) > MAX_EXACT_INTEGER))
            else:
                kinds.append((type(x), x))
                may_change = may_change or type(x) not in _STATELESS_TYPES
        kind = *kinds, signature.device, signature.keywords, torch.get_default_dtype()

        def key(way: _Way) -> Any:
            return kind, way, None if way.is_general else repr(numbers)  # 0.0 is not -0.0.

        def serves(kept: _Kept | None) -> bool:
            return kept is not None and (not may_change or self._holds(kept, signature, numbers))

        ways = _WITH_GRAD if torch.is_grad_enabled() else _WITHOUT_GRAD
        for way in ways:
            if serves(kept := self._kept.get(key(way))):
                return _with_numbers(kept, numbers)

        if len(self._kept) >= MAX_TRACES:
            self._kept.clear()
        for way in ways[:-1]:
            if way.is_general and self._kept.get(key(way), ...) is None:
                continue
            kept = None
            with contextlib.suppress(Exception):  # If it is the function's, the last way shows it.
                kept = self._trace(signature, way, may_change)
            if kept or numbers:
                self._kept[key(way)] = kept
            if serves(kept):
                return _with_numbers(kept, numbers)
        kept = self._kept[key(ways[-1])] = self._trace(signature, ways[-1], may_change)
        return _with_numbers(kept, numbers)

    def _holds(self, kept: _Kept, signature: Signature, numbers: list[Any]) -> bool:
        """Run the function with its real numbers and settings, in the caller's own state."""
        run = signature.bind(self._function, kept.traced.stand_ins)
        replaced = dict(zip(map(repr, kept.probes or ()), map(repr, numbers), strict=False))
        return kept.traced.recording.is_repeated_by(run, replaced)

    def _trace(self, signature: Signature, way: _Way, may_change: bool) -> _Kept | None:
        with contextlib.ExitStack() as modes:
            if way.forces_grad and not torch.is_grad_enabled():
                modes.enter_context(torch.inference_mode(False))  # It turns grad mode on too.
            if way.is_general:
                return self._general(signature, lift_constants=may_change)
            return _Kept(tracing.trace(self._function, signature, lift_constants=True))

    def _general(self, signature: Signature, lift_constants: bool) -> _Kept | None:
        """A number's stand-in is a tensor, which is right only if the function hands it straight
        to torch. Then real numbers in its place give the same formula."""

        def with_numbers(numbers: Sequence[Any]) -> Traced:
            rest = iter(numbers)
            arguments = [next(rest) if type(x) in _NUMBER_TYPES else x for x in signature.arguments]
            changed = signature._replace(arguments=tuple(arguments))
            return tracing.trace(self._function, changed, lift_constants)

        numbers = [x for x in signature.arguments if type(x) in _NUMBER_TYPES]
        if any(_is_integer(x) and abs(int(x)) > MAX_EXACT_INTEGER for x in numbers):
            return None
        traced = with_numbers([NumberArgument(_is_integer(x)) for x in numbers])
        if not numbers:
            return _Kept(traced, probes=())
        probes = [
            type(x)(position + (_INTEGER_PROBE if _is_integer(x) else _FLOAT_PROBE))
            for position, x in enumerate(numbers)
        ]
        probed = with_numbers(probes)
        general = _with_constants(traced.formula, (*probes, *traced.lifted))
        if (general, traced.dtypes) != (
            _with_constants(probed.formula, probed.lifted),
            probed.dtypes,
        ):
            return None
        return _Kept(
            traced._replace(stand_ins=probed.stand_ins, recording=probed.recording), probes
        )


def _is_integer(x: Any) -> bool:
    return isinstance(x, int | np.integer)


def _with_numbers(kept: _Kept | None, numbers: list[Any]) -> tuple[Traced, tuple[float, ...]]:
    assert kept
    given = () if kept.probes is None else numbers
    return kept.traced, tuple(map(float, (*given, *kept.traced.lifted)))


def _with_constants(original: Formula, numbers: Sequence[Any]) -> Formula:
    def constant(x: Expression) -> Expression:
        if x.operator != "number":
            return x
        number = numbers[int(x.label)]
        return cast(expression(int(number) if _is_integer(number) else float(number)), x.kind)

    return mapped(original, constant)
