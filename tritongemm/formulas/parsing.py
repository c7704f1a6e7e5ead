"""Reads a formula back from its text, which may come from a file."""

import contextlib
import json
import re
from functools import lru_cache
from typing import Any

from tritongemm.formulas import reductions
from tritongemm.formulas.expression import apply, constant_value, is_int64, kind_of, tensor
from tritongemm.formulas.operators import CASTS, OPERATORS
from tritongemm.formulas.reductions import REDUCTIONS, TOP_K, Extent
from tritongemm.spec.formula import (
    BOOL,
    INT,
    KINDS,
    MAX_NUMBERS,
    MAX_OUTPUTS,
    MAX_STEPS,
    Formula,
    Step,
)

MAX_CHARACTERS = 100 * MAX_STEPS  # No step that we write is as long as 100.
_MAX_RANK = 64  # torch reduces no tensor with more dimensions.
_OVER_SEVERAL_DIMS = "sum", "mean", "logsumexp", "amax", "amin"  # The others run along one.
_KIND_OF_CAST = {name: kind_of(dtype) for dtype, name in CASTS.items()}


@lru_cache(1024)
def parse(text: str) -> Formula:
    """Read a formula, and raise ValueError unless a kernel can be made of it."""
    try:
        if len(text) > MAX_CHARACTERS:
            raise ValueError(f"it has {len(text)} characters, and {MAX_CHARACTERS} is the most")
        return _formula(json.loads(text))
    except RecursionError:
        cause = "its brackets are nested too deeply"
    except KeyError as error:
        cause = f"it has no {error}"
    except (TypeError, ValueError) as error:
        cause = str(error)
    raise ValueError(f"epilogue: cannot read the formula: {cause:.300}")


def _formula(data: Any) -> Formula:
    """Build a formula from its JSON, and check each step as it is added."""
    if data["format"] != 1:
        raise ValueError(f"it has format {data['format']!r}, from a newer tritongemm")
    for part, most in ("steps", MAX_STEPS), ("outputs", MAX_OUTPUTS):
        if not 1 <= len(data[part]) <= most:
            raise ValueError(f"it has {len(data[part])} {part}, and must have from 1 to {most}")
    steps: list[Step] = []
    for operator, kind, arguments, label in data["steps"]:
        step = Step(operator, kind, tuple(arguments), label)
        if kind not in KINDS or not isinstance(label, str):
            raise ValueError(f"step {len(steps)} has the kind {kind!r} and the label {label!r}")
        _check_positions(step.arguments, len(steps))
        if operator in ("input", "number", "constant") and not arguments:
            _check_leaf(step)
        else:
            _check_operator(step, [steps[position].kind for position in step.arguments])
        steps.append(step)
    _check_positions(data["outputs"], len(steps))
    formula = Formula(tuple(steps), tuple(data["outputs"]))
    reductions.check(formula)
    return formula


def _check_positions(positions: tuple[int, ...], count: int) -> None:
    if not all(type(position) is int and 0 <= position < count for position in positions):
        raise ValueError(f"{positions} are not all earlier steps")


def _check_leaf(step: Step) -> None:
    """Check a number or a constant. The operator checks an input's name, against the call."""
    if step.operator == "number" and not 0 <= int(step.label) < MAX_NUMBERS:
        raise ValueError(f"it reads number {step.label}, and may take {MAX_NUMBERS} at most")
    if step.operator == "constant":
        value = constant_value(step)
        if not {BOOL: value in (0, 1), INT: is_int64(value)}.get(step.kind, True):
            raise ValueError(f"the constant {step.label} is out of range for its kind, {step.kind}")


def _check_operator(step: Step, kinds: list[str]) -> None:
    """Check a step against the `kinds` of its arguments."""
    name = step.operator
    if name not in OPERATORS and name not in REDUCTIONS:
        raise ValueError(f"the operator {name!r} is unknown, or from a newer tritongemm")
    count = 1 if name in REDUCTIONS else len(set(re.findall(r"{\d}", OPERATORS[name].in_triton)))
    if len(kinds) != count:
        raise ValueError(f"{name} has {len(kinds)} arguments, and takes {count}")
    if name in REDUCTIONS:
        reduced = reductions.reduce(name, tensor("", kinds[0]), _extent(step))
        fits = reduced.kind == step.kind and reduced.arguments[0].kind == kinds[0]
    elif name == "where":
        fits = kinds == [BOOL, step.kind, step.kind]
    elif name in _KIND_OF_CAST:
        fits = kinds[0] == step.kind == _KIND_OF_CAST[name]
    elif name.startswith("to_"):
        fits = name == f"to_{step.kind}"
    else:  # `apply` casts whatever is not of the kind that the operator works on.
        applied = apply(name, *(tensor("", kind) for kind in kinds))
        fits = applied.kind == step.kind and [x.kind for x in applied.arguments] == kinds
    if not fits:
        raise ValueError(f"{name} cannot make {step.kind} of {' and '.join(kinds)}")


def _extent(step: Step) -> Extent:
    """Read a reduction's label, which must be one that tracing could have written."""
    name = step.operator
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        dims, keepdim, k = extent = Extent.of(step)
        are_valid = list(dims) == sorted({x for x in dims if -_MAX_RANK <= x < 0})
        count_fits = len(dims) >= 1 if name in _OVER_SEVERAL_DIMS else len(dims) == 1
        k_fits = (k >= 0 and not keepdim) if name in TOP_K else k == 1
        if are_valid and count_fits and k_fits and extent.label == step.label:
            return extent
    raise ValueError(f"{name} cannot have the label {step.label!r}")
