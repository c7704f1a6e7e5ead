"""A function of the product, as data."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

# What a value is computed in: a mask, int64, or the accumulator's floating-point type.
KINDS = BOOL, INT, FLOAT = "bool", "int", "float"

# The limits of a formula that a user wrote, or that comes from a file.
MAX_STEPS = 4096  # Each is unrolled over a thread's values, so even this many compile for minutes.
MAX_NUMBERS = 512  # They are float64, and a kernel has 4 KB of parameters.
# Each of these is a tile in registers, or a descriptor among those parameters.
MAX_TENSORS, MAX_OUTPUTS = 16, 8

PER_PART = "per_part"  # The last step of an output that has one value for each part.


class Step(NamedTuple):
    """An operator applied to the values of earlier steps, or one of four leaves.

    "product" and "number" have a position as their label, "input" a name, "constant" its value.
    """

    operator: str
    kind: str
    arguments: tuple[int, ...] = ()
    label: str = ""


class Parts(NamedTuple):
    """The runs of adjacent rows or columns that a kernel reduces to one value each.

    Each step that works on parts has them as its label.
    """

    dim: int  # -2 for runs of rows, and -1 for runs of columns.
    width: int

    @property
    def label(self) -> str:
        return f"{self.dim} {self.width}"

    @classmethod
    def of(cls, step: Step) -> "Parts | None":
        is_of_parts = step.operator.startswith("part_") or step.operator == PER_PART
        return cls(*map(int, step.label.split())) if is_of_parts else None


@dataclass(frozen=True)
class Formula:
    """A list of steps, each of which uses only earlier ones, and the steps to store."""

    steps: tuple[Step, ...]
    outputs: tuple[int, ...]  # The steps whose values are stored.

    @cached_property
    def text(self) -> str:
        """The formula as JSON, which is how exported programs hold it."""
        return json.dumps({"format": 1, "steps": self.steps, "outputs": self.outputs})

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.text.encode()).hexdigest()[:16]

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        """The names of the tensors that it reads, in order of first use."""
        return tuple(step.label for step in self.steps if step.operator == "input")

    @cached_property
    def numbers(self) -> int:
        """How many of the call's numbers it takes."""
        return max((int(s.label) + 1 for s in self.steps if s.operator == "number"), default=0)

    @cached_property
    def reads_product(self) -> bool:
        return any(step.operator == "product" for step in self.steps)

    @cached_property
    def is_wide(self) -> bool:
        """Whether its floats are float64 whatever the accumulator is, as after `double()`."""
        return any(step.operator == "through_float64" for step in self.steps)

    @cached_property
    def parts(self) -> dict[int, int]:
        """The width of a part, along each dimension that a kernel reduces."""
        return dict(filter(None, map(Parts.of, self.steps)))

    @cached_property
    def output_parts(self) -> tuple[Parts | None, ...]:
        """For each output, the parts that it has one value for, or None if it is whole."""
        return tuple(Parts.of(self.steps[position]) for position in self.outputs)

    @cached_property
    def sums_parts(self) -> bool:
        """Whether its bits depend on the order in which a tile's elements are added."""
        return any(step[:2] == ("part_sum", FLOAT) for step in self.steps)

    @cached_property
    def transposed(self) -> "Formula":
        """The same function of the transposed product."""

        def turned(step: Step) -> Step:
            parts = Parts.of(step)
            return step._replace(label=Parts(-3 - parts.dim, parts.width).label) if parts else step

        return Formula(tuple(map(turned, self.steps)), self.outputs) if self.parts else self

    def __hash__(self) -> int:
        return hash(self.text)


IDENTITY = Formula(steps=(Step("product", FLOAT, label="0"),), outputs=(0,))
