"""A product with a float32 or float64 input, for which no kernel decodes a weight.

torch decodes a strip of the weight's rows at a time, and a dense kernel multiplies by that.
"""

import torch
from torch import Tensor

from tritongemm.dispatch import routing
from tritongemm.dispatch.product import call_of
from tritongemm.quantized.weight import QuantizedWeight, dense_of, packed_of
from tritongemm.runtime.call import Call
from tritongemm.spec.sizes import ceil_div, round_up
from tritongemm.weights import packing

# Decoding takes about 15 bytes for each value. So an eighth at a time takes less than the weight
# would in 16 bits, and the largest strip stays well within a call's 128 MB.
STRIPS, MOST_VALUES = 8, 2**22
FEWEST_VALUES = 2**16  # A strip of 256 kB is not worth cutting up.


def are_needed(call: Call) -> bool:
    """Whether a call has a wide input and one weight of several strips, and no reduction."""
    product, (a, b, *others) = call.operation, call.tensors
    if a.dtype not in (torch.float32, torch.float64) or product.reduces:
        return False
    if type(b) is not QuantizedWeight or any(type(x) is QuantizedWeight for x in (a, *others)):
        return False
    return b.numel() > FEWEST_VALUES and (b.dim() == 3 or "offsets" not in product.others)


@torch.no_grad()  # It runs below autograd. A history of its own would hold every strip.
def multiply(call: Call) -> Tensor:
    """Multiply a by the weight b and add the biases, decoding one strip of b at a time.

    The call must have no activation or other epilogue, and b is the right operand as it stands.
    """
    named = call.operation.named(call.tensors)
    a, b = named["a"], named["b"]
    biases = {name: named.pop(name) for name in list(named) if name.endswith("bias")}
    n = b.shape[-1 if b.is_transposed else -2]  # The weight's rows.
    values = min(max(b.numel() // STRIPS, FEWEST_VALUES), MOST_VALUES)
    step = round_up(ceil_div(values * n, b.numel()), packing.BAND)
    strips = [slice(start, start + step) for start in range(0, n, step)]

    def by_strip(strip: slice, a: Tensor, biases: dict[str, Tensor]) -> Tensor:
        rows = packing.rows(packed_of(b), b._kind.scheme, strip.start, strip.stop)
        dense = dense_of(QuantizedWeight(rows, b._order, b._kind), a.dtype)
        tensors = named | biases | {"a": a, "b": dense}
        return routing.run_all(call_of(call.operation, tensors, call.numbers))[0]

    def of_columns(strip: slice) -> dict[str, Tensor]:
        return {name: x[..., strip] if x.shape[-1:] == (n,) else x for name, x in biases.items()}

    if b.is_transposed:
        return torch.cat([by_strip(x, a, of_columns(x)) for x in strips], -1)
    # The sum runs down the weight's rows, as in an input's gradient.
    total = by_strip(strips[0], a[..., strips[0]], biases)
    for strip in strips[1:]:
        total += by_strip(strip, a[..., strip], {})
    return total
