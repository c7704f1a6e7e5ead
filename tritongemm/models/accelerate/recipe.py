"""The keywords that say how a model is to be quantised, checked and in one value."""

import math
import numbers
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import nn

from tritongemm.models.accelerate.forwards import UnprovenError
from tritongemm.weights.formats import FORMATS
from tritongemm.weights.plain import GROUP_MULTIPLE, check_group_size
from tritongemm.weights.rounding import WHOLE_ROW

Skip = str | Iterable[str] | None  # As the user gives it.


class Recipe(NamedTuple):
    caller: str  # The public function, which errors name.
    format: str
    activations: str | None
    group_size: int | None
    skip: tuple[str, ...]

    def group_size_for(self, name: str, inputs: int) -> int | None:
        """Return the size that was asked for, or else the largest usual one that divides a row."""
        format = FORMATS[self.format]
        if self.group_size is not None and inputs % self.group_size:
            raise ValueError(
                f"{self.caller}: {name}: groups of {self.group_size} do not divide its {inputs} "
                "inputs; choose another group_size, or name the layer in skip"
            )
        if self.group_size is not None or format.group_size is None:
            return self.group_size
        size = math.gcd(format.group_size, inputs)
        least = format.group_size if format.has_fixed_groups else GROUP_MULTIPLE
        if size < least:
            raise UnprovenError(f"groups of {least} do not divide its {inputs} inputs")
        return size


def skipped_by(caller: str, skip: Skip, model: nn.Module) -> set[nn.Parameter]:
    """Return the parameters that `skip` names, itself or by a module around them."""
    parameters = list(model.named_parameters(remove_duplicate=False))
    found: set[nn.Parameter] = set()
    for pattern in _patterns(caller, skip):
        matched = [x for name, x in parameters if _matches(pattern, name)]
        if not matched:
            example = f", such as {parameters[-1][0]!r}" if parameters else ""
            raise ValueError(
                f"{caller}: {pattern!r} in skip matches nothing. It must be a shell-style "
                f"pattern for the name of a module or a parameter{example}"
            )
        found.update(matched)
    return found


def checked(
    caller: str,
    *,
    weights: str | None,
    activations: str | None,
    group_size: int | None,
    skip: Skip,
) -> Recipe | None:
    """Check the keywords, and return them as a recipe, or None if nothing is to be quantised."""
    format = weights.lower() if isinstance(weights, str) else weights
    if format not in (None, *FORMATS):
        raise ValueError(f"{caller}: weights must be one of {tuple(FORMATS)}, not {weights!r}")
    if activations not in (None, "fp8"):
        raise ValueError(f'{caller}: activations must be "fp8" or None, not {activations!r}')
    if activations and format != "fp8":
        raise ValueError(f'{caller}: activations="fp8" needs weights="fp8", not {weights!r}')
    if isinstance(group_size, bool) or not isinstance(group_size, numbers.Integral | None):
        raise TypeError(f"{caller}: group_size must be an integer, not {group_size!r}")
    patterns = _patterns(caller, skip)
    if format is None:
        if group_size is not None or patterns:
            raise ValueError(f"{caller}: group_size and skip apply only together with weights")
        return None
    if group_size is not None:
        group_size = int(group_size)
        try:
            check_group_size(format, group_size, k=WHOLE_ROW)
        except ValueError as error:
            raise ValueError(f"{caller}: {error}") from None
    return Recipe(caller, format, activations, group_size, patterns)


def _patterns(caller: str, skip: Skip) -> tuple[str, ...]:
    is_several = isinstance(skip, Iterable) and not isinstance(skip, str)
    patterns = [*skip] if is_several else [] if skip is None else [skip]  # type: ignore[misc]
    if not all(isinstance(x, str) for x in patterns):
        raise TypeError(f"{caller}: skip must be a pattern or a list of them, not {skip!r}")
    return tuple(str(x).strip() for x in patterns)


def _matches(pattern: str, name: str) -> bool:
    return any(fnmatchcase(x, pattern) or fnmatchcase(x, f"*.{pattern}") for x in _paths(name))


def _paths(name: str) -> Iterator[str]:
    """Yield a parameter's name, and that of each module around it."""
    while name:
        yield name
        name, _, _ = name.rpartition(".")
