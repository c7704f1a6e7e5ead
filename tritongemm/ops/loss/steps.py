"""What is done to one chunk of tokens. Where a step has no kernel, or none yet, torch does it.

A chunk is a `Head` whose ignored targets are -1, and whose weight and bias may be padded with
zeros past the vocabulary.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tritongemm.dispatch import checks, routing
from tritongemm.formulas.derivatives import CHANGE
from tritongemm.formulas.expression import formula, product, tensor
from tritongemm.kernels.loss import exponentials, softmax, target_terms
from tritongemm.ops.loss.head import NAME, Head, losses_of
from tritongemm.ops.pointwise import Pointwise
from tritongemm.runtime import devices
from tritongemm.runtime.call import Call, NoKernelError, Result
from tritongemm.runtime.fixed import Fixed
from tritongemm.spec.device import Device
from tritongemm.spec.layout import Layout
from tritongemm.spec.operand import Operand
from tritongemm.spec.problem import Epilogue, Problem
from tritongemm.spec.sizes import ceil_div

TOKENS_IN_TORCH = 128  # At once, since torch's loss makes several float32 copies of its logits.

_SCALED = formula(tensor(CHANGE) * tensor("factor"))
_softmax = Fixed(NAME, softmax.program)
_exponentials = Fixed(NAME, exponentials.program)
_target_terms = Fixed(NAME, target_terms.program)


class Product(NamedTuple):
    """(a @ b + addend) * factor, of the tensors (a, b, addend, factor)."""

    dtype: torch.dtype
    name: str = NAME
    precision: None = None

    def results(self, tensors: Sequence[Any]) -> list[Result]:
        a, b, *_ = tensors
        return [Result((a.shape[0], b.shape[1]), self.dtype)]

    def problem(self, device: Device, layouts: Sequence[Layout]) -> Problem:
        a, b, addend, factor, out = layouts
        value = product() + tensor("bias") if addend else product()
        value = value * tensor("factor") if factor else value
        epilogue = Epilogue.of(formula(value), {"bias": addend, "factor": factor}, [out])
        features = "loss", *epilogue.formula.inputs
        # A float32 result is a partial sum, which will be rounded to the operands' dtype.
        return Problem(
            device, Operand(a), Operand(b), epilogue, features=features, precise_to=a.dtype
        )

    def reference(self, call: Call) -> list[Tensor]:
        a, b, addend, factor = call.tensors
        with torch.autocast(a.device.type, enabled=False):
            if a.dtype not in checks.HALVES:
                value = a @ b
            elif a.is_cuda:  # Only there has torch an `out_dtype`.
                value = torch.mm(a, b, torch.float32)
            else:
                value = a.float() @ b.float()
        value = value if addend is None else value.add_(addend)
        value = value if factor is None else value.mul_(factor)
        return [value.to(self.dtype) if call.out is None else call.out.copy_(value)]

    def dispatch(self, call: Call) -> list[Tensor]:
        return self.reference(call)


def multiply(
    a: Tensor,
    b: Tensor,
    *,
    addend: Tensor | None = None,
    factor: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """(a @ b + addend) * factor, rounded once: to a's dtype, or into `out`."""
    operation = Product(a.dtype if out is None else out.dtype)
    return routing.below_autograd(Call(operation, (a, b, addend, factor), out=out))[0]


def scale(matrix: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """In one pass. torch's takes twice as long where dtypes differ."""
    return routing.below_autograd(Call(Pointwise(NAME, _SCALED, (dtype,)), (matrix, factor)))[0]


class LogitGradient(NamedTuple):
    """A chunk's. With the two vectors it is factored, and its matrix is never formed."""

    values: Tensor
    scales: Tensor | None = None  # Each row of `values` is to be multiplied by its scale.
    at_targets: Tensor | None = None  # Of each row's target column, where `values` is 0.


def cross_entropy(
    chunk: Head, *, vocabulary: int, weights: Tensor | None, losses: Tensor, may_factor: bool
) -> LogitGradient | None:
    """Write the tokens' losses. With `weights`, return the gradient of their weighted sum."""
    if _can_fuse(chunk):
        try:
            return _in_the_epilogue(chunk, vocabulary, weights, losses, may_factor)
        except NoKernelError as error:
            error.raise_if_strict()
    logits = multiply(chunk.input, chunk.weight.T, addend=chunk.bias)
    try:
        _softmax(
            {"logits": logits, "targets": chunk.target, "weights": weights, "losses": losses},
            numbers=(chunk.softcap or 0.0, chunk.label_smoothing),
            vocabulary=vocabulary,
            capped=chunk.softcap is not None,
            smoothed=chunk.label_smoothing != 0,
        )
    except NoKernelError as error:
        error.raise_if_strict()
        _softmax_in_torch(logits, chunk, vocabulary, weights, losses)
    return None if weights is None else LogitGradient(logits)


def _can_fuse(chunk: Head) -> bool:
    """float16 lacks the range for it, and smoothing would need a second dense term."""
    if chunk.input.dtype != torch.bfloat16 or chunk.label_smoothing:
        return False
    device = chunk.input.device
    if devices.why_unsupported(device) or devices.describe(device).arch != exponentials.ARCH:
        return False
    operands = Layout.of(chunk.input, 0), Layout.of(chunk.weight, 1)
    return all(x.regular and not x.column_major for x in operands)


def _in_the_epilogue(
    chunk: Head, vocabulary: int, weights: Tensor | None, losses: Tensor, may_factor: bool
) -> LogitGradient | None:
    tokens, strips = len(chunk.input), ceil_div(vocabulary, exponentials.STRIP.value)
    values = None if weights is None else chunk.input.new_empty(tokens, len(chunk.weight))
    is_factored = may_factor and values is not None
    scales, at_targets = (torch.empty_like(losses) if is_factored else None for _ in range(2))
    tensors = {
        "input": chunk.input,
        "weight": chunk.weight,
        "bias": chunk.bias,
        "targets": chunk.target,
        "weights": weights,
        "target_logits": torch.empty_like(losses),
        "shifts": losses.new_empty(tokens, strips),
        "sums": losses.new_empty(tokens, strips),
        "values": values,
        "scales": scales,
        "at_targets": at_targets,
        "losses": losses,
    }
    capped = chunk.softcap is not None
    _exponentials(tensors, (chunk.softcap or 0.0,), vocabulary=vocabulary, capped=capped)
    return None if values is None else LogitGradient(values, scales, at_targets)


def _softmax_in_torch(
    logits: Tensor, chunk: Head, vocabulary: int, weights: Tensor | None, losses: Tensor
) -> None:
    """The gradient is written out, since autograd is off inside an operator."""
    for start in range(0, len(logits), TOKENS_IN_TORCH):
        rows = slice(start, start + TOKENS_IN_TORCH)
        target, values = chunk.target[rows].long(), logits[rows, :vocabulary].to(chunk.wide)
        losses[rows] = losses_of(values, chunk._replace(target=target, ignore_index=-1))
        if weights is not None:
            slope: Any = 1
            if chunk.softcap is not None:
                tanh = torch.tanh(values / chunk.softcap)
                values, slope = chunk.softcap * tanh, 1 - tanh.square()
            is_target = target[:, None] == torch.arange(vocabulary, device=target.device)
            excess = values.softmax(1) - chunk.label_smoothing / vocabulary
            excess = torch.where(is_target, excess - (1 - chunk.label_smoothing), excess)
            gradient = excess * slope * weights[rows, None]
            logits[rows, :vocabulary] = gradient.where(target[:, None] >= 0, 0)
    logits[:, vocabulary:] = 0


def add_target_terms(
    chunk: Head, at_targets: Tensor, *, grad_input: Tensor | None, grad_weight: Tensor | None
) -> None:
    """The part of the two products that a factored gradient leaves out."""
    sorted_targets, order = chunk.target.sort(stable=True)
    try:
        _target_terms(
            {
                "input": chunk.input,
                "weight": chunk.weight,
                "grad_input": grad_input,
                "grad_weight": grad_weight,
                "sorted_targets": sorted_targets,
                "order": order,
                "at_targets": at_targets,
            }
        )
    except NoKernelError as error:
        error.raise_if_strict()
        target = chunk.target.clamp(min=0)  # An ignored token's term is 0.
        if grad_input is not None:
            grad_input.addcmul_(at_targets[:, None], chunk.weight[target])
        if grad_weight is not None:
            grad_weight.index_add_(0, target, at_targets[:, None] * chunk.input)
