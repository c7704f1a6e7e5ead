"""The launches of `moe`, for a GPU that need not be here. `compiling.py` compiles them."""

import torch

import tritongemm
from tests.calls import described, meta
from tests.kernels.compile_for import quantized
from tritongemm.dispatch import routing
from tritongemm.dispatch.description import HALVES, INTERLEAVED
from tritongemm.dispatch.product import Product, call_of
from tritongemm.mixture import steps
from tritongemm.ops.moe import FORMULAS
from tritongemm.runtime.call import Call
from tritongemm.tuning.cost import estimates

WIDTH, INNER, EXPERTS, K = 2048, 768, 128, 8


def first_product(input, weight, choices, pairing=HALVES, bias=None, is_transposed=False):
    """Return the call that gathers the tokens and has the gate in its epilogue."""
    options = {"pairing": pairing, "skips_rest": True, "takes_weights": not is_transposed}
    product = Product("moe", (), (input.dtype,), formula=FORMULAS["silu"], **options)
    named = {"a": input, "b": weight, "group_bias": bias, "a_rows": choices[0]}
    return call_of(product, named | {"offsets": choices[1]})


def products(arch):
    """Yield a problem and a config for each kernel that gathers, and for the copy that does."""

    def call(tokens, weight, *args):
        choices = meta(tokens * K, dtype=torch.int32), meta(EXPERTS, dtype=torch.int32)
        return first_product(meta(tokens, WIDTH), weight, choices, *args)

    weight, bias = meta(EXPERTS, 2 * INNER, WIDTH), meta(EXPERTS, 2 * INNER)
    packed = call(1, tritongemm.quantize(weight, "mxfp4"), INTERLEAVED, bias)
    for case, kinds in (
        (described(arch, call(8192, weight)), [("persistent", False), ("persistent", True)]),
        (described(arch, call(8192, weight, INTERLEAVED, bias)), [("persistent", False)]),
        (described(arch, call(1, weight)), [("general", False)]),
        (quantized(arch, routing.run, packed), [("packed", False)]),
    ):
        best = {(x.kernel, x.repack): x for x in reversed(estimates.ranked(case))}
        yield from ((case, best[kind]) for kind in kinds if kind in best)


def launches(device):
    """Return those that are no products."""
    calls = []
    for tokens, is_interleaved in (1, False), (8192, True):
        hidden, scores = meta(tokens * K, INNER), meta(tokens, K, dtype=torch.float32)
        places = scores.int()
        gradients = steps.GateGradients(FORMULAS["silu"], is_interleaved, True, True)
        calls += [
            Call(steps.Sort(EXPERTS), (places.long(),)),
            Call(steps.Sum(), (hidden, places, scores if tokens == 1 else None)),
            Call(gradients, (hidden, places, scores, hidden, hidden)),
        ]
    layouts = [x.layouts(x.operation.results(x.tensors)) for x in calls]
    pairs = zip(calls, layouts, strict=True)
    return [launch for call, each in pairs for launch in call.operation.program(device, each)]
