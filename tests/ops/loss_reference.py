"""The loss in torch's two steps, inputs for it, and how close ours must come."""

import math

import torch
import torch.nn.functional as F

from tests.reference import DEVICE, randn
from tritongemm import linear_cross_entropy

# Two ways of rounding with the same expected error differ by so much in a small sample.
SAMPLING = 2


def in_torch(input, head, target, *, linear_bias=None, softcap=None, weight=None, **options):
    logits = F.linear(input, head, linear_bias)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    options["weight"] = None if weight is None else weight.to(logits.dtype)
    result = F.cross_entropy(logits.reshape(-1, len(head)), target.reshape(-1).long(), **options)
    return result.reshape(target.shape) if result.dim() else result


def draw(*leading, vocabulary=40, width=16, dtype=torch.bfloat16, spread=2.0):
    """An input, a weight and a target, whose logits have the standard deviation `spread`."""
    weight = (randn(vocabulary, width) * spread / math.sqrt(width)).to(dtype)
    target = torch.randint(vocabulary, leading, device=DEVICE)
    return randn(*leading, width, dtype=dtype), weight, target


def step(function, input, weight, target, bias=None, *, grad=None, frozen=(), **options):
    """The result, and the gradients of the tensors that are not `frozen`."""
    if "class_weights" in options:
        options["weight"] = options.pop("class_weights")
    named = {"input": input, "weight": weight, "bias": bias}
    leaves = {
        k: x.detach().requires_grad_(k not in frozen) for k, x in named.items() if x is not None
    }
    result = function(
        leaves["input"], leaves["weight"], target, linear_bias=leaves.get("bias"), **options
    )
    grad = torch.ones_like(result) if grad is None else grad.to(result.dtype)
    wanted = [x for x in leaves.values() if x.requires_grad]
    return result.detach(), *torch.autograd.grad(result, wanted, grad)


def assert_as_good_as_torch(
    input, weight, target, bias=None, *, function=linear_cross_entropy, slack=SAMPLING, **options
):
    ours = step(function, input, weight, target, bias, **options)
    theirs = step(in_torch, input, weight, target, bias, **options)
    wide_bias = None if bias is None else bias.double()
    exacts = step(in_torch, input.double(), weight.double(), target, wide_bias, **options)
    for our, their, exact in zip(ours, theirs, exacts, strict=True):
        assert (our.shape, our.dtype) == (their.shape, their.dtype)
        # torch's error in a lone number may be none, by luck. And in float32 and float64, the
        # order of summing decides the last few bits.
        is_narrow = our.dtype.itemsize == 2
        floor = 0 if is_narrow else 8 * torch.finfo(our.dtype).eps
        if our.numel() == 1:
            floor += torch.finfo(input.dtype).eps / 2
        assert (our - exact).norm() <= slack * (their - exact).norm() + floor * exact.norm()
