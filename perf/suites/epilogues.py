"""The `epilogues` suite: functions under `@epilogue`, in eager torch and under `torch.compile`."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import tritongemm
from perf.measuring import layers
from perf.measuring.cases import Case, Suite
from perf.measuring.inputs import random
from perf.measuring.layers import Function, Workload, compiled
from perf.measuring.rows import EAGER, OURS
from perf.measuring.runner import Jobs, Run


def soft_cap(product: Tensor, bias: Tensor, cap: float) -> Tensor:
    return cap * torch.tanh((product + bias) / cap)


def squared_relu(product: Tensor) -> Tensor:
    return torch.relu(product).square()


def scales(product: Tensor, row_scales: Tensor, column_scales: Tensor) -> Tensor:
    return product * row_scales * column_scales


def rbf(product: Tensor, x2: Tensor, y2: Tensor, gamma: float) -> Tensor:
    return torch.exp(-gamma * (x2 + y2 - 2 * product))


def bias_gelu(product: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(product + bias)


def swiglu_derivative(change: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients of a gated MLP's two projections, from that of their gated product."""
    sigmoid = gate.sigmoid()
    return change * up * sigmoid * (1 + gate * (1 - sigmoid)), change * gate * sigmoid


def residual(product: Tensor, stream: Tensor) -> Tensor:
    return product + stream


def _layer(m: int, n: int, k: int, spread: float = 1) -> tuple[Tensor, ...]:
    """Draw inputs and a transposed weight whose product has the standard deviation `spread`."""
    return random(m, k), random(n, k, scale=spread * k**-0.5).T


def _with_bias(m: int, n: int, k: int, spread: float = 1) -> tuple[Tensor, ...]:
    return *_layer(m, n, k, spread), random(n, scale=spread)


def _with_scales(m: int, n: int, k: int) -> tuple[Tensor, ...]:
    return *_layer(m, n, k), random(m, 1), random(n)


def _with_residual(m: int, n: int, k: int) -> tuple[Tensor, ...]:
    return *_layer(m, n, k), random(m, n)


def _in_backward(m: int, n: int, k: int) -> tuple[Tensor, ...]:
    """Draw a gradient, a weight that is not transposed, and the two saved projections."""
    return random(m, k), random(k, n, scale=k**-0.5), random(m, n), random(m, n)


def _points(m: int, n: int, k: int) -> tuple[Tensor, ...]:
    """Draw two sets of points, with their squared norms.

    They are strung out along a line. Plain noise would put every pair at the same distance, and
    then a wrong product would pass the check.
    """
    x, y = ((random(rows, k) + random(rows, 1).tanh()) * 0.5 * k**-0.5 for rows in (m, n))
    return x, y.T, x.square().sum(1, keepdim=True), y.square().sum(1)


class Written(NamedTuple):
    """An epilogue, with the arguments that it is timed on."""

    function: Function
    tensors: Callable[[int, int, int], tuple[Tensor, ...]]  # Draws a, b and the other tensors.
    numbers: tuple[float, ...] = ()  # The arguments that follow the tensors.


WRITTEN = {
    "soft cap": Written(soft_cap, partial(_with_bias, spread=16), (30.0,)),
    "squared ReLU": Written(squared_relu, _layer),
    "scales": Written(scales, _with_scales),
    "RBF": Written(rbf, _points, (0.75,)),
    "GELU": Written(bias_gelu, _with_bias),
    "SwiGLU's derivative": Written(swiglu_derivative, _in_backward),
    "residual": Written(residual, _with_residual),
}


def jobs(suite: Suite, _: Run) -> Jobs:
    return layers.jobs(suite, _workload)


def _workload(case: Case) -> Workload:
    function, draw, numbers = WRITTEN[case.variant]
    fused = tritongemm.epilogue(function)

    def eager(a: Tensor, b: Tensor, *tensors: Tensor) -> Tensor:
        return function(a @ b, *tensors, *numbers)

    providers: dict[str, Function] = {EAGER: eager}
    if function is bias_gelu:
        providers["built-in"] = lambda a, b, bias: tritongemm.linear(
            a, b.T, bias, activation="gelu"
        )
    else:
        providers |= compiled(eager)
    providers[OURS] = lambda *tensors: fused(*tensors, *numbers)
    return Workload(partial(draw, *case.shape), eager, providers, shows_memory=True)
