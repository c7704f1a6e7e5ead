"""The one form that every public function's arguments take."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritongemm.problem import NO_EXTRAS, Config, Extras


class Call(NamedTuple):
    """A product and its `Epilogue`, as the user asked for them: nothing is checked yet."""

    name: str  # The function that was called, for its rules and its error messages.
    a: Tensor
    b: Tensor
    extras: Extras[Tensor] = NO_EXTRAS
    alpha: Any = 1
    beta: Any = 1
    out_dtype: torch.dtype | None = None
    precision: str | None = None
    out: Tensor | None = None
    activation: str | None = None
    transposed: bool = False  # b and up are given as weights are stored: N by K.
    config: Config | None = None

    def read_extras(self) -> Extras[Tensor]:
        """With beta=0 the bias is not read, so a NaN in it does not reach the result."""
        return self.extras._replace(bias=None) if self.beta == 0 else self.extras

    def upright(self) -> "Call":
        """With b and up as K by N. A warm call skips this: a view takes 2 µs to make."""
        if not self.transposed:
            return self
        b, up = self.b.t(), None if self.extras.up is None else self.extras.up.t()
        return self._replace(b=b, extras=self.extras._replace(up=up), transposed=False)
