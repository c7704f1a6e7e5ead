"""`plan()`: choosing the kernel for one `matmul` in advance, to look at it or to run it often."""

import torch
from torch import Tensor

from tritongemm.compat import dispatcher
from tritongemm.dispatch import checks
from tritongemm.ops.dense import dense
from tritongemm.runtime import cache
from tritongemm.runtime.call import Call
from tritongemm.runtime.launching import native
from tritongemm.runtime.tuned import Tuned
from tritongemm.spec.config import Config
from tritongemm.tuning.cost import estimates


class Plan:
    """The kernel and config for one `matmul`. Made by `plan`; it holds no operand."""

    def __init__(self, a: Tensor, b: Tensor, executable: Tuned) -> None:
        self._operands = [(tuple(x.shape), x.dtype, x.device) for x in (a, b)]
        self._executable = executable
        self._operation = dense("plan", executable.results[0].dtype, executable.problem.arithmetic)
        executable.choose()

    @property
    def config(self) -> Config:
        """The config that a call runs."""
        return self._executable.choose().config

    @property
    def candidates(self) -> list[Config]:
        """The configs that could run it, best first by the cost model."""
        return estimates.ranked(self._executable.problem)

    def autotune(self) -> Config:
        """Time every candidate, not just the short list, then use and store the winner."""
        self._executable.autotune()
        native.clear()
        return self.config

    def __call__(self, a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
        """a @ b, for operands of the planned shapes, dtype and device. It has no autograd.

        If other strides or alignment rule out the planned config, another is chosen, unless the
        config was given to `plan`: then that is an error.
        """
        for x in (a, b) if out is None else (a, b, out):
            checks.tensor("plan", x)
        if not dispatcher.is_plain((a, b, out)):
            raise RuntimeError(
                "plan: a plan takes only plain tensors that need no gradient, outside autocast "
                "and tracing; use matmul, or torch.no_grad()"
            )
        operands = [(tuple(x.shape), x.dtype, x.device) for x in (a, b)]
        if operands != self._operands:
            raise RuntimeError(f"plan: made for {self._operands}, but called with {operands}")
        config = (self._executable.choice or self._executable.choose()).config
        call = Call(self._operation, (a, b, None), out=out, config=config)
        try:
            (result,) = cache.run(call)
        except cache.IllegalConfigError:
            if self._executable.forced:
                raise
            (result,) = cache.run(call._replace(config=None))
        if out is not None:
            torch.autograd.graph.increment_version(out)
        return result

    def __repr__(self) -> str:
        problem, choice = self._executable.problem, self._executable.choose()
        return f"Plan({problem} on {problem.device.name}: {choice.config}; {choice.reason})"


def plan(
    a: Tensor,
    b: Tensor,
    *,
    out_dtype: torch.dtype | None = None,
    precision: str | None = None,
    config: Config | None = None,
) -> Plan:
    """Choose, compile and load what `matmul(a, b)` runs, or `config`: one of `.candidates`."""
    if not isinstance(config, Config | None):
        raise TypeError(f"plan: config must be one of a plan's candidates, not {config!r}")
    dense("plan", out_dtype, precision).results((a, b, None))
    if checks.is_quantized(a) or checks.is_quantized(b):
        raise TypeError("plan: it takes dense tensors; use matmul for a QuantizedWeight")
    if a.is_meta:
        raise RuntimeError("plan: meta tensors are on no GPU to plan for")
    # Under matmul's name, so that what `autotune` finds is what matmul runs.
    call = Call(dense("matmul", out_dtype, precision), (a, b, None), config=config)
    return Plan(a, b, cache.find(call))
