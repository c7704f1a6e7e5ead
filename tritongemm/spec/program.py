"""A program is data: launches whose arguments say where their values will come from.

An argument is one of the five classes below, a tuple of arguments, or anything else, which is
compiled in as a constant.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tritongemm.spec.layout import Address


@dataclass(frozen=True, slots=True)
class Integer:
    """An integer that is fixed for a program but not compiled in, so that sizes share a binary."""

    value: int
    multiple_of: int = 1  # What the compiler may assume.


@dataclass(frozen=True, slots=True)
class Number:
    """One of the call's numbers, such as alpha, as a float64."""

    position: int


@dataclass(frozen=True, slots=True)
class Pointer:
    """The address of a tensor's first element, which a runner fills in for each call."""

    address: Address
    dtype: torch.dtype
    aligned: bool


@dataclass(frozen=True, slots=True)
class Descriptor:
    """A tensor as TMA reads or writes it, a block at a time."""

    address: Address
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    block: tuple[int, ...]
    nbytes: int  # The size of the memory behind it, which the shape may overstate.
    tf32: bool = False  # Round float32 to TF32 on the way in.
    # With this it is a batch of two matrices that may lie anywhere. It then starts at the lower of
    # the two addresses, and its first stride is the distance between them.
    second_address: Address | None = None


@dataclass(frozen=True, slots=True)
class IsBelow:
    """An argument that is 1 if one address is below another, and otherwise 0."""

    address: Address
    other: Address


class Launch(NamedTuple):
    """A Triton function on a 1-D grid."""

    function: Any
    arguments: dict[str, Any]
    blocks: int
    warps: int
    stages: int = 1


Program = list[Launch]
# A program that is ready to run. It takes a call's tensors, results last, and its numbers.
Runnable = Callable[[Sequence[torch.Tensor], Sequence[float]], None]
