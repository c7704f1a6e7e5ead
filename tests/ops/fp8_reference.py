"""What an fp8 layer must give: float64 products of operands that torch has rounded."""

import torch

from tests.reference import ACTIVATIONS
from tritongemm.kernels.fp8 import rounding

# Each operand's rounding adds up to 2.7% of a product's norm, and the two are independent.
PRODUCT_ERROR = 0.05


def rounded(x):
    """By rows."""
    codes, scales = rounding.in_torch(x)
    return codes.double() * scales.double()


class RoundedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return (rounded(x) @ rounded(weight).T).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        grad_x, grad_weight = rounded(grad) @ rounded(weight.T).T, rounded(grad.T) @ rounded(x.T).T
        return grad_x.to(x.dtype), grad_weight.to(x.dtype)


def linear(x, weight, bias=None, *, activation=None, residual=None):
    y = RoundedProduct.apply(x.reshape(-1, x.shape[-1]), weight).view(*x.shape[:-1], -1)
    y = ACTIVATIONS[activation](y if bias is None else y + bias)
    return y if residual is None else y + residual


def gated_linear(x, gate, up, *, activation="silu"):
    return linear(x, gate, activation=activation) * linear(x, up)


def error(x, exact, dim=None):
    """Relative to the norm of the whole, or of the worst line."""
    x, exact = x.detach().double(), exact.detach().double()
    return ((x - exact).norm(dim=dim) / exact.norm(dim=dim)).max().item()


def with_gradients(function, *args, grad=None):
    args = [x.detach().requires_grad_() for x in args]
    result = function(*args)
    if grad is None:
        grad = torch.arange(result.numel(), device=result.device).cos().view(result.shape)
    return result.detach(), *torch.autograd.grad(result, args, grad.to(result.dtype))
