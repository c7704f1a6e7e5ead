"""What every case of the suite is built into."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

Backend = str | Callable[..., Any]  # As `torch.compile` takes it.


class Program(NamedTuple):
    """A model with its inputs. It is compiled by the first call of either function."""

    step: Callable[[], Tensor]  # Does the work that is timed, on the same inputs every time.
    # Does that work once more, and returns by name the tensors that the providers must agree on.
    outputs: Callable[[], dict[str, Tensor]]
