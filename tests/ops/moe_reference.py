"""Layers of experts for tests, and their results from a plain loop in float64."""

import torch
import torch.nn.functional as F

import tritongemm
from tests.reference import DEVICE, randn

# Of a result's norm. Between input and gradient lie up to four roundings to the dtype.
TOLERANCES = {
    torch.bfloat16: 2**-7,
    torch.float16: 2**-10,
    torch.float32: 1e-5,
    torch.double: 1e-13,
}


def draw(tokens=11, width=24, inner=16, experts=3, k=2, dtype=torch.bfloat16):
    """Return `moe`'s arguments. Some choices are absent, and some name one expert twice."""
    return [
        randn(tokens, width, dtype=dtype),
        randn(experts, 2 * inner, width, dtype=dtype) * max(width, 1) ** -0.5,
        randn(experts, width, inner, dtype=dtype) * max(inner, 1) ** -0.5,
        torch.randint(-1, experts + 1, (tokens, k), device=DEVICE),
        torch.rand(tokens, k, device=DEVICE, dtype=torch.promote_types(dtype, torch.float32)),
    ]


def in_a_loop(input, gate_up, down, index, scores, activation=F.silu):
    result = input * 0
    for expert in range(len(down)):
        gate, up = (input @ gate_up[expert].T).unflatten(-1, (2, down.shape[-1])).unbind(-2)
        share = scores.where(index == expert, 0).sum(-1, keepdim=True)
        result = result + share * (activation(gate) * up) @ down[expert].T
    return result


def waves(result):
    """Return a gradient for a result, whose values are at most 1 and the same in every dtype."""
    places = torch.arange(result.numel(), device=result.device).view(result.shape)
    return (places.cos() * 64).round().to(result.dtype) / 64


def with_gradients(function, arguments, wanted=(0, 1, 2, 4), change=waves):
    """Return the result, and the gradients of the arguments at these positions."""
    leaves = [x.detach().requires_grad_() if i in wanted else x for i, x in enumerate(arguments)]
    result, leaves = function(*leaves), [leaves[i] for i in wanted]
    return [result, *(torch.autograd.grad(result, leaves, change(result)) if wanted else ())]


def exact(arguments, wanted=(0, 1, 2, 4), function=in_a_loop, change=waves):
    def wide(x):
        x = x.dequantize() if isinstance(x, tritongemm.QuantizedWeight) else x
        return x.double() if x.is_floating_point() else x

    return with_gradients(function, [wide(x) for x in arguments], wanted, change)


def assert_near(results, rights, tolerance):
    for position, (x, right) in enumerate(zip(results, rights, strict=True)):
        assert x.shape == right.shape, position
        assert (x - right).norm() <= tolerance * right.norm(), position


def check(arguments, function=tritongemm.moe, wanted=(0, 1, 2, 4)):
    """Hold a function's result and gradients to those of the loop, and return them."""
    results = with_gradients(function, arguments, wanted)
    assert_near(results, exact(arguments, wanted), TOLERANCES[results[0].dtype])
    return results
