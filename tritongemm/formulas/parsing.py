"""Reads a formula back from its text, which may come from a file."""

import json
from functools import lru_cache

from tritongemm.formulas.expression import constant_value
from tritongemm.formulas.operators import OPERATORS
from tritongemm.spec.formula import KINDS, Formula, Step


@lru_cache(1024)
def parse(text: str) -> Formula:
    try:
        data = json.loads(text)
        if data["format"] != 1:
            raise ValueError(f"it has format {data['format']!r}, from a newer tritongemm")
        steps = [
            Step(operator, kind, tuple(arguments), str(label))
            for operator, kind, arguments, label in data["steps"]
        ]
        for position, step in enumerate(steps):
            _check(step, position)
        _check_positions(data["outputs"], len(steps))
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise ValueError(f"epilogue: cannot read the formula: {error}") from None
    return Formula(tuple(steps), tuple(data["outputs"]))


def _check(step: Step, position: int) -> None:
    if step.kind not in KINDS:
        raise ValueError(f"unknown kind {step.kind!r}")
    _check_positions(step.arguments, position)
    if step.operator == "constant":
        constant_value(step)
    elif step.operator in ("product", "number"):
        int(step.label)
    elif step.operator != "input":
        OPERATORS[step.operator].in_triton.format(*step.arguments)


def _check_positions(positions: tuple[int, ...], count: int) -> None:
    if not all(type(position) is int and 0 <= position < count for position in positions):
        raise ValueError(f"{positions} are not all earlier steps")
