"""Epilogues that reduce, on every kernel and config that holds their parts."""

from tests.kernels.properties.drawing import Operator, Trial, among
from tests.ops.test_reductions import assert_near, listed, widened
from tests.reference import DTYPES
from tritongemm import epilogue

# Each takes the product, a column and a row.
REDUCING = {
    "sums": lambda p, column, row: ((p * row).sum(-1), (p > column).sum(-2)),
    "logsumexp": lambda p, column, row: ((p + row).logsumexp(-1), p.logsumexp(-2), p - column),
    "argmin": lambda p, column, row: (row - 2 * p).min(-1),
    "argmax of columns": lambda p, column, row: (p + column).max(-2),
    "topk": lambda p, column, row: (p * column + row).topk(1).values,
}


def reducing(matrix, m, n, k, *, name, batch):
    def integers(*shape):
        """Their products are exact in any order, so even an index has one right value."""
        return matrix(*shape).round_()

    function = REDUCING[name]
    args = integers(*batch, m, k), integers(k, n), integers(m, 1), integers(1, n)

    def verify(*results):
        a, b, *rest = map(widened, args)
        assert_near(results, listed(function(a @ b, *rest)))

    return Trial(lambda: listed(epilogue(function)(*args)), verify)


OPERATORS = [
    Operator(
        reducing,
        each={"name": list(REDUCING)},
        options={"dtype": among(DTYPES), "batch": among([(), (2,)])},
    )
]
