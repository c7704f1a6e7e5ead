"""A function that reduces becomes a formula that gives torch's results."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tests.formulas.functions import OPERATIONS
from tests.kernels.compile_for import written
from tests.reference import randn
from tritongemm import epilogue


def assert_as_torchs(function, a, b, *args, fused=None, **tolerance):
    ours, theirs = (fused or epilogue(function))(a, b, *args), function(a @ b, *args)
    assert type(ours) is type(theirs)
    assert_close(ours, theirs, **tolerance)
    return ours, theirs


@pytest.mark.parametrize(
    "name", ["sum", "mean", "amax", "amin", "max", "min", "argmax", "argmin", "logsumexp"]
)
@pytest.mark.parametrize("batch", [(), (2,)], ids=str)
def test_each_reduction_along_each_side(name, batch):
    a, b = randn(*batch, 5, 4), randn(4, 7)
    for function in (
        lambda p, dim, keepdim: getattr(p, name)(dim, keepdim),
        lambda p, dim, keepdim: getattr(torch, name)(p, dim=dim, keepdim=keepdim),
    ):
        fused = epilogue(function)
        for dim in -1, -2, len(batch), len(batch) + 1:
            for keepdim in False, True:
                assert_as_torchs(function, a, b, dim, keepdim, fused=fused)


def frozen_maximum(p, v):
    with torch.no_grad():
        largest = p.amax(-1)
    return largest * p.sum(-1)


# Each takes a 6 × 6 product and a vector of 6.
FUNCTIONS = {
    "no dim": lambda p, v: (p.sum(), torch.mean(p), p.sum(None, keepdim=True), p.logsumexp((1, 0))),
    "of a reduced value": lambda p, v: (p.amax(0).max(), p.sum(1).argmin(), p.sum().sum(0)),
    "contrastive": lambda p, v: (p.logsumexp(0) + p.logsumexp(1) - 2 * v).mean(),
    "with the whole": lambda p, v: (p.relu(), (v - 2 * p).argmin(-1), p.square().mean(0).rsqrt()),
    "fields": lambda p, v: (p.max(-1).values, p.min(0).indices, p.topk(5)[1], p.topk(2)[0]),
    "smallest": lambda p, v: torch.topk(p + v, k=3, dim=1, largest=False),
    "none": lambda p, v: p.topk(0),
    "unsorted": lambda p, v: p.topk(3, sorted=False).values.sum(-1),
    "the best rows": lambda p, v: p.amax(-1).topk(4),
    "routing": lambda p, v: (p.topk(2).values.softmax(-1), p.topk(3).values.log_softmax(1)),
    "norms": lambda p, v: (p.norm(dim=1), (p * 0).norm(dim=0), F.normalize(p.sum(0), p=3, dim=0)),
    "elementwise max": lambda p, v: torch.max(p, v).sum(0).add_(1),
    "masks": lambda p, v: ((p > 0).sum(0), (p > 2).amax(1), (p > v).max(0).values, p.sum(0)),
    "masked": lambda p, v: torch.where(v > 0, p, torch.full_like(p, -math.inf)).logsumexp(-1),
    "loss": lambda p, v: F.mse_loss(p, p.sin()) + F.l1_loss(p, p.cos(), reduction="sum"),
    "borrowed shapes": lambda p, v: (
        p.sum(0, keepdim=True) + torch.ones_like(p.amax(1, keepdim=True)),
        torch.zeros_like(p.sum(0)),
        p.sum().expand_as(v),
        (v.expand_as(p) * torch.ones_like(p)).sum(0),
        *torch.broadcast_tensors(p.mean(), p.mean(1)),
    ),
    "no_grad": frozen_maximum,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_and_gradients(name):
    a, b, v = args = [randn(*shape, grad=True) for shape in ((6, 4), (4, 6), (6,))]
    gradients = []
    for results in assert_as_torchs(FUNCTIONS[name], a, b, v):
        results = results if isinstance(results, tuple) else [results]
        total = sum(x.sin().sum() for x in results if x.requires_grad)
        gradients.append(torch.autograd.grad(total, args, materialize_grads=True))
    assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_each_result_has_torchs_dtype():
    def function(p, scale):
        floats = p.sum(0), p.mean(1, dtype=torch.float32), p.sum(dtype=torch.float64)
        integers = p.int().sum(1), (p * 9).sum(0, dtype=torch.int8), p.short().amax(0)
        return *floats, *integers, p.mean() * scale, p.long().logsumexp(0)

    a, b = (randn(8, 8).round().bfloat16() / 2 for _ in range(2))
    assert_as_torchs(function, a, b, 0.5)


@pytest.mark.parametrize(
    "shapes", [((4,), (4, 5)), ((3, 4), (4,)), ((4,), (2, 4, 5)), ((4,), (4,))], ids=str
)
def test_a_vector_operand_leaves_one_dimension_fewer(shapes):
    assert_as_torchs(lambda p: (p.amax(0), p.sum()), *(randn(*shape) for shape in shapes))


def test_one_function_at_several_ranks():
    def function(p, x):
        return (p.sum(1) * x).amax(0)

    fused, b = epilogue(function), randn(4, 4)
    for a, x in (randn(4, 4), randn(4)), (randn(4, 4, 4), randn(4)), (randn(4, 4), randn(3, 4)):
        assert_as_torchs(function, a, b, x, fused=fused)


def test_k_may_be_an_argument_beside_a_number_that_changes():
    def function(p, k, scale, weights):
        return (p * scale).topk(k).values * weights

    fused, a, b = epilogue(function), randn(3, 4), randn(4, 128)
    for k, scale in (1, 2.0), (83, 2.0), (128, -1.0), (83, 3.0):
        assert_as_torchs(function, a, b, k, scale, randn(k), fused=fused)


@pytest.mark.parametrize("name", OPERATIONS)
def test_rank_does_not_change_an_elementwise_formula(name):
    def formula(rank):
        a, v = randn(*[2] * max(rank, 1)), randn(*[2] * max(rank - 1, 1), dtype=torch.float64)
        b = randn(2, 2) if rank else a
        return written(OPERATIONS[name], a, b, v, v.long(), 1.5).operation.formula

    assert len({formula(rank) for rank in range(4)}) == 1


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda p, v: p.softmax(-1), "used on the whole product"),
        (lambda p, v: F.log_softmax(p, 1), "used on the whole product"),
        (lambda p, v: F.normalize(p, dim=-1), "used on the whole product"),
        (lambda p, v: p - p.amax(-1, keepdim=True), "used on the whole product"),
        (lambda p, v: p.sum(-1, keepdim=True).expand_as(p), "used on the whole product"),
        (lambda p, v: p.sum() + torch.zeros_like(p), "used on the whole product"),
        (lambda p, v: F.kl_div(p, v, reduction="batchmean"), "sum.* in kl_div"),
        (lambda p, v: p.logsumexp(1).mean() - v.mean(), "mean of an argument alone"),
        (lambda p, v: p.sum(0), "sum over the batch"),
        (lambda p, v: p.topk(2, dim=1), "topk along a column"),
        (lambda p, v: p.topk(129), "k=129"),
        (lambda p, v: p.sum(-1).argmax(), "argmax over several dimensions"),
        (lambda p, v: p.norm(0, dim=-1), "norm of order 0"),
        (lambda p, v: p.var(-1), "var"),
    ],
)
def test_what_cannot_be_fused_is_named(function, cause):
    with pytest.raises(NotImplementedError, match=f"<lambda>: cannot fuse .*{cause}"):
        epilogue(function)(randn(2, 4, 4), randn(4, 4), randn(4))


def test_a_dim_that_the_product_lacks():
    with pytest.raises(IndexError, match="Dimension out of range"):
        epilogue(lambda p: p.sum(2))(randn(4, 4), randn(4, 4))


COMPILED = {
    "max": lambda p, v, k: (p + v).max(1),
    "topk": lambda p, v, k: (p + v).topk(k, largest=False),
    "fields": lambda p, v, k: (p.topk(k).indices, p.min(-1)[0].topk(2).values, p.mean(0) * v),
}


@pytest.mark.parametrize("name", COMPILED)
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled(name, dynamic):
    torch.compiler.reset()
    fused = epilogue(COMPILED[name])
    compiled = torch.compile(fused, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    for rows, k in (5, 3), (6, 4):
        assert_as_torchs(COMPILED[name], randn(rows, 4), randn(4, 7), randn(7), k, fused=compiled)


@pytest.mark.parametrize("name", COMPILED)
@pytest.mark.parametrize("strict", [False, True])
def test_exported(name, strict, tmp_path):
    fused = epilogue(COMPILED[name])

    class Model(torch.nn.Module):
        def forward(self, a, b, v):
            return tuple(fused(a, b, v, 3))

    a, b, v = args = randn(5, 4), randn(4, 7), randn(7)
    torch.export.save(torch.export.export(Model(), args, strict=strict), tmp_path / "model.pt2")
    program = torch.export.load(tmp_path / "model.pt2")
    assert_close(program.module()(*args), tuple(COMPILED[name](a @ b, v, 3)))
