"""A layer of experts with its gradients, and so its sort, its gathers and its sums."""

from functools import partial

import torch

import tritongemm
from tests.kernels.properties.drawing import Operator, Trial, among
from tests.ops.moe_reference import TOLERANCES, exact, in_a_loop, with_gradients
from tests.reference import DEVICE, DTYPES, ON_GPU


def moe(matrix, tokens, inner, width, *, experts, k):
    if not ON_GPU:  # The interpreter takes a block at a time, and each choice has one.
        tokens, inner, width = min(tokens, 4), min(inner, 24), min(width, 40)
    gate_up = matrix(experts, 2 * inner, width).mul_(width**-0.5)
    down = matrix(experts, width, inner).mul_(inner**-0.5)
    index = torch.randint(-1, experts + 1, (tokens, k), device=DEVICE)
    arguments = [matrix(tokens, width), gate_up, down, index, matrix(tokens, k)]

    def verify(*results):
        # The sizes of the terms bound the error. SiLU is never steeper than 1.1.
        sizes = [x.abs() if x.is_floating_point() else x for x in arguments]
        steepest = partial(in_a_loop, activation=lambda x: 1.1 * x)
        bounds = exact(sizes, function=steepest, change=torch.ones_like)
        number = torch.finfo(down.dtype)
        for result, right, bound in zip(results, exact(arguments), bounds, strict=True):
            slack = 4 * TOLERANCES[down.dtype] * (bound + 64 * number.smallest_normal)
            assert ((result - right).abs() <= slack).all()

    return Trial(lambda: with_gradients(tritongemm.moe, arguments), verify)


OPTIONS = {"dtype": among(DTYPES), "experts": among([2, 1, 3])}
OPERATORS = [Operator(moe, each={"k": [2]}, options=OPTIONS)]
