"""Written epilogues, beside the same function in eager torch and under `torch.compile`."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import tritongemm
from perf import timing
from perf.layers import Function, Workload, random
from perf.providers import OURS
from perf.suites import Case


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


def _layer(m: int, n: int, k: int, spread: float = 1) -> tuple[Tensor, ...]:
    """Activations and a transposed weight, whose product has the standard deviation `spread`."""
    return random(m, k), random(n, k, scale=spread * k**-0.5).T


def _with_bias(m: int, n: int, k: int, spread: float = 1) -> tuple[Tensor, ...]:
    return *_layer(m, n, k, spread), random(n, scale=spread)


def _with_scales(m: int, n: int, k: int) -> tuple[Tensor, ...]:
    return *_layer(m, n, k), random(m, 1), random(n)


def _points(m: int, n: int, k: int) -> tuple[Tensor, ...]:
    """Two sets of points, and their squared norms.

    They are strung out along a line. Plain noise would put every pair at the same distance, and
    then a wrong product would pass the check.
    """
    x, y = ((random(rows, k) + random(rows, 1).tanh()) * 0.5 * k**-0.5 for rows in (m, n))
    return x, y.T, x.square().sum(1, keepdim=True), y.square().sum(1)


class Written(NamedTuple):
    function: Function
    tensors: Callable[[int, int, int], tuple[Tensor, ...]]  # Draws a, b and the function's own.
    numbers: tuple[float, ...] = ()  # The arguments after those.


WRITTEN = {
    "soft cap": Written(soft_cap, partial(_with_bias, spread=16), (30.0,)),
    "squared ReLU": Written(squared_relu, _layer),
    "scales": Written(scales, _with_scales),
    "RBF": Written(rbf, _points, (0.75,)),
    "GELU": Written(bias_gelu, _with_bias),
}


def workload(case: Case) -> Workload:
    function, draw, numbers = WRITTEN[case.variant]
    fused = tritongemm.epilogue(function)

    def eager(a: Tensor, b: Tensor, *tensors: Tensor) -> Tensor:
        return function(a @ b, *tensors, *numbers)

    providers: dict[str, Function] = {"eager torch": eager}
    if function is bias_gelu:
        providers["built-in"] = lambda a, b, bias: tritongemm.linear(
            a, b.T, bias, activation="gelu"
        )
    elif timing.ON_GPU:
        torch.compiler.reset()
        providers["torch.compile"] = torch.compile(eager, dynamic=False)
    providers[OURS] = lambda *tensors: fused(*tensors, *numbers)
    return Workload(partial(draw, *case.shape), eager, providers)
