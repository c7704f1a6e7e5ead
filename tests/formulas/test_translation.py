"""A graph of aten operators, such as Inductor's, becomes a formula."""

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.decomposition import select_decomp_table
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from tritongemm.formulas.evaluation import evaluate
from tritongemm.formulas.expression import number
from tritongemm.formulas.lowering import CannotFuseError
from tritongemm.formulas.reductions import PRODUCT
from tritongemm.formulas.translation import translate


@torch.library.custom_op("tritongemm_tests::relu", mutates_args=())
def not_torchs_relu(x: torch.Tensor) -> torch.Tensor:
    return -x


not_torchs_relu.register_fake(torch.empty_like)


def translated(function, *args, **options):
    """The formula of what follows the product, in the graph of `function(a @ b, bias)`."""
    graph = make_fx(
        lambda a, b, bias: function(a.cumsum(0) @ b, bias),
        select_decomp_table(),
        tracing_mode="symbolic",
    )(*args).graph
    (product,) = graph.find_nodes(op="call_function", target=torch.ops.aten.mm.default)
    leaves = {product: PRODUCT, graph.find_nodes(op="placeholder")[-1]: "bias"}
    return translate(leaves, graph.output_node().args[0], **options)


def arguments(dtype=torch.float32):
    return [torch.randn(shape, dtype=dtype) for shape in ((5, 4), (4, 7), (7,))]


@pytest.mark.parametrize(
    "function",
    [
        lambda p, bias: [F.gelu(p + bias), F.silu(p) * bias],
        lambda p, bias: [torch.where(p > 0, p, 0.0).sum(0), p.mean(-1, keepdim=True)],
        lambda p, bias: [*(p - bias).max(1), p.topk(3).values.softmax(-1)],
    ],
)
def test_a_part_of_a_graph(function):
    a, b, bias = args = arguments()
    product = a.cumsum(0) @ b
    results = evaluate(translated(function, *args), {PRODUCT: product, "bias": bias})
    assert_close(results, function(product, bias))


def test_promotions_do_not_round():
    formula = translated(lambda p, bias: [F.gelu(p + bias) * p], *arguments(torch.bfloat16))
    assert not any(step.operator.startswith("through") for step in formula.steps)


def test_numbers_may_be_lifted():
    formula = translated(lambda p, bias: [p * 3], *arguments(), lift=lambda _: number(0))
    assert evaluate(formula, {PRODUCT: torch.ones(())}, [5.0]) == [5]


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda p, bias: [p.cumsum(1) + bias], "cumsum"),
        (lambda p, bias: [not_torchs_relu(p)], "tritongemm_tests.relu"),
        (lambda p, bias: [p / p.shape[0]], "not an operation that it knows"),
        (lambda p, bias: [p.softmax(-1)], "used on the whole product"),
    ],
)
def test_what_cannot_be_translated_is_named(function, cause):
    with pytest.raises(CannotFuseError, match=cause):
        translated(function, *arguments())
