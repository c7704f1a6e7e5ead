"""The launches of the loss, for a GPU that need not be here. `compiling.py` compiles them."""

from unittest.mock import patch

import torch

from tests.calls import described, meta
from tritongemm import rewrites
from tritongemm.dispatch import operators
from tritongemm.loss import steps
from tritongemm.loss.head import Head
from tritongemm.runtime import cache
from tritongemm.runtime.fixed import Fixed
from tritongemm.tuning.cost import estimates

TOKENS, VOCABULARY, WIDTH = 4096, 151936, 896


def launches(device):
    """Of each kernel with none of its options, and with all."""
    found = []

    def record(call):
        if isinstance(call.operation, Fixed):
            found.extend(call.operation.program(device, call.layouts([])))
        elif call.operation.formula:
            problem = described(device.arch, call)
            found.extend(
                rewrites.program(problem, estimates.ranked(problem)[0], estimates.for_strip)
            )
        return operators.uninitialised(call)

    with patch.object(cache, "run", record):
        for dtype in torch.bfloat16, torch.float16, torch.float32, torch.float64:
            input, weight = meta(TOKENS, WIDTH, dtype=dtype), meta(VOCABULARY, WIDTH, dtype=dtype)
            plain = Head(input, weight, None, meta(TOKENS, dtype=torch.int32), -100, 0.0, None)
            capped = plain._replace(bias=meta(VOCABULARY, dtype=dtype), softcap=30.0)
            vector = meta(TOKENS, dtype=plain.wide)
            for chunk, weights in (
                (plain, vector),
                (plain, None),
                (capped, vector),
                (capped._replace(label_smoothing=0.1), vector),
            ):
                rest = {"losses": vector, "may_factor": chunk is plain}
                vocabulary = VOCABULARY - (chunk is capped)
                gradient = steps.cross_entropy(
                    chunk, vocabulary=vocabulary, weights=weights, **rest
                )
                if gradient and gradient.at_targets is not None:
                    sums = {"grad_input": input.float(), "grad_weight": weight.float()}
                    steps.add_target_terms(chunk, gradient.at_targets, **sums)
    return found
