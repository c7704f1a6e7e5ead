"""Every place where a lower layer calls a higher one, in one table."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tritongemm.dispatch import checks, routing, stored_operators
from tritongemm.dispatch.product import PLAIN
from tritongemm.dispatch.results import RANKS
from tritongemm.models.accelerate import samples
from tritongemm.models.override import aten
from tritongemm.ops import dense, linear
from tritongemm.quantized import collectives, products, sharding, views, weight
from tritongemm.runtime import settings
from tritongemm.runtime.launching import native


def connect() -> None:
    stored_operators.define()

    # What is called once the C++ runner is loaded, and after the options have changed.
    native.listeners += [_describe_derivatives, _take_over_the_operator, aten.update]
    settings.listeners += [native.note_settings, aten.update]

    # What a quantised weight does in our functions, in torch's, and in torch's operators.
    checks.quantized_types.add(weight.QuantizedWeight)
    routing.quantized = products
    as_matmul = dict.fromkeys([torch.matmul, Tensor.matmul, Tensor.__matmul__], dense.matmul)
    weight.FUNCTIONS |= views.FUNCTIONS | sharding.FUNCTIONS | as_matmul | {F.linear: linear.linear}
    weight.OPERATORS |= views.OPERATORS | products.OPERATORS
    weight.OPERATORS |= sharding.OPERATORS | collectives.OPERATORS
    weight.ON_FIRST_WEIGHT += [collectives.join_buckets]

    routing.sample_types.add(samples.Sample)


def _describe_derivatives() -> None:
    """Tell the C++ runner which calls are plain products, whose derivative it has."""
    native.module.set_plain(native.number(PLAIN))
    for name, product in dense.USUAL.items():
        rank, _ = RANKS.get(name, (0, 0))
        native.module.track(native.number(product), rank, False)
    native.module.track(native.number(linear.USUAL), 0, True)


def _take_over_the_operator() -> None:
    """Have the C++ runner repeat the calls of `torch.ops.tritongemm.product`."""
    native.module.register_product()
