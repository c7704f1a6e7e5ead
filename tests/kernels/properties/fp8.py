"""An fp8 layer with its gradients, and so its casts of operands with any strides."""

from functools import partial

import tritongemm
from tests.kernels.properties.drawing import Operator, Trial, among
from tests.ops import fp8_reference
from tests.ops.fp8_reference import with_gradients
from tests.reference import DTYPES


def fp8_layer(matrix, m, n, k, *, batch):
    x, weight, grad = matrix(*batch, m, k), matrix(n, k), matrix(*batch, m, n)

    def verify(*results):
        rights = with_gradients(fp8_reference.linear, x.float(), weight.float(), grad=grad)
        bounds = with_gradients(lambda a, b: a @ b.T, x.abs(), weight.abs(), grad=grad.abs())
        for result, right, bound in zip(results, rights, bounds, strict=True):
            # It covers the result's own rounding, and the tensor cores' 14 bits within a step.
            assert ((result - right).abs() <= 2**-7 * bound + 2**-24).all()

    ours = partial(tritongemm.linear, precision="fp8")
    return Trial(lambda: with_gradients(ours, x, weight, grad=grad), verify)


OPERATORS = [Operator(fp8_layer, each={"batch": [(), (2,)]}, options={"dtype": among(DTYPES[:3])})]
