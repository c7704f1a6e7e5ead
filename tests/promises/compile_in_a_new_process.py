"""A script that compiles three graphs with torch's caches on, and prints what became of each."""

import json

import torch
from torch._dynamo.utils import counters

import tritongemm

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def outcome(function, *args):
    """The first element of the result, or of the gradient if there is one."""
    counters.clear()
    result = torch.compile(function, fullgraph=True)(*args)
    if result.requires_grad:
        (result,) = torch.autograd.grad(result, args[0], torch.ones_like(result))
    return {
        "value": result[0, 0].item(),
        "cached": bool(counters["aot_autograd"]["autograd_cache_hit"]),
    }


x = torch.ones(32, 32, device=DEVICE, dtype=torch.float16)
weight = tritongemm.quantize(x, "mxfp4")
outcomes = {
    "derivative": outcome(lambda a, b: tritongemm.mm(a, b), x.clone().requires_grad_(), x),
    # Dynamo's graph holds none of our operators. The weight puts one in its place later.
    "decomposition": outcome(lambda a, w: torch.mm(a, w), x, weight),
    "not ours": outcome(lambda a: torch.mm(a, a), x),
}
print(json.dumps(outcomes))
