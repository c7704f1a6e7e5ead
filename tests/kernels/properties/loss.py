"""`linear_cross_entropy` with its gradients."""

from unittest.mock import patch

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

from tests.kernels.properties.drawing import Operator, Trial, among
from tests.kernels.properties.epilogues import FLOAT32_ERROR, FLOAT64_ERROR
from tests.ops.loss_reference import SAMPLING, in_torch, step
from tests.reference import DEVICE, DTYPES, MIN_SAMPLE, ON_GPU, _product, assert_within, randn
from tritongemm import linear_cross_entropy
from tritongemm.loss import chunks
from tritongemm.spec.sizes import ceil_div, round_up

IGNORED = -100
SPREAD = 2  # The logits' standard deviation. Then several classes are likely, and many are not.
VECTOR = 8  # The bf16 values in 16 bytes.


def loss(matrix, tokens, vocabulary, width, *, has_bias, parts, frozen, **options):
    tokens = tokens if ON_GPU else ceil_div(tokens, 4)  # Each is a block, and those are slow.
    input, weight = matrix(tokens, width), matrix(vocabulary, width).mul_(SPREAD * width**-0.5)
    bias = matrix(1, vocabulary)[0] if has_bias else None
    target = torch.randint(vocabulary, (tokens,), device=DEVICE)
    target[1::5] = IGNORED
    grad = randn(tokens) if options["reduction"] == "none" else randn()

    def run(function, convert=lambda x: x):
        tensors = convert(input), convert(weight), target, convert(bias) if has_bias else None
        return step(function, *tensors, grad=grad, frozen=frozen, **options)

    def ours():
        with _in_chunks(parts):
            return run(linear_cross_entropy)

    def verify(*results):
        exacts = run(in_torch, convert=torch.Tensor.double)
        bounds = _bounds(input, weight, bias, target, grad, **options)
        bounds = [bound for name, bound in bounds.items() if name not in frozen]
        errors = [assert_within(*each) for each in zip(results, exacts, bounds, strict=True)]
        # 16-bit logits make those bounds wide, so a sample must also be about as good as torch's.
        if input.itemsize == 2 and min(tokens, vocabulary, width) >= MIN_SAMPLE:
            for error, theirs, exact in zip(errors, run(in_torch), exacts, strict=True):
                assert error.dim() == 0 or error.norm() <= SAMPLING * (theirs - exact).norm()

    return Trial(ours, verify)


def fused_loss(matrix, tokens, vocabulary, width, **options):
    """On sm_90 the softmax joins the product, given bf16, aligned rows and no smoothing."""

    def aligned(*shape):
        return matrix(*shape).clone(memory_format=torch.contiguous_format)

    return loss(aligned, tokens, vocabulary, round_up(width, VECTOR), label_smoothing=0, **options)


def _in_chunks(parts):
    """At most so many. Left to itself, the loss divides only logits of over 64 MB."""
    divide = chunks.divide

    def small(head, wanted):
        size = round_up(ceil_div(len(head.input), parts), VECTOR)
        return divide(head, wanted)._replace(size=size, count=ceil_div(len(head.input), size))

    return patch.object(chunks, "divide", small)


def _bounds(input, weight, bias, target, grad, *, reduction, label_smoothing, softcap):
    """On the error of the result and of each gradient, before they are rounded."""
    (tokens, vocabulary), counts = (len(input), len(weight)), target != IGNORED
    eps, is_wide = torch.finfo(input.dtype).eps, input.dtype == torch.float64
    summing = (tokens + vocabulary) * (eps if is_wide else torch.finfo(torch.float32).eps)
    evaluating = summing + (FLOAT64_ERROR if is_wide else FLOAT32_ERROR)

    # How far any of a token's logits can be out. They may be stored in the operands' dtype.
    logits, bound = _product(input, weight.T, bias)
    drift = (bound + eps / 2 * logits.abs() + evaluating * (1 + logits.abs())).amax(1)
    share = counts.double() / (counts.sum() if reduction == "mean" else 1)
    of_losses = 2 * drift * share  # It moves the target's logit, and the logarithm of the sum.

    # The logits' gradient is the softmax less the wanted distribution, times the cap's slope. The
    # drift moves the softmax twice and the slope once, and then there are two roundings.
    capped = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    wanted = (1 - label_smoothing) * F.one_hot(target.clamp(min=0), vocabulary).double()
    terms = capped.softmax(1) + wanted + label_smoothing / vocabulary
    of_logits = terms * ((torch.expm1(3 * drift) + eps) * share * grad.abs())[:, None]
    return {
        "result": of_losses if reduction == "none" else of_losses.sum(),
        "input": of_logits @ weight.double().abs(),
        "weight": of_logits.T @ input.double().abs(),
        **({} if bias is None else {"bias": of_logits.sum(0)}),
    }


OPTIONS = {
    "parts": among([2, 1, 3]),
    "frozen": among([(), (), ("input",), ("weight",)]),
    "reduction": among(["mean", "sum", "none"]),
    "softcap": among([None, 2.5]),
}
OPERATORS = [
    Operator(
        loss,
        each={"dtype": DTYPES},
        options={"has_bias": st.booleans(), "label_smoothing": among([0, 0.2]), **OPTIONS},
    ),
    Operator(
        fused_loss,
        each={"has_bias": [False, True]},
        options={"dtype": st.just(torch.bfloat16), **OPTIONS},
    ),
]
