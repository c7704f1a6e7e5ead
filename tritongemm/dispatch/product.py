"""The one operation that every public product is a case of."""

from numbers import Number
from typing import Any

import torch
from torch import Tensor

from tritongemm.compat import dynamo
from tritongemm.dispatch import checks, problems, reference, results
from tritongemm.dispatch.description import Description
from tritongemm.runtime.call import Call

_NUMBERS: Any = (int, float, Number, torch.SymInt, torch.SymFloat)


class Product(Description):
    """A description, with the methods that make it an `Operation` for the cache."""

    results = results.of
    problem = problems.of
    reference = reference.of


# a @ b + bias. Calls under autograd all become this one, so the C++ runner knows it specially.
PLAIN = Product("product")


def call_of(product: Product, named: dict[str, Any], numbers: tuple[Any, ...] = ()) -> Call:
    """Return a call of the product with these tensors, whichever others it had before."""
    others = {
        name: x for name, x in named.items() if name not in ("a", "b", "bias") and x is not None
    }
    tensors = named["a"], named["b"], named.get("bias"), *others.values()
    return Call(Product(product.name, tuple(others), *product[2:]), tensors, numbers)


def with_factors(call: Call, alpha: Any, beta: Any) -> Call:
    """Return the call with this alpha and beta. For complex64, their imaginary parts come last."""
    product, a = call.operation, call.tensors[0]
    alpha = _number(product.name, "alpha", alpha, a)
    beta = _number(product.name, "beta", beta, a)
    if alpha == 1 and beta == 1 and not product.has_factors:
        return call
    product = product._replace(
        has_factors=True,
        reads_product=dynamo.decided(alpha != 0),
        reads_bias=dynamo.decided(beta != 0),
    )
    if isinstance(a, Tensor) and a.dtype == torch.complex64:
        parts = [(x.real, x.imag) if isinstance(x, complex) else (x, 0.0) for x in (alpha, beta)]
        real, imaginary = zip(*parts, strict=True)
        return Call(product, call.tensors, (*real, *imaginary), call.out)
    return Call(product, call.tensors, (alpha, beta), call.out)


def _number(name: str, label: str, value: Any, operand: Any) -> Any:
    """Check alpha or beta, and return it as a Python number of the operand's kind."""
    if isinstance(value, Tensor) and not value.dim() and not value.requires_grad:
        value = value.item()
    if not isinstance(value, _NUMBERS):
        raise TypeError(f"{name}: {label} must be a number, not {value!r}")
    if isinstance(operand, Tensor) and operand.dtype == torch.complex64:
        return value if isinstance(value, complex) else float(value)
    if not (isinstance(operand, Tensor) and operand.dtype in checks.FLOATS):
        return value  # No kernel takes this dtype, so torch will check the number.
    if isinstance(value, complex) and value.imag:
        raise RuntimeError(f"{name}: {label} is {value}, but the tensors are {operand.dtype}")
    return float(value.real if isinstance(value, complex) else value)
